"""One caller's cached tools. They hang on its link, so all providers share them and they go with it."""

import asyncio
import logging
import time

from di_mcp.client.connection.link import Link
from di_mcp.client.operations.tools import list_tools
from di_mcp.errors import ClientClosedError, MCPError
from di_mcp.redaction import excerpt
from di_mcp.runtime import Backoff
from di_mcp.tools.sources.base import Fetched, Listing

logger = logging.getLogger("di_mcp.tools")

# A server that took this long to fail is tried again in the background, with nobody waiting.
_SLOW_FAILURE = 1.0
# One that failed at once may well be back, and lookups wait this long to see.
_RETRY_WAIT = 3.0


class CacheEntry:
    """Refreshed on the I/O loop. `fresh` and `failure` are read from any thread."""

    def __init__(self, link: Link) -> None:
        self.failure: MCPError | None = None
        self._link = link
        self._name = link.scope.name
        self._changes = link.scope.events.tools_changed
        # One tuple, so that another thread never sees a new stamp beside an old listing.
        self._state: tuple[Listing | None, int, float] = None, -1, 0.0
        self._refresh: asyncio.Task[None] | None = None
        self._refresh_started = 0.0
        self._backoff = Backoff()
        self._failed_at_stamp = -1
        self._failed_slowly = False

    @property
    def listing(self) -> Listing | None:
        return self._state[0]

    def fresh(self) -> Listing | None:
        listing, stamp, expires = self._state
        return listing if stamp == self._stamp() and time.monotonic() < expires else None

    async def fetch(self, patient: bool) -> Fetched:
        wanted = self._stamp()
        if self.failure is not None:
            await self._retry(wanted, patient and self._state[0] is None)
        elif self.fresh() is None:
            await self._join()
        # A refresh that was under way may have begun before the change that this caller knows of.
        if self.failure is None and self._state[1] < wanted:
            await self._join()
        return Fetched(self._state[0], self.failure)

    def _stamp(self) -> int:
        return self._changes.stamp(self._name) + self._link.gaps

    async def _retry(self, wanted: int, patient: bool) -> None:
        has_news = wanted != self._failed_at_stamp
        if self._refresh is None and (
            self._link.backoff.remaining or (self._backoff.remaining and not has_news)
        ):
            return
        refresh = self._start()
        if patient:
            await self._join()
        elif not self._failed_slowly or (has_news and self._link.is_alive):
            await asyncio.wait(
                [refresh], timeout=max(0, self._refresh_started + _RETRY_WAIT - time.monotonic())
            )

    async def _join(self) -> None:
        refresh = self._start()
        # Not a plain await, which would pass one waiter's cancellation on to all.
        await asyncio.wait([refresh])
        if refresh.cancelled():
            raise ClientClosedError("the client was closed while its tools were listed.", client=self._name)

    def _start(self) -> asyncio.Task[None]:
        if self._refresh is None or self._refresh.done():
            self._refresh_started = time.monotonic()
            self._refresh = self._link.tasks.spawn_for_caller(self._run_refresh())
            self._link.hold()
            self._refresh.add_done_callback(self._link.release)
        return self._refresh

    async def _run_refresh(self) -> None:
        try:
            self._state = await self._link.run("tools/list", None, self._list)
        except MCPError as error:
            self._note_failure(error.copy())
        except (
            Exception
        ) as error:  # From a user's httpx hook or auth. It must not cost the other clients' tools.
            self._note_failure(
                MCPError(f"listing the tools failed with {excerpt(repr(error))}", client=self._name)
            )
        else:
            self.failure = None
            self._backoff.reset()
        finally:
            self._refresh = None

    async def _list(self, link: Link) -> tuple[Listing, int, float]:
        stamp = self._stamp()  # Before the request, so that a change during it is not lost.
        pages = await list_tools(link)
        ttl = link.scope.settings.tools.cache_ttl
        expires = time.monotonic() + ((pages.ttl or ttl) if ttl else 0)
        return Listing((await link.connect()).info, pages.tools), stamp, expires

    def _note_failure(self, error: MCPError) -> None:
        self.failure = error
        self._state = self._state[0], -1, 0.0
        self._failed_at_stamp = self._stamp()
        self._failed_slowly = (
            isinstance(error, TimeoutError) or time.monotonic() - self._refresh_started > _SLOW_FAILURE
        )
        if self._link.session is not None:  # Otherwise the link's own back-off sets the pace.
            self._backoff.fail()
        logger.warning("Listing tools failed. %s", error, extra={"is_reported": True})
