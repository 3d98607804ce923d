"""Requests on one caller's connection: their deadline, and when one may be sent again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from di_mcp.client.connection.connection import Connection
from di_mcp.client.connection.dialer import Dialer
from di_mcp.client.connection.slots import Slots
from di_mcp.client.protocol.session import Deliver
from di_mcp.errors import (
    HTTPStatusError,
    OutcomeUnknownError,
    RequestTimeoutError,
    UsageError,
)
from di_mcp.redaction import Secrets
from di_mcp.runtime import Deadlines
from di_mcp.transports.base import ConnectionGoneError, Headers, UnreachableError
from di_mcp.transports.wire import Message

if TYPE_CHECKING:
    from di_mcp.client.connection.pool import LinkPool
    from di_mcp.client.operations.tools import ToolNeeds

T = TypeVar("T")

# For a request that is safe to repeat, the pauses before its second and third attempt.
_RETRY_PAUSES = (0.0, 0.25)
_PASSING_STATUSES = (502, 503, 504)


class Link(Connection):
    """A connection, with what is remembered for its caller.

    Attributes:
        tool_needs: What calls must add for each tool, from the last listing.
        cache: The tools layer's entry, which lives and dies with this caller.
    """

    def __init__(
        self, pool: "LinkPool", dialer: Dialer, headers: dict[str, str], secrets: Secrets | None = None
    ) -> None:
        super().__init__(pool, dialer, headers, secrets)
        self.tool_needs: dict[str, ToolNeeds] | None = None
        self.learning = asyncio.Lock()
        self.cache: Any = None
        self._deadlines = Deadlines()

    @property
    def slots(self) -> Slots:
        return self._pool.slots

    async def run(
        self, what: str, timeout: float | None, operation: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        """Connect within `startup_timeout`, then run `operation(self, *args)` within `timeout`."""
        self.hold()
        try:
            if self.session is None:
                await self.connect()
            seconds = self.scope.settings.timeout if timeout is None else self._checked(timeout)
            deadline = self._deadlines.start(seconds)
            try:
                result = await operation(self, *args)
            except BaseException as error:
                if self._deadlines.stop(deadline) and isinstance(error, asyncio.CancelledError):
                    raise _timed_out(self.scope.name, what, seconds) from None
                raise
            self._deadlines.stop(deadline)
            return result
        finally:
            self.release()

    async def request(
        self,
        method: str,
        params: Message,
        repeatable: bool,
        headers: Headers = None,
        on_progress: Deliver | None = None,
    ) -> Message:
        """Send a request. It goes out again only if it provably did not run, or is `repeatable`."""
        attempts, was_refused = 0, False
        while True:
            session = self.session or await self.connect()
            try:
                result = await session.request(method, params, headers, on_progress)
            except (ConnectionGoneError, UnreachableError) as error:
                self.lose(session, error)
                if was_refused:
                    raise
                was_refused = True
            except (OutcomeUnknownError, HTTPStatusError) as error:
                passing = not isinstance(error, HTTPStatusError) or error.status in _PASSING_STATUSES
                if not (repeatable and passing and attempts < len(_RETRY_PAUSES)):
                    raise
                await asyncio.sleep(_RETRY_PAUSES[attempts])
                attempts += 1
            else:
                self._fruitless = 0
                return result

    def _doubt_tools(self) -> None:
        self.tool_needs = None
        super()._doubt_tools()

    def _checked(self, timeout: float) -> float:
        if not (isinstance(timeout, int | float) and timeout >= 0):
            raise UsageError(f"the timeout {timeout!r} is no number of seconds.", client=self.scope.name)
        return timeout


def _timed_out(client: str, what: str, seconds: float) -> RequestTimeoutError:
    return RequestTimeoutError(
        f"{what} timed out after {seconds:g} s and was cancelled. "
        "If it was sent, the outcome is unknown: it may have run.",
        client=client,
        fix="If it needs longer, raise `timeout` in the config or for this call.",
    )
