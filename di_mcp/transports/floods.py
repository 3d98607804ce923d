"""Keeps a server that says too much from filling the log, and counts what it makes us drop."""

import asyncio
import logging
import time

from di_mcp.runtime import in_empty_context

logger = logging.getLogger("di_mcp.transports")

# A server's request is answered later, in a task, where its time cannot be measured.
REQUEST_COST = 0.0003

BURST, PER_SECOND = 1000, 100
_QUIET, _REPORT_EVERY = 1.0, 60.0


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
