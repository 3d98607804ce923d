"""Threads for work that blocks, such as users' plain functions."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from di_mcp.runtime.fork import after_fork

_Job = tuple[Future[Any], Callable[[], Any]]

_IDLE_LIFETIME = 30.0
_JOIN_TIMEOUT = 1.0


class DaemonExecutor(ThreadPoolExecutor):
    """Starts its threads on demand. It is a `ThreadPoolExecutor` only because asyncio insists on one.

    The standard pool refuses work once the main thread has returned, though other threads may serve for
    hours, and a token refresh may still have to be saved. It also makes the exit wait for a stuck thread.
    """

    def __init__(self, name: str, max_threads: int) -> None:
        super().__init__(max_threads)
        self._name = name
        self._room = max_threads
        self._jobs: deque[_Job] = deque()
        self._idle: dict[threading.Thread, SimpleQueue[_Job | None]] = {}
        self._lock = threading.Lock()
        self._is_shut_down = False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = future, _ = Future[Any](), partial(function, *args, **kwargs)
        with self._lock:
            if self._idle:  # The one that worked last, so that those left over from a burst can end.
                self._idle.popitem()[1].put(job)
                return future
            if self._room and self._start_thread(job):
                return future
            if not self._room or threading.main_thread().is_alive():
                self._jobs.append(job)
                return future
        outcome_of(*job)()  # Python 3.12.0 to 3.12.2 start no thread while the interpreter exits.
        return future

    def shutdown(self, wait: bool = False, **_options: object) -> None:  # noqa: FBT001, FBT002
        """End the threads after the work that was submitted. It waits for idle ones at most."""
        with self._lock:
            self._is_shut_down = True
            idle, self._idle = self._idle, {}
            self._room += len(idle)
        for thread, inbox in idle.items():
            inbox.put(None)
            if wait:
                thread.join(_JOIN_TIMEOUT)

    def _start_thread(self, job: _Job) -> bool:
        inbox: SimpleQueue[_Job | None] = SimpleQueue()
        inbox.put(job)
        with suppress(RuntimeError):
            threading.Thread(target=self._serve, args=(inbox,), name=self._name, daemon=True).start()
            self._room -= 1
            return True
        return False

    def _serve(self, inbox: SimpleQueue[_Job | None]) -> None:
        while job := self._next_job(inbox):
            report = outcome_of(*job)
            with self._lock:  # First, so that the waiter's next job finds this thread.
                if self._jobs:
                    inbox.put(self._jobs.popleft())
                elif self._is_shut_down:
                    self._room += 1
                    inbox.put(None)
                else:
                    self._idle[threading.current_thread()] = inbox
            report()
            del job, report

    def _next_job(self, inbox: SimpleQueue[_Job | None]) -> _Job | None:
        with suppress(Empty):
            return inbox.get(timeout=_IDLE_LIFETIME)
        with self._lock:
            if self._idle.pop(threading.current_thread(), None):
                self._room += 1
                return None
        return inbox.get()  # Something is on its way.


def outcome_of(future: Future[Any], function: Callable[[], Any]) -> Callable[[], object]:
    """Run the function unless the future is cancelled, and return what tells the future of the outcome."""
    if not future.set_running_or_notify_cancel():
        return future.cancelled
    try:
        return partial(future.set_result, function())
    except BaseException as error:
        return partial(future.set_exception, error)


T = TypeVar("T")
_Queue = deque[tuple[Future[Any], Callable[[], Any]]]

MAX_THREADS_EACH = 256
MAX_THREADS = 4096


class _Workers:
    _executor: DaemonExecutor

    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)

    def run(self, function: Callable[..., T], *args: Any) -> Awaitable[T]:
        """Like `asyncio.to_thread`."""
        key, future = _identity(function), Future[T]()
        with self._lock:
            queue = self._waiting.setdefault(key, deque())
            queue.append((future, partial(copy_context().run, function, *args)))
            if self._running[key] < MAX_THREADS_EACH:
                self._running[key] += 1
                self._executor.submit(self._work_for, key, queue)
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        """End the idle threads, and the others after their work."""
        with self._lock:
            old, self._executor = self._executor, _new_executor()
        old.shutdown(wait=True)

    def _work_for(self, key: object, queue: _Queue) -> None:
        while True:
            with self._lock:
                if not queue:
                    self._running[key] -= 1
                    if not self._running[key]:
                        del self._running[key], self._waiting[key]
                    return
                future, call = queue.popleft()
            outcome_of(future, call)()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._executor = _new_executor()
        self._waiting: dict[object, _Queue] = {}
        self._running: Counter[object] = Counter()


def _new_executor() -> DaemonExecutor:
    return DaemonExecutor("di-mcp-helper-worker", MAX_THREADS)


def _identity(function: object) -> object:
    """Partials and bound methods are made anew for each call, and not every callable can be hashed."""
    while isinstance(function, partial):
        function = function.func
    return id(getattr(function, "__self__", None)), id(getattr(function, "__func__", function))


workers = _Workers()
