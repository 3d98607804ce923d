"""Bounds how many calls a client has under way, and how many connections a client or tenants keep."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Protocol

from di_mcp.config import ClientSettings
from di_mcp.errors import ConnectError, LimitError
from di_mcp.runtime import LoopLocal

MAX_WAITING = 50_000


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


class Slots:
    """A semaphore with a bounded queue. asyncio's takes quadratic time when many waiters give up."""

    def __init__(self, client: str, size: int) -> None:
        self._client = client
        self._free = size
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def take(self) -> bool:
        """Return whether one was free. Otherwise `wait` for one."""
        if not self._free:
            return False
        self._free -= 1
        return True

    async def wait(self) -> None:
        if len(self._waiting) >= MAX_WAITING:
            raise LimitError(
                f"{MAX_WAITING} calls are already waiting for their turn. This one was not sent.",
                client=self._client,
                fix="Make fewer calls at once, or raise `max_concurrency`.",
            )
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        try:
            await turn
        except BaseException:
            self._waiting.pop(turn, None)
            if turn.done() and not turn.cancelled():  # Its turn had just come.
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            turn, _ = self._waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1


class ClientLimits:
    """Handed from one pool to the next, so that what a retired one still holds goes on counting."""

    def __init__(self, client: str, settings: ClientSettings) -> None:
        self.sizes = self.sizes_in(settings)
        self.slots = LoopLocal(partial(Slots, client, settings.max_concurrency))
        self.callers = LoopLocal(
            partial(Capacity, "`max_callers`", settings.max_callers, strict=settings.url is None)
        )

    @staticmethod
    def sizes_in(settings: ClientSettings) -> object:
        return settings.max_concurrency, settings.max_callers, settings.url is None
