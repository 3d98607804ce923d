"""A conversation with a server over one transport. The two eras differ in its subclasses."""

import asyncio
import itertools
import logging
import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import blinker
from mcp_types import Implementation, ServerCapabilities

from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.results import as_result_object, parse_leniently
from di_mcp.errors import LimitError, MCPError, ProtocolError, ServerError
from di_mcp.redaction import excerpt
from di_mcp.runtime import TaskSet
from di_mcp.runtime.budget import Hold
from di_mcp.runtime.fork import after_fork
from di_mcp.transports.base import Headers, Refusal, Transport
from di_mcp.transports.wire import INTERNAL_ERROR, Message, RequestId

if TYPE_CHECKING:
    from di_mcp.client.telemetry import Observation
    from di_mcp.transports.http.streamable import StreamableTransport

logger = logging.getLogger("di_mcp.client")
Deliver = Callable[[Message], object]

# Far above the ids that people pick for raw requests, so that theirs can go out as they are.
FIRST_ID = 1_000_000
_BACKGROUND_TIMEOUT, _AFTER_CALLS = 10.0, 1.0
# A cancellation or an answer that is on its way gets this long when the session closes.
_FAREWELL_TIMEOUT = 0.5
# A failure to connect or to list is kept, and shown at each lookup.
_LARGEST_KEPT_ERROR = 32_768
_NOT_OBSERVED = nullcontext()


class _RequestIds:
    """Each process counts from a random start, so that a reply meant for another worker fits no request."""

    def __init__(self) -> None:
        self._restart()
        after_fork(self._restart)

    def next(self) -> int:
        return next(self._count)

    def _restart(self) -> None:
        # Low enough to leave a billion ids for servers that read them as 32-bit numbers.
        self._count = itertools.count(FIRST_ID + secrets.randbelow(2**30))


next_id = _RequestIds().next


class Session(ABC):
    """Requests and notifications on one transport.

    Attributes:
        kept: Counts what the server said of itself against its tenant's budget.
        taps: Get every notification.
        gap: Sent when its change stream is open again, after a time in which changes may have been missed.
        ended: Set when the session is lost or closed.
        ended_by: The name of the error's class, if it was lost.
        needs_check: The server may have lost it, which is checked before the next request.
        was_refused: Its latest request failed.
        ping_method: The cheapest request that a server of this era must answer.
        mirrors_arguments: Whether a tool's definition may ask for its arguments in headers.
        has_task_tools: Whether a tool's definition may demand to be called as a task.
        cancels_tasks: Whether the server takes `tasks/cancel`.
    """

    ended_by: str | None = None
    needs_check = False
    was_refused = False
    ping_method = "ping"
    mirrors_arguments = False
    has_task_tools = False
    cancels_tasks = True

    def __init__(self, owner: SessionOwner, transport: Transport, version: str) -> None:
        self.client = owner.spec.name
        self.owner = owner
        self.transport = transport
        self.version = version
        self.info = ConnectionInfo(
            self.client,
            settings=owner.spec.options().settings,
            tenant=owner.spec.tenant and owner.spec.tenant.value,
        )
        self.http = None if transport.is_duplex else cast("StreamableTransport", transport)
        self.budget = owner.spec.budget.get()
        self.kept = Hold(self.budget, self.client, "its description")
        self.taps: set[Deliver] = set()
        self.gap = blinker.Signal()
        self.raw_ids: set[RequestId] = set()
        self.ended = asyncio.Event()
        self._progress: dict[object, tuple[Deliver | None, Context]] = {}
        self._tasks = TaskSet()
        self._began = time.monotonic()
        self._sends_for_calls = 0
        transport.on_message = self._on_message
        transport.wire_log.shows_content = lambda: owner.spec.options().settings.telemetry.record_content

    @abstractmethod
    def prepare_request(self, method: str, params: Message) -> tuple[Message, dict[str, str] | None]:
        """Return the parameters and the headers that a request needs in this era."""

    @abstractmethod
    async def follow_changes(self, on_open: Callable[[], object]) -> bool:
        """Hold the change stream until it ends. Return False if there is none to open."""

    @abstractmethod
    async def subscribe(self, uris: Sequence[str], deliver: Deliver, on_open: Callable[[], object]) -> None:
        """Deliver the updates of these resources until the subscription ends."""

    @abstractmethod
    def abandon(self, request_id: RequestId, method: str) -> None:
        """Tell the server that nobody waits for the request any more."""

    @abstractmethod
    def _on_request(self, request: Message) -> None: ...

    async def request(self, method: str, params: Message, headers: Headers = None) -> Message:
        """Return the request's result, or raise its error."""
        with self.observe(method, params) as observation:
            return await self.send(method, params, headers, None, observation)

    async def send(
        self,
        method: str,
        params: Message,
        headers: Headers,
        on_progress: Deliver | None,
        observation: "Observation | None",
    ) -> Message:
        """Like `request`, for a tool call, whose span may go on after this request."""
        request_id = next_id()
        wants_progress = on_progress is not None or bool(self.owner.events.progress.receivers)
        if wants_progress:
            self._progress[request_id] = on_progress, copy_context()
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": request_id}}
        try:
            prepared, own = self.prepare_request(method, params)
            headers = {**own, **headers} if own and headers else own or headers
            request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": prepared}
            if observation is not None:
                headers = {**observation.link(request), **(headers or {})}
            return self.unwrap(await self.transport.begin_request(request, headers), method)
        except asyncio.CancelledError:
            self.abandon(request_id, method)
            raise
        finally:
            self.transport.end_request(request_id)
            if wants_progress and "task" in params and (call := asyncio.current_task()):
                call.add_done_callback(partial(self._progress.pop, request_id))  # The task reports on.
            elif wants_progress:
                del self._progress[request_id]

    def observe(self, method: str, params: Message) -> AbstractContextManager["Observation | None"]:
        """Record the block as a span, if the application has set OpenTelemetry up."""
        if not self._is_observed():
            return _NOT_OBSERVED
        from di_mcp.client.telemetry import Observation

        session_id = self.http.session_id if self.http else None
        return Observation(self.owner.spec, self.version, session_id, method, params)

    def unwrap(self, reply: Message, method: str) -> Message:
        result, error = reply.get("result"), reply.get("error")
        if error or (error is not None and result is None):
            if isinstance(reply, Refusal) and reply.status in (401, 429):  # The status says more.
                raise reply.http_error
            if method != "tools/call" and self.budget.weigh(self.client, error) > _LARGEST_KEPT_ERROR:
                raise LimitError(f"the server refused {method} with a very large error.", client=self.client)
            raise server_error(reply, self.client)
        if type(result) is dict:
            return result
        if "result" in reply and result in (None, [], ""):
            return {}
        if result is not None and method in ("tools/call", "tasks/result"):
            return as_result_object(result)
        raise ProtocolError(
            f"the server's reply holds no result object: {excerpt(reply)}", client=self.client
        )

    def note_timeout(self) -> None:
        self.transport.note_timeout(partial(self.request, self.ping_method, {}))

    def in_background(self, what: str, send: Callable[..., Any], *args: Any) -> None:
        """Send something whose failure matters to no caller."""
        if self.transport.is_alive:
            self._tasks.spawn(self._send_unwaited(what, send, *args))

    async def close(self) -> None:
        self.ended.set()
        self.kept.release()
        self.budget.streams.release(self)
        if self._is_observed():
            from di_mcp.client.telemetry import record_session

            record_session(self.owner.spec, self.version, time.monotonic() - self._began, self.ended_by)
        try:
            await self._tasks.wait(_FAREWELL_TIMEOUT)
            await self._tasks.cancel()
        finally:
            await self.transport.close()

    def log_level(self) -> str | None:
        """Servers log only when asked, so ask when the settings say so or somebody listens."""
        return self.owner.spec.settings.log_level or ("debug" if self.owner.events.log.receivers else None)

    async def _send_unwaited(self, what: str, send: Callable[..., Any], *args: Any) -> None:
        # A call may depend on it, so each has room for one, which no other server can take.
        is_for_call = self._sends_for_calls < len(self.owner.under_way)
        self._sends_for_calls += is_for_call
        if is_for_call and self.budget.is_limited:
            self._cancel_after_calls(asyncio.current_task())
        try:
            async with asyncio.timeout(_BACKGROUND_TIMEOUT):
                async with nullcontext() if is_for_call else self.budget.background:
                    await send(*args)
        except (MCPError, TimeoutError) as error:
            logger.debug("Client %r: could not %s: %s", self.client, what, error)
        finally:
            self._sends_for_calls -= is_for_call

    def _cancel_after_calls(self, sending: asyncio.Task[Any] | None, *, were_over: bool = False) -> None:
        """Its socket is outside the tenant's budget, so it must not outlast the calls by much."""
        if sending is None or sending.done():
            return
        if were_over:
            sending.cancel()
        else:
            check = partial(self._cancel_after_calls, sending, were_over=not self.owner.under_way)
            asyncio.get_running_loop().call_later(_AFTER_CALLS, check)

    def _is_observed(self) -> bool:
        return _opentelemetry_is_set_up() and self.owner.spec.options().settings.telemetry.enabled

    def _describe(self, result: Message, identity: Any) -> None:
        session_id = self.http.session_id if self.http else None
        self.kept.resize(self.budget.weigh(self.client, [result, [session_id] * 4]))  # The id has copies.
        instructions = result.get("instructions")
        self.info = ConnectionInfo(
            name=self.client,
            server_info=parse_leniently(Implementation, {"version": "", **identity})
            if isinstance(identity, dict)
            else None,
            capabilities=parse_leniently(ServerCapabilities, result.get("capabilities"))
            or ServerCapabilities(),
            instructions=instructions if isinstance(instructions, str) else None,
            protocol_version=self.version,
            tenant=self.info.tenant,
            settings=self.owner.spec.options().settings,
        )
        if self.http is not None:
            self.http.version = self.version

    def _send_cancellation(self, request_id: RequestId) -> None:
        params = {"requestId": request_id, "reason": "The client stopped waiting."}
        notification = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}
        self.in_background("cancel a request", self.transport.notify, notification)

    def _on_message(self, message: Message) -> None:
        if message.get("id") is not None:
            self._on_request(message)
            return
        if not isinstance(message.get("params"), dict):
            message = {**message, "params": {}}
        method, params = message["method"], message["params"]
        token = params.get("progressToken") if method == "notifications/progress" else None
        if isinstance(token, int) and token in self._progress:
            on_progress, context = self._progress[token]
            if on_progress is not None:
                on_progress(params)
            context.run(self.owner.announce, method, params)
        else:
            self.owner.announce(method, params)
        for tap in list(self.taps):
            tap(message)


def server_error(reply: Message, client: str) -> ServerError:
    error = reply["error"] if isinstance(reply["error"], dict) else {"message": reply["error"]}
    code = error.get("code")
    return ServerError(
        str(error.get("message", "")),
        code=code if isinstance(code, int) else INTERNAL_ERROR,
        data=error.get("data"),
        status=reply.status if isinstance(reply, Refusal) else None,
        client=client,
    )


def _opentelemetry_is_set_up() -> bool:
    # Never imported by us: an application that has set it up has imported it.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return False
    unset = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
    return "opentelemetry.sdk.metrics" in sys.modules or type(trace.get_tracer_provider()) not in unset
