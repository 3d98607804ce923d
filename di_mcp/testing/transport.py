"""The fake's end of a connection: MCP of either era, in memory."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import Tool

from di_mcp.client.caller import Caller
from di_mcp.client.protocol.modern import MODERN_VERSION
from di_mcp.client.results import wire_form
from di_mcp.client.spec import ConnectionSpec
from di_mcp.context import CallContext, current_context
from di_mcp.errors import OUTCOME_UNKNOWN, ConnectError, LoginRequiredError, OutcomeUnknownError
from di_mcp.events import MCPEvents
from di_mcp.transports import wire
from di_mcp.transports.base import RETRY_ADVICE, Headers, Transport
from di_mcp.transports.wire import META_PREFIX, METHOD_NOT_FOUND, Message

Fault = Callable[[], Awaitable[Message | None]]

_IDENTITY = {"name": "fake", "version": "1"}
_CRASHED = "the fake server crashed."


@dataclass(frozen=True)
class RecordedCall:
    """A call as the server received it.

    Attributes:
        name: The tool's original name.
        arguments: As they were sent.
        meta: The request's `_meta`, without the protocol's own keys.
        headers: The client's `headers`, filled from the caller's context.
        answer: The person's answer, as an elicitation result in wire form, if the fake asked a question.
    """

    name: str
    arguments: dict[str, Any]
    meta: dict[str, Any] = field(default_factory=dict)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    answer: dict[str, Any] | None = None


@dataclass
class OfferedTool:
    """One of the fake's tools, and what happens in a call of it before `run` gets the arguments.

    Attributes:
        question: The parameters of the question that is asked first.
        reports: The parameters of each report of progress.
        fault: Runs last, and may return the reply in the tool's place.
        faults_left: How many more calls get the fault.
    """

    definition: Tool
    run: Callable[[dict[str, Any]], Any]
    question: Message | None = None
    reports: tuple[Message, ...] = ()
    fault: Fault | None = None
    faults_left: float = 0


class Behaviour(NamedTuple):
    """What the fake does. `accept` gets each new transport, and may refuse it."""

    instructions: str | None
    tools: Mapping[str, OfferedTool]
    call_tool: Callable[[RecordedCall], Awaitable[Message]]
    accept: Callable[["FakeTransport"], None]
    is_logged_in: Callable[[CallContext], bool]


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
        self._caller = caller
        self._questions: dict[str, asyncio.Future[Message]] = {}

    async def open(self) -> None:
        self._server.accept(self)

    async def begin_request(self, message: Message, headers: Headers) -> Message:
        [request] = wire.decode(self._encode(message))
        if not self._server.is_logged_in({**self._caller.values, **current_context()}):
            raise LoginRequiredError(
                "this user is not logged in.", client=self.client, fix="Call the fake's log_in()."
            )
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
        if (waiting := self._questions.get(message.get("id", ""))) and not waiting.done():
            waiting.set_result(message.get("result") or {"action": "cancel"})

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
                return await self._call(request["id"], params)
            case "tools/list":
                result = {"tools": [wire_form(tool.definition) for tool in list(self._server.tools.values())]}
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

    async def _call(self, request_id: int, params: Message) -> Message:
        tool, meta = self._server.tools.get(params["name"]), params.get("_meta") or {}
        answer = params.get("inputResponses", {}).get("question")
        if tool and tool.question and answer is None:
            asked = {"method": "elicitation/create", "params": tool.question}
            if META_PREFIX + "protocolVersion" in meta:
                return {"result": {"resultType": "input_required", "inputRequests": {"question": asked}}}
            waiting = self._questions[key := f"question-{request_id}"] = self._loop.create_future()
            self._deliver({"jsonrpc": "2.0", "id": key, **asked})
            try:
                answer = await waiting
            finally:
                del self._questions[key]
        for report in tool.reports if tool and "progressToken" in meta else ():
            progress = {"progressToken": meta["progressToken"], **report}
            self._deliver({"jsonrpc": "2.0", "method": "notifications/progress", "params": progress})
        own = {key: meta[key] for key in meta if not key.startswith(META_PREFIX) and key != "progressToken"}
        arguments, headers = params.get("arguments") or {}, dict(self._caller.headers())
        return await self._server.call_tool(RecordedCall(params["name"], arguments, own, headers, answer))


def error_reply(code: int, message: str) -> Message:
    return {"error": {"code": code, "message": message}}
