"""Bounds how many connections are kept: of one client's callers, of one tenant, or of all tenants."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from di_mcp.errors import ConnectError


class Member(Protocol):
    last_used: float

    @property
    def is_idle(self) -> bool: ...


class Capacity:
    """Limits open connections by closing the least recently used idle one. None is closed during a call.

    Args:
        key: Names the setting that gives the size.
        strict: While all are busy, a newcomer waits to connect. Otherwise there are too many for a while.
    """

    def __init__(self, key: str, size: int, *, strict: bool) -> None:
        self._key = key
        self._size = size
        self._room = asyncio.Semaphore(size) if strict else None
        self._members: dict[Member, Callable[[], None]] = {}

    def add(self, newcomer: Member, evict: Callable[[], None]) -> None:
        if newcomer in self._members:
            return
        # Past the size there is no idle one, since each that becomes idle is evicted at once.
        if len(self._members) == self._size and (idle := [each for each in self._members if each.is_idle]):
            self._members[min(idle, key=lambda each: each.last_used)]()
        self._members[newcomer] = evict

    def note_idle(self, member: Member) -> None:
        if len(self._members) > self._size and member in self._members:
            self._members[member]()

    def discard(self, member: Member) -> None:
        self._members.pop(member, None)

    async def acquire(self, client: str, seconds: float) -> None:
        """Wait until one more session may open. Each that did has to `release`."""
        if self._room is None:
            return
        try:
            async with asyncio.timeout(seconds):
                await self._room.acquire()
        except TimeoutError:
            raise ConnectError(
                f"all {self._size} connections that {self._key} allows stayed busy for {seconds:g} s.",
                client=client,
                fix=f"Raise {self._key}.",
            ) from None

    def release(self) -> None:
        if self._room is not None:
            self._room.release()
