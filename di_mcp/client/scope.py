"""What all the parts of one client share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from di_mcp.client.handlers import Handlers
from di_mcp.config import ClientSettings
from di_mcp.events import MCPEvents
from di_mcp.transports.base import Transport

if TYPE_CHECKING:
    import httpx

HTTPClientFactory = Callable[[ClientSettings], "httpx.AsyncClient"]
StandIn = Callable[["Scope", dict[str, str]], Transport]


@dataclass
class Scope:
    """A reload replaces these values, so the parts read them here and keep no copy.

    Attributes:
        client_info: How we introduce ourselves, in wire form.
        stand_in: Makes the transport from this scope and the caller's headers, for `di_mcp.testing`.
    """

    name: str
    settings: ClientSettings
    events: MCPEvents
    handlers: Handlers
    client_info: dict[str, str]
    http_client_factory: HTTPClientFactory | None = None
    redis_url: str | None = field(default=None, repr=False)
    stand_in: StandIn | None = None
