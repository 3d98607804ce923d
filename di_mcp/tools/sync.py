"""The blocking provider."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypedDict, Unpack

from di_mcp.context import CallContext
from di_mcp.errors import MCPError
from di_mcp.events import MCPEvents
from di_mcp.runtime import blocking, iterate_blocking, run_blocking
from di_mcp.tools.callback import SyncToolCallback
from di_mcp.tools.local_tool import LocalTool
from di_mcp.tools.policies.filters import CallerFilter, ToolFilter
from di_mcp.tools.policies.interceptors import Interceptor
from di_mcp.tools.policies.meta import MetaConverter
from di_mcp.tools.policies.names import NamePrefixGenerator
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.tools.search.meaning import Embedder
from di_mcp.tools.tool_list import ToolList


class _Policies(TypedDict, total=False):
    """The keyword arguments of `ToolCallbackProvider`."""

    include: Sequence[str] | None
    exclude: Sequence[str]
    tool_filter: ToolFilter
    name_prefix_generator: NamePrefixGenerator
    meta_converter: MetaConverter
    interceptors: Iterable[Interceptor]
    local_tools: Iterable[Callable[..., Any] | LocalTool]
    events: MCPEvents | None
    caller_filter: CallerFilter | None
    embedder: Embedder | None


class SyncToolCallbackProvider:
    """The blocking twin of `ToolCallbackProvider`, with the same methods. It works inside a loop too.

    Args:
        clients: The async provider to delegate to. Or give the arguments of `ToolCallbackProvider`.
    """

    def __init__(self, clients: Any = (), **policies: Unpack[_Policies]) -> None:
        is_provider = hasattr(clients, "call") and not policies  # A test's double counts too.
        self.aio: ToolCallbackProvider = clients if is_provider else ToolCallbackProvider(clients, **policies)

    def __repr__(self) -> str:
        return repr(self.aio).replace("<", "<Sync", 1)

    @property
    def failures(self) -> dict[str, MCPError]:
        """See `ToolCallbackProvider.failures`."""
        return self.aio.failures

    def get_tool_callbacks(self, *, context: CallContext | None = None) -> Sequence[SyncToolCallback]:
        """See `ToolCallbackProvider.get_tool_callbacks`."""
        tools = run_blocking(self.aio.get_tool_callbacks(context=context))
        return (tools if isinstance(tools, ToolList) else ToolList(tools)).blocking

    def get_tool_callback(
        self, client: str, original_name: str, *, context: CallContext | None = None
    ) -> SyncToolCallback:
        """See `ToolCallbackProvider.get_tool_callback`."""
        return SyncToolCallback(
            run_blocking(self.aio.get_tool_callback(client, original_name, context=context))
        )

    def stream_tool_callbacks(self, *, context: CallContext | None = None) -> Iterator[SyncToolCallback]:
        """See `ToolCallbackProvider.stream_tool_callbacks`."""
        return (
            SyncToolCallback(callback)
            for callback in iterate_blocking(self.aio.stream_tool_callbacks(context=context))
        )

    call = blocking(ToolCallbackProvider.call)
    instructions = blocking(ToolCallbackProvider.instructions)

    def search(
        self, query: str, *, limit: int = 5, context: CallContext | None = None
    ) -> list[SyncToolCallback]:
        """See `ToolCallbackProvider.search`."""
        return [*map(SyncToolCallback, run_blocking(self.aio.search(query, limit=limit, context=context)))]

    def invalidate_cache(self, client: str | None = None) -> None:
        """See `ToolCallbackProvider.invalidate_cache`."""
        self.aio.invalidate_cache(client)

    def release(self, **values: Any) -> None:
        """See `ToolCallbackProvider.release`."""
        self.aio.release(**values)
