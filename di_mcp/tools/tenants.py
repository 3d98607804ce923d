"""Tenants' own clients: asked of the application, built like the operator's, and kept for a while."""

import asyncio
import itertools
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from di_mcp.client.caller import Selection, Tenant, context_text
from di_mcp.client.entry import ClientEntry, ClientSet, EntryFactory, retire_left_over
from di_mcp.client.handle import ClientHandle
from di_mcp.client.limits import Capacity
from di_mcp.client.spec import Shared
from di_mcp.config import ClientSettings, TenantClientSettings, TenantsSettings
from di_mcp.config.tenant_client import read_definition, tenant_client_settings
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import ConfigError, MCPError
from di_mcp.events import MCPEvents
from di_mcp.logs import Subject, about
from di_mcp.redaction import SecretScope
from di_mcp.runtime import (
    Backoff,
    LoopLocal,
    Runtime,
    SingleFlight,
    TaskSet,
    call_user_off_loop,
    call_user_repeatably,
)
from di_mcp.runtime.budget import Budget
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.pacing import Steps
from di_mcp.tools.policies import NamePrefixGenerator, prefixed_name
from di_mcp.tools.sources import ServerSource, SourceGroup

logger = logging.getLogger("di_mcp.tools")

MAX_TENANTS = 3_000
LOOKUP_TIMEOUT = 10.0
# After a failure, a caller who has an older answer waits only this long for the next attempt.
_RETRY_WAIT = 1.0
# The key in `failures` when the application could not give the tenant's clients.
LOOKUP_FAILURE = "tenant_clients"

TenantLookup = Callable[[Any], Any]
_Answer = Mapping[str, TenantClientSettings | MCPError]


@dataclass(frozen=True, eq=False)
class Tenancy:
    """What one deployment makes tenants' clients from.

    Attributes:
        reserved: The names of the operator's clients.
    """

    lookup: TenantLookup
    factory: EntryFactory
    generator: NamePrefixGenerator
    reserved: frozenset[str]


@dataclass(frozen=True, eq=False)
class TenantClients:
    """One tenant's clients at one moment, why others are missing, and which are switched off."""

    sources: SourceGroup
    failures: Mapping[str, MCPError]
    disabled: Sequence[str] = ()


NO_CLIENTS = TenantClients(SourceGroup((), prefixed_name, names_kept=0), {})


class CachedTenant:
    """One tenant's clients, rebuilt when `tenant_clients` returns something new."""

    def __init__(
        self, tenant: Tenant, settings: TenantsSettings, capacity: LoopLocal[Capacity], tasks: TaskSet
    ) -> None:
        self.current = ClientSet({}, frozenset())
        self.clients = NO_CLIENTS
        self.changes = 0
        self._tenant = tenant
        self._settings = settings
        share = partial(Capacity, "one tenant's half of `tenants.max_connections`", strict=True)
        self._capacities = [LoopLocal(partial(share, math.ceil(settings.max_connections / 2))), capacity]
        self._budget = LoopLocal(partial(Budget, settings.max_memory))
        self._asking: SingleFlight[None] = SingleFlight(
            LOOKUP_FAILURE, "the tenant's clients were looked up", tasks
        )
        self._backoff = Backoff()
        self._answer: _Answer | None = None
        self._joined: Mapping[str, ClientSettings | MCPError | None] = {}
        self._built_with: Tenancy | None = None
        self._answered_at_change = -1
        self._expires = 0.0

    def is_fresh(self, tenancy: Tenancy) -> bool:
        is_current = self._built_with is tenancy and self._answered_at_change == self.changes
        return is_current and time.monotonic() < self._expires

    async def refresh(self, tenancy: Tenancy) -> None:
        """On the I/O loop. The application is asked once for all who wait."""
        wanted, has_failed = self.changes, LOOKUP_FAILURE in self.clients.failures
        if self._answer is not None and self._built_with is not tenancy:
            self._build(tenancy)
        if self.is_fresh(tenancy):
            return None
        if has_failed and self._answer is not None:
            self._asking.start(partial(self._ask, tenancy))
            return await self._asking.wait(_RETRY_WAIT)
        # A lookup that was under way may have begun before the change that this caller knows of.
        for _ in range(2):
            self._asking.start(partial(self._ask, tenancy))
            await self._asking.result()
            if self._answered_at_change >= wanted:
                break
        return None

    async def _ask(self, tenancy: Tenancy) -> None:
        change, tenant, deadline = self.changes, self._tenant, asyncio.timeout(LOOKUP_TIMEOUT)
        try:
            with AmbientContext({tenant.key: tenant.value}):  # The answer serves all the tenant's users.
                async with deadline:
                    answer = await call_user_repeatably(
                        _read_answer, tenancy.lookup, tenant.value, self._settings.max_clients
                    )
        except Exception as error:
            cause = (
                f"gave no answer within {LOOKUP_TIMEOUT:g} s"
                if deadline.expired()
                else f"failed with {type(error).__name__}"  # Its text is not for the tenant to read.
            )
            failure = ConfigError(
                f"tenant_clients {cause}. Its last answer for this tenant stays, if there was one.",
                fix="See the log.",
            )
            with about(Subject(None, tenant.value)):
                logger.warning("%s", failure.reason, exc_info=not deadline.expired())
            self.clients = replace(self.clients, failures={**self.clients.failures, LOOKUP_FAILURE: failure})
            lifetime = self._backoff.fail()
            self._built_with = self._built_with or tenancy
        else:
            if answer != self._answer or LOOKUP_FAILURE in self.clients.failures:
                self._joined, self._answer = await self._with_defaults(answer), answer
                self._build(tenancy)
            self._backoff.reset()
            lifetime = self._settings.cache_ttl
        self._answered_at_change, self._expires = change, time.monotonic() + lifetime

    def unsaved_source(self, name: str, own: TenantClientSettings, tenancy: Tenancy) -> ServerSource:
        """Return a client under this tenant's rules and bounds, with state and signals of its own."""
        if name not in (self._answer or {}) and len(self._answer or {}) >= self._settings.max_clients:
            raise _too_many(name, self._settings.max_clients)
        if name in tenancy.reserved:
            raise _taken(name)
        runtime, events = tenancy.factory.runtime, MCPEvents()
        factory = replace(self._factory(tenancy), owner=None, events=events, shared=Shared(runtime))
        entry = factory.build(name, self._settings_of(name, own))
        return ServerSource(ClientHandle(entry, runtime, events, None))

    async def _with_defaults(self, answer: _Answer) -> dict[str, ClientSettings | MCPError | None]:
        """Join each definition with the operator's settings. One that is switched off gives None."""
        joined, steps = dict[str, ClientSettings | MCPError | None](), Steps()
        for name, own in answer.items():
            await steps.next()
            try:
                if isinstance(own, MCPError):
                    raise own.copy()
                joined[name] = self._settings_of(name, own) if own.enabled else None
            except MCPError as error:
                joined[name] = error.copy()
        return joined

    def _build(self, tenancy: Tenancy) -> None:
        factory, old = self._factory(tenancy), self.current
        entries, failures = dict[str, ClientEntry](), dict[str, MCPError]()
        for name, settings in self._joined.items():
            if name in tenancy.reserved:  # Under the bare name, it would be taken for the operator's client.
                failures[f"{name} (the tenant's)"] = (
                    settings if isinstance(settings, MCPError) else _taken(name)
                )
            elif isinstance(settings, MCPError):
                failures[name] = settings
            elif settings is not None:
                entries[name] = factory.build(name, settings, old.entries.get(name))
        disabled = [
            name for name, own in self._joined.items() if own is None and name not in tenancy.reserved
        ]
        self.current, self._built_with = ClientSet(entries, frozenset()), tenancy
        handles = (ClientHandle(entry, factory.runtime, factory.events, self) for entry in entries.values())
        sources = SourceGroup(list(map(ServerSource, handles)), tenancy.generator, names_kept=256)
        self.clients = TenantClients(sources, failures, disabled)
        retire_left_over(old, self.current)

    def _factory(self, tenancy: Tenancy) -> EntryFactory:
        return replace(
            tenancy.factory, owner=self, tenant=self._tenant, of_tenants=self._capacities, budget=self._budget
        )

    def _settings_of(self, name: str, own: TenantClientSettings) -> ClientSettings:
        with SecretScope().entered():  # Only its own pool is to mask its secrets.
            return tenant_client_settings(name, own, self._settings)


async def _read_answer(lookup: TenantLookup, tenant: object, max_clients: int) -> _Answer:
    given = await call_user_off_loop(lookup, tenant)
    if not isinstance(given, Mapping | None):
        raise TypeError(f"it gave a {type(given).__name__}, not a mapping of names to clients")
    answer: dict[str, TenantClientSettings | MCPError] = {}
    for count, (name, own) in enumerate(itertools.islice((given or {}).items(), max_clients + 1)):
        try:
            definition = read_definition(name, own)
            if count == max_clients:
                raise _too_many(name, max_clients)
            answer[name] = definition
        except ConfigError as error:
            answer[str(error.client)] = error.copy()
    return answer


def _taken(name: str) -> ConfigError:
    reason = "a tenant's client cannot have this name, which is taken."
    return ConfigError(reason, client=name, fix="Give it another.")


def _too_many(name: str, max_clients: int) -> ConfigError:
    return ConfigError(
        f"a tenant may have {max_clients} clients, so this one and any after it are left out.",
        client=name,
        fix="Remove some, or raise `tenants.max_clients`.",
    )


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
