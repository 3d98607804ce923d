"""Messages that the user wrote, sent on the client's own connection."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from di_mcp.client.connection.link import Link
from di_mcp.client.protocol.session import FIRST_ID, Deliver, Session, next_id, server_error
from di_mcp.errors import AuthError, HTTPStatusError, OutcomeUnknownError
from di_mcp.transports.base import ConnectionGoneError, Headers, UnreachableError
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")

# Abandoned ids are remembered, so that a late reply finds no new owner. Past this, all ids are replaced.
_REMEMBERED_IDS = 1000


async def send(link: Link, message: Message, headers: Headers) -> Message | None:
    session = await link.connect()
    try:
        return await _send_once(session, message, headers)
    except (ConnectionGoneError, UnreachableError) as error:
        link.lose(session, error)
    try:
        return await _send_once(await link.connect(), message, headers)
    except ConnectionGoneError as error:
        if error.refusal is None:
            raise
        return dict(error.refusal)


async def stream(
    link: Link, message: Message | None, headers: Headers, deliver: Deliver, on_open: Callable[[], object]
) -> None:
    # A 404 to a GET may only mean that there is no such route, which is no reason to give the session up.
    for is_last_attempt in (message is None, True):
        session = await link.connect()
        try:
            return await _stream_once(session, message, headers, deliver, on_open)
        except (ConnectionGoneError, UnreachableError) as error:
            if not is_last_attempt:
                link.lose(session, error)
            elif isinstance(error, ConnectionGoneError) and error.refusal is not None:
                raise server_error(error.refusal, session.scope.name) from None
            else:
                raise
    return None


async def _send_once(session: Session, message: Message, headers: Headers) -> Message | None:
    if "method" not in message or message.get("id") is None:
        try:
            await session.transport.notify(message, headers)
        except (AuthError, HTTPStatusError) as error:
            logger.warning("The notification %r was rejected: %s", message.get("method"), error)
        return None
    with _on_the_wire(session, message, headers) as (request, headers):
        return _as_asked(await session.transport.request(request, headers), request, message)


async def _stream_once(
    session: Session,
    message: Message | None,
    headers: Headers,
    deliver: Deliver,
    on_open: Callable[[], object],
) -> None:
    http = session.http
    if message is not None:
        return await _stream_reply(session, message, headers, deliver, on_open)
    if http is not None:
        try:
            refusal = await http.stream(
                None, headers, parser=http.new_parser(), on_open=on_open, take=deliver
            )
            if refusal is None:
                return None
            if refusal.status != 409:
                raise server_error(refusal, session.scope.name)
        except HTTPStatusError as error:
            if error.status != 409:
                raise
    # There is only the one channel, or the server allows one stream and the client holds it.
    with _tapped(session, deliver):
        on_open()
        await session.ended.wait()
    raise OutcomeUnknownError("the connection ended, and the stream with it.", client=session.scope.name)


async def _stream_reply(
    session: Session, message: Message, headers: Headers, deliver: Deliver, on_open: Callable[[], object]
) -> None:
    with _on_the_wire(session, message, headers) as (request, headers):
        if (http := session.http) is None:
            with _tapped(session, deliver):
                on_open()
                deliver(_as_asked(await session.transport.request(request, headers), request, message))
            return

        def take(event: Message) -> None:
            deliver(_as_asked(event, request, message))

        if refusal := await http.stream(
            request, headers, parser=http.new_parser(), on_open=on_open, take=take
        ):
            raise server_error(refusal, session.scope.name)


@contextmanager
def _on_the_wire(session: Session, message: Message, headers: Headers) -> Iterator[tuple[Message, Headers]]:
    """Add what the era demands and the user left out, and replace an id that is in use."""
    request_id = message.get("id")
    usable = isinstance(request_id, str) or (isinstance(request_id, int) and request_id < FIRST_ID)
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
        dressed, own_headers = session.dress(message["method"], params)
        if dressed is not params:
            request["params"] = {**dressed, "_meta": {**dressed["_meta"], **params.get("_meta", {})}}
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
