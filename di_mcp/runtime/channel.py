"""A bounded queue from the I/O loop to one caller, sync or async."""

import threading
from collections import deque
from typing import Generic, Self, TypeVar

from di_mcp.runtime.waiting import Waiter

T = TypeVar("T")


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
