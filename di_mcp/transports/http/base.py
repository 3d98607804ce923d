"""What the two HTTP transports share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httpx

from di_mcp.errors import TransportError
from di_mcp.runtime.budget import Hold
from di_mcp.runtime.pacing import take_turn
from di_mcp.transports import wire
from di_mcp.transports.base import Refusal, Transport
from di_mcp.transports.http.endpoint import Endpoint, chunks, media_type
from di_mcp.transports.http.sse import Event, EventTooLargeError, SSEParser
from di_mcp.transports.wire import Message

EVENT_STREAM = "text/event-stream"
# A response that is read to its end leaves the connection fit for the next request.
DRAIN_TIMEOUT = 1.0
_ERROR_BODY_LIMIT = 2**20
# Small enough that parsing one never holds up the loop.
_PIECE_SIZE = 16_384
# A tenant's message that is larger counts against its budget while it arrives, and waits for a turn.
_LARGE = 8192
_CHECKED_APART = 2**18
_GROWTH_IN_PARSING = 32

ReadEvent = Callable[[Event], list[Message]]


class HTTPTransport(Transport):
    def __init__(self, endpoint: Endpoint, max_message_size: int) -> None:
        super().__init__(endpoint.client, max_message_size)
        self._endpoint = endpoint
        self._budget = endpoint.budget
        self._share = endpoint.budget.share or self._share

    @property
    def awaits_login(self) -> bool:
        return self._endpoint.awaits_login

    async def _read_body(self, response: httpx.Response, limit: int | None = None) -> bytes:
        """Return the body, to be parsed at once. With a `limit`, return about that much of its start."""
        body, most = bytearray(), limit or self.max_message_size
        with Hold(self._budget, self.client, "its replies") as hold:
            try:
                async for chunk in chunks(response, self._share):
                    body += chunk
                    if len(body) > most and limit is None:
                        raise self._too_large()
                    if len(body) > _LARGE:
                        hold.resize(len(body))
                    if len(body) > most:
                        break
            except httpx.HTTPError as error:
                raise self._endpoint.connection_error(error) from None
            whole = bytes(body)
            del body
            if hold.size:
                await self._admit(whole)
        self._share.begin()
        return whole

    async def _admit(self, data: bytes) -> None:
        """Check a tenant's large message, and wait for the turn in which to parse it."""
        await take_turn()
        self._budget.check_message(self.client, data)
        if len(data) > _CHECKED_APART:
            await take_turn(has_begun=True)

    async def _deliver_all(
        self, messages: list[Message], size: int, deliver: Callable[[Message], None]
    ) -> None:
        """Take the messages out of the list one by one, so that a pause keeps only the rest of a batch."""
        hold = None
        if len(messages) > 1:
            hold = Hold(self._budget, self.client, "its messages").resize(size * _GROWTH_IN_PARSING)
            messages.reverse()
        try:
            while messages:
                deliver(messages.pop())
                await self._share.pace()
        finally:
            if hold is not None:
                hold.release()

    async def _drain(self, response: httpx.Response) -> None:
        with suppress(TimeoutError, TransportError):
            await asyncio.wait_for(self._read_body(response, _LARGE), DRAIN_TIMEOUT)

    async def _read_events(
        self, response: httpx.Response, parser: SSEParser, read: ReadEvent, deliver: Callable[[Message], None]
    ) -> None:
        share, hold = self._share, Hold(self._budget, self.client, "its replies")
        try:
            async for chunk in chunks(response, share):
                for start in range(0, len(chunk), _PIECE_SIZE):
                    piece, before = chunk[start : start + _PIECE_SIZE], parser.size
                    share.begin()
                    if before + len(piece) > _LARGE:
                        hold.resize(before + len(piece))
                    for event in parser.feed(piece):
                        if hold.size and len(event.data) > _LARGE:
                            await self._admit(event.data)
                            share.begin()
                        await self._deliver_all(read(event), len(event.data), deliver)
                        del event  # The stream may now be quiet for hours.
                    if hold.size:
                        hold.resize(parser.size)
                    # Comments cost time too. The middle of one large message is no flood.
                    if parser.size == before + len(piece):
                        share.end()
                    else:
                        await share.pace()
        except httpx.HTTPError as error:
            raise self._endpoint.connection_error(error) from None
        except EventTooLargeError:
            raise self._too_large() from None
        finally:
            hold.release()

    async def _read_refusal(self, response: httpx.Response) -> Refusal:
        """Return the JSON-RPC error in an unwanted response, or raise the error that describes it."""
        body = b""
        with suppress(TransportError):
            body = await self._read_body(response, _ERROR_BODY_LIMIT)
        with suppress(ValueError):
            (message,) = wire.decode(body)
            if isinstance(message.get("error"), dict) and "code" in message["error"]:
                refusal = Refusal(message)
                refusal.status = response.status_code
                refusal.http_error = self._endpoint.response_error(response, wire.encode(message["error"]))
                return refusal
        raise self._endpoint.response_error(response, body)


def is_event_stream(response: httpx.Response) -> bool:
    return response.is_success and media_type(response) == EVENT_STREAM
