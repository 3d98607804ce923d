"""Reads a child's output as lines, without letting a flood take the I/O loop, and logs its stderr."""

import asyncio
import codecs
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

from di_mcp.logs import name_subject
from di_mcp.redaction import printable, redact
from di_mcp.runtime.pacing import LoopShare
from di_mcp.transports.floods import LogAllowance
from di_mcp.transports.stdio.child import Child
from di_mcp.transports.wire import EDGE

T = TypeVar("T")
_KEPT_CHARACTERS = 32_768
_QUOTED_CHARACTERS = 2_000
# An endless line is logged in pieces. This much stays behind, so that no secret is cut in two.
_OVERLAP = 8_192


class Oversized(NamedTuple):
    """The first and last bytes of a line that is past the limit.

    It is reported twice: with no tail as soon as it passes the limit, and whole when it ends.
    """

    head: bytes
    tail: bytes | None


class LineFramer:
    """Splits chunks into lines at LF. The lines are the same however the bytes were chunked."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._parts: list[bytes] = []
        self._size = 0
        self._skipping: tuple[bytes, bytes] | None = None

    @property
    def is_skipping(self) -> bool:
        return self._skipping is not None

    def feed(self, chunk: bytes) -> list[bytes | Oversized]:
        *ended, rest = chunk.split(b"\n")
        found: list[bytes | Oversized] = []
        for part in ended:
            if not self._size and len(part) <= self._limit:
                found.append(part)
                continue
            self._add(part, found)
            found.append(Oversized(*self._skipping) if self._skipping else b"".join(self._parts))
            self._parts, self._size, self._skipping = [], 0, None
        if rest:
            self._add(rest, found)
        return found

    def _add(self, part: bytes, found: list[bytes | Oversized]) -> None:
        self._size += len(part)
        if self._skipping is not None:
            head, tail = self._skipping
            self._skipping = head, (tail + part[-EDGE:])[-EDGE:]
            return
        self._parts.append(part)
        if self._size > self._limit:
            head = b"".join(piece[:EDGE] for piece in self._parts[:EDGE])[: min(EDGE, self._limit)]
            tail = b"".join(piece[-EDGE:] for piece in self._parts[-EDGE:])[-EDGE:]
            self._parts, self._skipping = [], (head, tail)
            found.append(Oversized(head, None))


class PacedPipe(Generic[T]):
    """Passes on a pipe's output piece by piece, and pauses reading when it has used its share of the loop.

    Attributes:
        child: The process whose pipe is paused. While it is None, nothing is paused.
    """

    def __init__(
        self, share: LoopShare, split: Callable[[bytes], Iterable[T]], take: Callable[[T], None]
    ) -> None:
        self.child: Child | None = None
        self._share = share
        self._split = split
        self._take = take
        self._unread: deque[T] = deque()
        self._is_paused = False

    def feed(self, chunk: bytes) -> None:
        self._share.begin()
        self._unread.extend(self._split(chunk))
        if not self._is_paused:
            self._hand_on()

    def stop_pacing(self) -> None:
        """Read freely from now on, so that an ending child can write its last replies."""
        child, self.child = self.child, None
        self._resume()
        if child is not None:
            child.resume_reading(self.feed)

    def _hand_on(self) -> None:
        unread = self._unread
        while unread:
            self._take(unread.popleft())
            if (pause := self._share.owed_pause()) and self.child is not None:
                self._is_paused = True
                self.child.pause_reading(self.feed)
                asyncio.get_running_loop().call_later(pause, self._resume)
                return

    def _resume(self) -> None:
        self._is_paused = False
        self._share.begin()
        self._hand_on()
        if not self._is_paused and self.child is not None:
            self.child.resume_reading(self.feed)


class StderrLog:
    """Logs a child's stderr line by line, and keeps its end for error messages."""

    def __init__(self, client: str) -> None:
        self._logger = logging.getLogger(f"di_mcp.server.{client}")
        self._logger.addFilter(name_subject)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._allowance = LogAllowance(client, "lines of stderr")
        self._line = ""
        self._tail = ""

    def feed(self, chunk: bytes) -> None:
        """Take the next chunk. An empty one is the end."""
        text = self._decode(chunk, not chunk)
        self._tail = (self._tail + text)[-_KEPT_CHARACTERS:]
        if not self._logger.isEnabledFor(logging.INFO):
            return
        ended, newline, self._line = (self._line + (text if chunk else "\n")).rpartition("\n")
        if len(self._line) > _KEPT_CHARACTERS:
            masked = redact(self._line)
            ended, self._line = ended + newline + masked[:-_OVERLAP], masked[-_OVERLAP:]
        granted = self._allowance.take(ended.count("\n") + 1) if ended else 0
        for line in filter(str.strip, ended.split("\n", granted)[:granted]):
            self._logger.info("%s", printable(redact(line.rstrip())))

    def close(self) -> None:
        self._allowance.dropped.report()

    @property
    def tail(self) -> str:
        return redact(self._tail).replace("\r\n", "\n")[-_QUOTED_CHARACTERS:].strip()
