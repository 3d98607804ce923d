"""One caller's connection to a server, through every crash and restart."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from di_mcp.client.connection.changes import ChangeStream
from di_mcp.client.connection.dialer import Dialer
from di_mcp.client.protocol.session import Session
from di_mcp.errors import (
    AuthError,
    ClientClosedError,
    MCPError,
    ServerError,
)
from di_mcp.redaction import Secrets
from di_mcp.runtime import Backoff, TaskSet
from di_mcp.runtime.backoff import HEALTHY_LIFETIME
from di_mcp.transports.base import UnreachableError

if TYPE_CHECKING:
    from di_mcp.client.connection.pool import LinkPool

logger = logging.getLogger("di_mcp.client")

# A server that connects and then dies, with nothing answered, is given this many chances in a row.
_FRUITLESS_SESSIONS = 3


class Connection:
    """Made on any thread, and used on the I/O loop.

    Attributes:
        session: The current one, if there is one.
        failure: Why there is none.
        gaps: Counts the times when this caller alone may have missed a change.
    """

    def __init__(
        self, pool: "LinkPool", dialer: Dialer, headers: dict[str, str], secrets: Secrets | None = None
    ) -> None:
        self.scope = pool.scope
        self.session: Session | None = None
        self.failure: MCPError | None = None
        self.backoff = Backoff()
        self.gaps = 0
        self.retired = False
        self._pool = pool
        self._dialer = dialer
        self._headers = headers
        self._secrets = secrets
        self._users = 0
        self._parked: Session | None = None
        self._connecting: asyncio.Task[Session] | None = None
        self._changes: ChangeStream | None = None
        self._following: asyncio.Task[None] | None = None
        self._healing: asyncio.Task[None] | None = None
        self._healing_backoff = Backoff()
        self._connected_at = 0.0
        self._fruitless = 0
        self._closing: asyncio.Task[None] | None = None
        self.tasks = TaskSet()
        self._cleanup = TaskSet()
        self._draining: set[Session] = set()

    @property
    def is_alive(self) -> bool:
        session = self.session
        return session is not None and session.transport.is_alive

    def hold(self) -> None:
        """Keep an eviction or a reload from closing it until `release`."""
        self._users += 1

    def release(self, _cause: object = None) -> None:
        self._users -= 1
        if self.retired:
            self.close_when_idle()

    async def connect(self, *, in_background: bool = False) -> Session:
        """Return the session, opening one for all who wait. Repeated failures fail fast for a while."""
        while self._closing is not None:
            await asyncio.wait([self._closing])
        if self.session is not None:
            return self.session
        if self._connecting is None:
            self._pool.enrol(self)
            if self.failure is not None and not in_background and (pause := self.backoff.remaining):
                refusal = self.failure.copy()
                refusal.add_note(f"This is the last attempt's error. The next attempt is in {pause:.1f} s.")
                raise refusal
            self._connecting = self.tasks.spawn_for_caller(self._open(counts=not in_background))
        connecting = self._connecting
        await asyncio.wait([connecting])
        if connecting.cancelled():
            raise ClientClosedError("the client was closed while it was connecting.", client=self.scope.name)
        if isinstance(error := connecting.exception(), MCPError):
            raise error.copy() from error.__cause__
        return connecting.result()

    def lose(self, session: Session, error: MCPError) -> None:
        """Give a session up, so that the next request opens another."""
        if session is not self.session:
            return
        self.session, self.failure = None, error.copy()
        if self._following is not None:
            self._following.cancel()
        if isinstance(error, UnreachableError) and session.http is not None and session.http.session_id:
            self._parked = session
        else:
            self._discard(session)
        died_young = time.monotonic() - self._connected_at < HEALTHY_LIFETIME
        self._fruitless = self._fruitless + 1 if died_young else 0
        if self._fruitless > _FRUITLESS_SESSIONS:
            self.backoff.fail()
        else:
            self.backoff.reset()
        logger.warning("Connection lost: %s", error, extra={"is_reported": True})
        self._doubt_tools()
        self.scope.events.disconnected.send(self.scope.name, error=error)
        # A local process is started again by the next call. A remote server may be back before that.
        had_stream = self.scope.settings.url and (
            session.transport.is_duplex or (self._changes and self._changes.was_open)
        )
        if had_stream and (self._healing is None or self._healing.done()):
            self._healing = self.tasks.spawn(self._heal())

    def close_when_idle(self) -> None:
        """Close now, or when the last call that is under way ends."""
        self.retired = True
        if not self._users:
            self.close()

    def close(self) -> asyncio.Task[None]:
        self.retired = True
        if self._closing is None:
            # At once, so that whoever comes next waits for the close and is not caught in it.
            session, tasks = self.session, self.tasks
            self.session, self.tasks = None, TaskSet()
            tasks.cancel_now()
            self._closing = self._pool.tasks.spawn(self._close(session, tasks))
        return self._closing

    async def _open(self, *, counts: bool) -> Session:
        try:
            session = await self._resume() or await self._dialer.open(self, self._headers, self._cleanup)
            self._draining.add(session)  # So that a close during the next wait finds it.
            changes = self._changes = ChangeStream(session, partial(self.lose, session), self._announce_gap)
            self._following = self.tasks.spawn(changes.keep_open())
            await changes.wait_until_subscribed()
        except MCPError as error:
            self.failure = error.copy()
            if counts:  # Background attempts keep their own pace, and never make a caller fail fast.
                self.backoff.fail()
            raise
        finally:
            self._connecting = None
        self._draining.remove(session)
        session.transport.on_lost = partial(self.lose, session)
        had_failed, self.failure, self.session = self.failure, None, session
        self._connected_at = time.monotonic()
        if self.retired:  # Meanwhile, or before a straggler came.
            asyncio.get_running_loop().call_soon(self.close_when_idle)
        else:
            self._pool.info = session.info
        logger.info("Client %r connected with protocol %s", self.scope.name, session.version)
        if had_failed:
            self._announce_gap()
        self.scope.events.connected.send(self.scope.name, info=session.info)
        return session

    async def _resume(self) -> Session | None:
        """After a gap in the network, go on with the old session if the server still has it."""
        session = self._parked
        if session is None:
            return None
        try:
            await asyncio.wait_for(session.request("ping", {}), self.scope.settings.startup_timeout)
        except UnreachableError:
            raise
        except (MCPError, TimeoutError) as error:
            if not isinstance(error, ServerError) or error.status is not None:
                self._parked = None
                self._discard(session)
                return None
        self._parked = None
        return session

    def _announce_gap(self) -> None:
        """Nothing is replayed after a gap, so anything may have changed."""
        self._doubt_tools()
        self.scope.events.prompts_changed.send(self.scope.name)
        self.scope.events.resources_changed.send(self.scope.name)

    def _doubt_tools(self) -> None:
        self.gaps += 1
        self.scope.events.tools_changed.send_unstamped(self.scope.name)

    async def _heal(self) -> None:
        await asyncio.sleep(self._healing_backoff.pause_after(time.monotonic() - self._connected_at))
        while self.session is None:
            try:
                await self.connect(in_background=True)
            except (ClientClosedError, AuthError):
                return
            except MCPError:
                await asyncio.sleep(self._healing_backoff.fail())

    def _discard(self, session: Session) -> None:
        async def close_after_its_requests() -> None:
            await session.transport.settle()
            self._draining.discard(session)
            await session.close()

        session.ended.set()
        self._draining.add(session)
        self._cleanup.spawn(close_after_its_requests())

    async def _close(self, current: Session | None, tasks: TaskSet) -> None:
        try:
            await tasks.wait()
            self._connecting = None
            sessions = {*self._draining, *filter(None, (current, self._parked))}
            self._draining, self._parked = set(), None
            await asyncio.gather(*(session.close() for session in sessions))
            await self._cleanup.wait()
            with suppress(Exception):  # A user's client that fails to close must not stop the rest.
                await self._dialer.release(self)
            if current is not None:
                self.scope.events.disconnected.send(self.scope.name, error=None)
        finally:
            self._closing = None
            self._pool.strike_off(self)
