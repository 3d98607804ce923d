"""An event loop in a daemon thread of its own."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any, Literal

from di_mcp.errors import (
    MAY_HAVE_BEEN_SENT,
    CallInterruptedError,
    ClientClosedError,
    RequestTimeoutError,
    UsageError,
)
from di_mcp.runtime.deadlines import GRACE
from di_mcp.runtime.fork import paused_for_forks
from di_mcp.runtime.jobs import Job
from di_mcp.runtime.waiting import Channel, Mailbox, this_thread
from di_mcp.runtime.workers import DaemonExecutor

logger = logging.getLogger("di_mcp.runtime")

# How long cancelled tasks get to unwind when the loop stops.
_UNWIND_TIMEOUT = 5.0
# For `asyncio.to_thread`, in our code or in a user's. They start on demand.
_WORKER_THREADS = 1024
_QUOTED_FRAMES = 8
_LONGEST_PAUSE = 10.0


class LoopThread:
    """Runs jobs from its construction until `stop`. It is never started again.

    Attributes:
        failure: What broke the loop, if anything did. Every job then fails at once.
    """

    def __init__(self, role: Literal["io", "helper"]) -> None:
        _refuse_greenlets()
        self.jobs: set[Job[Any]] = set()
        self.failure: BaseException | None = None
        self._role = role
        self._stopping = False
        self._ended: Channel[None] = Channel(0)
        new_loop, made = _io_loop_class() if role == "io" else asyncio.new_event_loop, Future[Mailbox]()
        self._thread = threading.Thread(
            target=Context().run, args=(self._main, new_loop, made), name=f"di-mcp-{role}", daemon=True
        )
        self._thread.start()
        self._mailbox = made.result()
        if role == "io":
            paused_for_forks.add(self)

    def start_job(self, job: Job[Any]) -> None:
        job.send_to(self._mailbox, self.jobs)
        if self._stopping:
            self._fail(job, ClientClosedError, "di-mcp is being shut down.")

    def stop_after(self, last_work: Callable[[], Awaitable[None]]) -> None:
        """Nothing that happens to the caller keeps this from running to its end."""
        self.start_job(Context().run(Job, last_work, (), self.stop, None))

    def stop(self, _cause: object = None) -> None:
        self._mailbox.post(self._stop_now)

    async def join(self) -> None:
        if self._thread is not threading.current_thread():
            await anext(self._ended, None)
            self._thread.join()

    def pause_until(self, resumed: threading.Event) -> threading.Event:
        paused = threading.Event()

        def wait() -> None:
            paused.set()
            resumed.wait(_LONGEST_PAUSE)

        if self._stopping or self._thread is threading.current_thread():
            paused.set()
        else:
            self._mailbox.post(wait)
        return paused

    def _stop_now(self) -> None:
        if not self._stopping:  # A second stop would break off the unwinding.
            self._stopping = True
            self._mailbox.loop.stop()

    def _fail(self, job: Job[Any], kind: type[ClientClosedError], reason: str) -> None:
        fix = None
        if self.failure is not None:
            reason = f"di-mcp's {self._role} thread has died of {self.failure!r}."
            reason += " The call was under way; it may have run." if kind.may_have_run else ""
            fix = "Restart the process. The logger di_mcp.runtime has the traceback."
        job.finish(kind(reason, client=job.deadline.client if job.deadline else None, fix=fix))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while not self._stopping:
                # A user's hook may raise these, and others still need the loop.
                with suppress(SystemExit, KeyboardInterrupt):
                    loop.run_forever()
        except BaseException as error:
            self.failure, self._stopping = error, True
            logger.exception("The %s thread has died", self._role)
        for job in self.jobs.copy():
            reason = "di-mcp was shut down while the call was under way; it may have run."
            self._fail(job, CallInterruptedError, reason)
        if self.failure is None:
            _unwind(loop)

    def _main(self, new_loop: Callable[[], asyncio.AbstractEventLoop], made: Future[Mailbox]) -> None:
        try:
            loop = new_loop()  # Made in the main thread, Windows' loop would take the application's signals.
            loop.set_default_executor(DaemonExecutor(f"di-mcp-{self._role}-worker", _WORKER_THREADS))
            watch = _OverdueWatch(self.jobs, self._thread) if self._role == "io" else None
        except Exception as error:
            made.set_exception(error)
            return
        this_thread.role, this_thread.mailbox = self._role, Mailbox(loop)
        made.set_result(this_thread.mailbox)
        try:
            self._run(loop)
        finally:
            paused_for_forks.discard(self)
            if watch is not None:
                watch.stop()
            try:
                loop.close()
            finally:  # Closing raises where a ResourceWarning is an error, and `join` must still return.
                self._ended.close()


class _OverdueWatch:
    """Fails the jobs whose time is up while their loop is held up and cannot.

    It is a thread that looks now and then, since a timer for each caller would slow every call.
    """

    def __init__(self, jobs: set[Job[Any]], loop_thread: threading.Thread) -> None:
        self._jobs = jobs
        self._loop_thread = loop_thread
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="di-mcp-overdue", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        suspects: set[Job[Any]] = set()
        while not self._stopped.wait(GRACE):
            now = time.monotonic()
            overdue = {job for job in self._jobs.copy() if job.deadline and job.deadline.due < now}
            for job in overdue & suspects:  # Seen twice, so that a stall of the whole process does not count.
                self._fail(job)
            suspects = overdue

    def _fail(self, job: Job[Any]) -> None:
        frame = sys._current_frames().get(self._loop_thread.ident or 0)  # noqa: SLF001
        calls = traceback.extract_stack(frame, _QUOTED_FRAMES) if frame else ()
        stack = "".join(f"\n  {call.filename}:{call.lineno}, in {call.name}" for call in calls)
        deadline = job.deadline
        assert deadline is not None
        job.abort(
            RequestTimeoutError(
                f"{deadline.what} timed out after {deadline.timeout:g} s and was cancelled. "
                f"{MAY_HAVE_BEEN_SENT}\ndi-mcp's I/O thread is held up:{stack}",
                client=deadline.client,
                fix="Log handlers, signal receivers and httpx hooks run on that thread, and must not block.",
            )
        )


def _refuse_greenlets() -> None:
    """A loop in what only looks like a thread would freeze the whole process."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        library = "gevent"
    elif eventlet and eventlet.is_monkey_patched("thread"):
        library = "eventlet"
    else:
        return
    raise UsageError(
        f"di-mcp needs real threads, and {library} has replaced them in this process.",
        fix="Use gunicorn's `--worker-class gthread`, or Celery's `--pool threads` or `--pool prefork`.",
    )


def _unwind(loop: asyncio.AbstractEventLoop) -> None:
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_UNWIND_TIMEOUT))
    loop.run_until_complete(loop.shutdown_asyncgens())


def _io_loop_class() -> type[asyncio.AbstractEventLoop]:
    from di_mcp.runtime.io_loop import IOLoop

    return IOLoop
