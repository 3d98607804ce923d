"""The default httpx client."""

import logging
from collections.abc import Coroutine
from http.cookiejar import CookieJar, DefaultCookiePolicy
from types import FunctionType
from typing import Any

import httpx

from di_mcp.config import ClientSettings
from di_mcp.transports.http.pooled import PooledTransport
from di_mcp.version import __version__

_PLAIN = {"stream": True, "auth": httpx.USE_CLIENT_DEFAULT, "follow_redirects": False}
_httpx_logger = logging.getLogger("httpx")


class _Cookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        if "set-cookie" in response.headers:  # Asking the jar would add a tenth to every call.
            super().extract_cookies(response)


class _Client(httpx.AsyncClient):
    """Calls its transport directly, which is faster, if no hook, auth, tracer or log needs httpx's steps."""

    def __init__(self, transport: PooledTransport, **options: Any) -> None:
        super().__init__(transport=transport, **options)
        self._pooled = transport

    @httpx.AsyncClient.cookies.getter  # type: ignore[attr-defined, untyped-decorator]
    def cookies(self) -> httpx.Cookies:
        return _Cookies(super().cookies.jar)

    def send(self, request: httpx.Request, **options: Any) -> Coroutine[Any, Any, httpx.Response]:
        hooks = self.event_hooks
        is_extended = self.auth or hooks["request"] or hooks["response"] or _is_send_wrapped()
        if options != _PLAIN or is_extended or self.is_closed or _httpx_logger.isEnabledFor(logging.INFO):
            return super().send(request, **options)
        return self._pooled.handle_async_request(request)


def _is_send_wrapped() -> bool:
    """Tracing libraries replace httpx's `send`, before or after this module is imported."""
    send = httpx.AsyncClient.send
    return type(send) is not FunctionType or send.__globals__.get("__package__") != "httpx"


def new_http_client(settings: ClientSettings) -> httpx.AsyncClient:
    # It keeps no server's cookies: callers share the client, and each has a jar of its own.
    return _Client(
        PooledTransport(settings),
        headers={"User-Agent": f"di-mcp/{__version__}"},
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
        timeout=settings.timeout,
    )
