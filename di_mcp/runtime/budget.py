"""Bounds what one tenant's servers can make us keep and open, over all its clients."""

import asyncio
import math
import sys
from collections import deque
from typing import Any, Self
from weakref import WeakSet, WeakValueDictionary

from di_mcp.errors import LimitError
from di_mcp.runtime.pacing import LoopShare

# A tenant with no call under way has at most the sum of the first three in sockets.
_STREAMS, _IDLE_SOCKETS, _BACKGROUND_REQUESTS, _REQUESTS = 20, 16, 8, 200
_OPERATORS_BACKGROUND_REQUESTS = 32
# A message is parsed in one step, and so is each tool, block or question in it.
_VALUES_IN_MESSAGE = 200_000
_VALUES_IN_ITEM = 10_000
# Reading or writing a number takes the square of its length. No float has so many digits.
_MOST_DIGITS = 400
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_CONTAINERS = (dict, list)
# In a request's `extensions`, it gives the default transport the budget that the request counts against.
BUDGET = "di_mcp.budget"


class Permits:
    """Admits a number of holders at a time. A holder that is collected frees its place."""

    def __init__(self, count: float) -> None:
        self._count = count
        self._holders: WeakSet[object] = WeakSet()

    def admit(self, holder: object) -> bool:
        if len(self._holders) < self._count:
            self._holders.add(holder)
        return holder in self._holders

    def release(self, holder: object) -> None:
        self._holders.discard(holder)


class Budget:
    """What all of one tenant's clients share, on the I/O loop. A client of the operator's has one of no size.

    Attributes:
        is_limited: Whether it has a size, so that what servers send is worth weighing.
        share: Paces all that the tenant's servers send unasked.
        streams, idle_sockets: Permits for the connections that stay open between calls.
        background: Held by each request that no caller waits for, such as an answer to a server.
        requests: Held by each other request of a tenant's.
        listings: Those that are kept, by their digests, so that callers who get the same list share it.
    """

    def __init__(self, size: int | None = None) -> None:
        self.is_limited = limited = size is not None
        self.share = LoopShare() if limited else None
        self.streams = Permits(_STREAMS if limited else math.inf)
        self.idle_sockets = Permits(_IDLE_SOCKETS) if limited else None
        self.background = asyncio.Semaphore(
            _BACKGROUND_REQUESTS if limited else _OPERATORS_BACKGROUND_REQUESTS
        )
        self.requests = asyncio.Semaphore(_REQUESTS) if limited else None
        self.listings: WeakValueDictionary[bytes, Any] = WeakValueDictionary()
        self._size = self._free = math.inf if size is None else size
        self._given_back: deque[int] = deque()

    def take(self, client: str, size: int, what: str) -> None:
        while self._given_back:
            self._free += self._given_back.pop()
        if size > self._free:
            raise LimitError(
                f"{what} would take the tenant's clients past the {self._size / 2**20:g} MiB they share.",
                client=client,
                fix="Have this server send less, remove another, or have `tenants.max_memory` raised.",
            )
        self._free -= size

    def give_back(self, size: int) -> None:
        """Safe on any thread, since the garbage collector may call it."""
        self._given_back.append(size)

    def weigh(self, client: str, item: object) -> int:
        """Return how many bytes one JSON item takes in memory, or raise if it has too many values."""
        size, count, level = 0, 0, [item] if self.is_limited else []
        while level:
            size += sum(map(sys.getsizeof, level))
            inner: list[object] = []
            for value in level:
                if type(value) is str:
                    size += 2 * len(value)  # For its words in a search, and its text in a model's schema.
                elif isinstance(value, _CONTAINERS) and value:
                    if (count := count + len(value)) > _VALUES_IN_ITEM:
                        raise _too_many_values(client, "a tool, a block or another item", _VALUES_IN_ITEM)
                    inner += value
                    inner += value.values() if isinstance(value, dict) else ()
            level = inner
        return size

    def check_message(self, client: str, data: bytes) -> None:
        """Raise if this JSON would take too long to parse, for its many values or its long numbers."""
        if not self.is_limited or len(data) <= _VALUES_IN_MESSAGE:
            return
        if _count_values(data) <= _VALUES_IN_MESSAGE and not _has_long_number(data):
            return
        # Text has commas and digits too. A value has at most a key and a string, which make four quotes.
        plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        if plain.count(b'"') > 4 * _VALUES_IN_MESSAGE:
            raise _too_many_values(client, "a message", _VALUES_IN_MESSAGE)
        without_text = b"".join(plain.split(b'"')[::2])
        if _count_values(without_text) > _VALUES_IN_MESSAGE:
            raise _too_many_values(client, "a message", _VALUES_IN_MESSAGE)
        if _has_long_number(without_text):
            raise LimitError(
                f"a large message from the server has a number of more than {_MOST_DIGITS} digits.",
                client=client,
                fix="Have the server send it as text.",
            )


class Hold:
    """Counts one thing against a budget, until its block ends or it is released or collected.

    Args:
        what: Names the thing in an error, such as "its list of tools".
    """

    __slots__ = ("_budget", "_client", "_what", "size")

    def __init__(self, budget: Budget, client: str, what: str) -> None:
        self.size = 0
        self._budget = budget
        self._client = client
        self._what = what

    def resize(self, size: int) -> Self:
        """Count that many bytes from now on, or raise a `LimitError`."""
        if self._budget.is_limited:
            self._budget.take(self._client, size - self.size, self._what)
            self.size = size
        return self

    def release(self, *exc_info: object) -> None:
        if self.size:
            size, self.size = self.size, 0
            self._budget.give_back(size)

    def __enter__(self) -> Self:
        return self

    __exit__ = __del__ = release


def _count_values(data: bytes) -> int:
    return data.count(b",") + data.count(b"{") + data.count(b"[")


def _has_long_number(data: bytes) -> bool:
    return b"0" * (_MOST_DIGITS + 1) in data.translate(_DIGITS_AS_ZEROS)


def _too_many_values(client: str, what: str, most: int) -> LimitError:
    return LimitError(
        f"{what} from the server has more than {most} values.",
        client=client,
        fix="Have the server send less.",
    )
