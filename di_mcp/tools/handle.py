"""A provider's inner workings, which stay the same object through every reload."""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

from di_mcp.auth.access import digests_of
from di_mcp.client.caller import Selection, named_callers
from di_mcp.client.entry import ClientSet, Reloadable
from di_mcp.client.handle import ClientHandle
from di_mcp.client.operations.listing import Listing
from di_mcp.client.sync import handle_of
from di_mcp.config import credential_keys
from di_mcp.config.models.sections import ResultsSettings
from di_mcp.config.models.tenants import DEFAULT_TENANT_KEY
from di_mcp.context import CallContext
from di_mcp.errors import MCPError, UnknownNameError, UsageError, before_sending, did_you_mean, list_names
from di_mcp.events import MCPEvents
from di_mcp.logs import about_caller
from di_mcp.runtime import Deadline, Runtime
from di_mcp.tools.exposure import ExposedTool, ExposedTools, ExposureRules, check_unique
from di_mcp.tools.index import Listed, OutdatedError, ToolIndex, Wanted
from di_mcp.tools.interceptors import Pipeline
from di_mcp.tools.kept_results import KeptResults
from di_mcp.tools.search.meaning import Embeddings
from di_mcp.tools.search.ranking import best_tools
from di_mcp.tools.sources import ServerSource, ToolSource
from di_mcp.tools.tenants import TenantDirectory


@dataclass(frozen=True, eq=False)
class ToolPolicies:
    """All that a provider is made from, except the operator's clients."""

    rules: ExposureRules
    pipeline: Pipeline
    local: Sequence[ToolSource]
    tenants: TenantDirectory | None = None
    pinned: Mapping[str, Listing | None] = field(default_factory=dict)
    embeddings: Embeddings | None = None
    results: ResultsSettings = field(default_factory=ResultsSettings)
    kept: KeptResults | None = None
    tenant_key: str = DEFAULT_TENANT_KEY


class OtherWorkers(Protocol):
    """Tells the other processes of the service, without waiting."""

    def tell_of_invalidation(self, clients: list[str]) -> None: ...

    def tell_of_selection(self, selection: Selection) -> None: ...

    def tell_of_tenant(self, tenant: object) -> None: ...


class ProviderHandle:
    """Looks a provider's tools up in its index, which it builds again after a reload of any of its clients.

    Args:
        owner: Has the deployment that `clients` and `policies` read, in a container.
        runtime: The container's, whose shutdown also ends the local tools.
    """

    def __init__(
        self,
        clients: Callable[[], Iterable[object]],
        policies: Callable[[], ToolPolicies],
        owner: Reloadable | None = None,
        runtime: Runtime | None = None,
        workers: OtherWorkers | None = None,
    ) -> None:
        self._clients = clients
        self._policies = policies
        self._owner = owner
        self._runtime = runtime
        self._workers = workers
        self._built: tuple[ToolIndex, list[tuple[Reloadable, ClientSet]]] | None = None

    def index(self, *, must_be_open: bool = True) -> ToolIndex:
        if must_be_open and self._runtime is not None:
            self._runtime.ensure_open()
        if self._built is None:
            self._built = self._build()
        index, built_from = self._built
        for owner, deployment in built_from:
            if owner.current is not deployment:
                self._built = self._build()
                return self.index(must_be_open=False)  # Another reload may have come in between.
        return index

    @property
    def events(self) -> set[MCPEvents]:
        """The provider's signals, and those of any client that has others."""
        servers = _servers(self.index(must_be_open=False).own.all)
        return {self._policies().pipeline.events, *(each.client.events for each in servers)}

    @property
    def policies(self) -> ToolPolicies:
        return self._policies()

    @property
    def tenant_key(self) -> str:
        """The context key that names a call's tenant."""
        return self.index(must_be_open=False).tenant_key

    @property
    def pipeline(self) -> Pipeline:
        return self._policies().pipeline

    async def tools(self, context: CallContext, deadline: Deadline | None = None) -> list[ExposedTools]:
        """Return each source's tools that this caller may use."""
        while True:
            try:
                return await self.index().tools(context, deadline)
            except OutdatedError:
                continue

    async def find(
        self, wanted: Wanted, context: CallContext, deadline: Deadline, *, live: bool = False
    ) -> ExposedTool:
        """Return the tool for a call, as the provider has it now."""
        while True:
            try:
                return await self.index().find(wanted, context, deadline, live=live)
            except OutdatedError:
                continue
            except MCPError as error:
                if (explained := before_sending(error)) is error:
                    raise
                raise explained from None

    async def stream(
        self, context: CallContext, *, live: bool = False, only: str | None = None
    ) -> AsyncGenerator[Listed, None]:
        """Yield each source's tools for this caller as they arrive, and once, despite any reload."""
        done: set[tuple[str, type]] = set()
        while True:
            index = self.index()
            with suppress(OutdatedError):
                sources = [each for each in await index.sources(context) if only in (None, each.name)]
                async with aclosing(index.discover(sources, context, live=live)) as arrivals:
                    async for listed in arrivals:
                        if (key := (listed.source.name, type(listed.source))) not in done:
                            done.add(key)
                            yield index.for_caller(listed, context)
                return

    async def search(
        self, query: str, limit: int, context: CallContext, deadline: Deadline | None = None
    ) -> list[ExposedTool]:
        tools = [tool for each in await self.tools(context, deadline) for tool in each.tools]
        check_unique(tools)
        with about_caller(context, self.tenant_key):
            return await best_tools(query, tools, limit, self._policies().embeddings)

    def invalidate(self, client: str | None, context: CallContext) -> None:
        index = self.index(must_be_open=False)
        servers = _servers([*index.own.all, *index.last_of_tenant(context).sources.all])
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
            self._workers.tell_of_invalidation([each.name for each in chosen if not each.belongs_to_tenant])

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

    def _build(self) -> tuple[ToolIndex, list[tuple[Reloadable, ClientSet]]]:
        # Each deployment is noted before it is read, so that `index` finds one that was replaced meanwhile.
        deployments = {self._owner: self._owner.current} if self._owner else {}
        policies, clients = self._policies(), [client_handle(client) for client in self._clients()]
        deployments = {each.owner: each.owner.current for each in clients if each.owner} | deployments
        servers = [ServerSource(client, policies.pinned.get(client.name)) for client in clients]
        header_keys = frozenset[str]().union(
            *(deployment.header_keys for deployment in deployments.values()),
            *(credential_keys(server.settings) for server in servers),
        )
        rules = replace(policies.rules, header_keys=header_keys)
        chosen = rules.toolset.clients if rules.toolset else None
        sources = [*(server for server in servers if server.settings.enabled), *policies.local]
        sources = [source for source in sources if chosen is None or source.name in chosen]
        tenant_key = next((each.pool.spec.tenant_key for each in _servers(sources)), policies.tenant_key)
        index = ToolIndex(
            sources, rules, policies.tenants if chosen is None else None, tenant_key, self._runtime
        )
        return index, list(deployments.items())


def client_handle(client: object) -> ClientHandle:
    if (handle := handle_of(client)) is None:
        raise UsageError(
            f"A provider needs clients, and got {type(client).__name__}.",
            fix="Give it an MCPClient. In a test, FakeServer(...).client(name) makes one.",
        )
    return handle


def _servers(sources: Iterable[ToolSource]) -> list[ServerSource]:
    return [source for source in sources if isinstance(source, ServerSource)]
