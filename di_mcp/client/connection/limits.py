"""Bounds one client's calls and callers."""

import asyncio
from collections import OrderedDict
from functools import partial

from di_mcp.client.sessions.capacity import Capacity
from di_mcp.config import ClientSettings
from di_mcp.errors import LimitError
from di_mcp.runtime import LoopLocal

MAX_WAITING = 50_000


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
