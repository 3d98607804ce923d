"""Deadlines for many tasks on one timer. Nearly none expires, so setting one must cost next to nothing."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from di_mcp.runtime.tasks import in_empty_context

# Each expiry looks at every task, so those that fall this close together are handled at once.
_GRANULARITY = 0.01
# Another thread may move a deadline, so none is trusted for longer than this.
LONGEST_SLEEP = 1.0


class Deadline(Protocol):
    @property
    def due(self) -> float:
        """When it expires, by `time.monotonic`."""


class Timeout:
    """A timeout that has begun to run, and whose clock can be stopped. Any thread may read it.

    Args:
        what: Names the work, for the error.
        left: How many of its `seconds` earlier steps have not used.
    """

    __slots__ = ("_left", "_pauses", "due", "seconds", "what")
    _left: float

    def __init__(self, what: str, seconds: float, left: float) -> None:
        self.what = what
        self.seconds = seconds
        self.due = time.monotonic() + left
        self._pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def pause(self, at_most: float) -> None:
        """Stop the clock. It expires only if the pause takes longer than `at_most`."""
        now = time.monotonic()
        if not self._pauses:
            self._left = self.due - now
        self._pauses += 1
        self.due = now + at_most

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self.due = time.monotonic() + self._left


# A task, and how many cancellations it had before.
_Watched = tuple[asyncio.Task[object], int]


class Deadlines:
    """Used like `asyncio.timeout`, in two steps: `start` in a task, and `stop` when its work has ended."""

    def __init__(self) -> None:
        self._tasks: dict[Deadline, _Watched] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def start(self, deadline: Deadline) -> _Watched:
        """Cancel the current task when it is due."""
        task = asyncio.current_task()
        assert task is not None
        watched = self._tasks[deadline] = task, task.cancelling()
        if deadline.due < self._timer_due:
            self._set_timer(deadline.due)
        return watched

    def stop(self, deadline: Deadline, watched: _Watched) -> bool:
        """Return whether the deadline, and nothing else, cancelled the task."""
        return self._tasks.pop(deadline, None) is None and watched[0].uncancel() <= watched[1]

    @contextmanager
    def paused(self, timeout: Timeout | None, seconds: float) -> Iterator[None]:
        """Stop the clock of one timeout, or with None of all, and give the block that long instead."""
        paused = [each for each in self._tasks if isinstance(each, Timeout) and timeout in (None, each)]
        for each in paused:
            each.pause(seconds)
        self._set_timer(time.monotonic())
        try:
            yield
        finally:
            for each in filter(self._tasks.__contains__, paused):
                each.resume()
            self._set_timer(time.monotonic())

    def _set_timer(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        now = time.monotonic()
        self._timer_due = min(due, now + LONGEST_SLEEP)
        delay = max(self._timer_due - now, _GRANULARITY)
        self._timer = in_empty_context(asyncio.get_running_loop().call_later, delay, self._expire)

    def _expire(self) -> None:
        now, self._timer_due = time.monotonic(), math.inf
        for deadline in [each for each in self._tasks if each.due <= now]:
            self._tasks.pop(deadline)[0].cancel()
        if self._tasks:
            self._set_timer(min(each.due for each in self._tasks))
