"""Bounds the calls that one client has under way, and the queue behind them."""

import asyncio
from collections import OrderedDict

from di_mcp.errors import LimitError

MAX_WAITING = 50_000


class Slots:
    """A semaphore whose free path is a counter: `if not slots.take(): await slots.wait()`."""

    def __init__(self, client: str, size: int) -> None:
        self._client = client
        self._free = size
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def take(self) -> bool:
        if self._free:
            self._free -= 1
            return True
        return False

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
        except asyncio.CancelledError:
            self._waiting.pop(turn, None)
            if not turn.cancelled():  # The slot had just been handed over.
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            turn, _ = self._waiting.popitem(last=False)
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1
