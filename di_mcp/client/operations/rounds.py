"""Requests that the server finishes later: after asking us for input, or as a task."""

import asyncio
import time
from collections.abc import Iterable
from typing import Self

from di_mcp.auth.access import signed_requests
from di_mcp.client.operations.paused import PausedCall, questions_in
from di_mcp.client.operations.requests import OutgoingCall, request
from di_mcp.client.protocol.session import server_error
from di_mcp.client.results import as_result_object
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import (
    ClientClosedError,
    HTTPStatusError,
    InputRequiredError,
    LimitError,
    ProtocolError,
    RateLimitedError,
    ServerError,
    TransportError,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import Backoff
from di_mcp.runtime.budget import Hold
from di_mcp.runtime.tasks import polling_pause
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import INTERNAL_ERROR, Message

MAX_ROUNDS = 20
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_STATE_ONLY_PAUSE = 0.05
_POLL_MS, _LONGEST_POLL_MS = 500, 86_400_000
_LONGEST_OUTAGE_PAUSE = 2.0


async def read(reconnector: Reconnector, method: str, params: Message) -> Message:
    """Run a request that changes nothing on the server."""
    result = await finish(reconnector, method, params, await request(reconnector, method, params))
    reconnector.spec.budget.get().weigh(reconnector.client, result)  # It is parsed in one step.
    return result


def _held(reconnector: Reconnector, result: Message) -> Hold:
    """Count a result that is kept while its call goes on."""
    budget, client = reconnector.spec.budget.get(), reconnector.client
    return Hold(budget, client, "its unfinished calls").resize(budget.weigh(client, result))


async def finish(
    reconnector: Reconnector,
    method: str,
    params: Message,
    result: Message,
    headers: Headers = None,
    call: OutgoingCall | None = None,
) -> Message:
    """Go on from a request's first result until it is complete."""
    rounds = call.resumed.rounds if call and call.resumed else 0
    holds = []
    while (kind := result.get("resultType") or "complete") != "complete":
        if kind == "task" and call is not None:
            return await _await_task(reconnector, result, call, rounds)
        holds.append(_held(reconnector, result))
        if kind != "input_required":
            reason = f"{method} returned the unknown resultType {excerpt(kind)!r}: {excerpt(result)}"
            raise ProtocolError(reason, client=reconnector.client)
        _check_rounds(reconnector, rounds)
        additions = {} if result.get("requestState") is None else {"requestState": result["requestState"]}
        if result.get("inputRequests"):
            additions["inputResponses"] = await _answer_all(reconnector, result, call, rounds)
        else:
            await asyncio.sleep(_STATE_ONLY_PAUSE * min(rounds + 1, 5))
        rounds += 1
        result = await request(reconnector, method, {**params, **additions}, headers, call)
    return result


async def await_legacy_task(reconnector: Reconnector, created: Message, call: OutgoingCall) -> Message:
    """Fetch the outcome of a task of 2025-11-25. Its `tasks/result` waits, and brings its questions."""
    if not isinstance(task := created.get("task"), dict):
        return created
    with _Task(reconnector, task, call) as running, _held(reconnector, created):
        while (result := await running.attempt("tasks/result")) is None:
            # A gateway may end every request that waits, so the task is polled until it has something.
            while (task := await running.poll(task)).get("status") == "working":
                pass
            task = created["task"]  # Only that one is counted during the next wait.
    return await _outcome(result, call)


class _Task:
    """A call that the server runs as a task. A block that gives it up cancels it."""

    def __init__(self, reconnector: Reconnector, task: Message, call: OutgoingCall) -> None:
        call.task_id = task.get("taskId")
        self.reference = {"taskId": call.task_id}
        self._call = call
        self._reconnector = reconnector
        self._began = time.monotonic()
        self._backoff = Backoff()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._reconnector.session
        is_given_up = error is not None and not isinstance(error, InputRequiredError | ServerError)
        if is_given_up and session is not None and session.cancels_tasks:
            session.in_background("cancel a task", session.request, "tasks/cancel", self.reference)

    async def poll(self, task: Message) -> Message:
        """Return the task's next state, after the pause that the last one asks for."""
        asked = task.get("pollIntervalMs", task.get("pollInterval"))
        if not (isinstance(asked, int | float) and 0 <= asked <= _LONGEST_POLL_MS):
            asked = _POLL_MS
        with _held(self._reconnector, task):
            await asyncio.sleep(polling_pause(asked / 1000, self._began))
            return await self.ask("tasks/get")

    async def ask(self, method: str, **params: object) -> Message:
        """Repeat a request until it is answered, since the task goes on. The call's deadline ends this."""
        while (result := await self.attempt(method, **params)) is None:  # noqa: ASYNC110
            await asyncio.sleep(min(self._backoff.fail(), _LONGEST_OUTAGE_PAUSE))
        self._backoff.reset()
        return result

    async def attempt(self, method: str, **params: object) -> Message | None:
        """Return None if the server could not be asked just now."""
        try:
            result = await request(self._reconnector, method, self.reference | params)
        except (TransportError, ServerError) as error:
            if not _is_outage(error, method):
                raise
            self._call.task_outage = error.reason
            return None
        self._call.task_outage = None
        return result


def _is_outage(error: TransportError | ServerError, method: str) -> bool:
    if isinstance(error, RateLimitedError):  # A wait that it names has been tried, and is too long.
        return not error.retry_after
    if isinstance(error, ServerError):  # With a 500, it may be the failed task's own error.
        return (error.status or 0) >= (501 if method == "tasks/result" else 500)
    if isinstance(error, HTTPStatusError):  # Gateways answer 404 while no replica is up.
        return error.status in (404, 408) or error.status >= 500
    return not isinstance(error, LimitError | ClientClosedError)  # Also a cut body, or a maintenance page.


async def _await_task(reconnector: Reconnector, task: Message, call: OutgoingCall, rounds: int) -> Message:
    answered, holds = set(call.resumed.answered if call.resumed else ()), []
    with _Task(reconnector, task, call) as running, _held(reconnector, {} if task.get("result") else task):
        if task.get("status") in _FINAL_STATUSES and not (task.get("result") or task.get("error")):
            task = await running.ask("tasks/get")  # Only that has the outcome of a task that ended at once.
        while (status := task.get("status")) not in _FINAL_STATUSES and task.get("result") is None:
            asked = task.get("inputRequests") if status == "input_required" else None
            if isinstance(asked, dict) and (new := {key: asked[key] for key in asked if key not in answered}):
                _check_rounds(reconnector, rounds)
                waiting = {**running.reference, "resultType": "task", "status": status, "inputRequests": new}
                holds.append(_held(reconnector, task))
                answers = await _answer_all(reconnector, waiting, call, rounds, answered)
                rounds += 1
                answered.update(new)
                await running.ask("tasks/update", inputResponses=answers)
            task = await running.poll(task)
    if task.get("result") is not None:
        return await _outcome(as_result_object(task["result"]), call)
    if task.get("error"):
        raise server_error(task, reconnector.client)
    raise ServerError(
        f"the task ended as {status}. {task.get('statusMessage') or ''}".strip(),
        code=INTERNAL_ERROR,
        client=reconnector.client,
    )


async def _outcome(result: Message, call: OutgoingCall) -> Message:
    """Return a task's result, after any login that it asks for. The task has run, so it is not repeated."""
    await call.accepts(result, signed_requests.get() or [])
    return result


async def _answer_all(
    reconnector: Reconnector,
    result: Message,
    call: OutgoingCall | None,
    rounds: int,
    answered: Iterable[str] = (),
) -> Message:
    """Return the answers to a result's requests, or pause the call if a person is to give some."""
    requests = result["inputRequests"]
    if not (isinstance(requests, dict) and all(isinstance(each, dict) for each in requests.values())):
        raise ProtocolError("the server's inputRequests are malformed.", client=reconnector.client)
    given: Message = {}
    if call is not None and call.answers is not None:
        given, call.answers = call.answers, None
    elif call is not None and call.caller is not None and questions_in(requests):
        raise PausedCall(
            client=reconnector.client,
            tool=call.params["name"],
            caller=call.caller,
            result=result,
            answered=list(answered),
            rounds=rounds,
        ).as_error()
    session = await reconnector.connect()
    return {
        key: given.get(key)
        or await session.owner.answer(session.info, asked.get("method"), asked.get("params"))
        for key, asked in requests.items()
    }


def _check_rounds(reconnector: Reconnector, rounds: int) -> None:
    if rounds >= MAX_ROUNDS:
        raise LimitError(
            f"the server still asks for input after {MAX_ROUNDS} rounds.", client=reconnector.client
        )
