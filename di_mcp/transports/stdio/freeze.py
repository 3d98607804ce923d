"""Tells a process that has frozen from one that is busy."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

from di_mcp.errors import MCPError
from di_mcp.runtime import TaskSet

TIMEOUTS = 3
PING_SECONDS = 5


class FreezeCheck:
    """Reports a process as frozen if it stays silent through several timeouts and then a ping.

    Args:
        being_worked_on: Returns the pending replies to requests that the process has already read.
    """

    def __init__(
        self,
        tasks: TaskSet,
        being_worked_on: Callable[[], Collection[asyncio.Future[Any]]],
        on_frozen: Callable[[], None],
    ) -> None:
        self._messages = 0
        self._timeouts = 0
        self._messages_before_timeouts = 0
        self._tasks = tasks
        self._being_worked_on = being_worked_on
        self._on_frozen = on_frozen
        self._checking: asyncio.Task[None] | None = None

    def note_message(self) -> None:
        self._messages += 1

    def note_timeout(self, ping: Callable[[], Awaitable[object]]) -> None:
        if self._messages != self._messages_before_timeouts:
            self._timeouts, self._messages_before_timeouts = 0, self._messages
        self._timeouts += 1
        if self._timeouts >= TIMEOUTS and (self._checking is None or self._checking.done()):
            self._checking = self._tasks.spawn(self._check(ping))

    async def _check(self, ping: Callable[[], Awaitable[object]]) -> None:
        messages, pinging = self._messages, self._tasks.spawn(_answered(ping))
        for _ in range(PING_SECONDS):  # In steps, so that a stall of our own cannot use up its time.
            await asyncio.wait([pinging], timeout=1)
        # It may be busy with these. Later ones do not count, or steady traffic would protect it for ever.
        for reply in self._being_worked_on():
            await asyncio.wait([reply, pinging], return_when=asyncio.FIRST_COMPLETED)
        if not pinging.done() and self._messages == messages:
            self._on_frozen()
        pinging.cancel()


async def _answered(ping: Callable[[], Awaitable[object]]) -> None:
    with suppress(MCPError):  # A refusal is an answer too.
        await ping()
