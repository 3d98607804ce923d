"""The time that one call has, and the timer that ends the calls whose time is up."""

import asyncio
import math
import time
from contextvars import ContextVar

from di_mcp.errors import UsageError
from di_mcp.runtime.tasks import in_empty_context

# A step of a call gets this long, however little is left of the call's timeout.
SHORTEST_STEP = 0.25
# The I/O loop knows most about a timeout, so it gets this long to report one before another thread does.
GRACE = 0.25
# Another thread may move a deadline, so none is trusted for longer than this.
LONGEST_SLEEP = 1.0
# Each expiry looks at every task, so those that fall this close together are handled at once.
_GRANULARITY = 0.01


class Pause:
    """A stretch of time that a deadline does not count. It lasts until `end`, or at most until `limit`.

    Attributes:
        is_for_person: A person is being asked, and the deadline expires if they take until the limit.
    """

    __slots__ = ("began", "is_for_person", "limit")

    def __init__(self, seconds: float, *, is_for_person: bool) -> None:
        self.began = time.monotonic()
        self.limit = self.began + seconds
        self.is_for_person = is_for_person

    def end(self) -> None:
        if (now := time.monotonic()) < self.limit:
            self.is_for_person, self.limit = False, now


class Deadline:
    """The timeout of one call, which its steps share: finding the tool, and then the request.

    The clock runs only during a step, so an interceptor's time is not counted. Any thread may read it.

    Args:
        seconds: The caller's timeout. With None, each step has its client's.
        spent: How much of it earlier steps have used.

    Attributes:
        what: Names the current step, for an error.
        timeout: The caller's seconds, or else the step's default.
        client: The client that the step waits for, if there is only one.
    """

    __slots__ = ("_began", "_left", "_pauses", "client", "seconds", "spent", "timeout", "what")

    def __init__(self, seconds: float | None, spent: float = 0.0) -> None:
        self.seconds = seconds
        self.spent = spent

    @property
    def left(self) -> float | None:
        """What the next step gets of the caller's timeout."""
        seconds = self.seconds
        return max(seconds - self.spent, min(seconds, SHORTEST_STEP)) if seconds and self.spent else seconds

    def start(self, what: str, client: str | None, default: float) -> None:
        """Begin a step. `default` is its timeout if the caller gave none."""
        timeout = default if self.seconds is None else self.seconds
        if not (isinstance(timeout, (int, float)) and timeout >= 0):
            raise UsageError(f"the timeout {timeout!r} is no number of seconds.", client=client)
        self.what, self.client, self.timeout = what, client, timeout
        self._left = timeout if not self.spent else self.left or 0.0
        self._pauses: tuple[Pause, ...] = ()
        self._began = time.monotonic()

    def shorten_to(self, seconds: float) -> None:
        """Give the step no more than that."""
        self._left = min(self._left, seconds)

    def allow_grace(self) -> None:
        """Let the step end a little late, for work that has a timeout of its own and says more about it."""
        self._left += GRACE

    def stop(self) -> None:
        """End a step, and count its time against the caller's timeout."""
        if self.seconds is not None:
            now = time.monotonic()
            self.spent += now - self._began - self._paused_time(now)

    def pause(self, seconds: float, *, is_for_person: bool = False) -> Pause:
        """Stop the clock for at most that long."""
        pause = Pause(seconds, is_for_person=is_for_person)
        self._pauses += (pause,)
        return pause

    def resume(self) -> None:
        """End every pause."""
        for pause in self._pauses:
            pause.end()

    @property
    def due(self) -> float:
        """When the step expires, by `time.monotonic`. During a pause, that moves on."""
        due = self._began + self._left
        if not self._pauses:
            return due
        asking = [each.limit for each in self._pauses if each.is_for_person]
        return min([due + self._paused_time(time.monotonic()), *asking])

    @property
    def waited_for_person(self) -> bool:
        """Whether a person has used up all the time that they had."""
        return any(each.is_for_person and each.limit <= time.monotonic() for each in self._pauses)

    def _paused_time(self, now: float) -> float:
        """Pauses may overlap, and are in the order in which they began."""
        total = counted_until = 0.0
        for pause in self._pauses:
            end = min(pause.limit, now)
            total += max(0.0, end - max(pause.began, counted_until))
            counted_until = max(counted_until, end)
        return total


# On the I/O loop, the deadline of the request that a task works for.
current_deadline: ContextVar[Deadline | None] = ContextVar("di_mcp_deadline", default=None)

# A task, and how many cancellations it had before.
_Watched = tuple[asyncio.Task[object], int]


class Deadlines:
    """Cancels one loop's tasks when their deadlines are due, with one timer for all.

    Nearly no deadline expires, so watching one must cost less than `asyncio.timeout` does.
    """

    def __init__(self) -> None:
        self._tasks: dict[Deadline, _Watched] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def watch(self, deadline: Deadline) -> _Watched:
        """Cancel the current task when the deadline is due."""
        task = asyncio.current_task()
        assert task is not None
        watched = self._tasks[deadline] = task, task.cancelling()
        self.check_by(deadline.due)
        return watched

    def forget(self, deadline: Deadline, watched: _Watched) -> bool:
        """Stop watching. Return whether the deadline, and nothing else, cancelled the task."""
        return self._tasks.pop(deadline, None) is None and watched[0].uncancel() <= watched[1]

    def check_by(self, due: float) -> None:
        """Look at the deadlines no later than that."""
        if due >= self._timer_due:
            return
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
            self.check_by(min(now + LONGEST_SLEEP, *(each.due for each in self._tasks)))
