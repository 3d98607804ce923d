"""Streamable HTTP: a POST for each message, answered with JSON or an event stream."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial

import httpx

from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    ConnectError,
    ConnectionGoneError,
    HTTPStatusError,
    MCPError,
    OldSSEServerError,
    OutcomeUnknownError,
)
from di_mcp.redaction import Secrets, excerpt
from di_mcp.runtime.tasks import polling_pause
from di_mcp.transports import wire
from di_mcp.transports.base import RETRY_ADVICE, Headers, Refusal
from di_mcp.transports.http.base import DRAIN_TIMEOUT, EVENT_STREAM, HTTPTransport, ReadEvent, is_event_stream
from di_mcp.transports.http.endpoint import Endpoint, close, masked_url, media_type
from di_mcp.transports.http.sse import Event, SSEParser
from di_mcp.transports.wire import INVALID_REQUEST, NO_IDS, UNSUPPORTED_VERSION, Message, RequestId

logger = logging.getLogger("di_mcp.transports")

_POST_HEADERS = {"accept": f"application/json, {EVENT_STREAM}", "content-type": "application/json"}
_NO_LIMIT = nullcontext()
_DELETE_TIMEOUT = 2.0
_RESUME_PAUSE = 0.2
_RESUME_ATTEMPTS = 3
# How long a sound reply may take to follow what looks like a damaged one.
_DAMAGE_GRACE = 1.0
# Many servers refuse an unknown session with 400 instead of 404, and only their words tell.
# They must be the whole message: a tool's own failure may mention a session too, and has run.
_NO_SUCH_SESSION = re.compile(
    r"(bad request: )?("
    r"(no valid|invalid|unknown|missing|expired)( or \w+)? session( id)?( provided)?"
    r"|(mcp-)?session([ -]id)?( header)? (not found|expired|is required)"
    r"|server not initialized|unsupported protocol version\b.*"
    r")\.?",
    re.IGNORECASE,
)
_GENERIC_CODES = (None, -32000, -32001, INVALID_REQUEST)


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
        if reply := self._pending.get(request_id):
            exchange = self._exchanges.pop(request_id)
            if reply.cancelled():
                exchange.cancel()
            elif not exchange.done():
                self._loop.call_later(DRAIN_TIMEOUT, exchange.cancel)
        super().end_request(request_id)

    async def notify(self, message: Message, headers: Headers = None) -> None:
        response = await self._post(self._encode(message), headers)
        try:
            if not response.is_success:
                raise (await self._read_refusal(response)).http_error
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
        """Read one event stream to its end: the one that answers `message`, or with None that of a GET.

        Each message goes to `take`, and is then delivered like any other. A JSON-RPC error that comes in
        place of the stream is returned.
        """
        if message is None:
            response = await self._get(parser, headers)
        else:
            response = await self._post(self._encode(message), headers)
        try:
            if not is_event_stream(response):
                return await self._read_refusal(response)
            on_open()
            self._standalone_streams += message is None
            try:
                await self._read_events(response, parser, self._messages_in, partial(self._pass_on, take))
            finally:
                self._standalone_streams -= message is None
                parser.restart()  # It outlives the stream, and must not keep half an event.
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
            async with self._budget.requests or _NO_LIMIT:
                response = await self._post(body, headers)
                try:
                    if request["method"] == "initialize":
                        self._keep_session(response)
                    await self._read_reply(response, request["id"], reply)
                finally:
                    await close(response)
        except Exception as error:  # A user's hook or auth may raise anything, and the caller should see it.
            if not reply.done():  # A copy has no traceback, whose frames may hold a large body.
                reply.set_exception(error.copy() if isinstance(error, MCPError) else error)

    async def _read_reply(
        self, response: httpx.Response, request_id: RequestId, reply: asyncio.Future[Message]
    ) -> None:
        answer = partial(self._answer, request_id)
        if not response.is_success:
            if response.status_code < 500:  # It was refused, so the server is not working on it.
                self.unanswered.discard(request_id)
            answer(await self._read_refusal(response))
            if not reply.done():
                raise self._wrong_id_error()
        elif media_type(response) == EVENT_STREAM:
            await self._read_reply_stream(response, reply, answer)
        else:
            body = await self._read_body(response)
            if response.status_code == 202 and not body and self._standalone_streams:
                return  # Some servers accept a request, and answer it on the stream of a GET.
            try:
                messages = wire.decode(body)
            except ValueError as cause:
                too_deep = isinstance(cause, wire.TooDeepError)
                raise (
                    self._unreadable(body, cause)
                    if too_deep
                    else self._endpoint.response_error(response, body)
                ) from None
            has_reply = any("method" not in message for message in messages)
            await self._deliver_all(messages, len(body), answer)
            if not reply.done():
                raise self._wrong_id_error() if has_reply else self._endpoint.response_error(response, body)

    async def _read_reply_stream(
        self, response: httpx.Response, reply: asyncio.Future[Message], answer: Callable[[Message], None]
    ) -> None:
        stream = _ReplyStream(self.client, reply, self._unreadable)
        parser = self.new_parser()
        try:
            await self._read_events(response, parser, stream.messages_in, answer)
            if not reply.done():
                await self._admit(rest := parser.unfinished())
                self._share.begin()
                with suppress(ValueError):  # The closing blank line may be all that is missing.
                    await self._deliver_all(wire.decode(rest), len(rest), answer)
                del rest
        except OutcomeUnknownError:
            if not (self.resumable and parser.last_id):
                raise
        if self.resumable and parser.last_id:
            await self._resume(parser, reply, stream.messages_in, answer)
        if not reply.done():
            raise stream.why_no_reply()

    async def _resume(
        self,
        parser: SSEParser,
        reply: asyncio.Future[Message],
        read: ReadEvent,
        answer: Callable[[Message], None],
    ) -> None:
        """Poll for the rest of a stream. The request's deadline ends this, if nothing else does."""
        failures, began = 0, time.monotonic()
        while not reply.done() and failures < _RESUME_ATTEMPTS:
            parser.restart()  # Half an event must not be kept through the pause.
            await asyncio.sleep(polling_pause(_RESUME_PAUSE if parser.retry is None else parser.retry, began))
            try:
                response = await self._get(parser, None)
                try:
                    if not is_event_stream(response):
                        return
                    await self._read_events(response, parser, read, answer)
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
        sent = isinstance(reply, Refusal) and self._as_sent(reply["id"])
        return isinstance(sent, str) and sent not in self.unanswered.senders

    def _wrong_id_error(self) -> OutcomeUnknownError:
        """Describe a reply to another request. It is not quoted, since it may be another caller's."""
        return OutcomeUnknownError(
            f"the server's reply has the id of another request, so it was not used.\n{OUTCOME_UNKNOWN}",
            client=self.client,
            fix="Report it to the server's maintainers: the server mixes up its requests.",
        )

    def _messages_in(self, event: Event) -> list[Message]:
        try:
            return wire.decode(event.data)
        except ValueError as cause:
            if (
                wire.is_damaged(cause)
                and event.name == "message"
                and wire.looks_like_reply(event.data[:4096])
            ):
                raise self._unreadable(event.data, cause) from None
            logger.debug("Client %r: skipped an event that is not JSON-RPC", self.client)
            return []

    def _pass_on(self, take: Callable[[Message], object] | None, message: Message) -> None:
        if take is not None:
            take(message)
        self._deliver(message)

    async def _read_refusal(self, response: httpx.Response) -> Refusal:
        try:
            refusal = await super()._read_refusal(response)
        except HTTPStatusError as error:
            raise _lost_session(self.client, self.version, response, error) or error from None
        if (lost := _lost_session(self.client, self.version, response, refusal)) is not None:
            raise lost
        return refusal

    def _keep_session(self, response: httpx.Response) -> None:
        if response.is_success:
            given = _undoubled(response.headers.get("mcp-session-id", ""))
            self.session_id = given or None
            self._session_secret = Secrets([given] if len(given) > 8 else [])

    def _post(self, body: bytes, headers: Headers) -> Awaitable[httpx.Response]:
        return self._endpoint.send("POST", self._headers(_POST_HEADERS, headers), body)

    async def _get(self, parser: SSEParser, headers: Headers) -> httpx.Response:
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


def _undoubled(header: str) -> str:
    """Undo a proxy's doubling of the session id, which may hold a comma but no space."""
    parts = header.split(",")
    return parts[0] if len(set(parts)) == 1 else header.partition(", ")[0]


class _ReplyStream:
    """Reads the events that answer one request: gives their messages, and skips heartbeats and other text."""

    def __init__(
        self,
        client: str,
        reply: asyncio.Future[Message],
        unreadable: Callable[[bytes, ValueError], MCPError],
    ) -> None:
        self._client = client
        self._reply = reply
        self._unreadable = unreadable
        self._skipped = b""
        self._damage: MCPError | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def messages_in(self, event: Event) -> list[Message]:
        try:
            return wire.decode(event.data)
        except ValueError as cause:
            self._skip(event, cause)
            return []

    def why_no_reply(self) -> MCPError:
        said = f" It last sent: {excerpt(self._skipped.decode(errors='replace'))}" if self._skipped else ""
        return self._damage or OutcomeUnknownError(
            f"the server ended the stream without a reply.{said}\n{OUTCOME_UNKNOWN}",
            client=self._client,
            fix=RETRY_ADVICE,
        )

    def _skip(self, event: Event, cause: ValueError) -> None:
        if event.name == "endpoint":
            raise OldSSEServerError(
                "the server speaks the HTTP+SSE transport.", client=self._client, fix="Set `transport: sse`."
            )
        if event.name != "message":
            return
        self._skipped = event.data[:4096]
        is_cut = event.data.startswith(b"{") and not event.data.rstrip().endswith(b"}")
        if self._deadline is not None or not (is_cut or wire.looks_like_reply(self._skipped)):
            return
        self._damage = self._unreadable(event.data, cause)
        # Sound JSON may be a heartbeat with a `result` or an `error`, so it counts only if no reply comes.
        if wire.is_damaged(cause):
            self._deadline = asyncio.get_running_loop().call_later(_DAMAGE_GRACE, self._give_up)

    def _give_up(self) -> None:
        if not self._reply.done():
            self._reply.set_exception(self.why_no_reply())


def _lost_session(
    client: str, version: str | None, response: httpx.Response, refusal: Refusal | HTTPStatusError
) -> ConnectionGoneError | None:
    """Return an error if the server refused the session or its version, so that the request did not run."""
    sent = response.request.headers
    if version is None or sent.get("mcp-protocol-version") != version:
        return None
    if isinstance(refusal, Refusal):
        code, words = refusal["error"]["code"], str(refusal["error"].get("message"))
    else:
        code, words = None, refusal.reason.partition(": ")[2]
    is_generic, says_so = code in _GENERIC_CODES, _NO_SUCH_SESSION.fullmatch(words) is not None
    expired = response.status_code == 404 and "mcp-session-id" in sent and (is_generic or says_so)
    unknown = response.status_code == 400 and (code == UNSUPPORTED_VERSION or (is_generic and says_so))
    if not (expired or unknown):
        return None
    error = ConnectionGoneError(
        f"{masked_url(response.url)} does not know the session "
        f"(HTTP {response.status_code}: {excerpt(words) or 'no body'}).",
        client=client,
        fix="If the server has several replicas, route each session to one of them.",
    )
    error._refusal = refusal if isinstance(refusal, Refusal) else None  # noqa: SLF001
    return error
