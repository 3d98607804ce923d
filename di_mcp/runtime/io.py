"""The owner of a container's I/O thread."""

import asyncio
import atexit
import logging
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, TypeVar, TypeVarTuple

from di_mcp.errors import ClientClosedError
from di_mcp.redaction import SecretScope
from di_mcp.runtime.deadlines import Deadline
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.jobs import Job
from di_mcp.runtime.threads import LoopThread
from di_mcp.runtime.user_code import helper
from di_mcp.runtime.waiting import Waiter, own_mailbox, run_blocking
from di_mcp.runtime.workers import workers

logger = logging.getLogger("di_mcp.runtime")
T = TypeVar("T")
Args = TypeVarTuple("Args")
Work = Callable[[], Awaitable[None]]

_running: set["Runtime"] = set()


class Runtime:
    """One private event loop for all I/O. It starts on first use, and again after a fork or `reopen`.

    Attributes:
        generation: Counts the times that it was opened.
        secrets: Those of its owner's settings.
    """

    _thread: LoopThread | None
    _closing: LoopThread | None
    _closers: set[Work]

    def __init__(self) -> None:
        self.closed = self._is_abandoned = False
        self.generation = 1
        self.secrets = SecretScope()
        self._services: list[Work] = []
        self._reset()
        after_fork(self._reset)

    def set_services(self, services: list[Work]) -> None:
        """Have them run in the background whenever the loop starts."""
        self._services = services

    def register(self, closer: Work) -> None:
        """Have it awaited on the loop, beside the others, before the loop stops. It sets its own deadline."""
        self._closers.add(closer)

    def unregister(self, closer: Work) -> None:
        self._closers.discard(closer)

    def run_on_loop(
        self, function: Callable[[*Args], Awaitable[T]], *args: *Args, deadline: Deadline | None = None
    ) -> Awaitable[T]:
        """Run `function(*args)` on the I/O loop. Cancelling the wait cancels the work."""
        waiter = Waiter()
        job = Job(function, args, waiter.wake, waiter.mailbox, deadline)
        (self._thread or self._start()).start_job(job)
        return job.wait(waiter)

    def submit(
        self,
        function: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        on_done: Callable[[Job[T]], object] | None = None,
        deadline: Deadline | None = None,
    ) -> Job[T]:
        """Start `function(*args)` on the I/O loop without waiting for it."""
        job = Job(function, args, on_done or _log_failure, own_mailbox() if on_done else None, deadline)
        (self._thread or self._start()).start_job(job)
        return job

    def call_if_running(self, function: Callable[[], object]) -> None:
        """Have the loop call it, before any later work. With no loop there is nothing to clean up."""

        async def call() -> None:
            function()

        if (thread := self._thread) is not None:
            Context().run(lambda: thread.start_job(Job(call, (), _log_failure, None)))

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def ensure_open(self) -> None:
        """Raise after a shutdown. Services start with the first use, though that may need no loop."""
        if self.closed or (self._services and self._thread is None):
            self._start()

    def reopen(self) -> None:
        """Take work again, unless a closing is still under way: two loops must never overlap."""
        with self._lock:
            if self.closed and self._closing is None:
                self.generation += 1
                self.closed = False

    def begin_closing(self) -> None:
        """Have the closers run and the thread stop. Further work is refused until `reopen`."""
        with self._lock:
            self.closed = True
            # A dead thread stays, to refuse all work: its connections are of no use on another loop.
            if self._thread is not None and self._thread.failure is None:
                self._closing, self._thread = self._thread, None
                self._closing.stop_after(self._run_closers)

    def abandon(self) -> None:
        """Close, with nobody to wait for that."""
        self._is_abandoned = True
        self.begin_closing()

    async def wait_until_closed(self) -> None:
        """Return when no closing is under way. It goes on if this wait is cancelled."""
        if (thread := self._closing) is None:
            return
        await thread.join()
        with self._lock:
            if self._closing is thread and self._thread is None:
                self._closing = None
                _running.discard(self)
        if not _running:
            await helper.stop_if_idle()
            workers.stop()

    async def close(self) -> None:
        self.begin_closing()
        await self.wait_until_closed()

    def _start(self) -> LoopThread:
        with self._lock:
            if self.closed:
                raise shut_down_error()
            if self._thread is None:
                self._thread = LoopThread("io")
                _running.add(self)
                for service in self._services:
                    Context().run(self.submit, service)
            return self._thread

    async def _run_closers(self) -> None:
        closers, self._closers = self._closers, set()
        outcomes = await asyncio.gather(*(close() for close in closers), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                logger.error("Closing a client failed", exc_info=outcome)
        if self._is_abandoned:
            _running.discard(self)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._thread = self._closing = None
        self._closers = set()
        _running.discard(self)


class Lease:
    """Keeps a runtime open. All that the application can call holds it, and nothing on the I/O loop does.

    So a container that a notebook or a script's rerun has dropped does not leave its servers running.
    """

    def __init__(self, runtime: Runtime) -> None:
        weakref.finalize(self, runtime.abandon).atexit = False


def shut_down_error(client: str | None = None) -> ClientClosedError:
    subject = "The container is closed: it" if client is None else "the client is closed: its container"
    return ClientClosedError(
        f"{subject} was shut down.", client=client, fix="Call init_resources() to use it again."
    )


def _log_failure(job: Job[Any]) -> None:
    try:
        job.result()
    except (ClientClosedError, asyncio.CancelledError):
        pass
    except Exception:
        logger.exception("Background work failed")


@atexit.register
def _close_all() -> None:
    for runtime in _running.copy():
        run_blocking(runtime.close())
