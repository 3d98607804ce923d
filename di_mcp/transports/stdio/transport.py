"""JSON-RPC as lines on a child's standard streams."""

import asyncio
import logging
import sys
from collections import deque
from contextlib import suppress

from di_mcp.errors import ConnectError, LimitError, OutcomeUnknownError
from di_mcp.redaction import excerpt
from di_mcp.transports import wire
from di_mcp.transports.base import OUTCOME_UNKNOWN, RETRY_ADVICE, ConnectionGoneError, Headers, Transport
from di_mcp.transports.stdio.child import Child, wait_until
from di_mcp.transports.stdio.framing import EDGE, LineFramer, Oversized
from di_mcp.transports.stdio.launch import Launch
from di_mcp.transports.stdio.stderr import StderrLog
from di_mcp.transports.wire import Message, RequestId

if sys.platform == "win32":
    from di_mcp.transports.stdio.windows import WindowsChild as PlatformChild
else:
    from di_mcp.transports.stdio.posix import PosixChild as PlatformChild

logger = logging.getLogger("di_mcp.transports")

MAX_BACKLOG = 256 * 2**20
# A grandchild can hold the pipes open, so their end does not always tell of the server's.
_EXIT_POLL_INTERVAL = 0.5


class StdioTransport(Transport):
    def __init__(self, client: str, max_message_size: int, launch: Launch) -> None:
        super().__init__(client, max_message_size)
        self._launch = launch
        self._framer = LineFramer(max_message_size)
        self._stderr = StderrLog(client)
        self._noise: deque[str] = deque(maxlen=5)
        self._child: Child | None = None
        self._pipe_broke = asyncio.Event()
        self._bytes_sent = 0
        self._offsets: dict[RequestId, int] = {}

    @property
    def is_alive(self) -> bool:
        return self._gone is None and self._child is not None and not self._child.has_exited()

    async def open(self) -> None:
        try:
            self._child = PlatformChild(
                self._launch, self._on_stdout, self._stderr.feed, self._pipe_broke.set
            )
        except (OSError, ValueError) as error:
            raise ConnectError(
                f"{self._launch.argv[0]} could not be started: {error}",
                client=self.client,
                fix="Check that `command` is a program that this user can run.",
            ) from None
        self._tasks.spawn(self._supervise(self._child))

    async def request(self, message: Message, headers: Headers = None) -> Message:
        request_id = message["id"]
        self._write(message)
        self._offsets[request_id] = self._bytes_sent - 1
        reply = self._expect(request_id)
        try:
            return await reply
        finally:
            del self._pending[request_id], self._offsets[request_id]

    async def notify(self, message: Message, headers: Headers = None) -> None:
        self._write(message)

    def diagnosis(self) -> str:
        noise = "\nIts output, which is not JSON-RPC:\n  " + "\n  ".join(self._noise) if self._noise else ""
        tail = self._stderr.tail
        return noise + ("\nThe end of its stderr:\n  " + tail.replace("\n", "\n  ") if tail else "")

    async def _release(self) -> None:
        await self._tasks.cancel()
        child, self._child = self._child, None
        if child is not None:
            try:
                await child.stop()
                await child.drain()
            finally:
                child.release()

    def _write(self, message: Message) -> None:
        line = self._encode(message) + b"\n"
        assert self._child is not None
        if self._child.backlog > MAX_BACKLOG:
            raise LimitError(
                f"the server has stopped reading, and {MAX_BACKLOG} bytes are waiting for it.",
                client=self.client,
                fix="Restart it with close() and start().",
            )
        self._child.write(line)
        self._bytes_sent += len(line)

    def _on_stdout(self, chunk: bytes) -> None:
        for line in self._framer.feed(chunk or b"\n"):
            if isinstance(line, Oversized):
                self._on_oversized(line)
                continue
            try:
                messages = wire.decode(line)
            except ValueError as cause:
                messages = self._salvage(line, cause)
            for message in messages:
                self._deliver(message)
        if not chunk:
            self._pipe_broke.set()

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
        self._noise.append(excerpt(line[:8192].decode(errors="replace")))
        logger.warning("Client %r: skipped output that is not JSON-RPC: %s", self.client, self._noise[-1])
        return messages

    async def _supervise(self, child: Child) -> None:
        while not (self._pipe_broke.is_set() or child.has_exited()):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._pipe_broke.wait(), _EXIT_POLL_INTERVAL)
        await wait_until(child.has_exited, _EXIT_POLL_INTERVAL)
        ending = child.describe_exit()
        await child.kill()  # With the whole group gone, what is unread stays unread.
        await child.drain()
        self._gone = f"the server {ending}.{self.diagnosis()}"
        self._fail_by_what_was_read(child.bytes_taken(), self._gone)
        self.on_lost(ConnectError(self._gone, client=self.client))

    def _fail_by_what_was_read(self, bytes_taken: int, reason: str) -> None:
        for request_id, end in self._offsets.items():
            if end > bytes_taken:
                self._fail(request_id, ConnectionGoneError(reason, client=self.client))
            else:
                error = OutcomeUnknownError(
                    f"{reason}\n{OUTCOME_UNKNOWN}", client=self.client, fix=RETRY_ADVICE
                )
                self._fail(request_id, error)
