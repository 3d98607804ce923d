"""Finds the addresses and opens the sockets of one client's pool."""

import errno
import itertools
import os
import socket
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import aiohttp.abc

from di_mcp.addresses import AddressCheck, AddressRefusedError, resolve
from di_mcp.runtime import descriptors

# A change stream may be quiet for hours. Without probes, nobody would notice a gateway dropping it.
_TCP_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
# A client may open this many however many the others hold, for as long as the system has any.
_RESERVED = 8
# How the check of this task's request, with its host, reaches the place where sockets are opened.
address_check: ContextVar[tuple[AddressCheck, str] | None] = ContextVar("di_mcp_check_address", default=None)


class Sockets:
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
        return len(list(itertools.islice(still_open, _RESERVED))) == _RESERVED


class Resolver(aiohttp.abc.AbstractResolver):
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
