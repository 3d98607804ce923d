"""The async provider."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.client.arguments import Arguments
from di_mcp.client.progress import ProgressCallback
from di_mcp.client.timeouts import shared
from di_mcp.config import ToolsetSettings
from di_mcp.context import CallContext, current_context
from di_mcp.errors import MCPError, UsageError, list_names
from di_mcp.events import MCPEvents
from di_mcp.redaction import EVERY_SETTING
from di_mcp.tool_result import ToolResult
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.exposure import ExposureRules, check_unique
from di_mcp.tools.handle import ProviderHandle, ToolPolicies, client_handle
from di_mcp.tools.local_tool import LocalTool
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.policies.filters import CallerFilter, ToolFilter, allow_all
from di_mcp.tools.policies.interceptors import Interceptor
from di_mcp.tools.policies.meta import MetaConverter, forward_allowed
from di_mcp.tools.policies.names import NamePrefixGenerator, prefixed_name
from di_mcp.tools.search.meaning import Embedder, Embeddings
from di_mcp.tools.sources.local import local_sources

AnyClient = MCPClient | SyncMCPClient


class ToolCallbackProvider:
    """The tools of some clients under their exposed names, usable from any task, loop or thread.

    Args:
        clients: Whose tools to offer. Their owner closes them.
        include: Globs on original or exposed names; only those tools are offered. This is on top of
            each client's own `tools` settings.
        exclude: Globs of tools not to offer. Exclusion wins.
        tool_filter: `(info, tool) -> bool`, asked once for each listing.
        name_prefix_generator: `(info, tool) ->` the whole exposed name.
        meta_converter: `(info, tool, context) ->` entries for the request's `_meta`.
        interceptors: Wrap each call, the first outermost.
        local_tools: Functions to offer after the servers' tools.
        events: Where `tool_called` is sent. By default the first client's.
        caller_filter: `(info, tool, context) -> bool`, asked at each lookup and call.
        embedder: `(texts) -> vectors`, with which `search` knows meaning.
    """

    def __init__(
        self,
        clients: Iterable[AnyClient] | Mapping[str, AnyClient] = (),
        *,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        tool_filter: ToolFilter = allow_all,
        name_prefix_generator: NamePrefixGenerator = prefixed_name,
        meta_converter: MetaConverter = forward_allowed,
        interceptors: Iterable[Interceptor] = (),
        local_tools: Iterable[Callable[..., Any] | LocalTool] = (),
        events: MCPEvents | None = None,
        caller_filter: CallerFilter | None = None,
        embedder: Embedder | None = None,
        _handle: ProviderHandle | None = None,
    ) -> None:
        if _handle is None:
            given = list(clients.values() if isinstance(clients, Mapping) else clients)
            handles = list(map(client_handle, given))
            enabled = (each.events for each in handles if each.entry.options.settings.enabled)
            policies = ToolPolicies(
                ExposureRules(
                    tool_filter=tool_filter,
                    caller_filter=caller_filter,
                    name_prefix_generator=name_prefix_generator,
                    toolset=ToolsetSettings.model_validate({"include": include, "exclude": exclude}),
                ),
                Pipeline(tuple(interceptors), meta_converter, events or next(enabled, None) or MCPEvents()),
                local_sources(local_tools, EVERY_SETTING),
                embeddings=Embeddings(embedder) if embedder else None,
            )
            _handle = ProviderHandle(lambda: given, lambda: policies)
        self.handle = _handle

    def __repr__(self) -> str:
        sources = self.handle.index(must_be_open=False).own.all
        return f"<ToolCallbackProvider of {list_names(source.name for source in sources)}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It stands for live connections, which have no copy.

    @property
    def failures(self) -> dict[str, MCPError]:
        """Why a client's tools are missing or stale, by client name.

        For a per-caller client it is the failure of the caller that `tool_context` names, and nobody else's.
        The same holds for a tenant's clients.
        """
        return self.handle.index(must_be_open=False).failures(current_context())

    async def get_tool_callbacks(self, *, context: CallContext | None = None) -> Sequence[ToolCallback]:
        """Return the tools in config order, then each server's own, from the cache where it is fresh.

        The sequence is shared, and cannot be changed.

        Raises:
            MCPError: The failure of a `required` client. Others' are logged and kept in `failures`.
            DuplicateToolNameError: Two tools have one name.
        """
        index, whole = self.handle.index(), current_context(context)
        if index.search:
            return await self.handle.offered_by_search(index.search.always, whole)
        return index.cached_tools(whole) or await self.handle.tools(whole)

    async def get_tool_callback(
        self, client: str, original_name: str, *, context: CallContext | None = None
    ) -> ToolCallback:
        """Return one client's tool by its original name, which no prefix changes. No other server is asked.

        Raises:
            ToolNotFoundError: There is no such tool, or a rule hides it.
        """
        return (await self.handle.find(original_name, current_context(context), client=client)).callback

    async def stream_tool_callbacks(
        self, *, context: CallContext | None = None
    ) -> AsyncGenerator[ToolCallback, None]:
        """Yield the tools one by one, each server's as soon as it has answered."""
        if self.handle.index().search:
            for callback in await self.get_tool_callbacks(context=context):
                yield callback
            return
        seen: dict[str, ToolCallback] = {}
        async with aclosing(self.handle.discover(current_context(context))) as arrivals:
            async for found in arrivals:
                callbacks = found.usable().callbacks
                check_unique(callbacks, seen)
                for callback in callbacks:
                    yield callback

    async def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: CallContext | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        approved: bool = False,
    ) -> ToolResult:
        """Call a tool by its exposed name.

        Args:
            name: The exposed name.
            arguments: A mapping or JSON text. Blank means none.
            context: Adds to the `tool_context`.
            meta: Entries for the request's `_meta`, sent as they are.
            timeout: Seconds, in place of the client's setting.
            on_progress: Called with `(progress, total, message)`.
            approved: A person has said yes to this call, which a tool in `tools.approval` needs.

        Raises:
            ToolNotFoundError: There is no such tool, or a rule hides it.
            ToolArgumentsError: The arguments are malformed.
            ApprovalRequiredError: The tool needs approval, and has none.
            ToolError: The tool ran and failed.
        """
        index, whole = self.handle.index(), current_context(context)
        timeout = timeout and shared(timeout)
        tool = self.handle.meta_tools.by_name.get(name) if index.search else None
        tool = tool or index.cached_tool(name, None, whole) or await self.handle.find(name, whole, timeout)
        return await tool.invoke(arguments, context, meta, timeout, on_progress, approved=approved)

    async def search(
        self, query: str, *, limit: int = 5, context: CallContext | None = None
    ) -> list[ToolCallback]:
        """Return the tools that fit the query best, among those that this caller may see."""
        return await self.handle.search(query, limit, current_context(context))

    async def instructions(self, *, context: CallContext | None = None) -> dict[str, str]:
        """Return the advice of the servers that offer this caller a tool, by client name."""
        whole = current_context(context)
        async with aclosing(self.handle.discover(whole)) as arrivals:
            infos = {
                found.source.name: tools[0].info
                async for found in arrivals
                if (tools := found.usable().tools) and found.source.settings
            }
        order = [source.name for source in await self.handle.index().sources(whole)]
        return {name: text for name in order if name in infos and (text := infos[name].instructions)}

    def invalidate_cache(self, client: str | None = None) -> None:
        """Send `tools_changed` for one client or for all, so that the next lookup lists again."""
        self.handle.invalidate(client, current_context())

    def release(self, **values: Any) -> None:
        """Close the sessions and processes of the callers with these values, such as `conversation_id="c1"`.

        It stays within the tenant that the values or the `tool_context` name. Each connection closes after
        its calls, and this does not wait. A later call starts afresh.
        """
        if not values:
            raise UsageError(
                "release() needs to know whose.", fix="Give a key, such as release(user_id=...)."
            )
        self.handle.release(values, current_context())
