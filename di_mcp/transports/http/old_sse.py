"""HTTP+SSE, the transport of 2024-11-05: one stream down, and POSTs to the address that it names."""

import asyncio
import logging
from contextlib import nullcontext
from functools import partial

import httpx

from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    ConnectError,
    ConnectionGoneError,
    HTTPStatusError,
    LimitError,
    MCPError,
    OutcomeUnknownError,
    ProtocolError,
    UnreachableError,
)
from di_mcp.transports import wire
from di_mcp.transports.base import RETRY_ADVICE, Headers, Refusal
from di_mcp.transports.http.base import EVENT_STREAM, HTTPTransport, is_event_stream
from di_mcp.transports.http.endpoint import Endpoint, close, masked_url
from di_mcp.transports.http.sse import Event, SSEParser
from di_mcp.transports.wire import EDGE, Message

logger = logging.getLogger("di_mcp.transports")

# How a Streamable HTTP server refuses a GET that has no session.
_MAY_BE_STREAMABLE = (400, 404, 405, 406)


class OldSSETransport(HTTPTransport):
    def __init__(self, endpoint: Endpoint, max_message_size: int) -> None:
        super().__init__(endpoint, max_message_size)
        self._post_url: asyncio.Future[httpx.URL] = self._loop.create_future()

    async def open(self) -> None:
        response = await self._endpoint.send("GET", {"accept": EVENT_STREAM})
        if not is_event_stream(response):
            try:
                raise (await self._read_refusal(response)).http_error
            except HTTPStatusError as error:
                if error.status not in _MAY_BE_STREAMABLE:
                    raise
                fix = "If the server speaks Streamable HTTP, remove `transport: sse`. Otherwise check `url`."
                raise HTTPStatusError(
                    error.reason, status=error.status, client=self.client, fix=fix
                ) from None
            finally:
                await close(response)
        self._tasks.spawn(self._listen(response))
        await self._post_url

    async def begin_request(self, message: Message, headers: Headers) -> Message:
        body = self._encode(message)
        reply = self._expect(message)
        try:
            async with self._budget.requests or nullcontext():
                refusal = await self._post(body, headers)
            return refusal if refusal and not _has_arrived(reply) else await reply
        except MCPError as error:
            # A reply says more than its POST. The end of the stream says more only than a POST that broke.
            if _has_arrived(reply) or (reply.done() and isinstance(error, OutcomeUnknownError)):
                return reply.result()
            raise
        finally:
            if not reply.cancel() and not reply.cancelled():
                reply.exception()  # The POST failed too, and said so first.

    async def notify(self, message: Message, headers: Headers = None) -> None:
        if refusal := await self._post(self._encode(message), headers):
            raise refusal.http_error

    async def _release(self) -> None:
        """There is nothing to send: the session ends when the task that reads its stream is cancelled."""

    async def _post(self, body: bytes, headers: Headers) -> Refusal | None:
        own = {"content-type": "application/json"} | {
            name.lower(): value for name, value in (headers or {}).items()
        }
        try:
            response = await self._endpoint.send("POST", own, body, self._post_url.result())
        except UnreachableError as error:
            raise ConnectionGoneError(error.reason, client=self.client, fix=error.fix) from None
        try:
            if response.status_code in (404, 410):
                raise ConnectionGoneError(
                    f"{masked_url(response.url)}, where the server directs messages, answered HTTP "
                    f"{response.status_code}: it does not know the session, or that address leads elsewhere.",
                    client=self.client,
                    fix="If the server has several replicas, route each session to one of them. Behind a "
                    "path prefix, it must be told the prefix, or the proxy must route that address too.",
                )
            if not response.is_success:
                return await self._read_refusal(response)
            await self._drain(response)
            return None
        finally:
            await close(response)

    async def _listen(self, response: httpx.Response) -> None:
        failure: MCPError = ProtocolError("the server ended the event stream.", client=self.client)
        try:
            await self._read_events(
                response,
                SSEParser(self.max_message_size),
                partial(self._messages_in, response.url),
                self._deliver,
            )
        except MCPError as error:
            failure = error
        finally:
            await close(response)
        if not self._post_url.done():
            self._post_url.set_exception(failure)
            return
        self._gone = failure.reason.partition("\n")[0]
        unknown = OutcomeUnknownError(
            f"{self._gone}\n{OUTCOME_UNKNOWN}", client=self.client, fix=RETRY_ADVICE
        )
        self._fail_pending(failure if isinstance(failure, LimitError) else unknown)
        self.on_lost(ConnectError(self._gone, client=self.client))

    def _messages_in(self, base: httpx.URL, event: Event) -> list[Message]:
        if event.name == "endpoint" and not self._post_url.done():
            reference = event.data[:65_536].decode(errors="replace").strip()
            self._post_url.set_result(self._endpoint.resolve_same_origin(base, reference, "directs messages"))
        elif event.name == "message":
            try:
                return wire.decode(event.data)
            except ValueError as cause:
                error = self._unreadable(event.data, cause)
                if not self._reject(event.data[:EDGE], event.data[-EDGE:], error):
                    logger.debug("Skipped an event. %s", error)
        return []


def _has_arrived(reply: asyncio.Future[Message]) -> bool:
    return reply.done() and reply.exception() is None
