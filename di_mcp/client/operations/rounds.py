"""Requests that the server finishes later: after asking us for input, or as a task."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from di_mcp.client.operations.requests import request
from di_mcp.client.protocol.session import server_error
from di_mcp.client.results import as_result_object
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import (
    CallInterruptedError,
    ClientClosedError,
    ConnectError,
    LimitError,
    OutcomeUnknownError,
    ProtocolError,
    ServerError,
)
from di_mcp.redaction import excerpt
from di_mcp.transports.wire import INTERNAL_ERROR, Message

MAX_ROUNDS = 20
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_STATE_ONLY_PAUSE = 0.05
_POLL_INTERVAL = 0.5
_SHORTEST_POLL_INTERVAL = 0.01


async def read(server: Reconnector, method: str, params: Message) -> Message:
    """Run a request that changes nothing on the server."""
    send = partial(request, server, method, repeatable=True)
    return await finish(server, method, params, await send(params), send)


async def finish(
    server: Reconnector,
    method: str,
    params: Message,
    result: Message,
    send: Callable[[Message], Awaitable[Message]],
) -> Message:
    """Go on from a request's first result until it is complete."""
    rounds = 0
    while (kind := result.get("resultType") or "complete") != "complete":
        if kind == "task" and method == "tools/call":
            return await _await_task(server, result)
        if kind != "input_required":
            reason = f"{method} returned the unknown resultType {kind!r}: {excerpt(str(result))}"
            raise ProtocolError(reason, client=server.client)
        rounds += 1
        _check_rounds(server, rounds)
        additions = {} if result.get("requestState") is None else {"requestState": result["requestState"]}
        if result.get("inputRequests"):
            additions["inputResponses"] = await _answer_all(server, result["inputRequests"])
        else:
            await asyncio.sleep(_STATE_ONLY_PAUSE * min(rounds, 5))
        result = await send({**params, **additions})
    return result


async def await_legacy_task(server: Reconnector, created: Message) -> Message:
    """Fetch the outcome of a task of 2025-11-25, whose `tasks/result` itself waits."""
    task = created.get("task")
    if not isinstance(task, dict):
        return created
    try:
        return await request(server, "tasks/result", {"taskId": task.get("taskId")}, repeatable=True)
    except BaseException as error:
        raise _give_up(server, task, error) from None


async def _await_task(server: Reconnector, task: Message) -> Message:
    reference = {"taskId": task.get("taskId")}
    answered: set[str] = set()
    rounds = 0
    try:
        while (status := task.get("status")) not in _FINAL_STATUSES and task.get("result") is None:
            asked = task.get("inputRequests") if status == "input_required" else None
            if isinstance(asked, dict) and (new := {key: asked[key] for key in asked if key not in answered}):
                rounds += 1
                _check_rounds(server, rounds)
                answered.update(new)
                await request(
                    server,
                    "tasks/update",
                    {**reference, "inputResponses": await _answer_all(server, new)},
                    repeatable=True,
                )
            interval = task.get("pollIntervalMs")
            pause = interval / 1000 if isinstance(interval, int | float) else _POLL_INTERVAL
            await asyncio.sleep(max(pause, _SHORTEST_POLL_INTERVAL))
            task = await request(server, "tasks/get", reference, repeatable=True)
    except BaseException as error:
        raise _give_up(server, reference, error) from None
    if task.get("result") is not None:
        return as_result_object(task["result"])
    if task.get("error"):
        raise server_error(task, server.client)
    raise ServerError(
        f"the task ended as {status}. {task.get('statusMessage') or ''}".strip(),
        code=INTERNAL_ERROR,
        client=server.client,
    )


def _give_up(server: Reconnector, task: Message, error: BaseException) -> BaseException:
    if server.session is not None and not isinstance(error, ServerError):
        server.session.in_background(
            "cancel a task", server.session.request, "tasks/cancel", {"taskId": task.get("taskId")}
        )
    if isinstance(error, ConnectError | ClientClosedError):  # Which would claim that it was never delivered.
        return (OutcomeUnknownError if isinstance(error, ConnectError) else CallInterruptedError)(
            f"the task started, but its outcome is unknown: {error.reason}", client=error.client
        )
    return error


async def _answer_all(server: Reconnector, requests: Any) -> Message:
    if not (isinstance(requests, dict) and all(isinstance(each, dict) for each in requests.values())):
        raise ProtocolError("the server's inputRequests are malformed.", client=server.client)
    session = await server.connect()
    return {
        key: await session.owner.answer(session.info, asked.get("method"), asked.get("params"))
        for key, asked in requests.items()
    }


def _check_rounds(server: Reconnector, rounds: int) -> None:
    if rounds > MAX_ROUNDS:
        raise LimitError(f"the server still asks for input after {MAX_ROUNDS} rounds.", client=server.client)
