"""Tells hosts apart, and puts a question to the host whose call caused it, in either era's way."""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import mode
from typing import Any, NamedTuple
from uuid import UUID

import mcp_types as types
from mcp import MCPError as RPCError
from mcp.server import ServerRequestContext
from mcp.server.request_state import authenticated_principal
from pydantic import SecretStr, ValidationError

from di_mcp.client import ConnectionInfo
from di_mcp.client.caller import context_text
from di_mcp.client.results import wire_form
from di_mcp.context import NAMES_A_REQUEST, CallContext
from di_mcp.errors import ContextError
from di_mcp.integrations.server.wire import fits
from di_mcp.redaction import excerpt, redact_data

logger = logging.getLogger("di_mcp.integrations")

Request = ServerRequestContext[Any]
Question = types.ElicitRequestFormParams | types.ElicitRequestURLParams

ANSWER_TIMEOUT = 15 * 60.0
NO_ANSWER = types.ElicitResult(action="cancel")

MAX_PAUSED = 1000
_QUESTION_KEY = "question"
_NOT_WAITING = (
    "No call is waiting for this answer. It came too late or twice, or it reached another worker. "
    "The call may have run, so check before repeating it."
)

Work = Callable[["Host"], Coroutine[Any, Any, types.CallToolResult]]
Answer = asyncio.Future[types.ElicitResult]


class CallerId(NamedTuple):
    """A request's tenant, whom the SDK has authenticated, and the context values that can name a caller."""

    tenant: str
    principal: str | None
    values: frozenset[tuple[str, object]]


def caller_of(request: Request, context: CallContext, tenant_key: str) -> CallerId:
    # A request's id or a database session names no caller, since it differs each time.
    values = frozenset(
        (key, value)
        for key, value in context.items()
        if isinstance(value, str | int | UUID | SecretStr) and not NAMES_A_REQUEST.match(key)
    )
    return CallerId(tenant_text(context.get(tenant_key)), authenticated_principal(request), values)


def tenant_text(tenant: object) -> str:
    """Return "" for a value that names no tenant."""
    try:
        return context_text("tenant", tenant)
    except ContextError:
        return ""


class Host(ABC):
    """A host, as one of its calls reaches it.

    Attributes:
        request: The request that is waiting for the call's result.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self._loop = asyncio.get_running_loop()

    def can_ask(self, question: Question) -> bool:
        capabilities = self.request.session.client_capabilities
        if capabilities is None or (offered := capabilities.elicitation) is None:
            return False
        if question.mode == "url":
            return offered.url is not None
        return offered.form is not None or offered.url is None  # Naming neither means forms.

    async def ask(self, question: Question) -> types.ElicitResult:
        """Return the person's answer, or a cancellation if none comes. Any loop may call this."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                asking = asyncio.run_coroutine_threadsafe(self._ask(question), self._loop)
                return await asyncio.wrap_future(asking)
        except (RPCError, TimeoutError, ValidationError) as error:
            logger.warning("The host did not answer a question: %s", excerpt(repr(error)))
            return NO_ANSWER

    @abstractmethod
    async def _ask(self, question: Question) -> types.ElicitResult: ...


class HandshakeHost(Host):
    """Up to 2025-11-25, a question is a request of ours, sent on the call's own stream."""

    def can_ask(self, question: Question) -> bool:
        return self.request.session.can_send_request and super().can_ask(question)

    async def _ask(self, question: Question) -> types.ElicitResult:
        session, call = self.request.session, self.request.request_id
        if isinstance(question, types.ElicitRequestFormParams):
            return await session.elicit_form(question.message, question.requested_schema, call)
        name = question.elicitation_id or secrets.token_urlsafe()
        return await session.elicit_url(question.message, question.url, name, call)


class PausableCall(Host):
    """From 2026-07-28, a question ends the host's request, and its next request brings the answer.

    The call runs in a task of its own, which outlives each request, so the tool is never called twice.
    """

    def __init__(self, request: Request, work: Work) -> None:
        super().__init__(request)
        self._questions: dict[Answer, Question] = {}
        self._shown: Answer | None = None
        self._has_news = asyncio.Event()
        self._is_over = False
        self._task = asyncio.create_task(work(self))
        self._task.add_done_callback(lambda _: self._has_news.set())

    def can_ask(self, question: Question) -> bool:
        is_valid = fits("tools/call", self.request.protocol_version, _input_required(question, "state"))
        return is_valid and super().can_ask(question)

    async def next_step(self) -> types.CallToolResult | Question:
        """Return the result or the next question, whichever comes first."""
        while not (self._task.done() or self._questions):
            self._has_news.clear()
            await self._has_news.wait()
        if self._task.done():
            return self._task.result()
        self._shown = next(iter(self._questions))
        return self._questions[self._shown]

    def resume(self, request: Request, answer: object) -> None:
        """With no answer, the question is asked again."""
        self.request = request
        if self._shown is not None and isinstance(answer, types.ElicitResult):
            self._answer(self._shown, answer)

    def end(self) -> None:
        self._is_over = True
        self._task.cancel()
        for waiting in list(self._questions):
            self._answer(waiting, NO_ANSWER)

    async def _ask(self, question: Question) -> types.ElicitResult:
        if self._is_over:
            return NO_ANSWER
        waiting = Answer()
        self._questions[waiting] = question
        self._has_news.set()
        try:
            return await waiting
        finally:
            self._questions.pop(waiting, None)

    def _answer(self, waiting: Answer, answer: types.ElicitResult) -> None:
        self._questions.pop(waiting, None)
        if not waiting.done():  # The server may have withdrawn its question.
            waiting.set_result(answer)


class _Paused(NamedTuple):
    call: PausableCall
    caller: CallerId
    asked_for: tuple[str, dict[str, Any]]
    expiry: asyncio.TimerHandle


class PausedCalls:
    """Each is kept under a random `requestState`, good once, for the same caller, tool and arguments."""

    def __init__(self) -> None:
        self._by_state: dict[str, _Paused] = {}

    async def start_or_resume(
        self, request: Request, params: types.CallToolRequestParams, caller: CallerId, work: Work
    ) -> types.CallToolResult | types.InputRequiredResult:
        asked_for = params.name, params.arguments or {}
        if params.request_state is None:
            call = PausableCall(request, work)
        else:
            paused = self._by_state.get(params.request_state)
            if paused is None or (paused.caller, paused.asked_for) != (caller, asked_for):
                raise RPCError(types.INVALID_PARAMS, _NOT_WAITING)
            call = self._take(params.request_state)
            call.resume(request, (params.input_responses or {}).get(_QUESTION_KEY))
        try:
            step = await call.next_step()
        except BaseException:
            call.end()
            raise
        if isinstance(step, types.CallToolResult):
            call.end()
            return step
        state = secrets.token_urlsafe()
        expiry = asyncio.get_running_loop().call_later(ANSWER_TIMEOUT, lambda: self._take(state).end())
        self._by_state[state] = _Paused(call, caller, asked_for, expiry)
        if len(self._by_state) > MAX_PAUSED:
            self._make_room()
        return _input_required(step, state)

    def end_all(self) -> None:
        """Cancel the calls that wait for an answer, once no host can give one."""
        for state in list(self._by_state):
            self._take(state).end()

    def _take(self, state: str) -> PausableCall:
        paused = self._by_state.pop(state)
        paused.expiry.cancel()
        return paused.call

    def _make_room(self) -> None:
        """End the oldest call of the busiest tenant's busiest caller, so that nobody can push others out."""
        logger.warning("%d calls are waiting for an answer, so one of them is cancelled", MAX_PAUSED)
        callers = [each.caller for each in self._by_state.values()]
        tenant = mode(each.tenant for each in callers)
        caller = mode(each for each in callers if each.tenant == tenant)
        self._take(next(state for state, each in self._by_state.items() if each.caller == caller)).end()


def _input_required(question: Question, state: str) -> types.InputRequiredResult:
    asked = types.ElicitRequest(params=question)
    return types.InputRequiredResult(input_requests={_QUESTION_KEY: asked}, request_state=state)


# It says who is calling, as an application's variables may. So its name lacks the prefix of our own.
_host_of_call: ContextVar[Host | None] = ContextVar("served_host_of_call", default=None)


async def ask_host(info: ConnectionInfo, params: Question) -> types.ElicitResult:
    """An elicitation handler that passes a server's question on to the host whose call caused it.

    The answer is `cancel` if that host cannot ask, or if the question cannot be traced to a served call.

    Args:
        info: The client whose server asks.
        params: The question.
    """
    return await _pass_on(_host_of_call.get(), info, params)


class RunningCalls:
    """Notes whose calls are under way, for the elicitation handlers."""

    def __init__(self) -> None:
        self._clients: dict[Host, str] = {}

    @contextmanager
    def call(self, host: Host, client: str) -> Iterator[None]:
        token = _host_of_call.set(host)
        self._clients[host] = client
        try:
            yield
        finally:
            del self._clients[host]
            _host_of_call.reset(token)

    async def ask_only_host(self, info: ConnectionInfo, params: Question) -> types.ElicitResult:
        """Like `ask_host`, where all calls are one host's. Any call to the server can carry the question."""
        calling = (host for host, client in reversed(self._clients.copy().items()) if client == info.name)
        return await _pass_on(_host_of_call.get() or next(calling, None), info, params)


async def _pass_on(host: Host | None, info: ConnectionInfo, question: Question) -> types.ElicitResult:
    if host is not None and host.can_ask(question):
        # A handler runs in the scope of the asking connection's secrets.
        masked = redact_data(wire_form(question)) | {"_meta": None, "task": None}
        return await host.ask(question.model_validate(masked))
    reason = "the host cannot ask it" if host else "it cannot be traced to one host's call"
    logger.warning("Client %r: the server's question is cancelled, since %s", info.name, reason)
    return NO_ANSWER
