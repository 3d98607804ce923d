"""What every integration is given: a provider, and a function that gives the context of a call."""

from collections.abc import Callable, Mapping
from typing import Any

from di_mcp.context import CallContext
from di_mcp.errors import UsageError
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider

AnyProvider = ToolCallbackProvider | SyncToolCallbackProvider
ContextReader = Callable[[Any], CallContext | None]


def as_async(provider: AnyProvider) -> ToolCallbackProvider:
    if isinstance(provider, SyncToolCallbackProvider):
        return provider.aio
    if not isinstance(provider, ToolCallbackProvider):
        raise UsageError(
            f"Expected a tool provider, not {type(provider).__name__}.",
            fix="Pass container.tools(), container.sync_tools() or one of the toolsets.",
        )
    return provider


def checked_context(context: object) -> CallContext | None:
    """Check what an application's `context` function has returned."""
    if not isinstance(context, Mapping | None):
        raise UsageError(
            f"The `context` function returned {type(context).__name__}, not a mapping.",
            fix='Return one such as {"tenant_id": ...}.',
        )
    return context


def join_instructions(by_client: Mapping[str, str]) -> str:
    """Return the servers' instructions for a system prompt, each under its client's name."""
    return "\n\n".join(
        f"Instructions of the MCP server {name!r}:\n{text}" for name, text in by_client.items()
    )
