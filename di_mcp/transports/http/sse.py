"""A parser for server-sent events."""

from typing import NamedTuple

_BOM = b"\xef\xbb\xbf"
# Room for a field's name beside data of the largest size.
_FIELD_ALLOWANCE = 16
# A longer id is ignored, since it could not go back in a header.
_LONGEST_ID = 4096


class EventTooLargeError(ValueError):
    """An event, or one line of it, is past the limit."""


class Event(NamedTuple):
    name: str
    data: bytes


class SSEParser:
    """Any chunking of the same bytes gives the same events. Lines end in CR, LF or CRLF only.

    Attributes:
        last_id: The id of the last whole event, from which a stream is resumed.
        retry: The pause in seconds that the server asked for before reconnecting.
    """

    def __init__(self, limit: int) -> None:
        self.last_id: bytes | None = None
        self.retry: float | None = None
        self._limit = limit
        self.restart()

    def restart(self) -> None:
        """Begin a new stream: drop what is half read, and keep the id and the pause."""
        self._line, self._data = bytearray(), bytearray()
        self._name = ""
        self._id = self.last_id
        self._after_cr = False
        self._at_start = True

    @property
    def size(self) -> int:
        """How many bytes of an unfinished event it holds."""
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if chunk.find(b"\r") >= 0:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *ended, rest = chunk.split(b"\n")
        events = []
        for line in ended:
            if self._line or len(line) > self._limit:
                self._add(line)
                line, self._line = bytes(self._line), bytearray()
            if self._at_start:
                line, self._at_start = line.removeprefix(_BOM), False
            if line:
                self._read_field(line)
                continue
            if self._data and not self._data.isspace():
                del self._data[-1]
                events.append(Event(self._name or "message", bytes(self._data)))
            self._data.clear()
            self._name, self.last_id = "", self._id
        if rest:
            self._add(rest)
        return events

    def unfinished(self) -> bytes:
        """Return the data of an event whose closing blank line never came."""
        last_id = self.last_id
        events = self.feed(b"\r\n\r\n")
        self.last_id = last_id
        return events[0].data if events else b""

    def _add(self, part: bytes) -> None:
        self._line += part
        if len(self._line) > self._limit + _FIELD_ALLOWANCE:
            raise EventTooLargeError

    def _read_field(self, line: bytes) -> None:
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value
            self._data += b"\n"
            if len(self._data) > self._limit + 1:
                raise EventTooLargeError
        elif field == b"event":
            self._name = value[:64].decode(errors="replace")
        elif field == b"id" and b"\0" not in value and len(value) <= _LONGEST_ID:
            self._id = value or None
        elif field == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000
