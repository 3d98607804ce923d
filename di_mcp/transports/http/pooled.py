"""The default httpx transport: aiohttp's connection pool underneath, with a client's TLS and proxy settings.

httpx's own pool slows down as callers grow. httpx-aiohttp reports a dropped connection as one that was
never made, which would let a tool call be sent twice; hence this adapter.
"""

import asyncio
import base64
import functools
import random
import ssl
import time
from typing import Any, NamedTuple

import aiohttp
import httpx
import yarl
from aiohttp.connector import Connection

from di_mcp.addresses import CHECK_ADDRESS
from di_mcp.config import ClientSettings
from di_mcp.runtime import descriptors
from di_mcp.transports.http.connecting import Resolver, Sockets, address_check, proxy_for, tls_context
from di_mcp.transports.http.exchange import encode, exchange

# Below the 5 s of uvicorn and Node, so that a request does not race the server's closing.
_KEEP_ALIVE = 4.0
# These are safe to send again when a kept connection turns out to be closed.
_REPEATABLE = frozenset({"GET", "HEAD", "DELETE"})


class _Route(NamedTuple):
    """Where aiohttp connects for one URL, and the target and the proxy's headers to write there."""

    destination: aiohttp.ClientRequest
    host: str
    target: bytes
    headers: list[tuple[bytes, bytes]]


class PooledTransport(httpx.AsyncBaseTransport):
    """Sends httpx's requests on aiohttp's connections.

    A POST is never sent twice, and raises `httpx.ConnectError` only if nothing was sent. A GET, HEAD or
    DELETE is sent again if its connection breaks.
    """

    def __init__(self, settings: ClientSettings) -> None:
        self._settings = settings
        self._pool: aiohttp.TCPConnector | None = None
        self._sockets = Sockets()
        self._tls: ssl.SSLContext | None = None
        self._route = functools.lru_cache(maxsize=32)(self._find_route)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        route = self._route(str(request.url))
        await request.aread()
        encoded = encode(request, route.target, route.headers)
        read_timeout = request.extensions.get("timeout", {}).get("read")
        try:
            return await exchange(await self._connect(route, request), request, encoded, read_timeout)
        except httpx.ReadError:
            if request.method not in _REPEATABLE:
                raise
        return await exchange(await self._connect(route, request), request, encoded, read_timeout)

    async def aclose(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            await pool.close()

    async def _connect(self, route: _Route, request: httpx.Request) -> Connection:
        pool = self._pool = self._pool or aiohttp.TCPConnector(
            limit=0, resolver=Resolver(), keepalive_timeout=_KEEP_ALIVE, socket_factory=self._sockets.open
        )
        # A proxy is the operator's own, and the address behind it cannot be seen from here.
        check = None if route.destination.proxy else request.extensions.get(CHECK_ADDRESS)
        address_check.set(check and (check, route.host))
        timeouts, began = request.extensions.get("timeout", {}), time.monotonic()
        while True:
            try:
                connection = await pool.connect(route.destination, [], _timeout(timeouts.get("connect")))
            except (aiohttp.ClientError, OSError) as error:
                if not descriptors.is_shortage(error):
                    raise _not_connected(error) from None
            else:
                if connection.protocol is None or len(connection.protocol) == 0:
                    return connection
                connection.close()  # A reply came while it was idle, and would be taken for this request's.
                continue
            await _wait_for_descriptor(time.monotonic() - began, timeouts.get("pool"))

    def _find_route(self, address: str) -> _Route:
        url = yarl.URL(address, encoded=True).with_user(None).with_fragment(None)
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise httpx.UnsupportedProtocol("the address is no http or https URL")
        options: dict[str, Any] = {}
        target, headers = url.raw_path_qs, []
        proxy = proxy_for(url, self._settings)
        if url.scheme == "https" or (proxy and proxy.scheme == "https"):
            options["ssl"] = self._tls = self._tls or tls_context(self._settings.tls)
        if proxy is not None:
            options["proxy"] = proxy.with_user(None)
            if proxy.user is not None:
                login = base64.b64encode(f"{proxy.user}:{proxy.password or ''}".encode()).decode()
                headers = [("Proxy-Authorization", f"Basic {login}")]
            if url.scheme == "https":  # For the CONNECT alone: the server must not see it.
                # aiohttp would add Host after the first CONNECT, and so not find that tunnel in its pool.
                options["proxy_headers"], headers = dict(headers, Host=url.host_port_subcomponent), []
            else:
                target = str(url)
        destination = aiohttp.ClientRequest("GET", url, loop=asyncio.get_running_loop(), **options)
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        return _Route(destination, url.raw_host, target.encode(), encoded)


async def _wait_for_descriptor(waited: float, at_most: float | None) -> None:
    """Pause before trying again to open a socket, since nothing announces a freed file descriptor."""
    if at_most is not None and waited >= at_most:
        raise httpx.PoolTimeout(f"no connection within the time allowed. {descriptors.advice()}")
    await asyncio.sleep(min(0.01 + waited / 2, 0.5) * random.uniform(0.5, 1))


@functools.lru_cache(maxsize=32)
def _timeout(seconds: float | None) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(connect=seconds)


def _not_connected(error: Exception) -> httpx.TransportError:
    if isinstance(error, TimeoutError):
        return httpx.ConnectTimeout("no connection within the time allowed")
    if isinstance(error, aiohttp.ClientResponseError):  # Its own text quotes the URL.
        return httpx.ProxyError(f"the proxy answered HTTP {error.status}")
    if isinstance(error, aiohttp.ClientProxyConnectionError):  # A tenant must not learn the proxy's address.
        return httpx.ProxyError(f"the proxy cannot be reached ({type(error.os_error).__name__})")
    return httpx.ConnectError(str(error.__cause__ or error))
