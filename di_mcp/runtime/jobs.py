"""A coroutine function that runs on another thread's loop, with a copy of the caller's context."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from di_mcp.errors import MCPError
from di_mcp.runtime.deadlines import Deadline
from di_mcp.runtime.waiting import Mailbox, Waiter

T = TypeVar("T")


@dataclass(slots=True)
class Origin:
    """Where a job came from: the loop that awaits it, for as long as one does."""

    mailbox: Mailbox | None


current_caller: ContextVar[Origin | None] = ContextVar("di_mcp_caller", default=None)


def has_caller() -> bool:
    """Tell whether this task works for a particular call, rather than in the background."""
    return current_caller.get() is not None


class Job(Generic[T]):
    """One piece of work on another loop. `on_done` is called exactly once, from any thread."""

    _value: T

    def __init__(
        self,
        function: Callable[..., Awaitable[T]],
        args: tuple[Any, ...],
        on_done: Callable[["Job[T]"], object],
        origin: Mailbox | None,
        deadline: Deadline | None = None,
    ) -> None:
        self.deadline = deadline
        self._function = function
        self._args = args
        self._on_done = on_done
        self._caller = Origin(origin)
        self._context = copy_context()
        self._task: asyncio.Task[None] | None = None
        self._error: BaseException | None = None

    def send_to(self, target: Mailbox, running: set["Job[Any]"]) -> None:
        """Start on the target's loop. The job stays in `running` until it is done."""
        self._target = target
        self._running = running
        running.add(self)
        target.post(self._begin)

    def cancel(self) -> None:
        """Stop the work, whose result nobody wants any more."""
        self._caller.mailbox = None
        if self in self._running:
            self._target.post(self._cancel_task)

    def finish(self, error: BaseException | None) -> None:
        """End it, unless it has ended already."""
        try:
            self._running.remove(self)  # Atomic, so only one of two racing threads goes on.
        except KeyError:
            return
        self._error = error
        self._caller.mailbox = None
        self._on_done(self)

    def abort(self, error: BaseException) -> None:
        """Fail it now, and cancel its task once the loop gets to that."""
        if self in self._running:
            self.finish(error)  # First, or the loop might tell the caller of the cancellation instead.
            self._target.post(self._cancel_task)

    def result(self) -> T:
        """Return the value or raise the error, once the job is done."""
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # The traceback leads back here.

    async def wait(self, waiter: Waiter) -> T:
        """Return the result once `waiter` is woken. An interrupted wait cancels the work."""
        try:
            await waiter
        except BaseException:
            self.cancel()
            raise
        return self.result()

    def _begin(self) -> None:
        if self in self._running:
            # With a name, which asyncio would otherwise format for each task.
            self._task = asyncio.Task(
                self._run(), loop=self._target.loop, name="di-mcp", context=self._context
            )

    async def _run(self) -> None:
        current_caller.set(self._caller)
        try:
            self._value = await self._function(*self._args)
        except BaseException as error:  # Even SystemExit belongs to the caller, not to this loop.
            if isinstance(error, MCPError) and error.__suppress_context__:
                error.__context__ = None  # A hidden context may hold what the message masks.
            self.finish(error)
        else:
            self.finish(None)
        self._task = None

    def _cancel_task(self) -> None:
        if self._task is not None:
            self._task.add_done_callback(lambda _: self.finish(asyncio.CancelledError()))
            self._task.cancel()
