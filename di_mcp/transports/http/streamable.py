"""Streamable HTTP: a POST for each message, answered with JSON or an event stream."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import httpx

from di_mcp.errors import OUTCOME_UNKNOWN, ConnectError, HTTPStatusError, MCPError, OutcomeUnknownError
from di_mcp.redaction import Secrets
from di_mcp.transports import wire
from di_mcp.transports.base import Headers, Refusal
from di_mcp.transports.http.base import DRAIN_TIMEOUT, EVENT_STREAM, HTTPTransport
from di_mcp.transports.http.body import close, media_type
from di_mcp.transports.http.endpoint import Endpoint
from di_mcp.transports.http.lost_session import lost_session
from di_mcp.transports.http.reply_stream import ReplyStream
from di_mcp.transports.http.sse import Event, SSEParser
from di_mcp.transports.wire import NO_IDS, Message, RequestId

logger = logging.getLogger("di_mcp.transports")

_POST_HEADERS = {"accept": f"application/json, {EVENT_STREAM}", "content-type": "application/json"}
_DELETE_TIMEOUT = 2.0
_RESUME_PAUSE = 0.2
_RESUME_ATTEMPTS = 3


class StreamableTransport(HTTPTransport):
    """One session with a Streamable HTTP endpoint.

    Attributes:
        version: The agreed protocol version. None during the opening exchange.
        resumable: Whether a broken stream is continued from its last event id.
    """

    is_duplex = False

    def __init__(self, endpoint: Endpoint, max_message_size: int) -> None:
        super().__init__(endpoint, max_message_size)
        self.version: str | None = None
        self.resumable = False
        self.session_id: str | None = None
        self._session_secret: Secrets | None = None  # The id is masked for as long as this is held.
        self._exchanges: dict[RequestId, asyncio.Task[None]] = {}
        self._standalone_streams = 0

    async def open(self) -> None:
        """There is nothing to open before the first request."""

    def begin_request(self, message: Message, headers: Headers) -> Awaitable[Message]:
        body, request_id = self._encode(message), message["id"]
        reply = self._expect(message)
        # In a task of its own, since the reply may come on another stream, or before this one ends.
        exchange = self._exchange(message, body, headers, reply)
        self._exchanges[request_id] = self._tasks.spawn_for_caller(exchange)
        return reply

    def end_request(self, request_id: RequestId) -> None:
        if reply := self._pending.pop(request_id, None):
            exchange = self._exchanges.pop(request_id)
            if reply.cancelled():
                exchange.cancel()
            elif not exchange.done():
                self._loop.call_later(DRAIN_TIMEOUT, exchange.cancel)

    async def notify(self, message: Message, headers: Headers = None) -> None:
        response = await self._post(self._encode(message), headers)
        try:
            if not response.is_success:
                error = (await self._read_refusal(response))["error"]
                raise self._endpoint.refused(response, wire.encode(error))
            await self._drain(response)
        finally:
            await close(response)

    def new_parser(self) -> SSEParser:
        return SSEParser(self.max_message_size)

    async def stream(
        self,
        message: Message | None,
        headers: Headers,
        *,
        parser: SSEParser,
        on_open: Callable[[], object],
        take: Callable[[Message], object] | None = None,
    ) -> Refusal | None:
        """Read one event stream to its end: the body-less one, or the one that answers `message`.

        Each message goes to `take` and then the usual way. A JSON-RPC error that comes in place of the
        stream is returned.
        """
        if message is None:
            response = await self._get(parser, headers)
        else:
            response = await self._post(self._encode(message), headers)
        try:
            if not response.is_success or media_type(response) != EVENT_STREAM:
                return await self._read_refusal(response)
            on_open()
            self._standalone_streams += message is None
            try:
                await self._read_events(response, parser, lambda event: self._take(event, take))
            finally:
                self._standalone_streams -= message is None
            return None
        finally:
            await close(response)

    async def _release(self) -> None:
        await self._tasks.cancel()
        if self.session_id is not None:
            with suppress(MCPError, TimeoutError):
                async with asyncio.timeout(_DELETE_TIMEOUT):
                    await close(await self._endpoint.send("DELETE", self._headers({}, None), b""))
            self.session_id = None

    async def _exchange(
        self, request: Message, body: bytes, headers: Headers, reply: asyncio.Future[Message]
    ) -> None:
        try:
            response = await self._post(body, headers)
            try:
                if request["method"] == "initialize":
                    self._keep_session(response)
                await self._read_reply(response, request["id"], reply)
            finally:
                await close(response)
        except Exception as error:  # A user's hook or auth may raise anything, and the caller should see it.
            if not reply.done():
                reply.set_exception(error)

    async def _read_reply(
        self, response: httpx.Response, request_id: RequestId, reply: asyncio.Future[Message]
    ) -> None:
        answer = partial(self._answer, request_id)
        if not response.is_success:
            if response.status_code < 500:  # It was refused, so the server is not working on it.
                self.unanswered.discard(request_id)
            answer(await self._read_refusal(response))
            if not reply.done():
                raise self._answered_another()
        elif media_type(response) == EVENT_STREAM:
            await self._read_reply_stream(response, reply, answer)
        else:
            body = await self._read_body(response)
            if response.status_code == 202 and not body and self._standalone_streams:
                return  # Some servers accept a request, and answer it on the body-less stream.
            try:
                messages = wire.decode(body)
            except ValueError as cause:
                too_deep = isinstance(cause, wire.TooDeepError)
                raise (
                    self._unreadable(body, cause) if too_deep else self._endpoint.refused(response, body)
                ) from None
            for message in messages:
                answer(message)
            if not reply.done():
                has_reply = any("method" not in message for message in messages)
                raise self._answered_another() if has_reply else self._endpoint.refused(response, body)

    async def _read_reply_stream(
        self, response: httpx.Response, reply: asyncio.Future[Message], answer: Callable[[Message], None]
    ) -> None:
        stream = ReplyStream(self.client, reply, answer, self._unreadable)
        parser = self.new_parser()
        try:
            await self._read_events(response, parser, stream.take)
            if not reply.done():
                with suppress(ValueError):  # The closing blank line may be all that is missing.
                    for message in wire.decode(parser.unfinished()):
                        answer(message)
        except OutcomeUnknownError:
            if not (self.resumable and parser.last_id):
                raise
        if self.resumable and parser.last_id:
            await self._resume(parser, reply, stream.take)
        if not reply.done():
            raise stream.why_no_reply()

    async def _resume(
        self, parser: SSEParser, reply: asyncio.Future[Message], take: Callable[[Event], None]
    ) -> None:
        """Poll for the rest of a stream. The request's deadline ends this, if nothing else does."""
        failures = 0
        while not reply.done() and failures < _RESUME_ATTEMPTS:
            await asyncio.sleep(_RESUME_PAUSE if parser.retry is None else parser.retry)
            try:
                response = await self._get(parser, None)
                try:
                    if not response.is_success or media_type(response) != EVENT_STREAM:
                        return
                    await self._read_events(response, parser, take)
                    failures = 0
                finally:
                    await close(response)
            except (ConnectError, OutcomeUnknownError):
                failures += 1

    def _answer(self, request_id: RequestId, message: Message) -> None:
        """Hand on a message from a request's own response. A reply that names no request is for this one."""
        if "method" not in message and self._names_no_request(message):
            message["id"] = request_id
        self._deliver(message)

    def _names_no_request(self, reply: Message) -> bool:
        if reply.get("id") in NO_IDS:
            return True
        # Servers that refuse a request before they have read it make up an id, such as "server-error".
        sent = self._as_sent(reply["id"])
        return isinstance(reply, Refusal) and isinstance(sent, str) and sent not in self.unanswered.senders

    def _answered_another(self) -> OutcomeUnknownError:
        """The reply is not quoted, since it may be another caller's."""
        return OutcomeUnknownError(
            f"the server's reply has the id of another request, so it was not used.\n{OUTCOME_UNKNOWN}",
            client=self.client,
            fix="Report it to the server's maintainers: the server mixes up its requests.",
        )

    def _take(self, event: Event, take: Callable[[Message], object] | None) -> None:
        try:
            messages = wire.decode(event.data)
        except ValueError as cause:
            if (
                wire.is_damaged(cause)
                and event.name == "message"
                and wire.looks_like_reply(event.data[:4096])
            ):
                raise self._unreadable(event.data, cause) from None
            logger.debug("Client %r: skipped an event that is not JSON-RPC", self.client)
            return
        for message in messages:
            if take is not None:
                take(message)
            self._deliver(message)

    async def _read_refusal(self, response: httpx.Response) -> Refusal:
        try:
            refusal = await super()._read_refusal(response)
        except HTTPStatusError as error:
            raise lost_session(self.client, self.version, response, error) or error from None
        if (lost := lost_session(self.client, self.version, response, refusal)) is not None:
            raise lost
        return refusal

    def _keep_session(self, response: httpx.Response) -> None:
        if response.is_success:
            given = _once(response.headers.get("mcp-session-id", ""))
            self.session_id = given or None
            self._session_secret = Secrets([given] if len(given) > 8 else [])

    def _post(self, body: bytes, headers: Headers) -> Awaitable[httpx.Response]:
        return self._endpoint.send("POST", self._headers(_POST_HEADERS, headers), body)

    async def _get(self, parser: SSEParser, headers: Headers) -> httpx.Response:
        parser.restart()
        own = {"accept": EVENT_STREAM}
        if parser.last_id:
            own["last-event-id"] = parser.last_id.decode(errors="replace")
        return await self._endpoint.send("GET", self._headers(own, headers))

    def _headers(self, own: dict[str, str], extra: Headers) -> dict[str, str]:
        headers = own.copy()
        if self.version is not None:
            headers["mcp-protocol-version"] = self.version
        if self.session_id is not None:
            headers["mcp-session-id"] = self.session_id
        if extra:
            headers.update((name.lower(), value) for name, value in extra.items())
        return headers


def _once(header: str) -> str:
    """Undo a proxy's doubling of the session id, which may hold a comma but no space."""
    parts = header.split(",")
    return parts[0] if len(set(parts)) == 1 else header.partition(", ")[0]
