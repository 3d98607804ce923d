"""What all transports share: matching replies to requests."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context, copy_context
from typing import Any

from di_mcp.errors import (
    CallInterruptedError,
    ConnectionGoneError,
    LimitError,
    MCPError,
    ProtocolError,
    ToolArgumentsError,
    UsageError,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import TaskSet
from di_mcp.runtime.pacing import LoopShare
from di_mcp.transports import wire, wire_log
from di_mcp.transports.floods import REQUEST_COST
from di_mcp.transports.wire import Message, RequestId

logger = logging.getLogger("di_mcp.transports")
Headers = Mapping[str, str] | None

RETRY_ADVICE = "Check whether it took effect. If the tool is safe to repeat, list it under `tools.retry`."


# A server does no work for a caller on these.
NO_WORK = frozenset({"subscriptions/listen", "ping", "server/discover"})
_MAX_GIVEN_UP = 100


class Refusal(dict[str, Any]):
    """A JSON-RPC error that came with an HTTP error status.

    Attributes:
        http_error: Describes the response as it would be without that body.
    """

    status: int
    http_error: MCPError


class Unanswered:
    """The requests on which a server may be working: those under way, and those that were given up.

    A message that names no request may be about any of them, however long ago it was given up.

    Attributes:
        senders: The context variables with which each was sent, if `keeps_senders`.
        is_incomplete: Too many were given up to remember them all.
    """

    def __init__(self) -> None:
        self.senders: dict[object, Context | None] = {}
        self.keeps_senders = self.is_incomplete = False

    def add(self, request_id: RequestId, under_way: int) -> None:
        if len(self.senders) > under_way + _MAX_GIVEN_UP:
            self.senders, self.is_incomplete = {}, True
        self.senders[request_id] = copy_context() if self.keeps_senders else None

    def discard(self, request_id: object) -> None:
        self.senders.pop(request_id, None)


class Transport(ABC):
    """One connection. It lives on the I/O loop, and is not used again once it is lost or closed.

    Attributes:
        on_message: Gets the server's requests and notifications.
        on_lost: Called when the connection ends by itself.
        is_duplex: Whether one channel carries everything, so that closing a stream cancels nothing.
        unanswered: The requests that have had no reply.
    """

    is_duplex = True

    def __init__(self, client: str, max_message_size: int) -> None:
        self.client = client
        self.max_message_size = max_message_size
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_lost: Callable[[MCPError], None] = lambda error: None
        self.unanswered = Unanswered()
        self.wire_log = wire_log.WireLog(client)
        self._pending: dict[RequestId, asyncio.Future[Message]] = {}
        self._tasks = TaskSet()
        self._loop = asyncio.get_running_loop()
        self._gone: str | None = None
        self._share = LoopShare()

    @property
    def is_alive(self) -> bool:
        """Safe to read from any thread."""
        return self._gone is None

    @property
    def awaits_login(self) -> bool:
        """Whether requests may be waiting for a person to log in."""
        return False

    @abstractmethod
    async def open(self) -> None: ...

    async def request(self, message: Message, headers: Headers = None) -> Message:
        """Send a request and return its reply, error or not. The caller sets the deadline."""
        try:
            return await self.begin_request(message, headers)
        finally:
            self.end_request(message["id"])

    @abstractmethod
    def begin_request(self, message: Message, headers: Headers) -> Awaitable[Message]:
        """The first half of `request`, for a caller that has a `finally` of its own for the second."""

    def end_request(self, request_id: RequestId) -> None:
        """Let go of a request that nobody waits for any more, or that could not be sent."""
        self._pending.pop(request_id, None)
        self.wire_log.sent_requests.pop(request_id, None)

    @abstractmethod
    async def notify(self, message: Message, headers: Headers = None) -> None:
        """Send a message that gets no reply: a notification, or our answer to the server."""

    async def close(self) -> None:
        self._gone = self._gone or "the connection was closed."
        self._fail_pending(
            CallInterruptedError(
                "the client was closed while the request was under way; it may have run.", client=self.client
            )
        )
        await self._release()
        await self._tasks.cancel()

    def is_awaited(self, request_id: object) -> bool:
        return self._awaited_reply(request_id) is not None

    async def settle(self) -> None:
        """Wait until the requests under way have ended. Each has a deadline of its own."""
        if self._pending:
            await asyncio.wait(list(self._pending.values()))

    def note_timeout(self, ping: Callable[[], Awaitable[object]]) -> None:  # noqa: B027
        """A request has timed out. A transport that can restart its server may now check on it."""

    def diagnosis(self) -> str:
        """Return what else is known that may explain a failure."""
        return ""

    @abstractmethod
    async def _release(self) -> None: ...

    def _encode(self, message: Message) -> bytes:
        if self._gone is not None:
            raise ConnectionGoneError(self._gone, client=self.client)
        try:
            data = wire.encode(message)
        except ValueError as error:
            kind = ToolArgumentsError if message.get("method") == "tools/call" else UsageError
            raise kind(
                f"the request cannot be written as JSON: {error}.",
                client=self.client,
                fix="Pass only JSON values as arguments, metadata and forwarded context.",
            ) from None
        if wire_log.logger.isEnabledFor(logging.DEBUG):
            self.wire_log.sent(message, data)
        return data

    def _expect(self, request: Message) -> asyncio.Future[Message]:
        if request.get("method") not in NO_WORK:
            self.unanswered.add(request["id"], len(self._pending))
        reply = self._pending[request["id"]] = self._loop.create_future()
        return reply

    def _deliver(self, message: Message) -> None:
        if wire_log.logger.isEnabledFor(logging.DEBUG):
            self.wire_log.received(message, self._as_sent(message.get("id")))
        if "method" in message:
            if "id" in message:
                self._share.charge(REQUEST_COST)
            try:
                self.on_message(message)
            except Exception:
                logger.exception("Client %r: a message from the server could not be handled", self.client)
            return
        request_id = self._as_sent(message.get("id"))
        self.unanswered.discard(request_id)
        if (reply := self._awaited_reply(request_id)) is not None:
            reply.set_result(message)
            self._share.forgive()
        elif message.get("id") is None and "error" in message and self.is_duplex:
            self._answer_without_id(message)
        else:
            logger.debug("Client %r: dropped a reply that nobody waits for", self.client)

    def _answer_without_id(self, message: Message) -> None:
        # Such an error may be about a notification. Only a parse error is surely about the request.
        error, request_id = message["error"], self._only_request()
        is_about_request = isinstance(error, dict) and error.get("code") in (
            wire.PARSE_ERROR,
            wire.INVALID_REQUEST,
        )
        if is_about_request and request_id is not None:
            self._deliver({**message, "id": request_id})
        else:
            logger.warning("Client %r: the server reported an error: %s", self.client, excerpt(str(error)))

    def _only_request(self) -> RequestId | None:
        """Return the request that a reply with no id is for, if there is no other that it could be for."""
        unanswered = self.unanswered
        if len(self._pending) != 1 or unanswered.is_incomplete or unanswered.senders.keys() - self._pending:
            return None
        return next(iter(self._pending))

    def _as_sent(self, request_id: object) -> Any:
        """Return the id of the request that a reply names. Some servers turn our numbers into strings."""
        if not isinstance(request_id, str):
            return request_id if isinstance(request_id, (int, float)) else None
        is_known = request_id in self._pending or request_id in self.unanswered.senders
        return (
            request_id if is_known or not request_id.isdecimal() or len(request_id) >= 20 else int(request_id)
        )

    def _awaited_reply(self, request_id: Any) -> asyncio.Future[Message] | None:
        reply = self._pending.get(request_id)
        return None if reply is None or reply.done() else reply

    def _fail(self, request_id: object, error: MCPError) -> bool:
        reply = self._awaited_reply(request_id)
        if reply is not None:
            reply.set_exception(error)
        return reply is not None

    def _fail_pending(self, error: MCPError) -> None:
        for request_id in list(self._pending):
            self._fail(request_id, error.copy())

    def _reject(self, head: bytes, tail: bytes, error: MCPError) -> bool:
        """Fail the request that an unreadable message answers, if that can be told."""
        if not wire.looks_like_reply(head):
            return False
        request_id = wire.sniff_id(head, tail)
        request_id = self._only_request() if request_id is None else self._as_sent(request_id)
        self.unanswered.discard(request_id)
        return self._fail(request_id, error)

    def _too_large(self) -> LimitError:
        return LimitError(
            f"a message from the server is larger than max_message_size ({self.max_message_size} bytes).",
            client=self.client,
            fix="Ask the server for less, or raise `max_message_size`.",
        )

    def _unreadable(self, data: bytes, cause: ValueError) -> MCPError:
        if isinstance(cause, wire.TooDeepError):
            return LimitError(
                f"a message from the server is nested deeper than {wire.MAX_NESTING} levels.",
                client=self.client,
            )
        return ProtocolError(
            f"the server's reply is not JSON-RPC: {excerpt(data[:4096].decode(errors='replace'))}",
            client=self.client,
            fix="Check that this is an MCP server, and that nothing in between rewrites its replies.",
        )
