"""Keeps a server that says too much from costing the others their share of the I/O loop, or of the log."""

import asyncio
import logging
import threading
import time

from di_mcp.runtime import in_empty_context

logger = logging.getLogger("di_mcp.transports")

# What nobody asked for is read for this long at a time, and all of it together gets a fifth of the loop.
_TURN = 0.001
_PAUSE_FACTOR = 4
_LONGEST_PAUSE = 1.0
# A server's request is answered later, in a task, where its time cannot be measured.
REQUEST_COST = 0.0003

BURST, PER_SECOND = 1000, 100
_QUIET, _REPORT_EVERY = 1.0, 60.0


class _ThisLoop(threading.local):
    paused_until = 0.0


_this_loop = _ThisLoop()


class LoopShare:
    """Tells a reader when to pause. The server then waits with the rest, so nothing is lost."""

    __slots__ = ("_mark", "_since", "_used")

    def __init__(self) -> None:
        self._mark = self._since = self._used = 0.0

    def begin(self) -> None:
        """Reading starts."""
        self._mark = time.perf_counter()

    def charge(self, seconds: float) -> None:
        self._used += seconds

    def forgive(self) -> None:
        """A reply has come. Those come only as fast as we ask, and may bring a few messages along."""
        self._used = 0.0
        self._mark = self._since = time.perf_counter()

    def owed_pause(self) -> float:
        """After each message. Return how long to stop reading."""
        now = time.perf_counter()
        self._used += now - self._mark
        self._mark = now
        if self._used < _TURN:
            return 0.0
        # The time in which it was quiet counts as pause, so a server that only chats never waits.
        owed = min(self._used * (1 + _PAUSE_FACTOR) - (now - self._since), _LONGEST_PAUSE)
        self._used, self._since = 0.0, now
        if owed > 0:
            self._since = _this_loop.paused_until = max(_this_loop.paused_until, now) + owed
        return self._since - now


class Dropped:
    """Counts what is dropped, and says so once: when it has stopped, or each minute while it goes on.

    Args:
        what: Follows the number in the warning.
    """

    def __init__(self, client: str, what: str) -> None:
        self._client = client
        self._what = what
        self._count = 0
        self._first = self._last = 0.0

    def add(self, count: int = 1) -> None:
        self._last = time.monotonic()
        if not self._count:
            self._first = self._last
            self._check_later()
        self._count += count

    def report(self) -> None:
        if self._count:
            logger.warning("Client %r: dropped %d %s", self._client, self._count, self._what)
            self._count = 0

    def _check_later(self) -> None:
        in_empty_context(asyncio.get_running_loop().call_later, _QUIET, self._check)

    def _check(self) -> None:
        now = time.monotonic()
        if not self._count or now - self._last >= _QUIET or now - self._first >= _REPORT_EVERY:
            self.report()
        else:
            self._check_later()


class LogAllowance:
    """How many of a server's lines may go to the log: `BURST` at once, and `PER_SECOND` from then on."""

    def __init__(self, client: str, what: str) -> None:
        self.dropped = Dropped(client, f"{what} from the log, which takes {PER_SECOND} a second")
        self._left = float(BURST)
        self._counted_at = time.monotonic()

    def take(self, lines: int) -> int:
        """Return how many of these may be logged."""
        now = time.monotonic()
        self._left = min(BURST, self._left + (now - self._counted_at) * PER_SECOND)
        granted, self._counted_at = min(lines, int(self._left)), now
        self._left -= granted
        if granted < lines:
            self.dropped.add(lines - granted)
        return granted
