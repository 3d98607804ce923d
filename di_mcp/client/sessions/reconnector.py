"""One caller's session with a server, through every crash and restart."""

import asyncio
import enum
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from di_mcp.client.caller import Caller
from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.limits import Capacity
from di_mcp.client.protocol.owner import LIST_CHANGES, SessionOwner
from di_mcp.client.protocol.session import Session
from di_mcp.client.sessions.changes import ChangeStream
from di_mcp.client.sessions.factory import SessionFactory
from di_mcp.client.sessions.session_check import old_or_new
from di_mcp.config import ClientSettings
from di_mcp.errors import (
    AuthError,
    ClientClosedError,
    ConnectError,
    LoginRequiredError,
    MCPError,
    UnreachableError,
    wait_demanded_by,
)
from di_mcp.runtime import Backoff, Pause, SingleFlight, TaskSet
from di_mcp.runtime.pacing import take_turn
from di_mcp.runtime.tasks import HEALTHY_LIFETIME

logger = logging.getLogger("di_mcp.client")

# A server that connects and then dies, with nothing answered, is given this many chances in a row.
_MAX_EARLY_DEATHS = 3


def longest_connect(settings: ClientSettings) -> float:
    """Return the sum of the deadlines of connecting: for room, for the server and for its change stream."""
    return 2 * settings.startup_timeout + 2


class State(enum.Enum):
    """docs/architecture.md says what leads from one to another."""

    DISCONNECTED = enum.auto()
    CONNECTING = enum.auto()
    CONNECTED = enum.auto()
    DISCONNECTING = enum.auto()
    CLOSED = enum.auto()


class Reconnector:
    """Holds one caller's session, and opens another when that is lost.

    It lives on the I/O loop. Its attributes may be read from any thread.

    Attributes:
        session: The current one, if there is one.
        failure: Why there is none.
        info: From the latest session.
        connected_at: When the latest session was ready.
        is_resting: It was disconnected for being idle.
        early_deaths: The sessions in a row that died young. Whoever gets an answer sets it to 0.
        until_connected: The pauses of lookups' deadlines, which end as soon as there is a session.
    """

    def __init__(
        self,
        owner: SessionOwner,
        caller: Caller,
        factory: SessionFactory,
        capacities: Sequence[Capacity],
        join: Callable[[Capacity], None],
    ) -> None:
        self.client = owner.spec.name
        self.spec = owner.spec
        self.is_resting = False
        self.session: Session | None = None
        self.failure: MCPError | None = None
        self.info: ConnectionInfo | None = None
        self.backoff = Backoff()
        self._owner = owner
        self._caller = caller
        self._factory = factory
        self._tasks = TaskSet()
        self._cleanup = TaskSet()
        self._closing = TaskSet()
        self._opening: SingleFlight[Session] = SingleFlight(self.client, "it was connecting", self._tasks)
        self._checking: SingleFlight[None] = SingleFlight(self.client, "it was connecting", self._tasks)
        self._capacities = capacities
        self._join = join
        self._acquired: list[Capacity] = []
        self._disconnecting: asyncio.Task[None] | None = None
        self._is_closed = False
        self._parked: Session | None = None
        self._draining: set[Session] = set()
        self._changes: ChangeStream | None = None
        self._following: asyncio.Task[None] | None = None
        self._healing: asyncio.Task[None] | None = None
        self._healing_backoff = Backoff()
        self.connected_at = 0.0
        self.early_deaths = 0
        self.until_connected: set[Pause] = set()

    @property
    def state(self) -> State:
        if self._is_closed:
            return State.CLOSED
        if self.session is not None:
            return State.CONNECTED
        if self._disconnecting is not None and not self._disconnecting.done():
            return State.DISCONNECTING
        return State.CONNECTING if self._opening.is_running else State.DISCONNECTED

    @property
    def is_alive(self) -> bool:
        session = self.session
        return session is not None and session.transport.is_alive

    @property
    def has_stream_past_budget(self) -> bool:
        """Whether the session lives on a stream, as with HTTP+SSE, for which its tenant has no permit."""
        session = self.session
        if session is None or session.http is not None or not session.budget.is_limited:
            return False
        return not session.budget.streams.admit(session)

    @property
    def awaits_login(self) -> bool:
        return self.session is not None and self.session.transport.awaits_login

    async def connect(self, *, in_background: bool = False) -> Session:
        """Return the session, opening one for all who wait. Repeated failures fail fast for a while."""
        while self.state is State.DISCONNECTING:
            assert self._disconnecting is not None
            await asyncio.wait([self._disconnecting])
        if self.session is not None:
            return self.session
        if self.state is State.CLOSED:
            raise ClientClosedError("the client was closed while it was in use.", client=self.client)
        if self.state is State.DISCONNECTED:
            if self.failure is not None and not in_background and (pause := self.backoff.remaining):
                refusal = self.failure.copy()
                refusal.add_note(f"This is the last attempt's error. The next attempt is in {pause:.1f} s.")
                raise refusal
            self._opening.start(partial(self._open, in_background=in_background))
        return await self._opening.result()

    async def checked(self, *, in_background: bool = False) -> Session:
        """Like `connect`, but a session that needs a check is first replaced if the server has lost it."""
        session = await self.connect(in_background=in_background)
        if not session.needs_check:
            return session
        self._checking.start(partial(self._check, session))
        await self._checking.result()
        return await self.connect(in_background=in_background)

    def lose(self, session: Session, error: MCPError) -> None:
        """Give a session up, so that the next request opens another."""
        if session is not self.session:
            return
        self.session, self.failure, session.ended_by = None, error.copy(), type(error).__name__
        if self._following is not None:
            self._following.cancel()
        if isinstance(error, UnreachableError) and session.http is not None and session.http.session_id:
            self._parked, session.needs_check = session, True
        else:
            self._discard(session)
        died_early = time.monotonic() - self.connected_at < HEALTHY_LIFETIME
        self.early_deaths = self.early_deaths + 1 if died_early else 0
        if self.early_deaths > _MAX_EARLY_DEATHS:
            self.backoff.fail()
        else:
            self.backoff.reset()
        logger.warning("Connection lost: %s", error, extra={"is_reported": True})
        self._owner.tools_changed.send()
        self._owner.send(self._owner.events.disconnected, error=error)
        # A local process is started again by the next call. A remote server may be back before that.
        had_stream = self._owner.spec.settings.url and (
            session.transport.is_duplex or (self._changes and self._changes.was_open)
        )
        if had_stream and (self._healing is None or self._healing.done()):
            self._healing = self._tasks.spawn(self._heal())

    def restart(self) -> None:
        """Have the next request open a new session. The current one closes after its requests."""
        session, self.session = self.session, None
        if session is not None:
            self.end_change_stream()
            self._discard(session)
            self._owner.send(self._owner.events.disconnected, error=None)

    def end_change_stream(self) -> None:
        if self._following is not None:
            self._following.cancel()

    def rest(self) -> None:
        """Close the session until the next request."""
        self.is_resting = self.is_resting or self.session is not None
        self._disconnect()

    async def close(self) -> None:
        self._is_closed = True
        await self._disconnect()

    def _disconnect(self) -> asyncio.Task[None]:
        if self._disconnecting is None or self._disconnecting.done():
            current, self.session = self.session, None
            self._tasks.cancel_now()
            with self._caller.entered():
                self._disconnecting = self._closing.spawn(self._close_sessions(current))
        return self._disconnecting

    async def _close_sessions(self, current: Session | None) -> None:
        try:
            await self._tasks.wait()
            sessions = {*self._draining, *filter(None, (current, self._parked))}
            self._draining, self._parked, self._changes = set(), None, None
            await asyncio.gather(*(session.close() for session in sessions))
            await self._cleanup.wait()
            await self._factory.release(self._caller)
        finally:
            while self._acquired:
                self._acquired.pop().release()
        if current is not None:
            self._owner.send(self._owner.events.disconnected, error=None)

    async def _wait_for_room(self) -> None:
        seconds = self._owner.spec.options().settings.startup_timeout
        until = asyncio.get_running_loop().time() + seconds
        for capacity in self._capacities:
            self._join(capacity)  # In turn, so that waiting at a narrow bound takes nothing from a wider.
            if capacity not in self._acquired:
                await capacity.acquire(self.client, seconds)
                self._acquired.append(capacity)
        with suppress(TimeoutError):  # Thousands of callers may connect at once, so they take turns.
            async with asyncio.timeout_at(until):
                await take_turn()

    async def _open(self, *, in_background: bool) -> Session:
        try:
            await self._wait_for_room()
            session = await self._resume()
        except MCPError as error:
            self.failure = error.copy()
            if isinstance(error, LoginRequiredError):  # A login counts at once. OAuth spares the server.
                self.backoff.reset()
            elif not in_background:  # Those attempts keep their own pace, and never make a caller fail fast.
                self.backoff.fail(at_least=wait_demanded_by(error))
            raise
        self._draining.add(session)  # So that a close during the next wait finds it.
        if self.state is not State.CONNECTING:  # A library's wait may swallow the cancellation.
            raise asyncio.CancelledError
        on_lost = partial(self.lose, session)
        self._changes = ChangeStream(session, self._caller, on_lost, self._announce_gap, self.checked)
        self._following = self._tasks.spawn(self._changes.keep_open())
        await self._changes.wait_until_subscribed()
        self._draining.remove(session)
        session.transport.on_lost, session.ended_by = on_lost, None
        had_failed, self.failure, self.session, self.info = self.failure, None, session, session.info
        self.connected_at = time.monotonic()
        while self.until_connected:
            self.until_connected.pop().end()
        logger.info("Client %r connected with protocol %s", self.client, session.version)
        if had_failed or self.is_resting:
            self.is_resting = False
            self._announce_gap()
            session.gap.send()  # A session that was resumed still has its listeners.
        self._owner.send(self._owner.events.connected, info=session.info)
        return session

    async def _open_new(self) -> Session:
        return await self._factory.open(self._owner, self._caller, self._cleanup)

    async def _resume(self) -> Session:
        """After a gap in the network, go on with the old session if the server still has it."""
        parked = self._parked
        if parked is None:
            return await self._open_new()
        session = await old_or_new(parked, self._open_new, self._discard) if parked.needs_check else parked
        if session is not parked:
            self._discard(parked)
        self._parked, session.needs_check = None, False
        return session

    async def _check(self, session: Session) -> None:
        try:
            survivor = await old_or_new(session, self._open_new, self._discard)
        except MCPError as error:
            if isinstance(error, AuthError) and error.status is None:
                raise  # The request would ask for the same credentials again.
            survivor = session  # The request itself will tell what is wrong.
        session.needs_check = False
        if survivor is session:
            return
        if session is not self.session:
            self._discard(survivor)
            return
        self.lose(session, ConnectError("the server no longer knows the session.", client=self.client))
        self._parked = survivor

    def _announce_gap(self) -> None:
        """Nothing is replayed after a gap, so anything may have changed."""
        for method in LIST_CHANGES:
            self._owner.announce(method, {})

    async def _heal(self) -> None:
        await asyncio.sleep(self._healing_backoff.pause_after(time.monotonic() - self.connected_at))
        while self.session is None:
            try:
                # In turn, since all the callers may have lost their sessions at once.
                async with self.spec.budget.get().background:
                    await self.connect(in_background=True)
            except (ClientClosedError, AuthError):
                return
            except MCPError as error:
                await asyncio.sleep(self._healing_backoff.fail(at_least=wait_demanded_by(error)))

    def _discard(self, session: Session) -> None:
        async def close_after_its_requests() -> None:
            await session.transport.settle()
            self._draining.discard(session)
            await session.close()

        session.ended.set()
        session.budget.streams.release(session)
        self._draining.add(session)
        self._cleanup.spawn(close_after_its_requests())
