"""One HTTP/1.1 connection: writes an httpx request as it is, and reads the response with httptools."""

import asyncio
import ssl
from collections import deque
from collections.abc import Callable
from typing import Self

import httptools
import httpx

from di_mcp.runtime.pacing import LoopShare

_FRAMING = frozenset({b"content-length", b"transfer-encoding"})
_BODILESS = frozenset({"GET", "HEAD", "OPTIONS"})
_READ_AHEAD = 65_536
# This much is parsed in one step. It may hold thousands of tiny chunks.
_PIECE = 32_768
# Bounds all that comes between two pieces of content: headers, interim responses, trailers, chunks' frames.
_MOST_FRAMING = 131_072
_MOST_HEADERS = 200
# httpx parses a redirect's address in one step, even if it is not followed.
_LONGEST_LOCATION = 16_384
# A smaller read is too quick to be worth timing.
_TIMED_READ = 4096


def encode(request: httpx.Request, target: bytes, more_headers: list[tuple[bytes, bytes]]) -> bytes:
    """Return a request, whose body has been read, as it goes on the wire."""
    method, body = request.method, request.content
    # The length is counted here: with a wrong one, the server would take part of a body for a request.
    headers = [each for each in request.headers.raw if each[0].lower() not in _FRAMING] + more_headers
    if body or method not in _BODILESS:
        headers.append((b"content-length", b"%d" % len(body)))
    if not (headers and headers[0][0].lower() == b"host") and "host" not in request.headers:
        headers.insert(0, (b"host", request.url.netloc))
    head = b"%s %s HTTP/1.1\r\n%s" % (method.encode(), target, b"\r\n".join(map(b": ".join, headers)))
    if not head.count(b"\r") == head.count(b"\n") == len(headers) or head.find(b"\0") >= 0 or " " in method:
        raise ValueError("A header holds a line break, or the method is not one word, so nothing was sent.")
    return b"%s\r\n\r\n%s" % (head, body)


class HTTPConnection(asyncio.Protocol):
    """Holds what has arrived until it is read. Nothing is parsed before that, so the reader sets the pace.

    Attributes:
        is_idle: No request is under way, so whatever arrives is nobody's and ends the connection.
    """

    transport: asyncio.Transport
    # Reading is paused here, below TLS, which loses what it holds if the server closes during a pause.
    _socket: asyncio.Transport

    def __init__(self) -> None:
        self.is_idle = self.is_closed = self._is_paused = self._is_released = False
        self._loop = asyncio.get_running_loop()
        self._unread: deque[bytes] = deque()
        self._unread_size = 0
        self._arrival: asyncio.Future[None] | None = None
        self._failure: Exception | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self._socket = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        if self.is_idle:
            self.drop()
            return
        for start in range(0, len(data), _PIECE):
            self._unread.append(piece := data[start : start + _PIECE])
            self._unread_size += len(piece) + 64  # Each piece costs memory, however small.
        if self._unread_size > _READ_AHEAD and not self._is_paused:
            self._is_paused = True
            self._socket.pause_reading()
        self._wake()

    def eof_received(self) -> None:
        """The loop reports the loss only later, and never if the server leaves a request half read."""
        self.is_closed = True
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.is_closed:
            self.is_closed, self._failure = True, error
        self._is_released = True
        self._wake()

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        if self._unread or self.is_closed:  # Plain bytes would be taken for the server's.
            raise ConnectionResetError("the peer spoke or closed before the TLS handshake")
        secured = await self._loop.start_tls(self.transport, self, context, server_hostname=host.rstrip("."))
        if secured is None:
            raise ConnectionResetError("the connection closed during the TLS handshake")
        self.transport = secured

    @property
    def is_reusable(self) -> bool:
        """A server that answers before it has the whole request may never read the rest."""
        return not (self.is_closed or self._unread or self._is_paused or self._socket.get_write_buffer_size())

    async def read(self, timeout: float | None) -> bytes:
        """Return the next bytes, or none after an orderly close."""
        if not (self._unread or self.is_closed):
            self._arrival = self._loop.create_future()
            try:
                await (self._arrival if timeout is None else asyncio.wait_for(self._arrival, timeout))
            except TimeoutError:
                raise httpx.ReadTimeout("no reply within the time allowed") from None
        if not self._unread:
            if self._failure is not None:
                raise httpx.ReadError(str(self._failure))
            return b""
        data = self._unread.popleft()
        self._unread_size -= len(data) + 64
        if self._is_paused and not (self._unread or self.is_closed):
            self._is_paused = False
            self._socket.resume_reading()
        return data

    def drop(self) -> None:
        if self._is_released:
            return
        self.connection_lost(ConnectionAbortedError("the connection was closed"))
        # An orderly close waits for the server, to take what is unsent or to end TLS, and outlives the loop.
        if self.transport is not self._socket or self._socket.get_write_buffer_size():
            self._socket.abort()
        else:
            self._socket.close()

    def _wake(self) -> None:
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)


class Response(httpx.AsyncByteStream):
    """Parses one response, and is the stream of its body. The methods named `on_` are the parser's callbacks.

    Args:
        keep: Takes the connection once the response has ended, if it is fit for another request. It is None
            for the answer to CONNECT, which ends with its headers and leaves the connection open.
        share: Paces it together with others. With None, it is paced alone.
    """

    def __init__(
        self,
        connection: HTTPConnection,
        timeout: float | None,
        keep: Callable[[HTTPConnection], object] | None,
        share: LoopShare | None,
    ) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._content: list[bytes] = []
        self.on_body = self._content.append
        self._connection = connection
        self._timeout = timeout
        self._keep = keep
        self._framing = 0
        self._is_complete = self._keeps_alive = False
        self._share = share
        self._failure: httpx.ReadError | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    async def read_head(self) -> None:
        try:
            while not self.status:
                self._feed(await self._connection.read(self._timeout))
                if self._failure is not None and not self.status:
                    raise self._failure
        except BaseException:
            await self.aclose()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._content:
            if self._failure is not None:  # Only now, since a whole reply may have come before the break.
                raise self._failure
            if self._parser is None:
                raise StopAsyncIteration
            data = await self._connection.read(self._timeout)
            if len(data) < _TIMED_READ:
                self._feed(data)
                continue
            share = self._share = self._share or LoopShare()
            share.begin()
            self._feed(data)
            if 32 * len(self._content) > len(data) or 2 * sum(map(len, self._content)) < len(data):
                self._content[:] = filter(None, [b"".join(self._content)])
                await share.pace()  # It is more frames than content.
        piece = b"".join(self._content)
        self._content.clear()
        return piece

    async def aclose(self) -> None:
        if self._parser is not None:
            self._end(httpx.ReadError("the response was closed"))

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._is_complete or len(self.headers) == _MOST_HEADERS:
            raise ValueError("too many headers")
        if len(value) > _LONGEST_LOCATION and name.lower() == b"location":
            raise ValueError("its location is too long")
        self.headers.append((name, value.rstrip()))

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ValueError("a second response")

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200 or status == 101:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()
        else:
            self.headers.clear()

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)

    def _feed(self, data: bytes) -> None:
        if self._parser is None:
            return
        if not data:
            given = httpx.Headers(self.headers)
            is_chunked = "chunked" in given.get("transfer-encoding", "").lower()
            is_whole = self.status and not (is_chunked or "content-length" in given)
            self._end(
                None if is_whole else httpx.ReadError("the server disconnected before the end of its reply")
            )
            return
        had_head = self.status
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            failure = httpx.ReadError(f"the reply is not valid HTTP: {error.__context__ or error}")
            self._end(None if self._is_complete else failure)
            return
        self._framing = 0 if self._content or self.status != had_head else self._framing + len(data)
        if self._keep is None and self.status:
            self._parser = None
        elif self._is_complete and self._keep and self._keeps_alive and self._connection.is_reusable:
            self._parser = None
            self._keep(self._connection)
        elif self._is_complete:
            self._end(None)
        elif self._framing > _MOST_FRAMING:
            self._end(httpx.ReadError(f"the reply has more than {_MOST_FRAMING} bytes of headers"))

    def _end(self, failure: httpx.ReadError | None) -> None:
        self._parser, self._failure = None, failure
        self._connection.drop()
