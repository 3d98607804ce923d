"""Calls of 2026-07-28, where a question ends the host's request, and its next request brings the answer."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine
from statistics import mode
from typing import Any, NamedTuple

import mcp_types as types
from mcp import MCPError as RPCError

from di_mcp.integrations.server.hosts import ANSWER_TIMEOUT, NO_ANSWER, CallerId, Host, Question, Request
from di_mcp.integrations.server.wire import fits

logger = logging.getLogger("di_mcp.integrations")

MAX_PAUSED = 1000
_QUESTION_KEY = "question"
_NOT_WAITING = (
    "No call is waiting for this answer. It came too late or twice, or it reached another worker. "
    "The call may have run, so check before repeating it."
)

Work = Callable[[Host], Coroutine[Any, Any, types.CallToolResult]]
Answer = asyncio.Future[types.ElicitResult]


class PausableCall(Host):
    """Runs in a task of its own, which outlives each request, so the tool is never called twice."""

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
