"""Splits a byte stream into lines of bounded size."""

from typing import NamedTuple

from di_mcp.transports.wire import EDGE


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
