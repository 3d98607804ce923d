"""The fake's end of a connection: MCP of either era, in memory."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import Tool

from di_mcp.client.caller import Caller
from di_mcp.client.protocol.modern import MODERN_VERSION
from di_mcp.client.results import wire_form
from di_mcp.client.spec import ConnectionSpec
from di_mcp.errors import OUTCOME_UNKNOWN, ConnectError, OutcomeUnknownError
from di_mcp.events import MCPEvents
from di_mcp.transports import wire
from di_mcp.transports.base import RETRY_ADVICE, Headers, Transport
from di_mcp.transports.wire import META_PREFIX, METHOD_NOT_FOUND, Message

_IDENTITY = {"name": "fake", "version": "1"}
_CRASHED = "the fake server crashed."


@dataclass(frozen=True)
class RecordedCall:
    """A call as the server received it.

    Attributes:
        name: The tool's original name.
        meta: The request's `_meta`, without the protocol's own keys.
        headers: The client's `headers`, filled from the caller's context.
    """

    name: str
    arguments: dict[str, Any]
    meta: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict, repr=False)


class Behaviour(NamedTuple):
    """What the fake does. `accept` gets each new transport, and may refuse it."""

    instructions: str | None
    list_tools: Callable[[], Iterable[Tool]]
    call_tool: Callable[[RecordedCall], Awaitable[Message]]
    accept: Callable[["FakeTransport"], None]


class FakeTransportFactory:
    def __init__(self, server: Behaviour, events: MCPEvents, spec: ConnectionSpec) -> None:
        self._server = server
        self._events = events
        self._spec = spec

    def create(self, caller: Caller, *, old_sse: bool) -> Transport:
        return FakeTransport(self._server, self._events, self._spec, caller)

    async def release(self, caller: Caller) -> None:
        """They share nothing."""


class FakeTransport(Transport):
    """Messages go through JSON both ways, so that what a real server could not get fails here too."""

    def __init__(self, server: Behaviour, events: MCPEvents, spec: ConnectionSpec, caller: Caller) -> None:
        super().__init__(spec.name, spec.settings.max_message_size)
        self.events = events
        self._server = server
        self._headers = caller.headers

    async def open(self) -> None:
        self._server.accept(self)

    async def begin_request(self, message: Message, headers: Headers) -> Message:
        [request] = wire.decode(self._encode(message))
        reply = self._expect(request)
        answering = self._tasks.spawn_for_caller(self._answer(request))
        try:
            await asyncio.wait([reply, answering], return_when=asyncio.FIRST_COMPLETED)
            if reply.done():  # Only a crash or a close sets it.
                return reply.result()
            data = wire.encode({"jsonrpc": "2.0", "id": request["id"], **answering.result()})
        finally:
            answering.cancel()
            if not reply.cancel():
                reply.exception()
        if len(data) > self.max_message_size:
            raise self._too_large()
        return wire.decode(data)[0]

    async def notify(self, message: Message, headers: Headers = None) -> None:
        self._encode(message)

    def crash(self) -> None:
        """Called from any thread. No request is taken after it returns."""
        self._gone = _CRASHED
        with suppress(RuntimeError):  # The loop has closed meanwhile.
            self._loop.call_soon_threadsafe(self._report_crash)
        self.events.tools_changed.send(self.client)

    def _report_crash(self) -> None:
        self._fail_pending(
            OutcomeUnknownError(f"{_CRASHED} {OUTCOME_UNKNOWN}", client=self.client, fix=RETRY_ADVICE)
        )
        self.on_lost(ConnectError(_CRASHED, client=self.client))

    async def _release(self) -> None:
        """There is nothing to stop."""

    async def _answer(self, request: Message) -> Message:
        params = request.get("params") or {}
        offer: Message = {"capabilities": {"tools": {}}, "instructions": self._server.instructions}
        result: Message
        match request["method"]:
            case "tools/call":
                return await self._server.call_tool(self._record(params))
            case "tools/list":
                result = {"tools": [wire_form(tool) for tool in self._server.list_tools()]}
            case "server/discover":
                meta = {META_PREFIX + "serverInfo": _IDENTITY}
                result = {"supportedVersions": [MODERN_VERSION], "_meta": meta, **offer}
            case "initialize":
                result = {"protocolVersion": params["protocolVersion"], "serverInfo": _IDENTITY, **offer}
            case "ping":
                result = {}
            case method:
                return error_reply(METHOD_NOT_FOUND, f"The fake server offers tools only, not {method}.")
        return {"result": result}

    def _record(self, params: Message) -> RecordedCall:
        meta = {
            key: value
            for key, value in (params.get("_meta") or {}).items()
            if not key.startswith(META_PREFIX) and key != "progressToken"
        }
        return RecordedCall(params["name"], params.get("arguments") or {}, meta, dict(self._headers()))


def error_reply(code: int, message: str) -> Message:
    return {"error": {"code": code, "message": message}}
