"""A container's readiness, for probes."""

from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict

from di_mcp.client import ClientState, MCPClient
from di_mcp.client.handle import ClientHandle
from di_mcp.client.sync import handle_of
from di_mcp.container.container import only_mcp_container
from di_mcp.errors import ClientClosedError, ContextError, MCPError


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
    own = only_mcp_container(container).providers
    is_open = not own["_runtime"]().closed
    reports, down = {}, []
    for name, client in own["clients"]().items():
        if handle := handle_of(client):
            reports[name] = report = _report(client, handle)
            down += [handle] if handle.is_needed and not (report.is_alive or _rests(handle)) else []
    for handle in down:
        with suppress(ClientClosedError):
            handle.runtime.submit(_reconnect, handle)
    return Health(ready=is_open and not down, clients=reports)


def _report(client: MCPClient, handle: ClientHandle) -> ClientHealth:
    failure = None
    with suppress(ClientClosedError, ContextError):
        if connection := handle.open_entry().pool.peek({}):
            failure = connection.reconnector.failure or connection.tools.failure
    return ClientHealth(
        state=client.state,
        is_alive=client.is_alive,
        required=client.settings.required,
        protocol_version=client.info.protocol_version if client.info else None,
        error=str(failure) if failure else None,
    )


def _rests(client: ClientHandle) -> bool:
    """A client that was closed for being idle is ready."""
    return client.is_open and any(
        each.reconnector.is_resting and not each.reconnector.failure for each in client.entry.pool.connections
    )


async def _reconnect(client: ClientHandle) -> None:
    with suppress(MCPError):  # The connection keeps it for the next report.
        await client.connect()
