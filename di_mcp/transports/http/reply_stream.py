"""The event stream that answers one request."""

import asyncio
from collections.abc import Callable

from di_mcp.errors import OUTCOME_UNKNOWN, MCPError, OldSSEServerError, OutcomeUnknownError
from di_mcp.redaction import excerpt
from di_mcp.transports import wire
from di_mcp.transports.base import RETRY_ADVICE
from di_mcp.transports.http.sse import Event
from di_mcp.transports.wire import Message

# How long a sound reply may take to follow what looks like a damaged one.
_GRACE = 1.0


class ReplyStream:
    """Hands on the messages, and skips the heartbeats and other text between them."""

    def __init__(
        self,
        client: str,
        reply: asyncio.Future[Message],
        answer: Callable[[Message], None],
        unreadable: Callable[[bytes, ValueError], MCPError],
    ) -> None:
        self._client = client
        self._reply = reply
        self._answer = answer
        self._unreadable = unreadable
        self._skipped = b""
        self._damage: MCPError | None = None
        self._deadline: asyncio.TimerHandle | None = None

    def take(self, event: Event) -> None:
        try:
            messages = wire.decode(event.data)
        except ValueError as cause:
            self._skip(event, cause)
            return
        for message in messages:
            self._answer(message)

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
            self._deadline = asyncio.get_running_loop().call_later(_GRACE, self._give_up)

    def _give_up(self) -> None:
        if not self._reply.done():
            self._reply.set_exception(self.why_no_reply())
