"""A client as one version of the settings has it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol
from weakref import ref

from di_mcp.auth.access import TokenStorage
from di_mcp.client.caller import Tenant
from di_mcp.client.connection.pool import ConnectionPool
from di_mcp.client.handlers import Handlers, capabilities_of
from di_mcp.client.limits import Capacity, ClientLimits
from di_mcp.client.sessions.transports import real_transports
from di_mcp.client.spec import (
    ClientOptions,
    ConnectionSpec,
    EnvFile,
    HTTPClientFactory,
    NewTransportFactory,
    Shared,
    default_http_client,
)
from di_mcp.config import ClientSettings, oauth_of
from di_mcp.config.models.tenants import DEFAULT_TENANT_KEY
from di_mcp.events import MCPEvents
from di_mcp.runtime import LoopLocal, Runtime
from di_mcp.runtime.budget import Budget
from di_mcp.version import __version__

_READ_AT_EACH_USE = {
    "tools",
    "meta",
    "required",
    "timeout",
    "startup_timeout",
    "telemetry",
    "lazy",
    "elicitation_timeout",
}
_SERVER_KEYS = [key for key in ClientSettings.model_fields if key not in _READ_AT_EACH_USE]


@dataclass(eq=False, slots=True)
class ClientHistory:
    """What a client keeps from one entry to the next, until a reload removes it.

    Attributes:
        pools: Those that have connections: the current one, and retired ones whose calls go on.
        closed_in: The runtime's generation in which it was closed. The next `init_resources()` opens it.
    """

    pools: Sequence[ConnectionPool] = ()
    closed_in: int = 0
    started_in: int = 0

    def close_pools(self) -> None:
        for pool in self.pools:
            pool.close_now()


@dataclass(frozen=True, eq=False, slots=True)
class ClientEntry:
    name: str
    options: ClientOptions
    pool: ConnectionPool
    history: ClientHistory


@dataclass(frozen=True, eq=False)
class ClientSet:
    """The enabled clients at one moment.

    Attributes:
        header_keys: The context keys that some client's headers or variables use, a disabled one's too.
    """

    entries: Mapping[str, ClientEntry]
    header_keys: frozenset[str]


class Reloadable(Protocol):
    """Has the clients that are in force: a container's reloader, or one tenant. A change replaces them."""

    @property
    def current(self) -> ClientSet: ...


@dataclass(frozen=True, kw_only=True)
class EntryFactory:
    """Holds what clients share. Building an entry starts nothing and changes nothing.

    Attributes:
        owner: None for a client that no reload can change.
        transport_factories: By tenant and client, in place of the real one.
    """

    runtime: Runtime
    events: MCPEvents
    shared: Shared
    owner: Reloadable | None = None
    handlers: Handlers = field(default_factory=Handlers)
    client_info: Mapping[str, str] = field(default_factory=lambda: {"name": "di-mcp", "version": __version__})
    http_client_factory: HTTPClientFactory = default_http_client
    http_client_origin: object = None
    token_storage: TokenStorage = field(default_factory=TokenStorage)
    shutdown_grace: float = 0.0
    transport_factories: Mapping[tuple[str | None, str], NewTransportFactory] = field(default_factory=dict)
    tenant: Tenant | None = None
    of_tenants: Sequence[LoopLocal[Capacity]] = ()
    budget: LoopLocal[Budget] | None = None
    tenant_key: str = DEFAULT_TENANT_KEY

    def build(self, name: str, settings: ClientSettings, previous: ClientEntry | None = None) -> ClientEntry:
        """Return an entry that has the pool of `previous`, if its connections can stay."""
        options = ClientOptions(settings, self.handlers, self.shutdown_grace)
        spec = ConnectionSpec(
            name=name,
            settings=settings,
            options=partial(_latest_options, ref(self.owner) if self.owner else None, name, options),
            server_keys=tuple(getattr(settings, key) for key in _SERVER_KEYS),
            env_file=EnvFile(settings),
            client_info=self.client_info,
            capabilities=capabilities_of(self.handlers),
            http_client_factory=self.http_client_factory,
            http_client_origin=self.http_client_origin if settings.url else None,
            token_storage=self.token_storage if oauth_of(settings) else TokenStorage(),
            tenant=self.tenant,
            tenant_key=self.tenant_key,
            shared=self.shared,
            budget=self.budget or LoopLocal(Budget),
            transport_factory=self.transport_factories.get(
                (self.tenant and self.tenant.text, name), real_transports
            ),
        )
        history, old = (previous.history, previous.pool) if previous else (ClientHistory(), None)
        if old is not None and old.spec == spec and not old.spec.env_file.has_changed():
            return ClientEntry(name, options, old, history)
        keeps_limits = old is not None and old.limits.sizes == ClientLimits.sizes_in(settings)
        pool = ConnectionPool(
            spec,
            limits=old.limits if old and keeps_limits else ClientLimits(name, settings),
            of_tenants=self.of_tenants,
            runtime=self.runtime,
            events=self.events,
        )
        return ClientEntry(name, options, pool, history)


def retire_left_over(old: ClientSet, new: ClientSet) -> None:
    """On the I/O loop, after the swap."""
    kept = {entry.pool for entry in new.entries.values()}
    for entry in old.entries.values():
        if entry.pool not in kept:
            entry.pool.retire()


def _latest_options(weak_owner: ref[Reloadable] | None, name: str, first: ClientOptions) -> ClientOptions:
    """The I/O loop must not hold the owner, whose policies may lead to the container and so keep it open."""
    owner = weak_owner() if weak_owner else None
    entry = owner.current.entries.get(name) if owner else None
    return entry.options if entry else first
