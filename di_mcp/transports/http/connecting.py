"""Opens a connection to a server: name lookup, sockets, the proxy and TLS."""

import asyncio
import base64
import errno
import functools
import ipaddress
import itertools
import os
import socket
import ssl
import time
import urllib.request
import weakref
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import aiohappyeyeballs
import httpx

from di_mcp.addresses import AddressCheck, AddressRefusedError, resolve
from di_mcp.config import ClientSettings, TLSSettings, is_loopback
from di_mcp.errors import ConfigError
from di_mcp.runtime import descriptors
from di_mcp.transports.http.connection import HTTPConnection, Response

# A change stream may be quiet for hours. Without probes, nobody would notice a gateway dropping it.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
# A client may open this many however many the others hold, for as long as the system has any.
_RESERVED_SOCKETS = 8
_ADDRESS_LIFETIME = 10.0
_NEXT_ADDRESS_DELAY = 0.25
# Each address that does not answer holds a socket, and a name may have thousands.
_ADDRESSES_OF_FAMILY = 4


class Route:
    """How one client reaches one origin.

    Attributes:
        is_forwarded: A proxy passes each request on, and so gets its whole URL and `proxy_headers`.
    """

    def __init__(self, url: httpx.URL, settings: ClientSettings, sockets: "Sockets") -> None:
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise httpx.UnsupportedProtocol("the address is no http or https URL")
        self._url = url
        self._proxy = proxy = proxy_for(url, settings)
        self._sockets = sockets
        needs_tls = "https" in (url.scheme, proxy and proxy.scheme)
        self._tls = tls_context(settings.tls) if needs_tls else None
        self._lookup: tuple[asyncio.Future[list[Any]], float] | None = None
        self.is_forwarded = proxy is not None and url.scheme == "http"
        self.proxy_headers = []
        if proxy is not None and proxy.userinfo:
            login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
            self.proxy_headers = [(b"proxy-authorization", b"Basic " + login)]

    async def connect(self, check: AddressCheck | None) -> HTTPConnection:
        """Raises OSError, or httpx.ProxyError."""
        proxy = self._proxy
        try:  # A proxy is the operator's own, and the address behind it cannot be seen from here.
            connection = await self._connect(proxy or self._url, None if proxy else check)
        except OSError as error:
            if proxy is None or descriptors.is_shortage(error):
                raise
            # Its text has the proxy's address, which a tenant must not learn.
            raise httpx.ProxyError(f"the proxy cannot be reached ({type(error).__name__})") from None
        try:
            await self._secure(connection, proxy or self._url)
            if proxy is not None and not self.is_forwarded:
                await self._tunnel(connection)
                await self._secure(connection, self._url)
        except BaseException:
            connection.drop()
            raise
        return connection

    async def _connect(self, url: httpx.URL, check: AddressCheck | None) -> HTTPConnection:
        host = url.raw_host.decode()
        opened = await aiohappyeyeballs.start_connection(
            await self._addresses(host, _port_of(url)),
            happy_eyeballs_delay=_NEXT_ADDRESS_DELAY,
            socket_factory=functools.partial(self._sockets.open, host, check),
        )
        try:
            _, connection = await asyncio.get_running_loop().create_connection(HTTPConnection, sock=opened)
        except BaseException:
            opened.close()
            raise
        return connection

    async def _secure(self, connection: HTTPConnection, url: httpx.URL) -> None:
        if self._tls is not None and url.scheme == "https":
            await connection.start_tls(self._tls, url.raw_host.decode())

    async def _addresses(self, host: str, port: int) -> list[Any]:
        """One lookup serves all who connect at about the same time."""
        if self._lookup is None or self._lookup[1] < time.monotonic():
            self._lookup = asyncio.ensure_future(resolve(host, port)), time.monotonic() + _ADDRESS_LIFETIME
            self._lookup[0].add_done_callback(self._forget_failure)
        found = await asyncio.shield(self._lookup[0])
        counts = {family: itertools.count() for family, *_ in found}
        return [each for each in found if next(counts[each[0]]) < _ADDRESSES_OF_FAMILY]

    def _forget_failure(self, lookup: asyncio.Future[list[Any]]) -> None:
        if lookup.cancelled() or lookup.exception():
            self._lookup = None

    async def _tunnel(self, connection: HTTPConnection) -> None:
        host, port = self._url.raw_host, _port_of(self._url)
        place = b"%s:%d" % (b"[%s]" % host if b":" in host else host, port)
        headers = b"".join(b"%s: %s\r\n" % each for each in [(b"host", place), *self.proxy_headers])
        connection.transport.write(b"CONNECT %s HTTP/1.1\r\n%s\r\n" % (place, headers))
        response = Response(connection, None, None, None)
        try:
            await response.read_head()
        except httpx.ReadError as error:
            raise httpx.ProxyError(f"the proxy opened no tunnel: {error}") from None
        if response.status != 200:
            raise httpx.ProxyError(f"the proxy answered HTTP {response.status}")


class Sockets:
    """Opens one client's sockets, after checking the address and that descriptors are left."""

    def __init__(self) -> None:
        self._opened: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def open(self, host: str, check: AddressCheck | None, address: tuple[Any, ...]) -> socket.socket:
        if check is not None:
            try:
                check(host, address[4][0])
            except AddressRefusedError as refusal:
                raise AddressRefusedError(f"its address {refusal}") from None
        if not descriptors.has_room(descriptors.SHARE_FOR_CALLS) and self._has_its_reserve():
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        opened = socket.socket(*address[:3])
        self._opened.add(opened)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_OPTIONS.items():
            with suppress(AttributeError, OSError):  # Not every system has each of them.
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return opened

    def _has_its_reserve(self) -> bool:
        still_open = (each for each in self._opened if each.fileno() >= 0)
        return len(list(itertools.islice(still_open, _RESERVED_SOCKETS))) == _RESERVED_SOCKETS


def _port_of(url: httpx.URL) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


def proxy_for(url: httpx.URL, settings: ClientSettings) -> httpx.URL | None:
    """Return the proxy for an address, from the client's settings or the environment."""
    address, origin = settings.proxy, "`proxy`"
    if address is None and settings.trust_env and not is_loopback(url.host):
        proxies = urllib.request.getproxies_environment()
        if not _is_exempt(url, proxies):
            kind = url.scheme if proxies.get(url.scheme) else "all"
            address, origin = proxies.get(kind), f"the variable {kind.upper()}_PROXY"
    if not address:
        return None
    try:
        proxy = _parse_proxy(address.strip())
    except (ValueError, httpx.InvalidURL):  # Its text would quote the password.
        raise ConfigError(
            f"{origin} is no address of a proxy.", fix="Write it as http://user:password@host:port."
        ) from None
    if proxy.scheme not in {"http", "https"}:
        raise httpx.ProxyError(f"a {proxy.scheme} proxy needs an http_client_factory of your own")
    return proxy


def _parse_proxy(address: str) -> httpx.URL:
    """Parse a proxy's URL. The last `@` ends the login, since people leave `#/?@` unescaped in passwords."""
    scheme, _, rest = address.partition("://") if "://" in address else ("http", "", address)
    login, at, place = rest.rpartition("@")
    proxy = httpx.URL(f"{scheme}://{quote(unquote(login), safe=':')}{at}{place}")
    if not proxy.host or not 0 < (1 if proxy.port is None else proxy.port) < 65_536:
        raise ValueError
    return proxy


def _is_exempt(url: httpx.URL, proxies: dict[str, str]) -> bool:
    if urllib.request.proxy_bypass_environment(f"{url.host}:{_port_of(url)}", proxies):  # type: ignore[attr-defined]
        return True
    return any(_in_network(url.host, entry.strip()) for entry in proxies.get("no", "").split(","))


def _in_network(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def tls_context(tls: TLSSettings) -> ssl.SSLContext:
    """Return a client's `tls` settings as an SSL context."""
    if tls == TLSSettings():
        return _shared_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    try:
        if not tls.verify:
            context = httpx.create_ssl_context(verify=False)
        elif tls.ca_bundle is None:
            context = _default_context()
        elif tls.ca_bundle.is_dir():
            context = ssl.create_default_context(capath=tls.ca_bundle)
        else:
            context = ssl.create_default_context(cafile=tls.ca_bundle)
        if tls.cert is not None:
            # With no password at all, OpenSSL would ask for one on the terminal.
            password = tls.key_password.get_secret_value() if tls.key_password else ""
            context.load_cert_chain(tls.cert, tls.key, password)
    except OSError as error:
        files = ", ".join(str(path) for path in (tls.ca_bundle, tls.cert, tls.key) if path)
        raise ConfigError(
            f"the TLS files ({files}) cannot be loaded: {error}",
            fix="Check that they exist and are PEM, and that `tls.key_password` fits the key.",
        ) from None
    return context


@functools.cache
def _shared_context(*_variables: str | None) -> ssl.SSLContext:
    # Loading the certificates holds up the loop, so all clients share one context.
    return _default_context()


def _default_context() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise ConfigError(
            f"the file in SSL_CERT_FILE ({os.environ.get('SSL_CERT_FILE')}) cannot be loaded: {error}",
            fix="Point that variable at a PEM file, unset it, or set `tls.ca_bundle`.",
        ) from None
