"""The default httpx client."""

from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from di_mcp.config import ClientSettings
from di_mcp.transports.http.pooled import PooledTransport
from di_mcp.version import __version__


class _Cookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        """The jar would parse them all, only to refuse them."""


class _Client(httpx.AsyncClient):
    @httpx.AsyncClient.cookies.getter  # type: ignore[attr-defined, untyped-decorator]
    def cookies(self) -> httpx.Cookies:
        return _Cookies(super().cookies.jar)


def new_http_client(settings: ClientSettings) -> httpx.AsyncClient:
    # It keeps no server's cookies: callers share the client, and each has a jar of its own.
    return _Client(
        transport=PooledTransport(settings),
        headers={"User-Agent": f"di-mcp/{__version__}"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
        timeout=settings.timeout,
    )
