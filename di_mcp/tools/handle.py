"""Keeps a provider's index in step with reloads."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from di_mcp.auth.access import digests_of
from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.caller import Selection, named_callers
from di_mcp.client.entry import ClientSet, Reference
from di_mcp.client.handle import ClientHandle
from di_mcp.client.operations.tools import Listing
from di_mcp.client.sync import handle_of
from di_mcp.config import credential_keys
from di_mcp.config.models.sections import SearchSettings
from di_mcp.context import CallContext, current_context
from di_mcp.errors import UnknownNameError, UsageError, did_you_mean, list_names
from di_mcp.events import MCPEvents
from di_mcp.globs import matcher
from di_mcp.runtime import Runtime
from di_mcp.tools.call_lookup import CallLookup
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.discovery import Discovery, Found
from di_mcp.tools.exposed_tool import ExposedTool
from di_mcp.tools.exposure import ExposureRules
from di_mcp.tools.index import ToolIndex
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.search.meaning import Embeddings
from di_mcp.tools.search.meta_tools import CALL, SEARCH, MetaTools, inner_call
from di_mcp.tools.search.ranking import Ranking
from di_mcp.tools.sources.base import ToolSource
from di_mcp.tools.sources.server import ServerSource
from di_mcp.tools.tenants.directory import TenantDirectory
from di_mcp.tools.tool_list import ToolList

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ToolPolicies:
    """All that a provider is made from, except the operator's clients."""

    rules: ExposureRules
    pipeline: Pipeline
    local: Sequence[ToolSource]
    tenants: TenantDirectory | None = None
    pinned: Mapping[str, Listing | None] = field(default_factory=dict)
    embeddings: Embeddings | None = None


class OtherWorkers(Protocol):
    """Tells the other processes of the service, without waiting."""

    def tell_of_invalidation(self, clients: list[str]) -> None: ...

    def tell_of_selection(self, selection: Selection) -> None: ...

    def tell_of_tenant(self, tenant: object) -> None: ...


class _OutdatedError(Exception):
    """The lookup met a pool that has been retired, and starts again."""


class ProviderHandle:
    """Builds its index again when its own deployment, or that of any client, has been replaced.

    Args:
        reference: Has the deployment that `clients` and `policies` read, in a container.
        runtime: The container's, whose shutdown also ends the local tools.
    """

    def __init__(
        self,
        clients: Callable[[], Iterable[object]],
        policies: Callable[[], ToolPolicies],
        reference: Reference | None = None,
        runtime: Runtime | None = None,
        workers: OtherWorkers | None = None,
    ) -> None:
        self._clients = clients
        self._policies = policies
        self._reference = reference
        self._runtime = runtime
        self._workers = workers
        self._built: tuple[ToolIndex, list[tuple[Reference, ClientSet]]] | None = None

    def index(self, *, must_be_open: bool = True) -> ToolIndex:
        if must_be_open and self._runtime is not None:
            self._runtime.ensure_open()
        if self._built is None:
            self._built = self._build()
        index, built_from = self._built
        for reference, deployment in built_from:
            if reference.current is not deployment:
                self._built = self._build()
                return self.index(must_be_open=False)  # Another reload may have come in between.
        return index

    @property
    def events(self) -> set[MCPEvents]:
        """The provider's signals, and those of any client that has others."""
        servers = _servers(self.index(must_be_open=False).own.all)
        return {self._policies().pipeline.events, *(each.client.events for each in servers)}

    @cached_property
    def meta_tools(self) -> MetaTools:
        return MetaTools(self._search_for_model, self.find)

    async def tools(self, context: CallContext) -> ToolList:
        """Return all that this caller may use."""
        tools = self.index().cached_tools(context)
        return await self._on_current_index(lambda index: index.tools(context)) if tools is None else tools

    async def offered_by_search(self, always: tuple[str, ...], context: CallContext) -> ToolList:
        ours = self.meta_tools.callbacks
        others = await self.tools(context) if always else ()
        return ToolList(
            [
                *ours.values(),
                *(each for each in others if matcher(always)(each.name) and each.name not in ours),
            ]
        )

    async def search(self, query: str, limit: int, context: CallContext) -> list[ToolCallback]:
        return await self.index().ranking.best(query, await self.tools(context), limit)

    async def resolve(
        self, name: str, arguments: Arguments, context: CallContext | None, timeout: float | None = None
    ) -> tuple[ToolCallback, dict[str, Any]]:
        """Return the tool that a call would really run, with the caller's arguments for it."""
        if self.index().search and name == SEARCH:
            callback = self.meta_tools.callbacks[name]
        else:
            name, arguments = (
                inner_call(arguments) if self.index().search and name == CALL else (name, arguments)
            )
            callback = (await self.find(name, current_context(context), timeout)).callback
        return callback, parse_arguments(arguments, callback.name, callback.client_name)

    async def find(
        self, name: str, context: CallContext, timeout: float | None = None, client: str | None = None
    ) -> ExposedTool:
        """Return the tool for a call with that timeout: by its exposed name, or a `client`'s by its own."""
        index = self.index()
        if tool := index.cached_tool(name, client, context):
            return tool
        lookup = CallLookup(partial(index.candidates, name, client, context), context, timeout)
        ask = partial(self._ask_for, name, client, context)
        if tool := index.at_hand(name, client, context):
            return await lookup.wait_briefly(ask, tool, tool.source)
        return await lookup.wait(name, ask)

    async def discover(self, context: CallContext) -> AsyncGenerator[Found, None]:
        """Yield each source's tools as they arrive, once, also if a reload comes in between."""
        done: set[tuple[str, type]] = set()
        while True:
            index = self.index()
            with suppress(_OutdatedError):
                async with aclosing(index.discover(await index.sources(context), context)) as arrivals:
                    async for found in arrivals:
                        if (found.source.name, type(found.source)) not in done:
                            done.add((found.source.name, type(found.source)))
                            yield found
                return

    def invalidate(self, client: str | None, context: CallContext) -> None:
        index = self.index(must_be_open=False)
        servers = _servers(
            [*index.own.all, *(index.tenants.last(context).sources.all if index.tenants else ())]
        )
        chosen = [each for each in servers if client in (None, each.name)]
        if client is not None and not chosen:
            names = [each.name for each in servers]
            raise UnknownNameError(
                f"This provider has no client {client!r}.{did_you_mean(client, names)} "
                f"It has: {list_names(names)}."
            )
        for each in chosen:
            each.invalidate()
        if self._workers is not None:
            self._workers.tell_of_invalidation([each.name for each in chosen if not each.is_tenants])

    def release(self, values: CallContext, context: CallContext) -> None:
        """Close these callers' connections to the provider's clients, in every worker."""
        index = self.index(must_be_open=False)
        servers = _servers(index.own.all)
        names = None if index.tenants else [each.name for each in servers]
        tenant_keys = {each.pool.spec.tenant_key for each in servers}
        for tenant_key in [index.tenants.key] if index.tenants else tenant_keys:
            self.apply(Selection(digests_of(named_callers(values, context, tenant_key)), names))

    def apply(self, selection: Selection) -> None:
        """Do what the selection says, in every worker. This does not wait."""
        index = self.index(must_be_open=False)
        if self._workers is not None:  # First, since it starts the I/O loop if need be.
            self._workers.tell_of_selection(selection)
        for each in _servers(index.own.all):
            each.client.runtime.call_if_running(partial(each.pool.apply, selection))
        if self._runtime is not None and index.tenants is not None:
            self._runtime.call_if_running(partial(index.tenants.apply, selection))

    async def _on_current_index(self, lookup: Callable[[ToolIndex], Awaitable[T]]) -> T:
        while True:
            with suppress(_OutdatedError):
                return await lookup(self.index())

    def _ask_for(self, name: str, client: str | None, context: CallContext) -> Awaitable[ExposedTool]:
        if client is None:
            return self._on_current_index(lambda index: index.find(name, context))
        return self._on_current_index(lambda index: index.find_original(name, client, context))

    async def _search_for_model(
        self, query: str, context: CallContext, timeout: float | None
    ) -> list[ToolCallback]:
        index = self.index()
        search = partial(self.search, query, (index.search or SearchSettings()).limit, context)
        if timeout is None:  # One server's failure must not be the search's.
            return await search()
        return await CallLookup(lambda: index.own.all, context, timeout).wait(SEARCH, search)

    def _build(self) -> tuple[ToolIndex, list[tuple[Reference, ClientSet]]]:
        # Each deployment is noted before it is read, so that `index` finds one that was replaced meanwhile.
        deployments = {self._reference: self._reference.current} if self._reference else {}
        policies, clients = self._policies(), [client_handle(client) for client in self._clients()]
        deployments = {
            each.reference: each.reference.current for each in clients if each.reference
        } | deployments
        servers = [ServerSource(client, policies.pinned.get(client.name)) for client in clients]
        header_keys = frozenset[str]().union(
            *(deployment.header_keys for deployment in deployments.values()),
            *(credential_keys(server.settings) for server in servers),
        )
        rules = replace(policies.rules, header_keys=header_keys)
        chosen = rules.toolset.clients if rules.toolset else None
        sources: list[ToolSource] = [
            *(server for server in servers if server.settings.enabled),
            *policies.local,
        ]
        index = ToolIndex(
            [source for source in sources if chosen is None or source.name in chosen],
            rules,
            Discovery(rules, policies.pipeline, self.find, self._restart_if_outdated),
            policies.tenants if chosen is None else None,
            Ranking(policies.embeddings),
        )
        return index, list(deployments.items())

    def _restart_if_outdated(self, source: ToolSource) -> None:
        self.index()  # It raises after a shutdown.
        if source.is_outdated:
            raise _OutdatedError


def client_handle(client: object) -> ClientHandle:
    if (handle := handle_of(client)) is None:
        raise UsageError(
            f"A provider needs clients, and got {type(client).__name__}.",
            fix="Give it an MCPClient. In a test, FakeServer(...).client(name) makes one.",
        )
    return handle


def _servers(sources: Iterable[ToolSource]) -> list[ServerSource]:
    return [source for source in sources if isinstance(source, ServerSource)]
