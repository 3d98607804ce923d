"""Requests that the server finishes later: after asking us for input, or as a task."""

import asyncio
from typing import Any

from di_mcp.client import handlers
from di_mcp.client.connection.link import Link
from di_mcp.client.protocol.session import Deliver, server_error
from di_mcp.errors import ConnectError, LimitError, OutcomeUnknownError, ProtocolError, ServerError
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import Message

MAX_ROUNDS = 20
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_STATE_ONLY_PAUSE = 0.05
_POLL_INTERVAL = 0.5
_SHORTEST_POLL_INTERVAL = 0.01


async def read(link: Link, method: str, params: Message) -> Message:
    """Run a request that changes nothing on the server."""
    slots = link.slots
    if not slots.take():
        await slots.wait()
    try:
        return await finish(link, method, params, await link.request(method, params, True), True)
    finally:
        slots.release()


async def finish(
    link: Link,
    method: str,
    params: Message,
    result: Message,
    repeatable: bool,
    headers: Headers = None,
    on_progress: Deliver | None = None,
) -> Message:
    """Go on from a request's first result until it is complete."""
    rounds = 0
    while (kind := result.get("resultType") or "complete") != "complete":
        if kind == "task" and method == "tools/call":
            return await _await_task(link, result)
        if kind != "input_required":
            raise ProtocolError(f"{method} returned the unknown resultType {kind!r}.", client=link.scope.name)
        rounds += 1
        _check_rounds(link, rounds)
        additions = {} if result.get("requestState") is None else {"requestState": result["requestState"]}
        if result.get("inputRequests"):
            additions["inputResponses"] = await _answer_all(link, result["inputRequests"])
        else:
            await asyncio.sleep(_STATE_ONLY_PAUSE * min(rounds, 5))
        result = await link.request(method, {**params, **additions}, repeatable, headers, on_progress)
    return result


async def await_legacy_task(link: Link, created: Message) -> Message:
    """Fetch the outcome of a task of 2025-11-25, whose `tasks/result` itself waits."""
    task = created.get("task")
    if not isinstance(task, dict):
        return created
    try:
        return await link.request("tasks/result", {"taskId": task.get("taskId")}, True)
    except BaseException as error:
        raise _give_up(link, task, error) from None


async def _await_task(link: Link, task: Message) -> Message:
    reference = {"taskId": task.get("taskId")}
    answered: set[str] = set()
    rounds = 0
    try:
        while (status := task.get("status")) not in _FINAL_STATUSES and task.get("result") is None:
            asked = task.get("inputRequests") if status == "input_required" else None
            if isinstance(asked, dict) and (new := {key: asked[key] for key in asked if key not in answered}):
                rounds += 1
                _check_rounds(link, rounds)
                answered.update(new)
                await link.request(
                    "tasks/update", {**reference, "inputResponses": await _answer_all(link, new)}, True
                )
            interval = task.get("pollIntervalMs")
            pause = interval / 1000 if isinstance(interval, int | float) else _POLL_INTERVAL
            await asyncio.sleep(max(pause, _SHORTEST_POLL_INTERVAL))
            task = await link.request("tasks/get", reference, True)
    except BaseException as error:
        raise _give_up(link, reference, error) from None
    if isinstance(task.get("result"), dict):
        return dict(task["result"])
    if task.get("error"):
        raise server_error(task, link.scope.name)
    raise ServerError(
        f"the task ended as {status}. {task.get('statusMessage') or ''}".strip(),
        code=-32603,
        client=link.scope.name,
    )


def _give_up(link: Link, task: Message, error: BaseException) -> BaseException:
    if link.session is not None and not isinstance(error, ServerError):
        link.session.in_background(
            "cancel a task", link.session.request, "tasks/cancel", {"taskId": task.get("taskId")}
        )
    if isinstance(error, ConnectError):  # Which would claim that the call was never delivered.
        return OutcomeUnknownError(
            f"the task started, but its outcome is unknown: {error.reason}", client=error.client
        )
    return error


async def _answer_all(link: Link, requests: Any) -> Message:
    if not (isinstance(requests, dict) and all(isinstance(request, dict) for request in requests.values())):
        raise ProtocolError("the server's inputRequests are malformed.", client=link.scope.name)
    info = (await link.connect()).info
    return {
        key: await handlers.answer(link.scope.handlers, info, request.get("method"), request.get("params"))
        for key, request in requests.items()
    }


def _check_rounds(link: Link, rounds: int) -> None:
    if rounds > MAX_ROUNDS:
        raise LimitError(
            f"the server still asks for input after {MAX_ROUNDS} rounds.", client=link.scope.name
        )
