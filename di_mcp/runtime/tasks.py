"""Background work on the I/O loop: its tasks, its state, and the pauses between its attempts."""

import asyncio
import logging
import math
import random
import time
import traceback
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Generic, TypeVar

from di_mcp.errors import ClientClosedError, MCPError, RateLimitedError
from di_mcp.redaction import background_context

logger = logging.getLogger("di_mcp.runtime")
T = TypeVar("T")


def in_empty_context(function: Callable[..., T], *args: Any) -> T:
    """Call `function` so that the tasks and callbacks it sets up keep no caller's context variables."""
    return background_context().run(function, *args)


class TaskSet:
    """Holds an owner's tasks, so that none is collected early or outlives it."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that belongs to no caller."""
        return self.spawn_for_caller(work, background_context())

    def spawn_for_caller(
        self, work: Coroutine[Any, Any, T], context: Context | None = None
    ) -> asyncio.Task[T]:
        """Start work that sees the current caller's context variables."""
        task = asyncio.get_running_loop().create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def __len__(self) -> int:
        return len(self._tasks)

    def cancel_now(self) -> None:
        for task in self._others():
            task.cancel()

    async def cancel(self) -> None:
        self.cancel_now()
        await self.wait()

    async def wait(self, timeout: float = 10.0) -> None:
        if others := self._others():
            await asyncio.wait(others, timeout=timeout)

    def _others(self) -> set[asyncio.Task[Any]]:
        return self._tasks - {asyncio.current_task()}

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, MCPError):  # Expected, and reported to whoever waits for the task.
            logger.debug("Background work ended: %s", error)
            traceback.clear_frames(error.__traceback__)  # They may hold a large reply.
        elif error is not None:
            logger.error("Background work failed", exc_info=error)


class SingleFlight(Generic[T]):
    """Runs in a task of its own, so that one waiter's cancellation does not end it for the others.

    Args:
        doing: Ends the sentence "the client was closed while ...".
        tasks: Where the work runs. Its owner cancels it.
    """

    def __init__(self, client: str, doing: str, tasks: TaskSet) -> None:
        self._client = client
        self._doing = doing
        self._tasks = tasks
        self._task: asyncio.Task[T] | None = None

    @property
    def has_started(self) -> bool:
        return self._task is not None

    @property
    def is_running(self) -> bool:
        return self._task is not None and not self._task.done()

    def start(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        """Start the work with this caller's context variables, unless it is under way."""
        if not self.is_running:
            self._task = self._tasks.spawn_for_caller(work())

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for the latest run to end, well or not."""
        if self._task is not None:
            await asyncio.wait([self._task], timeout=timeout)

    async def result(self) -> T:
        """Wait for the latest run. Each waiter gets its own copy of the error."""
        task = self._task
        assert task is not None
        await asyncio.wait([task])
        if task.cancelled():
            raise ClientClosedError(f"the client was closed while {self._doing}.", client=self._client)
        if isinstance(error := task.exception(), MCPError):
            raise error.copy() from error.__cause__
        return task.result()


class LoopLocal(Generic[T]):
    """Makes its value afresh for each loop, since a fork or a reopening brings another."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: tuple[asyncio.AbstractEventLoop, T] | None = None

    def get(self) -> T:
        loop = asyncio.get_running_loop()
        if self._made is None or self._made[0] is not loop:
            self._made = loop, self._make()
        return self._made[1]


FIRST_PAUSE = 0.25
LONGEST_PAUSE = 30.0
HEALTHY_LIFETIME = 5.0


class Backoff:
    """The first failure costs no pause. Each further one doubles it, with jitter."""

    def __init__(self) -> None:
        self._failures = 0
        self._until = 0.0

    def fail(self, *, at_least: float = 0.0) -> float:
        """Count a failure, and return the pause that follows it. None is longer than `LONGEST_PAUSE`."""
        self._failures += 1
        ceiling = min(LONGEST_PAUSE, FIRST_PAUSE * 2.0 ** min(self._failures - 2, 16))
        pause = 0.0 if self._failures == 1 else ceiling * random.uniform(0.5, 1.0)
        pause = max(pause, min(at_least, LONGEST_PAUSE))
        self._until = time.monotonic() + pause
        return pause

    def pause_after(self, lifetime: float) -> float:
        """Return the pause before opening again what has ended. What lasted a while is opened at once."""
        if lifetime > HEALTHY_LIFETIME:
            self.reset()
        return self.fail()

    def reset(self) -> None:
        self._failures = 0
        self._until = 0.0

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - time.monotonic())


class RateLimitWait:
    """Waits out the rate limits that one request meets, as long as the server says or else a moment."""

    def __init__(self) -> None:
        self._guesses = iter((0.25, 1.0))

    async def wait(self, error: RateLimitedError, due: float) -> None:
        """Raise the error instead if the wait would reach `due`, since a timeout would say less."""
        pause = error.retry_after or next(self._guesses, math.inf)
        if time.monotonic() + pause + FIRST_PAUSE >= due:
            raise error
        await asyncio.sleep(max(pause, FIRST_PAUSE))


def polling_pause(asked: float, began: float) -> float:
    """Return the pause that a server asks for between polls, but no less than a tenth of the time so far."""
    return max(asked, 0.01, min((time.monotonic() - began) / 10, 1.0))
