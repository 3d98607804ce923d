"""What runs in the background of a container: watching its files, and listening to other workers."""

from collections.abc import Callable
from dataclasses import dataclass

from di_mcp.container.reloader import Reloader
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.runtime.io import Work
from di_mcp.tools.handle import OtherWorkers


@dataclass(frozen=True)
class ContainerParts:
    """What the injected objects need of their container."""

    reloader: Reloader
    runtime: Runtime
    events: MCPEvents
    workers: OtherWorkers | None


class RelayedEvents(MCPEvents):
    """Signals whose `tenant_changed` reaches other workers, even as a container's first use."""

    __slots__ = ("_parts",)  # So that `vars` has only the signals.

    def __init__(self, parts: Callable[[], ContainerParts]) -> None:
        super().__init__()
        self._parts: Callable[[], ContainerParts] | None = parts
        self.tenant_changed.connect(self._relay)

    def stop_relaying(self) -> None:
        """The I/O loop holds the signals, and through the parts it would keep a dropped container open."""
        self._parts = None

    def _relay(self, tenant: object, **_: object) -> None:
        if self._parts and (workers := self._parts().workers):
            workers.tell_of_tenant(tenant)


def with_services(reloader: Reloader, runtime: Runtime, events: MCPEvents) -> ContainerParts:
    """The services start with the runtime's loop, and not here."""
    settings, relay = reloader.current.settings, None
    services: list[Work] = []
    if settings.watch:
        from di_mcp.container.watcher import Watcher

        services.append(Watcher(reloader).run)
    if settings.redis_url:
        from di_mcp.container.bus import Bus
        from di_mcp.container.relay import Relay

        relay = Relay(Bus(settings.redis_url.get_secret_value()), reloader, runtime, events)
        services.append(relay.listen)
    elif isinstance(events, RelayedEvents):
        events.stop_relaying()
    runtime.set_services(services)
    return ContainerParts(reloader, runtime, events, relay)
