"""What a connection is made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

import blinker

from di_mcp.auth.access import TokenStorage
from di_mcp.auth.oauth.unsaved import UnsavedTokens
from di_mcp.client.caller import Caller, Tenant
from di_mcp.client.handlers import Handlers
from di_mcp.client.state import States
from di_mcp.config import ClientSettings
from di_mcp.errors import ConfigError
from di_mcp.runtime import LoopLocal, Runtime
from di_mcp.runtime.budget import Budget
from di_mcp.transports.base import Transport

if TYPE_CHECKING:
    import httpx

HTTPClientFactory = Callable[[ClientSettings], "httpx.AsyncClient"]


class TransportFactory(Protocol):
    """Makes the transports of one pool, and holds what they share."""

    def create(self, caller: Caller, *, old_sse: bool) -> Transport: ...

    async def release(self, caller: Caller) -> None:
        """Note that this caller's transports are closed. With the last caller goes what they shared."""


class Shared:
    """What all the clients of a container share. It outlasts their connections, and every reload.

    Attributes:
        login_ended: Sent with a `Selection` of the callers whose login was found to be of no more use.
    """

    def __init__(self, runtime: Runtime, redis_url: str | None = None) -> None:
        self.states = States(runtime, redis_url)
        self.unsaved_tokens = UnsavedTokens(runtime)
        self.login_ended = blinker.Signal()


@dataclass(frozen=True, kw_only=True)
class ConnectionSpec:
    """A reload reconnects a client if its spec has changed, or its env file.

    Attributes:
        options: Gives what a reload changes without a reconnect, as it is now.
        server_keys: The values of those settings that cannot change on an open connection.
        http_client_origin: Where that factory came from. A provider may give another object at each reload.
        client_info: How we introduce ourselves, in wire form, as are the `capabilities`.
        tenant: The owner of a client that is not the operator's.
        tenant_key: The context key that names a call's tenant, whoever owns the client.
        budget: The tenant's, or else one of no size for this client alone.
    """

    name: str
    settings: ClientSettings = field(compare=False, repr=False)
    options: Callable[[], "ClientOptions"] = field(compare=False, repr=False)
    server_keys: tuple[object, ...] = field(repr=False)
    env_file: "EnvFile" = field(compare=False)
    client_info: Mapping[str, str]
    capabilities: Mapping[str, object]
    http_client_factory: HTTPClientFactory = field(compare=False)
    http_client_origin: object
    token_storage: TokenStorage
    tenant: Tenant | None
    tenant_key: str
    shared: Shared
    budget: LoopLocal[Budget] = field(compare=False)
    transport_factory: "NewTransportFactory"


NewTransportFactory = Callable[[ConnectionSpec], TransportFactory]


class ClientOptions(NamedTuple):
    """What is read at each use, so that a reload changes it without a reconnect."""

    settings: ClientSettings
    handlers: Handlers
    shutdown_grace: float


class EnvFile:
    """Each process reads the file when it starts, so a reload compares it with what the last one got."""

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        self._at_launch: dict[str, str] | None = None

    def note_launch(self) -> None:
        self._at_launch = self._settings.child_environment() if self._settings.env_file else None

    def has_changed(self) -> bool:
        try:
            return self._at_launch is not None and self._at_launch != self._settings.child_environment()
        except ConfigError:  # A new process could not start, so the running one is the better choice.
            return False


def default_http_client(settings: ClientSettings) -> "httpx.AsyncClient":
    """Return the client that di-mcp uses by default. Add hooks or an `auth` to it as you like.

    Args:
        settings: The client's, as `http_client_factory` gets them.
    """
    from di_mcp.transports.http.pooled import new_http_client

    return new_http_client(settings)


def default_http_transport(settings: ClientSettings) -> "httpx.AsyncBaseTransport":
    """Return the default transport, for you to wrap. It applies `tls`, `proxy` and the proxy variables.

    Args:
        settings: The client's, as `http_client_factory` gets them.
    """
    from di_mcp.transports.http.pooled import PooledTransport

    return PooledTransport(settings)
