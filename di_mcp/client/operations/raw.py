"""Messages that the user wrote, sent on the client's own connection."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from di_mcp.client.protocol.session import FIRST_ID, Deliver, Session, next_id, server_error
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.sessions.session_check import mark_for_check
from di_mcp.errors import (
    AuthError,
    ConnectionGoneError,
    HTTPStatusError,
    MCPError,
    OutcomeUnknownError,
    UnreachableError,
)
from di_mcp.runtime import TaskSet
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import NO_IDS, Message

logger = logging.getLogger("di_mcp.client")
T = TypeVar("T")

# Abandoned ids are remembered, so that a late reply finds no new owner. Past this, all ids are replaced.
_REMEMBERED_IDS = 1000


async def send(reconnector: Reconnector, message: Message, headers: Headers) -> Message | None:
    try:
        return await _on_a_live_session(reconnector, lambda session: _send_once(session, message, headers))
    except ConnectionGoneError as error:
        if (refusal := error._refusal) is None:  # noqa: SLF001
            raise
        return dict(refusal)


async def stream(
    reconnector: Reconnector,
    message: Message | None,
    headers: Headers,
    deliver: Deliver,
    on_open: Callable[[], object],
) -> None:
    try:
        if message is None:  # A 404 to a GET may only mean that there is no such route, so the session stays.
            session = await reconnector.connect()
            return await _until_it_ends(session, _stream_all(session, headers, deliver, on_open))
        return await _on_a_live_session(
            reconnector,
            lambda session: _until_it_ends(
                session, _stream_reply(session, message, headers, deliver, on_open)
            ),
        )
    except ConnectionGoneError as error:
        refusal = error._refusal  # noqa: SLF001
        raise error if refusal is None else server_error(refusal, reconnector.client) from None


async def _on_a_live_session(reconnector: Reconnector, attempt: Callable[[Session], Awaitable[T]]) -> T:
    session = await reconnector.checked()
    try:
        return await attempt(session)
    except (ConnectionGoneError, UnreachableError) as error:
        reconnector.lose(session, error)
    except MCPError as error:
        mark_for_check(session, error)
        raise
    return await attempt(await reconnector.connect())


async def _until_it_ends(session: Session, reading: Coroutine[Any, Any, None]) -> None:
    """Read a stream, but no longer than its session lasts."""
    tasks = TaskSet()
    reader = tasks.spawn_for_caller(reading)
    try:
        await asyncio.wait([reader, tasks.spawn(session.ended.wait())], return_when=asyncio.FIRST_COMPLETED)
        if reader.done():
            return reader.result()
    finally:
        await tasks.cancel()
    raise OutcomeUnknownError("the connection ended, and the stream with it.", client=session.client)


async def _send_once(session: Session, message: Message, headers: Headers) -> Message | None:
    if "method" not in message or message.get("id") is None:
        try:
            await session.transport.notify(message, headers)
        except (AuthError, HTTPStatusError) as error:
            logger.warning("The notification %r was rejected: %s", message.get("method"), error)
        return None
    with _on_the_wire(session, message, headers) as (request, headers):
        reply = await session.transport.request(request, headers)
    if reply.get("error") is not None:
        mark_for_check(session, server_error(reply, session.client))
    return _as_asked(reply, request, message)


async def _stream_all(
    session: Session, headers: Headers, deliver: Deliver, on_open: Callable[[], object]
) -> None:
    http = session.http
    if http is not None:
        try:
            refusal = await http.stream(
                None, headers, parser=http.new_parser(), on_open=on_open, take=deliver
            )
            if refusal is None:
                return
            if refusal.status != 409:
                raise server_error(refusal, session.client)
        except HTTPStatusError as error:
            if error.status != 409:
                raise
    # There is only the one channel, or the server allows one stream and the client holds it.
    with _tapped(session, deliver):
        on_open()
        await asyncio.Event().wait()


async def _stream_reply(
    session: Session, message: Message, headers: Headers, deliver: Deliver, on_open: Callable[[], object]
) -> None:
    with _on_the_wire(session, message, headers) as (request, headers):
        if (http := session.http) is None:
            with _tapped(session, lambda event: _may_belong_to(request, event) and deliver(event)):
                on_open()
                reply = await session.transport.request(request, headers)
            if reply.get("error") is not None:
                raise server_error(reply, session.client)
            deliver(_as_asked(reply, request, message))
            return

        def take(event: Message) -> None:
            deliver(_as_asked(event, request, message))

        if refusal := await http.stream(
            request, headers, parser=http.new_parser(), on_open=on_open, take=take
        ):
            raise server_error(refusal, session.client)


@contextmanager
def _on_the_wire(session: Session, message: Message, headers: Headers) -> Iterator[tuple[Message, Headers]]:
    """Add what the era demands and the user left out, and replace an id that is in use."""
    request_id = message.get("id")
    usable = isinstance(request_id, str) or (isinstance(request_id, int) and request_id < FIRST_ID)
    usable &= request_id not in NO_IDS
    if (
        request_id is None
        or not usable
        or request_id in session.raw_ids
        or len(session.raw_ids) > _REMEMBERED_IDS
    ):
        request_id = next_id()
    else:
        session.raw_ids.add(request_id)
    request = {**message, "id": request_id}
    params = message.get("params") or {}
    if isinstance(params, dict) and isinstance(params.get("_meta", {}), dict):
        prepared, own_headers = session.prepare_request(message["method"], params)
        if prepared is not params:
            request["params"] = {**prepared, "_meta": {**prepared["_meta"], **params.get("_meta", {})}}
        headers = {**(own_headers or {}), **{name.lower(): value for name, value in (headers or {}).items()}}
    try:
        yield request, headers
    except asyncio.CancelledError:
        session.abandon(request_id, message["method"])
        raise
    session.raw_ids.discard(request_id)


@contextmanager
def _tapped(session: Session, deliver: Deliver) -> Iterator[None]:
    session.taps.add(deliver)
    try:
        yield
    finally:
        session.taps.discard(deliver)


def _as_asked(reply: Message, request: Message, original: Message) -> Message:
    is_ours = "method" not in reply and reply.get("id") == request["id"]
    return {**reply, "id": original.get("id")} if is_ours else dict(reply)


def _may_belong_to(request: Message, notification: Message) -> bool:
    """On a shared channel, progress and subscriptions say whose they are. A log message does not."""
    params = notification["params"]
    if notification["method"] == "notifications/progress":
        return bool(params.get("progressToken") == _meta_of(request.get("params")).get("progressToken"))
    return bool(
        _meta_of(params).get("io.modelcontextprotocol/subscriptionId", request["id"]) == request["id"]
    )


def _meta_of(params: object) -> Message:
    meta = params.get("_meta") if isinstance(params, dict) else None
    return meta if isinstance(meta, dict) else {}
