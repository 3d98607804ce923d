"""How the connection pool reaches a server: name lookup, sockets, the proxy and TLS."""

import errno
import functools
import ipaddress
import itertools
import os
import socket
import ssl
import urllib.request
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import quote, unquote

import aiohttp.abc
import httpx
import yarl

from di_mcp.addresses import AddressCheck, AddressRefusedError, resolve
from di_mcp.config import ClientSettings, TLSSettings, is_loopback
from di_mcp.errors import ConfigError
from di_mcp.runtime import descriptors

# A change stream may be quiet for hours. Without probes, nobody would notice a gateway dropping it.
_TCP_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
# A client may open this many however many the others hold, for as long as the system has any.
_RESERVED_SOCKETS = 8
# How the check of this task's request, with its host, reaches the place where sockets are opened.
address_check: ContextVar[tuple[AddressCheck, str] | None] = ContextVar("di_mcp_check_address", default=None)


class Sockets:
    """Opens one client's sockets, after checking the address and that descriptors are left."""

    def __init__(self) -> None:
        self._opened: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def open(self, address: tuple[Any, ...]) -> socket.socket:
        if wanted := address_check.get():
            check, host = wanted
            try:
                check(host, address[4][0])
            except AddressRefusedError as refusal:
                raise AddressRefusedError(f"its address {refusal}") from None
        if not descriptors.has_room(descriptors.SHARE_FOR_CALLS) and self._has_its_reserve():
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        opened = socket.socket(*address[:3])
        self._opened.add(opened)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _TCP_PROBES.items():
            with suppress(AttributeError, OSError):  # Not every system has each of them.
                opened.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        return opened

    def _has_its_reserve(self) -> bool:
        still_open = (each for each in self._opened if each.fileno() >= 0)
        return len(list(itertools.islice(still_open, _RESERVED_SOCKETS))) == _RESERVED_SOCKETS


class Resolver(aiohttp.abc.AbstractResolver):
    """Gives aiohttp our own name lookup."""

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[aiohttp.abc.ResolveResult]:
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            {
                "hostname": host,
                "host": _with_scope(address),
                "port": address[1],
                "family": kind,
                "proto": proto,
                "flags": flags,
            }
            for kind, _, proto, _, address in await resolve(host, port, family)
        ]

    async def close(self) -> None:
        """It holds nothing."""


def _with_scope(address: tuple[Any, ...]) -> str:
    return f"{address[0]}%{address[3]}" if any(address[3:]) else str(address[0])


def proxy_for(url: yarl.URL, settings: ClientSettings) -> yarl.URL | None:
    """Return the proxy for an address, from the client's settings or the environment."""
    address, origin = settings.proxy, "`proxy`"
    if address is None and settings.trust_env and not is_loopback(url.host or ""):
        proxies = urllib.request.getproxies_environment()
        if not _is_exempt(url, proxies):
            kind = url.scheme if proxies.get(url.scheme) else "all"
            address, origin = proxies.get(kind), f"the variable {kind.upper()}_PROXY"
    if not address:
        return None
    try:
        proxy = _parse_proxy(address.strip())
    except ValueError:  # Its text would quote the password.
        raise ConfigError(
            f"{origin} is no address of a proxy.", fix="Write it as http://user:password@host:port."
        ) from None
    if proxy.scheme not in {"http", "https"}:
        raise httpx.ProxyError(f"a {proxy.scheme} proxy needs an http_client_factory of your own")
    return proxy


def _parse_proxy(address: str) -> yarl.URL:
    """Parse a proxy's URL. The last `@` ends the login, since people leave `#/?@` unescaped in passwords."""
    scheme, _, rest = address.partition("://") if "://" in address else ("http", "", address)
    login, at, place = rest.rpartition("@")
    proxy = yarl.URL(f"{scheme}://{quote(unquote(login), safe=':')}{at}{place}")
    if not proxy.host or proxy.explicit_port == 0:
        raise ValueError
    return proxy


def _is_exempt(url: yarl.URL, proxies: dict[str, str]) -> bool:
    if urllib.request.proxy_bypass_environment(f"{url.host}:{url.port}", proxies):  # type: ignore[attr-defined]
        return True
    return any(_in_network(url.host or "", entry.strip()) for entry in proxies.get("no", "").split(","))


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
