"""The objects that get injected. Each reads the current deployment, and so follows a reload."""

import weakref
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, ValuesView
from typing import Any, TypeVar

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.client.handle import ClientHandle
from di_mcp.connections import Connections
from di_mcp.container.lifetime import Lifetime
from di_mcp.container.reloader import Reloader
from di_mcp.errors import UnknownNameError, did_you_mean, list_names
from di_mcp.events import MCPEvents
from di_mcp.logins import Logins
from di_mcp.runtime.io import Work
from di_mcp.tools.handle import OtherWorkers, ProviderHandle, ToolPolicies
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider

T = TypeVar("T")
Clients = Mapping[str, MCPClient]
Toolsets = Mapping[str, ToolCallbackProvider]


class Registry(Mapping[str, T]):
    """A read-only mapping that follows reloads, and explains an unknown name.

    Args:
        sources: Gives what there is now, by name.
        create: Makes the item for one of them, when it is first asked for.
        declared: Gives the disabled names too.
    """

    def __init__(
        self,
        kind: str,
        sources: Callable[[], Mapping[str, Any]],
        create: Callable[[str, Any], T],
        declared: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._kind = kind
        self._sources = sources
        self._create = create
        self._declared = declared
        self._items: dict[str, T] = {}

    def __getitem__(self, name: str) -> T:
        sources = self._current()
        if name not in sources:
            raise self._unknown(name, sources)
        return self._item(name, sources[name])

    def __contains__(self, name: object) -> bool:
        return name in self._sources()

    def __iter__(self) -> Iterator[str]:
        return iter(self._current())

    def __len__(self) -> int:
        return len(self._sources())

    def __repr__(self) -> str:
        return f"<{self._kind}s: {list_names(self)}>"

    def values(self) -> ValuesView[T]:
        return self._now().values()

    def items(self) -> ItemsView[str, T]:
        return self._now().items()

    def _now(self) -> dict[str, T]:
        """All the items of one moment, so that a reload cannot trip a loop over them."""
        return {name: self._item(name, source) for name, source in self._current().items()}

    def _item(self, name: str, source: Any) -> T:
        if (item := self._items.get(name)) is None:
            item = self._items.setdefault(name, self._create(name, source))
        return item

    def _current(self) -> Mapping[str, Any]:
        sources = self._sources()
        if len(self._items) > len(sources):
            for name in self._items.copy().keys() - sources.keys():
                self._items.pop(name, None)
        return sources

    def _unknown(self, name: str, names: Collection[str]) -> UnknownNameError:
        known = f"The {self._kind}s are: {list_names(names)}."
        if name in self._declared():
            return UnknownNameError(f"it is disabled. {known}", client=name, fix="Set `enabled: true`.")
        return UnknownNameError(f"There is no {self._kind} {name!r}.{did_you_mean(str(name), names)} {known}")


class Handles:
    """Makes one container's injected objects. Its background services start with the loop, and not here.

    Attributes:
        workers: The service's other processes, if there is a `redis_url`.
    """

    def __init__(self, reloader: Reloader, lifetime: Lifetime, events: MCPEvents) -> None:
        self.workers: OtherWorkers | None = None
        self._reloader = reloader
        self._runtime = lifetime.runtime
        self._lease = lifetime.lease
        self._events = events
        # The I/O loop holds the services, and the policies may lead from the reloader to the container.
        weak_reloader, settings = weakref.proxy(reloader), reloader.current.settings
        services: list[Work] = []
        if settings.watch:
            from di_mcp.container.watcher import Watcher

            services.append(Watcher(weak_reloader).run)
        if settings.redis_url:
            from di_mcp.container.bus import Relay

            self.workers = relay = Relay(settings.redis_url.get_secret_value(), weak_reloader, self._runtime)
            services.append(relay.listen)
        self._runtime.set_services(services)

    def clients(self) -> Clients:
        def create(name: str, entry: Any) -> MCPClient:
            handle = ClientHandle(entry, self._runtime, self._events, self._reloader, self._lease)
            return MCPClient(_handle=handle)

        return Registry("client", lambda: self._reloader.current.entries, create, self._declared_clients)

    def sync_clients(self, clients: Clients) -> Mapping[str, SyncMCPClient]:
        def create(name: str, client: Any) -> Any:
            return SyncMCPClient(client) if isinstance(client, MCPClient) else client

        return Registry("client", lambda: clients, create, self._declared_clients)

    def tools(self, clients: Clients, toolset: str | None = None) -> ToolCallbackProvider:
        def policies() -> ToolPolicies:
            current = self._reloader.current
            return current.tools if toolset is None else current.toolsets.get(toolset, current.no_tools)

        handle = ProviderHandle(clients.values, policies, self._reloader, self._runtime, self.workers)
        return ToolCallbackProvider(_handle=handle)

    def toolsets(self, clients: Clients) -> Toolsets:
        return Registry(
            "toolset", lambda: self._reloader.current.toolsets, lambda name, _: self.tools(clients, name)
        )

    def logins(self, clients: Clients) -> Logins:
        return Logins(_provider=self.tools(clients).handle, _deployment=lambda: self._reloader.current)

    def connections(self, clients: Clients) -> Connections:
        handle, reloader = self.tools(clients).handle, self._reloader
        return Connections(
            _provider=handle, _settings=lambda: reloader.current.settings, _runtime=self._runtime
        )

    def _declared_clients(self) -> Collection[str]:
        return self._reloader.current.settings.clients


def sync_toolsets(toolsets: Toolsets) -> Mapping[str, SyncToolCallbackProvider]:
    return Registry("toolset", lambda: toolsets, lambda name, provider: SyncToolCallbackProvider(provider))


class RelayedEvents(MCPEvents):
    """Signals whose `tenant_changed` reaches other workers, even as a container's first use."""

    __slots__ = ("_handles",)  # So that `vars` has only the signals.

    def __init__(self, handles: Callable[[], Handles]) -> None:
        super().__init__()
        self._handles = handles
        self.tenant_changed.connect(self._relay)

    def _relay(self, tenant: object, **_: object) -> None:
        if workers := self._handles().workers:
            workers.tell_of_tenant(tenant)
