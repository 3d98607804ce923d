"""The tenants that were used lately."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from di_mcp.client.caller import Selection, Tenant, context_text
from di_mcp.client.entry import ClientEntry
from di_mcp.client.sessions.capacity import Capacity
from di_mcp.config import TenantClientSettings, TenantsSettings
from di_mcp.context import CallContext
from di_mcp.events import MCPEvents
from di_mcp.runtime import LoopLocal, Runtime, TaskSet
from di_mcp.runtime.fork import after_fork
from di_mcp.tools.sources import ServerSource
from di_mcp.tools.tenants.clients import NO_CLIENTS, CachedTenant, Tenancy, TenantClients

MAX_TENANTS = 3_000


class TenantDirectory:
    """Outlives a reload that leaves `tenants` as it is.

    Args:
        tenancy: Gives the one in force.
    """

    _by_text: OrderedDict[str, CachedTenant]

    def __init__(
        self, settings: TenantsSettings, tenancy: Callable[[], Tenancy], runtime: Runtime, events: MCPEvents
    ) -> None:
        self.settings = settings
        self.key = settings.key
        self._tenancy = tenancy
        self._runtime = runtime
        self._capacity = LoopLocal(
            partial(Capacity, "`tenants.max_connections`", settings.max_connections, strict=True)
        )
        self._reset()
        after_fork(self._reset)
        events.tenant_changed.connect(self._on_change)

    def fresh(self, context: CallContext) -> TenantClients | None:
        """Return the clients of the context's tenant, unless the application has to be asked."""
        text = self._text_in(context)
        if text is None:
            return NO_CLIENTS
        try:
            self._by_text.move_to_end(text)
            cached = self._by_text[text]
        except KeyError:
            return None
        return cached.clients if cached.is_fresh(self._tenancy()) else None

    def last(self, context: CallContext) -> TenantClients:
        cached = self._by_text.get(self._text_in(context) or "")
        return cached.clients if cached else NO_CLIENTS

    def entry_of(self, tenant: str, client: str) -> ClientEntry | None:
        """Return one of a tenant's clients as it was last known, without asking the application."""
        cached = self._by_text.get(tenant)
        return cached.current.entries.get(client) if cached else None

    async def load(self, context: CallContext) -> TenantClients:
        return (
            self.fresh(context) or (await self._runtime.run_on_loop(self._loaded, context[self.key])).clients
        )

    async def unsaved_source(self, name: str, own: TenantClientSettings, tenant: object) -> ServerSource:
        """On the I/O loop, return a client that the tenant might have. The caller closes its pool."""
        return (await self._loaded(tenant)).unsaved_source(name, own, self._tenancy())

    def apply(self, selection: Selection) -> None:
        """On the I/O loop, like `retire`."""
        for cached in list(self._by_text.values()):
            for entry in cached.current.entries.values():
                entry.pool.apply(selection)

    def retire(self) -> None:
        while self._by_text:
            self._forget_oldest()

    async def _loaded(self, value: object) -> CachedTenant:
        text = context_text(self.key, value)
        if (cached := self._by_text.get(text)) is None:
            tenant = Tenant(self.key, text, value, self.settings.allow)
            cached = self._by_text[text] = CachedTenant(tenant, self.settings, self._capacity, self._tasks)
            if len(self._by_text) > max(MAX_TENANTS, self.settings.max_connections):
                self._forget_oldest()
        await cached.refresh(self._tenancy())
        return cached

    def _forget_oldest(self) -> None:
        for entry in self._by_text.popitem(last=False)[1].current.entries.values():
            entry.pool.retire()

    def _text_in(self, context: CallContext) -> str | None:
        value = context.get(self.key)
        if type(value) is str or value is None:
            return value or None
        return context_text(self.key, value)

    def _on_change(self, tenant: object, **_: object) -> None:
        changed = (
            list(self._by_text.values())
            if tenant is None
            else [self._by_text.get(context_text(self.key, tenant))]
        )
        for cached in filter(None, changed):
            cached.changes += 1

    def _reset(self) -> None:
        self._by_text, self._tasks = OrderedDict(), TaskSet()
