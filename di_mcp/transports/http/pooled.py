"""The default httpx client and its transport: a pool of HTTP/1.1 connections, with TLS and proxy settings.

httpx's own pool slows down as callers grow, and cannot check the address that it connects to.
"""

import asyncio
import functools
import random
import time
from contextvars import Context
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import NamedTuple
from weakref import WeakSet

import httpx

from di_mcp.addresses import CHECK_ADDRESS
from di_mcp.config import ClientSettings
from di_mcp.runtime import descriptors
from di_mcp.runtime.budget import BUDGET, Permits
from di_mcp.transports.http import patches
from di_mcp.transports.http.connecting import Route, Sockets
from di_mcp.transports.http.connection import HTTPConnection, Response, encode
from di_mcp.version import __version__

# Below the 5 s of uvicorn and Node, so that a request does not race the server's closing.
_KEEP_ALIVE = 4.0
_SWEEP_INTERVAL = 0.25
_LONGEST_KEPT_URL = 1024
# These are safe to send again when a kept connection turns out to be closed.
_REPEATABLE = frozenset({"GET", "HEAD", "DELETE"})
_NO_TIMEOUTS: dict[str, float] = {}


class _Idle(NamedTuple):
    connection: HTTPConnection
    since: float
    permits: Permits | None


class _Origin:
    """The connections to one origin that wait for a request."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._idle: list[_Idle] = []
        self._is_sweeping = False

    def take(self) -> HTTPConnection | None:
        while self._idle:
            connection, since, permits = self._idle.pop()
            if permits is not None:
                permits.release(connection)
            is_open = not (connection.is_closed or connection.transport.is_closing())
            if is_open and time.monotonic() - since < _KEEP_ALIVE:
                connection.is_idle = False
                return connection
            connection.drop()
        return None

    def keep(self, permits: Permits | None, connection: HTTPConnection) -> None:
        # Some proxies close after each reply without saying so, and a POST that meets that is lost.
        if self.route.is_forwarded:
            connection.drop()
            return
        connection.is_idle = True
        self._idle.append(_Idle(connection, time.monotonic(), permits))
        if not self._is_sweeping:
            self._sweep()

    def _sweep(self) -> None:
        now, kept = time.monotonic(), []
        for each in self._idle:
            connection, since, permits = each
            is_allowed = permits is None or now - since < _SWEEP_INTERVAL or permits.admit(connection)
            if is_allowed and now - since < _KEEP_ALIVE and not connection.is_closed:
                kept.append(each)
                continue
            connection.drop()
            if permits is not None:
                permits.release(connection)
        self._idle, self._is_sweeping = kept, bool(kept)
        if kept:
            asyncio.get_running_loop().call_later(_SWEEP_INTERVAL, self._sweep, context=Context())


class PooledTransport(httpx.AsyncBaseTransport):
    """Sends httpx's requests on connections that it keeps.

    A POST is never sent twice, and raises `httpx.ConnectError` only if nothing was sent. A GET, HEAD or
    DELETE is sent again if its connection breaks.
    """

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        self._sockets = Sockets()
        self._connections: WeakSet[HTTPConnection] = WeakSet()
        self._origin = functools.lru_cache(maxsize=16)(self._new_origin)
        self._destination = functools.lru_cache(maxsize=32)(self._find_destination)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if patches.are_installed():
            return await patches.send_through(request, self._send)
        return await self._send(request)

    async def aclose(self) -> None:
        for connection in list(self._connections):
            connection.drop()
        self._origin.cache_clear()
        self._destination.cache_clear()
        await asyncio.sleep(0)  # The sockets close in the loop's next round, which may be its last.

    async def _send(self, request: httpx.Request) -> httpx.Response:
        address = str(request.url)
        find = self._destination if len(address) < _LONGEST_KEPT_URL else self._find_destination
        origin, target, headers = find(address)
        await request.aread()
        encoded, extensions = encode(request, target, headers), request.extensions
        timeout = extensions.get("timeout", _NO_TIMEOUTS).get("read")
        budget = extensions.get(BUDGET)
        keep = functools.partial(origin.keep, budget and budget.idle_sockets)
        may_repeat = request.method in _REPEATABLE
        while True:
            connection = origin.take() or await self._connect(origin, request)
            connection.transport.write(encoded)
            response = Response(connection, timeout, keep, budget and budget.share)
            try:
                await response.read_head()
                break
            except httpx.ReadError:
                if not may_repeat:
                    raise
                may_repeat = False
        if request.method == "HEAD":
            await response.aclose()
            return httpx.Response(response.status, headers=response.headers, request=request)
        return httpx.Response(response.status, headers=response.headers, stream=response, request=request)

    async def _connect(self, origin: _Origin, request: httpx.Request) -> HTTPConnection:
        timeouts, began = request.extensions.get("timeout", _NO_TIMEOUTS), time.monotonic()
        while True:
            try:
                async with asyncio.timeout(timeouts.get("connect")):
                    connection = await origin.route.connect(request.extensions.get(CHECK_ADDRESS))
            except TimeoutError:
                raise httpx.ConnectTimeout("no connection within the time allowed") from None
            except OSError as error:
                if not descriptors.is_shortage(error):
                    raise httpx.ConnectError(str(error)) from None
                await _wait_for_descriptor(time.monotonic() - began, timeouts.get("pool"))
                if kept := origin.take():  # A call that ends frees its connection, and no descriptor.
                    return kept
                continue
            if connection.is_closed:
                connection.drop()
                raise httpx.ConnectError("the server closed the connection at once")
            self._connections.add(connection)
            return connection

    def _new_origin(self, address: httpx.URL) -> _Origin:
        return _Origin(Route(address, self._settings, self._sockets))

    def _find_destination(self, address: str) -> tuple[_Origin, bytes, list[tuple[bytes, bytes]]]:
        """Return where a URL's requests go, with the target and the further headers to write there."""
        url = httpx.URL(address).copy_with(userinfo=b"", fragment=None)
        origin = self._origin(url.copy_with(raw_path=b"/"))
        if origin.route.is_forwarded:
            return origin, str(url).encode(), origin.route.proxy_headers
        return origin, url.raw_path, []


async def _wait_for_descriptor(waited: float, at_most: float | None) -> None:
    """Pause before trying again to open a socket, since nothing announces a freed file descriptor."""
    if at_most is not None and waited >= at_most:
        raise httpx.PoolTimeout(f"no connection within the time allowed. {descriptors.advice()}")
    await asyncio.sleep(min(0.01 + waited / 2, 0.5) * random.uniform(0.5, 1))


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
