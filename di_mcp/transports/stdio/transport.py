"""JSON-RPC as lines on a child's standard streams."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    ConnectError,
    ConnectionGoneError,
    LimitError,
    OutcomeUnknownError,
    before_sending,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import descriptors
from di_mcp.runtime.pacing import LoopShare
from di_mcp.transports import wire
from di_mcp.transports.base import NO_WORK, RETRY_ADVICE, Headers, Transport
from di_mcp.transports.floods import LogAllowance
from di_mcp.transports.stdio.child import Child, wait_until
from di_mcp.transports.stdio.freeze import FreezeCheck
from di_mcp.transports.stdio.launch import Launch
from di_mcp.transports.stdio.output import LineFramer, Oversized, PacedPipe, StderrLog
from di_mcp.transports.wire import EDGE, Message, RequestId

if sys.platform == "win32":
    from di_mcp.transports.stdio.windows import WindowsChild as PlatformChild
else:
    from di_mcp.transports.stdio.posix import PosixChild as PlatformChild

logger = logging.getLogger("di_mcp.transports")

MAX_BACKLOG = 256 * 2**20
# A grandchild can keep the pipes open after the server has exited, so its status is polled too.
_EXIT_POLL_INTERVAL = 0.5


class StdioTransport(Transport):
    """Starts a server's process, and exchanges one JSON-RPC message a line with it."""

    def __init__(self, client: str, max_message_size: int, launch: Launch) -> None:
        super().__init__(client, max_message_size)
        self._launch = launch
        self._framer = LineFramer(max_message_size)
        self._stderr = StderrLog(client)
        self._output = PacedPipe(self._share, self._split, self._read_line)
        self._errors = PacedPipe(LoopShare(), lambda chunk: [chunk], self._stderr.feed)
        self._noise: deque[bytes] = deque(maxlen=5)
        self._noise_allowance = LogAllowance(client, "lines of output that is not JSON-RPC")
        self._freeze = FreezeCheck(self._tasks, self._being_worked_on, self._on_frozen)
        self._is_frozen = False
        self._child: Child | None = None
        self._is_unusable = asyncio.Event()
        self._bytes_sent = 0
        self._offsets: dict[RequestId, int] = {}
        self._idle_requests: set[RequestId] = set()

    @property
    def is_alive(self) -> bool:
        is_up = self._gone is None and not self._is_frozen
        return is_up and self._child is not None and not self._child.has_exited()

    async def open(self) -> None:
        try:
            child = PlatformChild(self._launch, self._output.feed, self._errors.feed, self._is_unusable.set)
        except (OSError, ValueError) as error:
            raise ConnectError(
                f"{self._launch.argv[0]} could not be started: {error}",
                client=self.client,
                fix=descriptors.advice(error) or "Check that `command` is a program that this user can run.",
            ) from None
        self._child = self._output.child = self._errors.child = child
        self._tasks.spawn(self._supervise(child))

    def begin_request(self, message: Message, headers: Headers) -> Awaitable[Message]:
        request_id = message["id"]
        self._write(message)
        self._offsets[request_id] = self._bytes_sent - 1
        if message.get("method") in NO_WORK:
            self._idle_requests.add(request_id)
        return self._expect(message)

    def end_request(self, request_id: RequestId) -> None:
        super().end_request(request_id)
        self._offsets.pop(request_id, None)
        self._idle_requests.discard(request_id)

    async def notify(self, message: Message, headers: Headers = None) -> None:
        self._write(message)

    def note_timeout(self, ping: Callable[[], Awaitable[object]]) -> None:
        if self.is_alive:
            self._freeze.note_timeout(ping)

    def diagnosis(self) -> str:
        lines = "\n  ".join(map(_quoted, self._noise))
        noise = f"\nIts output, which is not JSON-RPC:\n  {lines}" if lines else ""
        tail = self._stderr.tail
        return noise + ("\nThe end of its stderr:\n  " + tail.replace("\n", "\n  ") if tail else "")

    async def _release(self) -> None:
        await self._tasks.cancel()
        child, self._child = self._child, None
        if child is not None:
            try:
                self._stop_pacing()
                await child.stop()
                await child.drain()
            finally:
                child.release()
                self._stderr.close()
                self._noise_allowance.dropped.report()

    def _write(self, message: Message) -> None:
        line = self._encode(message) + b"\n"
        assert self._child is not None
        if self._child.backlog > MAX_BACKLOG:
            reason = f"the server has stopped reading, and {MAX_BACKLOG} bytes are waiting for it."
            fix = "Restart it with close() and start()."
            raise before_sending(LimitError(reason, client=self.client, fix=fix))
        self._child.write(line, may_wait=len(self._offsets) > len(self._idle_requests))
        self._bytes_sent += len(line)

    def _split(self, chunk: bytes) -> list[bytes | Oversized]:
        if not chunk:
            self._is_unusable.set()
        lines = self._framer.feed(chunk or b"\n")
        if not lines and self._framer.is_skipping:
            return [b""]  # An endless line is a flood too. This blank is skipped, but its time counts.
        return lines

    def _read_line(self, line: bytes | Oversized) -> None:
        if isinstance(line, Oversized):
            self._on_oversized(line)
            return
        try:
            messages = wire.decode(line)
        except ValueError as cause:
            messages = self._salvage(line, cause)
        for message in messages:
            self._freeze.note_message()
            self._deliver(message)

    def _stop_pacing(self) -> None:
        self._output.stop_pacing()
        self._errors.stop_pacing()

    def _on_oversized(self, line: Oversized) -> None:
        if line.tail is None and wire.sniff_id(line.head, b"") is None:
            return  # The id is at the end, where some servers put it.
        if not self._reject(line.head, line.tail or b"", self._too_large()) and line.tail is not None:
            logger.warning("Client %r: skipped a message larger than max_message_size", self.client)

    def _salvage(self, line: bytes, cause: ValueError) -> list[Message]:
        """Deal with a line that is not JSON-RPC: a broken reply, noise, or noise before a message."""
        if not line.strip():
            return []
        if self._reject(line[:EDGE], line[-EDGE:], self._unreadable(line, cause)):
            return []
        messages: list[Message] = []
        if (start := line.find(b'{"')) > 0 and b'"jsonrpc"' in line:
            with suppress(ValueError):
                messages, line = wire.decode(line[start:]), line[:start]
        self._noise.append(line[:8192])
        if self._noise_allowance.take(1):
            logger.warning("Client %r: skipped output that is not JSON-RPC: %s", self.client, _quoted(line))
        return messages

    def _being_worked_on(self) -> list[asyncio.Future[Message]]:
        taken = self._child.bytes_taken() if self._child else 0
        read = {request_id for request_id, end in self._offsets.items() if end <= taken}
        return [self._pending[request_id] for request_id in read - self._idle_requests]

    def _on_frozen(self) -> None:
        self._is_frozen = True
        self._is_unusable.set()

    async def _supervise(self, child: Child) -> None:
        while not (self._is_unusable.is_set() or child.has_exited()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_unusable.wait(), _EXIT_POLL_INTERVAL)
        await wait_until(child.has_exited, _EXIT_POLL_INTERVAL)
        ending = (
            "had stopped answering, even a ping, and was ended" if self._is_frozen else child.describe_exit()
        )
        await child.kill()  # With the whole group gone, what is unread stays unread.
        self._stop_pacing()
        await child.drain()
        self._gone = f"the server {ending}.{self.diagnosis()}"
        self._fail_by_what_was_read(child.bytes_taken(), self._gone)
        self.on_lost(ConnectError(self._gone, client=self.client))

    def _fail_by_what_was_read(self, bytes_taken: int, reason: str) -> None:
        """Fail each pending request. Only one that the server never read is safe to send again."""
        for request_id, end in self._offsets.items():
            if end > bytes_taken:
                self._fail(request_id, ConnectionGoneError(reason, client=self.client))
            else:
                error = OutcomeUnknownError(
                    f"{reason}\n{OUTCOME_UNKNOWN}", client=self.client, fix=RETRY_ADVICE
                )
                self._fail(request_id, error)


def _quoted(line: bytes) -> str:
    return excerpt(line[:8192].decode(errors="replace"))
