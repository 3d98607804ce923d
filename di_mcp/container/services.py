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


def relayed_events(parts: Callable[[], ContainerParts]) -> MCPEvents:
    """Return signals whose `tenant_changed` reaches other workers, even as a container's first use."""

    def relay(tenant: object, **_: object) -> None:
        if workers := parts().workers:
            workers.tell_of_tenant(tenant)

    events = MCPEvents()
    events.tenant_changed.connect(relay, weak=False)
    return events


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
    runtime.set_services(services)
    return ContainerParts(reloader, runtime, events, relay)
