"""Threads for users' blocking functions. Each function may take only so many, so none holds up another."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from di_mcp.runtime.executor import DaemonExecutor, outcome_of
from di_mcp.runtime.fork import after_fork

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
