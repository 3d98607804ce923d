"""Deadlines for many tasks on one timer. Nearly none expires, so setting one must cost next to nothing."""

import asyncio
import math
import time

from di_mcp.runtime.tasks import in_empty_context

# Each expiry looks at every task, so those that fall this close together are handled at once.
_GRANULARITY = 0.01


class Deadlines:
    """Used like `asyncio.timeout`, in two steps: `start` in a task, and `stop` when its work has ended."""

    def __init__(self) -> None:
        self._due: dict[asyncio.Task[object], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def start(self, seconds: float) -> asyncio.Task[object]:
        """Cancel the current task after that time."""
        task = asyncio.current_task()
        assert task is not None
        due = self._due[task] = time.monotonic() + seconds
        if due < self._timer_due:
            self._set_timer(due)
        return task

    def stop(self, task: asyncio.Task[object]) -> bool:
        """Return whether the deadline, and nothing else, cancelled the task."""
        return self._due.pop(task, None) is None and task.uncancel() == 0

    def _set_timer(self, due: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        delay = max(due - time.monotonic(), _GRANULARITY)
        self._timer, self._timer_due = (
            in_empty_context(asyncio.get_running_loop().call_later, delay, self._expire),
            due,
        )

    def _expire(self) -> None:
        now = time.monotonic()
        self._timer, self._timer_due = None, math.inf
        for task in [task for task, due in self._due.items() if due <= now]:
            del self._due[task]
            task.cancel()
        if (earliest := min(self._due.values(), default=math.inf)) < math.inf:
            self._set_timer(earliest)
