"""Finds out whether a remote server still has a session.

Servers say that they have lost one with any status and any words, and a gateway's transient error looks the
same. Only a comparison tells them apart: the session is lost if it is refused what a new one is given.
"""

import asyncio
from collections.abc import Awaitable, Callable

from di_mcp.client.protocol.session import Session
from di_mcp.errors import (
    AuthError,
    ConnectionGoneError,
    HTTPStatusError,
    ServerError,
    TransportError,
    UnreachableError,
)
from di_mcp.transports.wire import INVALID_PARAMS, METHOD_NOT_FOUND

_TOO_MANY_REQUESTS = 429
# The last is all that older Python servers say to a request that comes before the handshake.
_WORDS_OF_LOSS = ("session", "initializ", "invalid request parameters")


def mark_for_check(session: Session, error: BaseException) -> None:
    """Have the session checked before its next request, if this failure may mean that it is lost."""
    if session.owner.spec.settings.url and may_be_lost(error):
        # A wrong argument is common and should cost no check, so such an answer is believed once.
        session.needs_check |= session.was_refused or not _blames_request(session, error)
        session.was_refused = True


def may_be_lost(error: BaseException) -> bool:
    """Whether a request may have failed because its session is lost."""
    if isinstance(error, AuthError):
        return error.status is not None  # Otherwise we had no credentials to send.
    if isinstance(error, ServerError | HTTPStatusError):
        return error.status != _TOO_MANY_REQUESTS
    return isinstance(error, TransportError)


async def old_or_new(
    old: Session, open_new: Callable[[], Awaitable[Session]], discard: Callable[[Session], None]
) -> Session:
    """Return the session to go on with. If there is no telling, raise why no new one could be opened."""
    try:
        refused = [method for method in _checks(old) if not await _answers(old, method)]
    except ConnectionGoneError:
        return await open_new()
    if not refused:
        return old
    new, survivor = await open_new(), old
    try:
        if await _does_better(new, old, refused):
            survivor = new
    finally:
        if survivor is old:
            discard(new)
    return survivor


def _checks(session: Session) -> list[str]:
    """A ping alone proves little: a server may answer it outside any session, and so may a gateway."""
    offered = session.info.capabilities
    listings = [f"{kind}/list" for kind in ("tools", "prompts", "resources") if getattr(offered, kind)]
    return [session.ping_method, *listings[:1]]


async def _does_better(new: Session, old: Session, refused: list[str]) -> bool:
    for method in refused:
        if await _answers(new, new.ping_method if method == old.ping_method else method):
            try:
                if not await _answers(old, method):  # Again, since a gateway may have recovered just now.
                    return True
            except ConnectionGoneError:
                return True
    return False


async def _answers(session: Session, method: str) -> bool:
    try:
        await asyncio.wait_for(
            session.request(method, {}), session.owner.spec.options().settings.startup_timeout
        )
    except (ConnectionGoneError, UnreachableError):
        raise
    except TimeoutError:
        return False
    except (AuthError, ServerError, TransportError) as error:
        if isinstance(error, AuthError) and error.status is None:
            raise
        has_no_ping = method == session.ping_method and _blames_request(session, error)
        return has_no_ping or not may_be_lost(error)
    return True


def _blames_request(session: Session, error: BaseException) -> bool:
    if not (isinstance(error, ServerError) and error.code in (METHOD_NOT_FOUND, INVALID_PARAMS)):
        return False
    # Within a session, a mere mistake in a request is answered with HTTP 200.
    if error.status is not None and session.http is not None and session.http.session_id:
        return False
    return not any(words in error.message.lower() for words in _WORDS_OF_LOSS)
