"""A container's readiness, for probes."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from di_mcp.client import ClientState, MCPClient
from di_mcp.client.connection.link import Link
from di_mcp.container.container import only_hub
from di_mcp.errors import MCPError


class ClientHealth(BaseModel):
    """One client at one moment.

    Attributes:
        error: Why it is down, or its last listing failed. A single caller's failure is never shown.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    state: ClientState
    is_alive: bool
    required: bool
    protocol_version: str | None = None
    error: str | None = None


class Health(BaseModel):
    """A container at one moment. It is true if `ready` is.

    Attributes:
        ready: The container is open, and each required client that needs no caller is connected.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    ready: bool
    clients: dict[str, ClientHealth]

    def __bool__(self) -> bool:
        return self.ready


def health(container: Any) -> Health:
    """Report on the clients without waiting, so that it can be called on an event loop.

    A required client that is down is reconnected in the background: a service that is not ready gets
    no calls, which would otherwise do that.

    Args:
        container: An `MCPContainer`, or an application's container that holds one.
    """
    hub = only_hub(container)
    ready = not hub.runtime.closed
    clients = {}
    for name, client in hub.clients.items():
        link = None if client.settings.context_keys else client._pool.find({})
        clients[name] = report = _report(client, link)
        if report.required and not client.settings.context_keys and not report.is_alive:
            ready = False
            if link is not None:
                hub.runtime.submit(_reconnect, link)
    return Health(ready=ready, clients=clients)


def _report(client: MCPClient, link: Link | None) -> ClientHealth:
    failure = link and (link.failure or (link.cache and link.cache.failure))
    return ClientHealth(
        state=client.state,
        is_alive=client.is_alive,
        required=client.settings.required,
        protocol_version=client.info.protocol_version if client.info else None,
        error=str(failure) if failure else None,
    )


async def _reconnect(link: Link) -> None:
    try:
        await link.connect()
    except MCPError:
        return  # The link keeps it for the next report.
