"""Keeps requests that strangers direct, to a tenant's server or an OAuth address, out of inner networks."""

import asyncio
import enum
import ipaddress
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from di_mcp.runtime.workers import DaemonExecutor

# In a request's `extensions`, it has the default transport check each address that it connects to.
CHECK_ADDRESS = "di_mcp.check_address"
AddressCheck = Callable[[str, str], None]

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
# IPv6 addresses that end in the IPv4 address which they lead to: mapped, translated and NAT64.
_ENDS_IN_IPV4 = [ipaddress.IPv6Network(each) for each in ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")]
_GLOBAL_IPV6 = ipaddress.IPv6Network("2000::/3")
# Some versions of Python call these global. The last is Azure's platform address.
_NOT_PUBLIC = [ipaddress.ip_network(each) for each in ("192.0.0.0/24", "2002::/16", "168.63.129.16/32")]


class Zone(enum.IntEnum):
    """From the outside in. Cloud metadata services are link-local."""

    PUBLIC = 0
    PRIVATE = 1
    LOOPBACK = 2
    LINK_LOCAL = 3

    def __str__(self) -> str:
        return self.name.lower().replace("_", "-")


class AddressRefusedError(OSError):
    """Its text never has the address: a stranger may read it."""


def zone_of(text: str) -> Zone:
    address = _parse(text)
    if address is None or address.is_link_local:
        return Zone.LINK_LOCAL
    if address.is_loopback or address.is_unspecified:
        return Zone.LOOPBACK
    is_special = address.is_multicast or any(address in network for network in _NOT_PUBLIC)
    is_routed = address.is_global and (address.version == 4 or address in _GLOBAL_IPV6)
    return Zone.PUBLIC if is_routed and not is_special else Zone.PRIVATE


async def resolve(host: str, port: int = 0) -> list[Any]:
    """Each lookup has a thread of its own, since one tenant's slow name server could fill any pool."""
    if _parse(host) is not None:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    thread, loop = DaemonExecutor("di-mcp-resolver", 1), asyncio.get_running_loop()
    try:
        return await loop.run_in_executor(thread, socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(f"{host!r} is no valid name") from error
    finally:
        thread.shutdown()


class AddressGuard:
    """Admits public addresses, and those that the operator allows.

    Args:
        allow: Hosts and networks that may be in any zone.
        trusted_server: The host of a server that the operator chose. Others may then be as far in as it is.
    """

    def __init__(self, allow: Iterable[str], trusted_server: str | None = None) -> None:
        self._hosts, self._networks = set(), []
        for entry in allow:
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                self._hosts.add(_normalized(entry))
        self._trusted_server = trusted_server
        self._server_zone: Zone | None = None

    @property
    def trusts_server(self) -> bool:
        return self._trusted_server is not None

    def check(self, host: str, address: str) -> None:
        """Raise unless `host` may be reached at `address`. This is the check that no rebinding gets past."""
        zone, deepest, parsed = zone_of(address), self._server_zone or Zone.PUBLIC, _parse(address)
        if zone <= deepest or _normalized(host) in self._hosts:
            return
        if parsed is None or not any(parsed in network for network in self._networks):
            compared = f", while the MCP server is {deepest}" if self.trusts_server else ", not public"
            raise AddressRefusedError(f"is {zone}{compared}")

    def check_server(self, host: str, address: str) -> None:
        """For MCP's own requests. A trusted server may be anywhere, and counts as far out as it ever was."""
        if not self.trusts_server:
            self.check(host, address)
        elif self._server_zone is None or zone_of(address) < self._server_zone:
            self._server_zone = zone_of(address)

    async def check_name(self, host: str) -> None:
        """Look the name up and check it beforehand. Behind a proxy, that is all that can be done."""
        if _normalized(host) in self._hosts:
            return
        if self._trusted_server is not None and self._server_zone is None:
            for address in await _addresses_of(self._trusted_server):
                self.check_server(self._trusted_server, address)
        addresses = await _addresses_of(host)
        # Behind a proxy, outside names often do not resolve here. Only a tenant's must.
        if not (addresses or self.trusts_server):
            raise AddressRefusedError("has a name that does not resolve")
        for address in addresses:
            self.check(host, address)


async def _addresses_of(host: str) -> list[str]:
    if _parse(host) is not None:
        return [host]
    with suppress(OSError):
        return [str(entry[4][0]) for entry in await resolve(host)]
    return []


def _parse(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    if any(address in network for network in _ENDS_IN_IPV4):
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address


def _normalized(host: str) -> str:
    return host.lower().rstrip(".")
