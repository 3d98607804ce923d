"""Keeps a session's change stream open."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable

from di_mcp.client.caller import Caller
from di_mcp.client.protocol.session import Session
from di_mcp.errors import AuthError, ConnectError, MCPError
from di_mcp.runtime import Backoff, descriptors

logger = logging.getLogger("di_mcp.client")

# Some servers send no headers until they have an event. The first listing does not wait long for those.
_SUBSCRIBE_TIMEOUT = 2.0


class ChangeStream:
    """Opens the stream, and opens it again whenever it ends.

    Attributes:
        was_open: Whether the server has ever granted it.
    """

    def __init__(
        self,
        session: Session,
        caller: Caller,
        on_lost: Callable[[MCPError], None],
        on_gap: Callable[[], None],
        check: Callable[[], Awaitable[object]],
    ) -> None:
        self.was_open = False
        self._session = session
        self._caller = caller
        self._on_lost = on_lost
        self._on_gap = on_gap
        self._check = check
        self._settled = asyncio.Event()

    async def wait_until_subscribed(self) -> None:
        timer = asyncio.get_running_loop().call_later(_SUBSCRIBE_TIMEOUT, self._settled.set)
        await self._settled.wait()
        timer.cancel()

    async def keep_open(self) -> None:
        backoff = Backoff()
        while True:
            started = time.monotonic()
            try:
                if not await self._follow():
                    if self._session.http is not None:
                        self._session.budget.streams.release(self._session)
                    return
            finally:
                self._settled.set()
            await asyncio.sleep(backoff.pause_after(time.monotonic() - started))

    async def _follow(self) -> bool:
        """Return whether to open the stream again."""
        session = self._session
        if not session.owner.spec.settings.change_stream:
            return False
        is_one_of_many = session.http is not None and self._caller.key
        if is_one_of_many and not descriptors.has_room(descriptors.SHARE_FOR_STREAMS):
            _warn_of_waiting(session.client)
            return True
        if not session.budget.streams.admit(session):
            return session.http is not None  # Until one is free, `tools.cache_ttl` brings the changes.
        try:
            if session.needs_check and session.gap.receivers and self._settled.is_set():
                await self._check()  # One who only listens sends no request that would.
            return await session.follow_changes(self._on_open)
        except ConnectError as error:
            self._on_lost(error)
            return session.transport.is_alive and not session.ended.is_set()
        except MCPError as error:
            logger.debug("The change stream ended: %s", error)
            # One caller's token does not get better, whereas a shared one is renewed.
            hopeless = isinstance(error, AuthError) and self._caller.has_fixed_credentials
            return session.transport.is_alive and not hopeless

    def _on_open(self) -> None:
        if self._settled.is_set():
            self._on_gap()
            self._session.gap.send()
        self.was_open = True
        self._settled.set()


@functools.lru_cache(maxsize=256)  # Once for each client.
def _warn_of_waiting(client: str) -> None:
    logger.warning(
        "Client %r: some callers do not hear of changes, since this process nears its limit of %g open files",
        client,
        descriptors.limit(),
    )
