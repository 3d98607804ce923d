"""Waking a caller from another thread, whether it awaits or blocks.

There is one implementation of everything, and it is async. A sync class runs the same coroutine in
its own thread: there a `Waiter` blocks instead of yielding, so the coroutine ends in a single step.
"""

import asyncio
import functools
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar

from di_mcp.errors import UsageError
from di_mcp.runtime.deadlines import LONGEST_SLEEP, Deadline, Deadlines

T = TypeVar("T")
P = ParamSpec("P")

# Windows delivers Ctrl-C only between waits.
_WAIT_SLICE = 0.2 if sys.platform == "win32" else -1
# Its public twin raises outside a loop, which every sync call would pay for.
running_loop = asyncio._get_running_loop  # noqa: SLF001


class OverdueError(Exception):
    """A deadline has ended a wait."""


class Mailbox:
    """Runs callbacks on a loop from any thread, waking it once for each batch.

    Attributes:
        deadlines: Those of the callers that wait on this loop.
        is_blocked: A sync call is holding the loop up.
    """

    __slots__ = ("_callbacks", "_woken", "deadlines", "is_blocked", "loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.deadlines = Deadlines()
        self.is_blocked = False
        self._callbacks: deque[Callable[[], object]] = deque()
        self._woken = False

    def post(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)
        if not self._woken:
            try:
                self._woken = True
                self.loop.call_soon_threadsafe(self._run_batch)
            except RuntimeError:  # The loop is closed, so nobody is waiting there.
                self._callbacks.clear()
                self._woken = False
            except BaseException:  # Ctrl-C. The next post must not count on this wake-up.
                self._woken = False
                raise

    def _run_batch(self) -> None:
        self._woken = False
        try:
            for _ in range(len(self._callbacks)):
                self._callbacks.popleft()()
        except BaseException:  # A KeyboardInterrupt in the user's loop must not strand the rest.
            self.loop.call_soon(self._run_batch)
            raise


class _ThisThread(threading.local):
    role: Literal["io", "helper"] | None = None
    mailbox: Mailbox | None = None
    # Of the sync call that is under way.
    deadline: Deadline | None = None


this_thread = _ThisThread()


def on_io_thread() -> bool:
    return this_thread.role == "io"


def own_mailbox() -> Mailbox | None:
    """Return the mailbox of the loop that this code can yield to, or None for a sync caller."""
    loop = running_loop()
    if loop is None:
        return None
    mailbox = this_thread.mailbox
    if mailbox is None or mailbox.loop is not loop:
        mailbox = this_thread.mailbox = Mailbox(loop)
    return None if mailbox.is_blocked else mailbox


async def within(deadline: Deadline, work: Awaitable[T]) -> T:
    """Await the work, or cancel it and raise `OverdueError` when the deadline is due."""
    if (mailbox := own_mailbox()) is None:
        outer, this_thread.deadline = this_thread.deadline, deadline
        try:
            return await work
        finally:
            this_thread.deadline = outer
    watched = mailbox.deadlines.watch(deadline)
    try:
        result = await work
    except BaseException as cause:
        if mailbox.deadlines.forget(deadline, watched) and isinstance(cause, asyncio.CancelledError):
            raise OverdueError from None
        raise
    mailbox.deadlines.forget(deadline, watched)
    return result


def check_deadlines_in(seconds: float) -> None:
    """Tell this loop that a deadline which it is watching has come nearer."""
    if mailbox := own_mailbox():
        mailbox.deadlines.check_by(time.monotonic() + seconds)


class Waiter:
    """Awaited once by the code that made it, and woken once from any thread."""

    __slots__ = ("_future", "_lock", "mailbox")

    def __init__(self) -> None:
        self.mailbox = own_mailbox()
        if self.mailbox is None:
            self._lock = threading.Lock()
            self._lock.acquire()
        else:
            self._future: asyncio.Future[None] = self.mailbox.loop.create_future()

    def wake(self, _cause: object = None) -> None:
        if self.mailbox is None:
            self._lock.release()
        else:
            self.mailbox.post(self._resolve)

    def __await__(self) -> Generator[Any, None, None]:
        return self._block() if self.mailbox is None else self._future.__await__()

    def _block(self) -> Generator[Any, None, None]:
        deadline = this_thread.deadline
        while deadline is not None:
            left = deadline.due - time.monotonic()
            if self._lock.acquire(timeout=max(0, min(left, LONGEST_SLEEP))):
                return
            if left <= 0:
                raise OverdueError
        while not self._lock.acquire(timeout=_WAIT_SLICE):
            pass
        yield from ()

    def _resolve(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


class Channel(Generic[T]):
    """Filled from any thread, and read with `async for` until it is closed and empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: deque[T] = deque()
        self._lock = threading.Lock()
        self._waiters: list[Waiter] = []
        self._closed = False

    def put(self, item: T) -> bool:
        """Add an item, or return False if there is no room."""
        with self._lock:
            if len(self._items) >= self._capacity:
                return False
            self._items.append(item)
            self._wake()
        return True

    def close(self, _cause: object = None) -> None:
        with self._lock:
            self._closed = True
            self._wake()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while True:
            with self._lock:
                if self._items:
                    return self._items.popleft()
                if self._closed:
                    raise StopAsyncIteration
                waiter = Waiter()
                self._waiters.append(waiter)
            try:
                await waiter
            except BaseException:
                with self._lock:
                    self._waiters = [other for other in self._waiters if other is not waiter]
                raise

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop().wake()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of our own coroutines to its end in this thread, even inside a running loop."""
    if this_thread.role is not None:
        coroutine.close()
        raise UsageError(
            f"A blocking di_mcp call on di-mcp's own {this_thread.role} thread would deadlock.",
            fix="Use the async API in async code. From a signal receiver or an httpx hook, "
            "hand the work to a thread of your own.",
        )
    outer, held_up = this_thread.deadline, own_mailbox()
    try:
        this_thread.deadline = None
        if held_up:  # As in a notebook.
            held_up.is_blocked = True
        # In a copy, so that no exception from a signal can leave this call's context in the thread.
        copy_context().run(coroutine.send, None)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        this_thread.deadline = outer
        if held_up:
            held_up.is_blocked = False
    coroutine.close()
    raise RuntimeError("A blocking call awaited something that needs an event loop.")


def iterate_blocking(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over one of our own async generators in this thread."""
    try:
        while True:
            yield run_blocking(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        run_blocking(items.aclose())


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Make the blocking twin of an async method, for a class that keeps its async twin in `aio`."""
    name = method.__name__

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run_blocking(getattr(self.aio, name)(*args, **kwargs))
        return result

    return twin
