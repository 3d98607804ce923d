"""When a request may be sent again."""

import asyncio

from di_mcp.client.protocol.session import Deliver, Session
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.sessions.survival import doubt, may_be_lost
from di_mcp.client.state import CallerState
from di_mcp.errors import (
    CallInterruptedError,
    ConnectionGoneError,
    HTTPStatusError,
    OutcomeUnknownError,
    UnreachableError,
)
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import Message

# For a request that is safe to repeat, the pauses before its second and third attempt.
_RETRY_PAUSES = (0.0, 0.25)
_TRANSIENT_STATUSES = (502, 503, 504)


async def request(
    server: Reconnector,
    method: str,
    params: Message,
    headers: Headers = None,
    on_progress: Deliver | None = None,
    *,
    repeatable: bool,
    state: CallerState | None = None,
) -> Message:
    """Send a request. It goes out again only if it provably did not run, or is `repeatable`."""
    attempts, was_resent = 0, False
    while True:
        if (session := server.session) is None or session.is_in_doubt:
            session = await server.checked()
        if state is not None and state.is_stale(session):
            server.restart()
            continue
        holder = state.enter(session) if state else None
        try:
            result = await session.request(method, params, headers, on_progress)
        except (ConnectionGoneError, UnreachableError) as error:
            if holder is not None:
                holder.calls -= 1
            server.lose(session, error)
            if was_resent:
                raise
            was_resent = True
        except BaseException as error:
            doubt(session, error)
            if not (repeatable and attempts < len(_RETRY_PAUSES)):
                raise
            if not (_is_transient(error) or await _was_lost(server, session, error)):
                raise
            await asyncio.sleep(_RETRY_PAUSES[attempts])
            attempts += 1
        else:
            server.early_deaths, session.was_refused = 0, False
            return result


async def _was_lost(server: Reconnector, session: Session, error: BaseException) -> bool:
    if not (session.is_in_doubt and may_be_lost(error)) or isinstance(error, CallInterruptedError):
        return False
    return await server.checked() is not session


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, HTTPStatusError):
        return error.status in _TRANSIENT_STATUSES
    return isinstance(error, OutcomeUnknownError) and not isinstance(error, CallInterruptedError)
