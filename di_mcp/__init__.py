"""MCP clients for Python services: declared in config, injected, overridden by the environment.

What this module exports, `di_mcp.integrations` and `di_mcp.testing` are the public API. Every other
module is private, whatever its name.
"""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from di_mcp.client import (
        ClientState,
        ConnectionInfo,
        EventStream,
        Handlers,
        MCPClient,
        SyncEventStream,
        SyncMCPClient,
        ToolResult,
    )
    from di_mcp.client.http_client import default_http_client, default_http_transport
    from di_mcp.config import ClientSettings, MCPSettings
    from di_mcp.container import ClientHealth, Health, ManagedResources, MCPContainer, health, reload
    from di_mcp.context import current_context, tool_context
    from di_mcp.errors import (
        AuthError,
        ClientClosedError,
        ConfigError,
        ConnectError,
        ContextError,
        DuplicateToolNameError,
        HTTPStatusError,
        LimitError,
        LockError,
        LoginRequiredError,
        MCPError,
        MissingExtraError,
        OutcomeUnknownError,
        ProtocolError,
        RequestTimeoutError,
        ServerError,
        TokenStoreError,
        ToolArgumentsError,
        ToolError,
        ToolNotFoundError,
        ToolRefusedError,
        TransportError,
        UnknownNameError,
        UsageError,
    )
    from di_mcp.events import MCPEvents
    from di_mcp.tools.callback import SyncToolCallback, ToolCallback
    from di_mcp.tools.policies.filters import ToolFilter
    from di_mcp.tools.policies.interceptors import (
        CallNext,
        Interceptor,
        ToolCall,
        limit_result_size,
        require_approval,
    )
    from di_mcp.tools.policies.meta import MetaConverter, forward_all, forward_allowed, forward_nothing
    from di_mcp.tools.policies.names import NamePrefixGenerator, prefixed_name, unprefixed_name
    from di_mcp.tools.provider import ToolCallbackProvider
    from di_mcp.tools.sources.local import LocalTool
    from di_mcp.tools.sync import SyncToolCallbackProvider
    from di_mcp.version import __version__

__all__ = [
    "AuthError",
    "CallNext",
    "ClientClosedError",
    "ClientHealth",
    "ClientSettings",
    "ClientState",
    "ConfigError",
    "ConnectError",
    "ConnectionInfo",
    "ContextError",
    "DuplicateToolNameError",
    "EventStream",
    "HTTPStatusError",
    "Handlers",
    "Health",
    "Interceptor",
    "LimitError",
    "LocalTool",
    "LockError",
    "LoginRequiredError",
    "MCPClient",
    "MCPContainer",
    "MCPError",
    "MCPEvents",
    "MCPSettings",
    "ManagedResources",
    "MetaConverter",
    "MissingExtraError",
    "NamePrefixGenerator",
    "OutcomeUnknownError",
    "ProtocolError",
    "RequestTimeoutError",
    "ServerError",
    "SyncEventStream",
    "SyncMCPClient",
    "SyncToolCallback",
    "SyncToolCallbackProvider",
    "TokenStoreError",
    "ToolArgumentsError",
    "ToolCall",
    "ToolCallback",
    "ToolCallbackProvider",
    "ToolError",
    "ToolFilter",
    "ToolNotFoundError",
    "ToolRefusedError",
    "ToolResult",
    "TransportError",
    "UnknownNameError",
    "UsageError",
    "__version__",
    "current_context",
    "default_http_client",
    "default_http_transport",
    "forward_all",
    "forward_allowed",
    "forward_nothing",
    "health",
    "limit_result_size",
    "prefixed_name",
    "reload",
    "require_approval",
    "tool_context",
    "unprefixed_name",
]

# pytest imports this package for its plugin in every project, so each name is imported on first use.
_own_code = sys._getframe().f_code


def _home_of(name: str) -> str:
    """Find a name's module in the imports above. Their compiled form is there in a frozen program too."""
    import dis

    module = ""
    for instruction in dis.get_instructions(_own_code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM" and instruction.argval == name:
            return module
    raise AssertionError(f"{name} is in __all__ and is not imported")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # Type checkers would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(__import__(_home_of(name), fromlist=[name]), name)
        return value
