"""What the two HTTP transports share."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import httpx

from di_mcp.errors import TransportError
from di_mcp.transports import wire
from di_mcp.transports.base import Refusal, Transport
from di_mcp.transports.http.endpoint import Endpoint, chunks, media_type, read_up_to
from di_mcp.transports.http.sse import Event, EventTooLargeError, SSEParser

EVENT_STREAM = "text/event-stream"
# A response that is read to its end leaves the connection fit for the next request.
DRAIN_TIMEOUT = 1.0
_ERROR_BODY_LIMIT = 2**20
# Small enough that parsing one never holds up the loop.
_PIECE_SIZE = 16_384


class HTTPTransport(Transport):
    def __init__(self, endpoint: Endpoint, max_message_size: int) -> None:
        super().__init__(endpoint.client, max_message_size)
        self._endpoint = endpoint

    @property
    def awaits_login(self) -> bool:
        return self._endpoint.awaits_login

    async def _read_body(self, response: httpx.Response) -> bytes:
        try:
            body = await read_up_to(response, self.max_message_size)
        except httpx.HTTPError as error:
            raise self._endpoint.connection_error(error) from None
        if len(body) > self.max_message_size:
            raise self._too_large()
        return body

    async def _drain(self, response: httpx.Response) -> None:
        with suppress(TimeoutError, TransportError):
            await asyncio.wait_for(self._read_body(response), DRAIN_TIMEOUT)

    async def _read_events(
        self, response: httpx.Response, parser: SSEParser, take: Callable[[Event], None]
    ) -> None:
        share = self._share
        try:
            async for chunk in chunks(response):
                for start in range(0, len(chunk), _PIECE_SIZE):
                    piece = chunk[start : start + _PIECE_SIZE]
                    share.begin()
                    for event in parser.feed(piece):
                        take(event)
                        if pause := share.owed_pause():
                            await self._pause(pause)
                    # Comments cost time too. The middle of one large message is no flood.
                    if not parser.is_in_long_line and (pause := share.owed_pause()):
                        await self._pause(pause)
        except httpx.HTTPError as error:
            raise self._endpoint.connection_error(error) from None
        except EventTooLargeError:
            raise self._too_large() from None

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._share.begin()

    async def _read_refusal(self, response: httpx.Response) -> Refusal:
        """Return the JSON-RPC error in an unwanted response, or raise the error that describes it."""
        body = b""
        with suppress(httpx.HTTPError):
            body = await read_up_to(response, _ERROR_BODY_LIMIT)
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
