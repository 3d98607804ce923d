"""The providers of tool callbacks, async and blocking."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Self, TypedDict, Unpack

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.client.arguments import Arguments
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.operations.paused import resume_from
from di_mcp.config import ToolsetSettings
from di_mcp.context import CallContext, current_context
from di_mcp.errors import MCPError, UsageError, list_names
from di_mcp.events import MCPEvents
from di_mcp.redaction import EVERY_SETTING
from di_mcp.runtime import Deadline, blocking, iterate_blocking, run_blocking
from di_mcp.tool_result import ToolResult
from di_mcp.tools.call import Call
from di_mcp.tools.callback import Callbacks, SyncToolCallback, ToolCallback, ToolList
from di_mcp.tools.exposure import ExposureRules, ToolDefinition, check_unique
from di_mcp.tools.handle import ProviderHandle, ToolPolicies, client_handle
from di_mcp.tools.index import Wanted
from di_mcp.tools.interceptors import ApprovalPolicy, Interceptor, Pipeline
from di_mcp.tools.local_tool import LocalTool
from di_mcp.tools.policies import (
    CallerFilter,
    MetaConverter,
    NamePrefixGenerator,
    ToolFilter,
    allow_all,
    forward_allowed,
    prefixed_name,
)
from di_mcp.tools.search.meaning import Embedder, Embeddings
from di_mcp.tools.sources import local_sources

AnyClient = MCPClient | SyncMCPClient


class ToolCallbackProvider:
    """The tools of some clients under their exposed names, usable from any task, loop or thread.

    Args:
        clients: Whose tools to offer. Their owner closes them.
        include: Globs on original or exposed names; only those tools are offered. This is on top of
            each client's own `tools` settings.
        exclude: Globs of tools not to offer. Exclusion wins.
        tool_filter: Hides tools from all callers.
        name_prefix_generator: Makes the exposed names.
        meta_converter: Chooses the context that a server gets.
        interceptors: Wrap each call, the first outermost.
        local_tools: Functions to offer after the servers' tools.
        events: Where `tool_called` is sent. By default the first client's.
        caller_filter: Hides tools from some callers.
        embedder: Lets `search` know meaning.
        approval_policy: Says which calls need a person's yes.

    Raises:
        ConfigError: A policy does not take its protocol's arguments, or a local tool cannot be offered.
        UsageError: One of `clients` is not a client.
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
        approval_policy: ApprovalPolicy | None = None,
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
                Pipeline(
                    tuple(interceptors),
                    meta_converter,
                    events or next(enabled, None) or MCPEvents(),
                    approval_policy,
                ),
                local_sources(local_tools, EVERY_SETTING),
                embeddings=Embeddings(embedder) if embedder else None,
            )
            _handle = ProviderHandle(lambda: given, lambda: policies)
        self.handle = _handle
        self._callbacks = Callbacks(_handle)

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

        Args:
            context: Adds to the `tool_context`.

        Raises:
            MCPError: The failure of a `required` client. Others' are logged and kept in `failures`.
            DuplicateToolNameError: Two tools have one name.
        """
        if search := self.handle.index().search:
            parts = await self.handle.tools(current_context(context)) if search.always else []
            return self._callbacks.for_search(search.always, parts)
        return self._callbacks.joined(await self.handle.tools(current_context(context)))

    async def get_tool_callback(
        self, client: str, original_name: str, *, context: CallContext | None = None
    ) -> ToolCallback:
        """Return one client's tool by its original name, which no prefix changes. No other server is asked.

        Args:
            client: The client's name, or `local`.
            original_name: The tool's name on its server.
            context: Adds to the `tool_context`.

        Raises:
            ToolNotFoundError: There is no such tool, or a rule hides it.
            TransportError: The server's tools could not be listed.
        """
        wanted = Wanted(original_name, client)
        return self._callbacks.of(await self.handle.find(wanted, current_context(context), Deadline(None)))

    async def stream_tool_callbacks(
        self, *, context: CallContext | None = None
    ) -> AsyncGenerator[ToolCallback, None]:
        """Yield the tools one by one, each server's as soon as it has answered.

        Args:
            context: Adds to the `tool_context`.

        Raises:
            MCPError: The failure of a `required` client.
            DuplicateToolNameError: Two tools have one name.
        """
        if self.handle.index().search:
            for callback in await self.get_tool_callbacks(context=context):
                yield callback
            return
        seen: dict[str, ToolDefinition] = {}
        async with aclosing(self.handle.stream(current_context(context))) as arrivals:
            async for listed in arrivals:
                tools = listed.usable().tools
                check_unique(tools, seen)
                for tool in tools:
                    yield self._callbacks.of(tool)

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
        resume: str | None = None,
        answers: Mapping[str, Any] | None = None,
    ) -> ToolResult:
        """Call a tool by its exposed name.

        Args:
            name: The exposed name.
            arguments: A mapping or JSON text. Blank means none.
            context: Adds to the `tool_context`.
            meta: Entries for the request's `_meta`, sent as they are.
            timeout: Seconds, in place of the client's setting.
            on_progress: Called with `(progress, total, message)`.
            approved: A person has said yes to this call, as `tools.approval` or `approval_policy` may demand.
            resume: The `state` of an `InputRequiredError`, to go on with that call.
            answers: With `resume`, an elicitation result for each key of the error's `questions`.

        Raises:
            ToolNotFoundError: There is no such tool, or a rule hides it.
            ToolArgumentsError: The arguments are malformed.
            ApprovalRequiredError: The tool needs approval, and has none.
            InputRequiredError: The server has a question, and the client's `elicitation` is `pause`.
            ToolError: The tool ran and failed.
            ToolRefusedError: An interceptor refused the call.
            ContextError: The context lacks a value that the client needs.
            AuthError: The credentials failed. It is a `LoginRequiredError` if a person has to log in.
            ConnectError: The server could not be started or reached. Nothing was sent.
            OutcomeUnknownError: No usable answer came, as in a `RequestTimeoutError`. The tool may have run.
            ServerError: The server answered with a JSON-RPC error.
            ClientClosedError: The client or its container was closed.
        """
        with Call(
            self.handle, Wanted(name, None), arguments, context, meta, timeout, approved=approved
        ) as call:
            return await call.run(on_progress, resume_from(resume, answers))

    async def search(
        self, query: str, *, limit: int = 5, context: CallContext | None = None
    ) -> list[ToolCallback]:
        """Return the tools that fit the query best, among those that this caller may see.

        Args:
            query: What the tool is to do, in words, or its name.
            limit: The most tools to return.
            context: Adds to the `tool_context`.

        Raises:
            UsageError: The query is not text, or the limit is below 1.
            MCPError: The failure of a `required` client.
        """
        return [*map(self._callbacks.of, await self.handle.search(query, limit, current_context(context)))]

    async def instructions(self, *, context: CallContext | None = None) -> dict[str, str]:
        """Return the advice of the servers that offer this caller a tool, by client name.

        Args:
            context: Adds to the `tool_context`.

        Raises:
            MCPError: The failure of a `required` client.
        """
        parts = await self.handle.tools(current_context(context))
        infos = [part.tools[0].info for part in parts if part.tools]
        return {info.name: info.instructions for info in infos if info.instructions}

    def invalidate_cache(self, client: str | None = None) -> None:
        """Send `tools_changed` for one client or for all, so that the next lookup lists again.

        Args:
            client: The client's name, or None for all.

        Raises:
            UnknownNameError: The provider has no such client.
        """
        self.handle.invalidate(client, current_context())

    def release(self, **values: Any) -> None:
        """Close the sessions and processes of the callers with these values, such as `conversation_id="c1"`.

        It stays within the tenant that the values or the `tool_context` name. Each connection closes after
        its calls, and this does not wait. A later call starts afresh.

        Args:
            **values: At least one context value.

        Raises:
            UsageError: No value was given.
            ContextError: A value is empty, or is not text, a number or a UUID.
        """
        if not values:
            raise UsageError(
                "release() needs to know whose.", fix="Give a key, such as release(user_id=...)."
            )
        self.handle.release(values, current_context())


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
    approval_policy: ApprovalPolicy | None


class SyncToolCallbackProvider:
    """The blocking twin of `ToolCallbackProvider`, with the same methods. It works inside a loop too.

    Args:
        clients: The async provider to delegate to, or the clients for a new one.
        **policies: The keyword arguments of `ToolCallbackProvider`.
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
