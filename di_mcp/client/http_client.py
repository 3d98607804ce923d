"""The starting points for a custom `http_client_factory`. httpx is imported when one of them is called."""

from typing import TYPE_CHECKING

from di_mcp.config import ClientSettings

if TYPE_CHECKING:
    import httpx


def default_http_client(settings: ClientSettings) -> "httpx.AsyncClient":
    """Return the client that di-mcp uses by default. Add hooks or an `auth` to it as you like."""
    from di_mcp.transports.http.client import new_http_client

    return new_http_client(settings)


def default_http_transport(settings: ClientSettings) -> "httpx.AsyncBaseTransport":
    """Return the default transport, for you to wrap. It applies `tls`, `proxy` and the proxy variables."""
    from di_mcp.transports.http.pooled import PooledTransport

    return PooledTransport(settings)
