"""Opens and closes a container, and the other resources that are tied to its life."""

import inspect
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeVar

from di_mcp.client import MCPClient
from di_mcp.client.sync import handle_of
from di_mcp.runtime import Channel, Job, Runtime, call_user, run_blocking
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.io import Lease, shut_down_error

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


class Lifetime:
    """Owns the runtime. Entering it does no I/O, since dependency-injector holds a global lock meanwhile.

    It is a context manager and not a generator, which would close when the container is collected.

    Attributes:
        lease: The runtime closes when nobody holds it any more. So the I/O loop must have no path to it.
    """

    def __init__(self) -> None:
        self.runtime = Runtime()
        self.lease = Lease(self.runtime)
        self.managed = ManagedResources(_is_closed=lambda: self._is_closed)
        self._is_closed = False

    def __enter__(self) -> Self:
        if self.runtime.closed:
            run_blocking(self.runtime.wait_until_closed())
        self.runtime.reopen()
        self._is_closed = False
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_closed = True
        try:
            self.managed.close()  # First, since they may still need the clients.
        finally:
            run_blocking(self.runtime.close())


def start_required(clients: Mapping[str, MCPClient], lifetime: Lifetime) -> None:
    """Connect the required clients side by side, and raise the first failure among them."""
    lifetime.runtime.ensure_open()
    given = clients.values() if isinstance(clients, Mapping) else ()  # A test may have put a mock there.
    required = [handle for handle in map(handle_of, given) if handle and handle.is_needed]
    done: Channel[Job[None]] = Channel(len(required))
    try:
        for handle in required:
            handle.runtime.submit(handle.connect, on_done=done.put)
        for _ in required:
            run_blocking(done.__anext__()).result()
    except BaseException:
        for handle in required:  # dependency-injector unwinds nothing after a failure.
            handle.runtime.call_if_running(handle.entry.pool.close_now)
        raise
