"""Sends a request, decides whether it may be sent again, and knows whether a tool call may have run."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from di_mcp.auth.access import SignedRequest, signed_requests
from di_mcp.client.operations.paused import PausedCall
from di_mcp.client.protocol.session import Deliver, Session
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.sessions.session_check import mark_for_check, may_be_lost
from di_mcp.client.state import CallerState
from di_mcp.errors import (
    GATEWAY_STATUSES,
    CallInterruptedError,
    ConnectionGoneError,
    HTTPStatusError,
    MCPError,
    OutcomeUnknownError,
    RateLimitedError,
    RequestTimeoutError,
    UnreachableError,
    after_sending,
    before_sending,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import current_deadline
from di_mcp.runtime.tasks import RateLimitWait
from di_mcp.transports.base import Headers
from di_mcp.transports.wire import Message

if TYPE_CHECKING:
    from di_mcp.client.telemetry import Observation

# For a request that is safe to repeat, the pauses before its second and third attempt.
_RETRY_PAUSES: tuple[float, ...] = (0.0, 0.25)


@dataclass(slots=True)
class OutgoingCall:
    """One tool call on its way to a server, over all its attempts and rounds.

    Attributes:
        is_repeatable: `tools.retry` names the tool.
        state: The caller's, if the client is `stateful`.
        caller: The fingerprint to store, if a question pauses the call.
        resumed: Where it stood when it was paused, if it goes on from there.
        answers: The person's, until they are sent.
        may_have_run: Some request of it has reached the server, or may have.
        first_failure: That of the first attempt which may have run.
        task_id: The server's id for it, if it runs as a task.
        task_outage: Why the task could not be asked, until it answers again.
        was_challenged: A result has asked for a login, which is answered only once.
    """

    params: Message
    is_repeatable: bool
    on_progress: Deliver | None = None
    observation: "Observation | None" = None
    state: CallerState | None = None
    caller: dict[str, str] | None = None
    resumed: PausedCall | None = None
    answers: Message | None = None
    may_have_run: bool = False
    first_failure: BaseException | None = None
    task_id: object = None
    task_outage: str | None = None
    was_challenged: bool = False

    async def accepts(self, result: Message, signed: list[SignedRequest]) -> bool:
        """Note a result. Return False if it asked for a login, got one, and the call is to be sent again.

        To a call with no token, that is a refusal like a 401. With one, the tool may have done some work.
        """
        match result:
            case {"isError": True, "_meta": {"mcp/www_authenticate": str(asked) | [str(asked), *_]}} if (
                signed and not self.was_challenged
            ):
                self.was_challenged = True
                self.may_have_run |= signed[0].had_token
                if await signed[0].renew(asked) and (self.is_repeatable or not self.may_have_run):
                    return False
        self.may_have_run, self.first_failure = True, None
        return True

    def note_failure(self, error: BaseException) -> None:
        if getattr(error, "may_have_run", True):
            self.may_have_run, self.first_failure = True, self.first_failure or error

    def explain(self, error: MCPError) -> MCPError:
        """Return the error that the call ends with, which says truly whether the tool may have run."""
        if not self.may_have_run:
            return before_sending(error)
        if self.task_id is not None and isinstance(error, RequestTimeoutError):
            reason = f"{error.reason} The server's task has the id {excerpt(self.task_id, 200)}."
            if self.task_outage:
                reason += f"\nThe last request about it failed: {self.task_outage}"
            error = RequestTimeoutError(reason, client=error.client, fix=error.fix)
        if isinstance(first := self.first_failure, MCPError) and not error.may_have_run:
            reason = f"the first attempt may have run: {first.reason}\nIts repeat failed too: {error.reason}"
            return OutcomeUnknownError(reason, client=error.client, fix=error.fix)
        return after_sending(error)


async def request(
    reconnector: Reconnector,
    method: str,
    params: Message,
    headers: Headers = None,
    call: OutgoingCall | None = None,
) -> Message:
    """Send a request, and again if it provably did not run. Any but a tool's `call` is safe to repeat."""
    state, is_repeatable = (call.state, call.is_repeatable) if call else (None, True)
    was_resent, limited, pauses = False, None, _RETRY_PAUSES if is_repeatable else ()
    while True:
        session = await _usable_session(reconnector, state)
        signed: list[SignedRequest] = []
        signed_requests.set(signed)
        holder = state.enter(session) if state else None
        try:
            result = await (
                session.send(method, params, headers, call.on_progress, call.observation)
                if call
                else session.request(method, params, headers)
            )
        except (ConnectionGoneError, UnreachableError) as error:
            if holder is not None:
                holder.calls -= 1
            reconnector.lose(session, error)
            if was_resent:
                raise
            was_resent = True
        except RateLimitedError as error:
            if not is_repeatable or (deadline := current_deadline.get()) is None:
                raise
            await (limited := limited or RateLimitWait()).wait(error, deadline.due)
        except BaseException as error:
            if call is not None:
                call.note_failure(error)
            mark_for_check(session, error)
            if not (pauses and await _may_work_again(reconnector, session, error)):
                raise
            await asyncio.sleep(pauses[0])
            pauses = pauses[1:]
        else:
            reconnector.early_deaths, session.was_refused = 0, False
            if call is None or await call.accepts(result, signed):
                return result


async def _usable_session(reconnector: Reconnector, state: CallerState | None) -> Session:
    while True:
        if (session := reconnector.session) is None or session.needs_check:
            session = await reconnector.checked()
        if state is None or not state.is_stale(session):
            return session
        reconnector.restart()


async def _may_work_again(reconnector: Reconnector, session: Session, error: BaseException) -> bool:
    """Tell whether the failure was a passing one, or that of a session which has been replaced."""
    if isinstance(error, CallInterruptedError):
        return False
    is_from_gateway = isinstance(error, HTTPStatusError) and error.status in GATEWAY_STATUSES
    if is_from_gateway or isinstance(error, OutcomeUnknownError):
        return True
    return session.needs_check and may_be_lost(error) and await reconnector.checked() is not session
