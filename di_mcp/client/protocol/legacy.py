"""The handshake era, up to 2025-11-25: a session, in which the server may ask things of us too."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context

from di_mcp.client.protocol.owner import SessionOwner, is_update_of
from di_mcp.client.protocol.session import Deliver, Session
from di_mcp.context import is_same_caller, with_only
from di_mcp.errors import (
    ConnectionGoneError,
    HTTPStatusError,
    LimitError,
    NotOfferedError,
    ProtocolError,
    ServerError,
)
from di_mcp.redaction import background_context, excerpt
from di_mcp.runtime import has_caller
from di_mcp.runtime.budget import Hold
from di_mcp.transports.base import Transport
from di_mcp.transports.floods import Dropped
from di_mcp.transports.wire import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, Message, RequestId

logger = logging.getLogger("di_mcp.client")

LEGACY_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MAX_SERVER_REQUESTS = 1000
_REQUEST_OVERHEAD = 8192
# A person may be answering, and the call that caused the question has its own deadline.
_HANDLER_TIMEOUT = 3600.0
# Statuses of the body-less GET that mean "not now" rather than "not here".
_TRANSIENT_STATUSES = frozenset({401, 408, 409, 429, 500, 502, 503, 504})


class LegacySession(Session):
    def __init__(self, owner: SessionOwner, transport: Transport, version: str) -> None:
        super().__init__(owner, transport, version)
        self._answering: dict[str, asyncio.Task[None]] = {}
        self._dropped = Dropped(self.client, "requests, since the server has too many open")
        self._subscriptions: Counter[str] = Counter()
        self._changes = self.http.new_parser() if self.http else None
        self._had_change_stream = False
        self.taps.add(self._on_cancellation)
        transport.unanswered.keeps_senders = bool(owner.spec.capabilities)

    async def initialize(self) -> None:
        capabilities = self.owner.spec.capabilities
        if self.version != LEGACY_VERSIONS[0]:  # Earlier revisions know no kinds of elicitation or sampling.
            capabilities = {name: {} for name in capabilities}
        offer = {
            "protocolVersion": self.version,
            "capabilities": capabilities,
            "clientInfo": self.owner.spec.client_info,
        }
        result = await self.request("initialize", offer)
        self.version = result.get("protocolVersion", self.version)
        if self.version not in LEGACY_VERSIONS:
            raise no_shared_version(self.client, [self.version])
        self._describe(result, result.get("serverInfo"))
        tasks = self.info.capabilities.tasks
        requests = tasks.requests if tasks else None
        self.has_task_tools = bool(requests and requests.tools and requests.tools.call is not None)
        self.cancels_tasks = bool(tasks and tasks.cancel is not None)
        if self.http is not None:
            self.http.resumable = True
        try:
            await self.transport.notify({"jsonrpc": "2.0", "method": "notifications/initialized"})
            if (level := self.log_level()) and self.info.capabilities.logging is not None:
                await self.request("logging/setLevel", {"level": level})
        except (HTTPStatusError, ServerError) as error:
            logger.warning("Going on after a refusal during the handshake: %s", error)

    def prepare_request(self, method: str, params: Message) -> tuple[Message, dict[str, str] | None]:
        return params, None

    def abandon(self, request_id: RequestId, method: str) -> None:
        if method != "initialize":
            self._send_cancellation(request_id)

    async def follow_changes(self, on_open: Callable[[], object]) -> bool:
        if self.http is None or self._changes is None:
            return False  # Notifications come unasked on the one channel.

        def opened() -> None:
            self._had_change_stream = True
            on_open()

        try:
            refusal = await self.http.stream(None, None, parser=self._changes, on_open=opened)
            status = refusal and refusal.status
        except HTTPStatusError as error:
            status = error.status
        except (ConnectionGoneError, ProtocolError):
            if self._had_change_stream:
                raise
            return False  # The 404 or the page of a server with no route for GET.
        if status is None:
            await asyncio.sleep(self._changes.retry or 0)
            return True
        self.needs_check |= self._had_change_stream
        resumed, self._changes.last_id = self._changes.last_id, None  # It may be the id that was refused.
        is_passing = status != 405 if self._had_change_stream else status in _TRANSIENT_STATUSES
        return is_passing or resumed is not None

    async def subscribe(self, uris: Sequence[str], deliver: Deliver, on_open: Callable[[], object]) -> None:
        def tap(message: Message) -> None:
            if is_update_of(message, uris):
                deliver(message)

        self._subscriptions.update(uris)
        self.taps.add(tap)
        try:
            for uri in uris:
                await self.request("resources/subscribe", {"uri": uri})
            on_open()
            await self.ended.wait()
        finally:
            self.taps.discard(tap)
            self._subscriptions -= Counter(uris)
            for uri in () if self.ended.is_set() else set(uris).difference(self._subscriptions):
                self.in_background("unsubscribe", self.request, "resources/unsubscribe", {"uri": uri})

    async def close(self) -> None:
        self._dropped.report()
        await super().close()

    def _on_request(self, request: Message) -> None:
        hold = Hold(self.budget, self.client, "its requests")
        try:
            hold.resize(_REQUEST_OVERHEAD + self.budget.weigh(self.client, request))
        except LimitError:
            self._dropped.add()
            return
        if len(self._tasks) >= MAX_SERVER_REQUESTS:
            self._dropped.add()
            return
        key = repr(request["id"])
        task = self._answering[key] = self._tasks.spawn_for_caller(
            self._answer(request), self._context_of_cause()
        )
        task.add_done_callback(hold.release)
        task.add_done_callback(lambda _: self._answering.pop(key, None))

    def _context_of_cause(self) -> Context:
        """Return the context of the call that made the server ask, as far as that is certain.

        The protocol does not say which call it is, unless the request comes on that call's own stream. It may
        be any that has had no reply, even one that was given up long ago.
        """
        if has_caller():
            return copy_context()
        unanswered = self.transport.unanswered
        running = [sender for sent, sender in unanswered.senders.items() if self.transport.is_awaited(sent)]
        only = running[0] if len(running) == 1 and not unanswered.is_incomplete else None
        if only is not None and all(
            each is not None and is_same_caller(each, only) for each in unanswered.senders.values()
        ):
            return only.copy()
        return with_only(self.owner.caller_values, background_context())

    async def _answer(self, request: Message) -> None:
        method = request["method"]
        try:
            result = {} if method == "ping" else await self._ask_handler(method, request.get("params"))
            outcome: Message = {"result": result}
        except ProtocolError as error:
            unknown = isinstance(error, NotOfferedError) and not self._offers(method)
            outcome = {
                "error": {"code": METHOD_NOT_FOUND if unknown else INVALID_PARAMS, "message": error.reason}
            }
        except Exception:
            logger.exception("Client %r: the handler of %s failed", self.client, method)
            outcome = {"error": {"code": INTERNAL_ERROR, "message": "The client's handler failed."}}
        answer = {"jsonrpc": "2.0", "id": request["id"], **outcome}
        await self._send_unwaited("answer the server", self.transport.notify, answer)

    async def _ask_handler(self, method: str, params: object) -> Message:
        settings = self.owner.spec.options().settings
        async with asyncio.timeout(
            max(_HANDLER_TIMEOUT, settings.timeout, settings.elicitation_timeout or 0)
        ):
            return await self.owner.answer(self.info, method, params)

    def _offers(self, method: str) -> bool:
        return method.partition("/")[0] in self.owner.spec.capabilities

    def _on_cancellation(self, message: Message) -> None:
        if message["method"] == "notifications/cancelled":
            task = self._answering.get(repr(message["params"].get("requestId")))
            if task is not None:
                task.cancel()


def no_shared_version(client: str, offered: Sequence[object]) -> ProtocolError:
    versions = ", ".join(excerpt(each, 40) for each in offered[:10])
    return ProtocolError(
        f"the server speaks protocol {versions}, and this client does not.",
        client=client,
        fix="Set `protocol: auto`, or upgrade di-mcp or the server.",
    )
