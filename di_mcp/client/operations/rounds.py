"""Requests that the server finishes later: after asking us for input, or as a task."""

import asyncio
from collections.abc import Iterable

from di_mcp.client.operations.paused import PausedCall, questions_in
from di_mcp.client.operations.requests import OutgoingCall, request
from di_mcp.client.protocol.session import server_error
from di_mcp.client.results import as_result_object
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import (
    InputRequiredError,
    LimitError,
    ProtocolError,
    ServerError,
)
from di_mcp.redaction import excerpt
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import INTERNAL_ERROR, Message

MAX_ROUNDS = 20
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_STATE_ONLY_PAUSE = 0.05
_POLL_INTERVAL = 0.5
_SHORTEST_POLL_INTERVAL = 0.01


async def read(reconnector: Reconnector, method: str, params: Message) -> Message:
    """Run a request that changes nothing on the server."""
    return await finish(reconnector, method, params, await request(reconnector, method, params))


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
    while (kind := result.get("resultType") or "complete") != "complete":
        if kind == "task" and method == "tools/call":
            return await _await_task(reconnector, result, call, rounds)
        if kind != "input_required":
            reason = f"{method} returned the unknown resultType {kind!r}: {excerpt(str(result))}"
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


async def await_legacy_task(reconnector: Reconnector, created: Message) -> Message:
    """Fetch the outcome of a task of 2025-11-25, whose `tasks/result` itself waits."""
    task = created.get("task")
    if not isinstance(task, dict):
        return created
    try:
        return await request(reconnector, "tasks/result", {"taskId": task.get("taskId")})
    except BaseException as error:
        _cancel_task(reconnector, task, error)
        raise


async def _await_task(
    reconnector: Reconnector, task: Message, call: OutgoingCall | None, rounds: int
) -> Message:
    reference = {"taskId": task.get("taskId")}
    answered = set(call.resumed.answered if call and call.resumed else ())
    try:
        while (status := task.get("status")) not in _FINAL_STATUSES and task.get("result") is None:
            asked = task.get("inputRequests") if status == "input_required" else None
            if isinstance(asked, dict) and (new := {key: asked[key] for key in asked if key not in answered}):
                _check_rounds(reconnector, rounds)
                waiting = {**reference, "resultType": "task", "status": status, "inputRequests": new}
                answers = await _answer_all(reconnector, waiting, call, rounds, answered)
                rounds += 1
                answered.update(new)
                await request(reconnector, "tasks/update", {**reference, "inputResponses": answers})
            interval = task.get("pollIntervalMs")
            pause = interval / 1000 if isinstance(interval, int | float) else _POLL_INTERVAL
            await asyncio.sleep(max(pause, _SHORTEST_POLL_INTERVAL))
            task = await request(reconnector, "tasks/get", reference)
    except BaseException as error:
        _cancel_task(reconnector, reference, error)
        raise
    if task.get("result") is not None:
        return as_result_object(task["result"])
    if task.get("error"):
        raise server_error(task, reconnector.client)
    raise ServerError(
        f"the task ended as {status}. {task.get('statusMessage') or ''}".strip(),
        code=INTERNAL_ERROR,
        client=reconnector.client,
    )


def _cancel_task(reconnector: Reconnector, task: Message, error: BaseException) -> None:
    if reconnector.session is not None and not isinstance(error, InputRequiredError | ServerError):
        reconnector.session.in_background(
            "cancel a task", reconnector.session.request, "tasks/cancel", {"taskId": task.get("taskId")}
        )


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
