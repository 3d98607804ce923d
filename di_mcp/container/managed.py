"""Ties other resources to a container's life."""

import inspect
import logging
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from di_mcp.runtime import call_user, run_blocking
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.io import shut_down_error

logger = logging.getLogger("di_mcp.container")


class ManagedResource(Protocol):
    """Anything that starts and closes, sync or async. `is_alive` is a property or a method."""

    @property
    def is_alive(self) -> Any: ...

    def start(self) -> Any: ...

    def close(self) -> Any: ...


Resource = TypeVar("Resource", bound=ManagedResource)


class ManagedResources:
    """Closes what it started, in reverse order, when the container shuts down."""

    _owned: list[ManagedResource]

    def __init__(self, *, _is_closed: Callable[[], bool] = bool) -> None:
        self._is_closed = _is_closed
        self._reset()
        after_fork(self._reset)

    def add(self, resource: Resource) -> Resource:
        """Start the resource and return it. One that already runs stays the caller's, and is never closed.

        Args:
            resource: Has `start`, `close` and `is_alive`.

        Raises:
            ClientClosedError: The container has been shut down.
        """
        with self._lock:
            if self._is_closed():
                raise shut_down_error()
            alive = resource.is_alive
            if not (_finish(alive) if callable(alive) else alive):
                _finish(resource.start)
                self._owned = [*(other for other in self._owned if other is not resource), resource]
        return resource

    def close(self) -> None:
        """Close what `add` started. A failure is logged, and the others are closed all the same."""
        with self._lock:
            owned, self._owned = self._owned, []
        for resource in reversed(owned):
            try:
                _finish(resource.close)
            except Exception:
                logger.exception("Closing %r failed", resource)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._owned = []


def _finish(method: Callable[[], Any]) -> Any:
    """Call the method. An async one runs on the helper loop, which is the same for `start` and `close`."""
    outcome = method()
    return run_blocking(call_user(lambda: outcome)) if inspect.isawaitable(outcome) else outcome
