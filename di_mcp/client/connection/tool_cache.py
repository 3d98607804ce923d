"""One connection's tools. Every provider and every call reads this one list."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mcp_types import Tool

from di_mcp.client.operations.listing import Listing, list_tools
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.context import CallContext, current_context
from di_mcp.errors import (
    HTTPStatusError,
    LoginRequiredError,
    MCPError,
    RequestTimeoutError,
    ServerError,
    before_sending,
    wait_demanded_by,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import Backoff, SingleFlight, TaskSet

logger = logging.getLogger("di_mcp.tools")

# A server that took this long to fail is tried again in the background, with nobody waiting.
_SLOW_FAILURE = 1.0
# One that failed at once may well be back, and lookups wait this long to see.
_RETRY_WAIT = 3.0
_NEVER = -1


def listing_wait(timeout: float) -> float:
    """Return how long a call with that timeout waits for a new listing, if the old one has its tool."""
    return min(1.0, timeout / 2)


class Fetched(NamedTuple):
    """The last good listing, if any, and the failure that kept it from being refreshed, if any."""

    listing: Listing | None
    failure: MCPError | None


@dataclass(slots=True)
class ListingTimes:
    """How a client's listings have gone, for all its callers.

    Attributes:
        latest: The seconds that the latest good one took, with connecting.
        timed_out: The first two tenants for whom one has timed out since.
    """

    latest: float = 0.0
    timed_out: list[object] = field(default_factory=list)

    def is_hanging_for(self, tenant: object) -> bool:
        """One tenant's timeout may be due to its own data, so it says nothing to another."""
        return len(self.timed_out) > 1 or tenant in self.timed_out


class _Cached(NamedTuple):
    """One object, so that another thread never sees a new stamp beside an old listing.

    Attributes:
        tokens: For a private listing, the context values under which alone it may be shown.
    """

    listing: Listing | None = None
    stamp: int = _NEVER
    expires: float = 0.0
    tokens: Mapping[str, object] = {}

    def suits(self, context: CallContext) -> bool:
        return all(context.get(key) == value for key, value in self.tokens.items())


class ToolCache:
    """Keeps a connection's last listing, and lists again when that is stale.

    It lives on the I/O loop. `last`, `fresh` and `invalidate` are safe on any thread.

    Args:
        token_keys: The context keys of the credentials that may differ from call to call.
        list_in_time: Runs `list_now` within the client's deadline.
    """

    def __init__(
        self,
        owner: SessionOwner,
        reconnector: Reconnector,
        token_keys: Sequence[str],
        list_in_time: Callable[[], Awaitable[Listing]],
        times: ListingTimes,
    ) -> None:
        self.failure: MCPError | None = None
        self.invalidate = owner.tools_changed.send
        self._owner = owner
        self._reconnector = reconnector
        self._token_keys = token_keys
        self._list_in_time = list_in_time
        self._times = times
        self._stamp = owner.tools_changed.stamp
        self._cached = _Cached()
        self._tasks = TaskSet()
        self._refresh: SingleFlight[None] = SingleFlight(
            reconnector.client, "its tools were listed", self._tasks
        )
        self._refresh_started = 0.0
        self._backoff = Backoff()
        self._failed_at_stamp = self._tried_for_calls = _NEVER
        self._failed_slowly = False
        self._listing_for_calls = asyncio.Lock()

    def is_slower_than(self, seconds: float) -> bool:
        """Tell whether a refresh has been under way for that long, not counting the time to connect."""
        began = max(self._refresh_started, self._reconnector.connected_at)
        is_listing = self._refresh.is_running and self._reconnector.session is not None
        return is_listing and time.monotonic() - began >= seconds

    def last(self, context: CallContext) -> Fetched:
        cached = self._cached
        return Fetched(cached.listing if cached.suits(context) else None, self.failure)

    def fresh(self, context: CallContext) -> Listing | None:
        listing, stamp, expires, tokens = cached = self._cached
        is_fresh = stamp == self._stamp() and time.monotonic() < expires
        return listing if is_fresh and (not tokens or cached.suits(context)) else None

    async def for_lookup(self, *, wait_for_retry: bool) -> Fetched:
        """Refresh what is stale. With `wait_for_retry`, wait even for a server that has been hanging."""
        wanted, context = self._stamp(), current_context()
        if self.failure is not None:
            await self._retry(wanted, wait=wait_for_retry and self.last(context).listing is None)
        elif self.fresh(context) is None:
            if self._times.is_hanging_for(self._owner.tenant) and not (
                wait_for_retry or self._owner.spec.options().settings.required
            ):
                await self._try_briefly()
            else:
                await self._join()
        await self._catch_up(wanted)
        if self.failure is None and not self._cached.suits(context):
            return await self._attempt()  # It joined a refresh under another token.
        return self.last(context)

    async def for_call(self, tool: str, timeout: float) -> Listing | None:
        """List again after a change, since the definition says how to call. An old one beats none."""
        if self._stamp() not in (self._cached.stamp, self._tried_for_calls):
            seconds = listing_wait(timeout)
            if self._refresh.is_running and self._has(tool):
                await self._refresh.wait(max(0, self._refresh_started + seconds - time.monotonic()))
                return self._cached.listing
            async with self._listing_for_calls:
                if (wanted := self._stamp()) not in (self._cached.stamp, self._tried_for_calls):
                    await self._list_for(tool, seconds)
                    self._tried_for_calls = wanted
        return self._cached.listing

    async def list_now(self) -> Listing:
        """Ask the server, and keep its answer. The caller sets the deadline."""
        stamp = self._stamp()  # Before the request, so that a change during it is not lost.
        listed = await list_tools(self._reconnector)
        if stamp >= self._cached.stamp:
            ttl, context = self._owner.spec.options().settings.tools.cache_ttl, current_context()
            tokens = {key: context.get(key) for key in self._token_keys} if listed.is_private else {}
            self._cached = _Cached(
                listed, stamp, time.monotonic() + (listed.ttl or ttl) if ttl else 0, tokens
            )
            self.forget_failure()
        return listed

    async def list_uncached(self) -> list[Tool]:
        """Ask the server, for a caller who may change the result. Only a first listing is kept as well."""
        if self._cached.listing is None:
            return [tool.model_copy(deep=True) for tool in (await self.list_now()).tools]
        return (await list_tools(self._reconnector)).tools

    def forget_failure(self) -> None:
        self.failure = None
        self._backoff.reset()

    def keep(self) -> None:
        """Let the listing outlast its time, so that no lookup wakes a server that rests."""
        if self._cached.expires:
            self._cached = self._cached._replace(expires=math.inf)

    def close(self) -> None:
        self._tasks.cancel_now()
        self._cached = _Cached()  # At once, since it counts against its tenant's budget.

    def _has(self, tool: str) -> bool:
        listing = self._cached.listing
        return listing is not None and any(each.name == tool for each in listing.tools)

    async def _list_for(self, tool: str, seconds: float) -> None:
        is_known = self._has(tool)
        try:
            async with asyncio.timeout(seconds if is_known else None):
                await self.list_now()
        except (MCPError, TimeoutError) as error:
            call_may_work = is_known or isinstance(error, ServerError | HTTPStatusError)
            if not call_may_work:
                raise

    async def _catch_up(self, wanted: int) -> None:
        """A refresh that was under way may have begun before the change that this caller knows of."""
        if self.failure is None and self._cached.stamp < wanted:
            await self._join()

    async def _retry(self, wanted: int, *, wait: bool) -> None:
        has_news = wanted != self._failed_at_stamp
        is_pausing = self._reconnector.backoff.remaining or (self._backoff.remaining and not has_news)
        if is_pausing and not self._refresh.is_running:
            return
        self._start()
        if wait:
            await self._refresh.result()
        elif not self._failed_slowly or (has_news and self._reconnector.is_alive):
            await self._refresh.wait(max(0, self._refresh_started + _RETRY_WAIT - time.monotonic()))

    async def _try_briefly(self) -> None:
        """The server hangs for another caller, so this one waits only as long as a good listing takes."""
        self._start()
        await self._refresh.wait(max(_SLOW_FAILURE, 2 * self._times.latest))
        if self._refresh.is_running and self.failure is None:
            reason = "the server has been hanging, so its tools are being listed in the background."
            self.failure = before_sending(RequestTimeoutError(reason, client=self._reconnector.client))
            self._failed_slowly, self._failed_at_stamp = True, self._stamp()

    async def _join(self) -> None:
        self._start()
        await self._refresh.result()

    def _start(self) -> None:
        if not self._refresh.is_running:
            self._refresh_started = time.monotonic()
            self._refresh.start(self._run_refresh)

    async def _run_refresh(self) -> None:
        if failure := (await self._attempt()).failure:
            has_hung = isinstance(failure, TimeoutError) and not self._reconnector.awaits_login
            if has_hung and not self._times.is_hanging_for(self._owner.tenant):
                self._times.timed_out.append(self._owner.tenant)
            self._note_failure(failure)
        else:
            self._times.latest, self._times.timed_out = time.monotonic() - self._refresh_started, []

    async def _attempt(self) -> Fetched:
        try:
            return Fetched(await self._list_in_time(), None)
        except MCPError as error:
            return Fetched(None, error.copy())
        except Exception as error:  # From a user's httpx hook or auth. It must not cost other clients' tools.
            reason = f"listing the tools failed with {excerpt(repr(error))}"
            return Fetched(None, MCPError(reason, client=self._reconnector.client))

    def _note_failure(self, error: MCPError) -> None:
        earlier, self.failure = self.failure, error
        self._cached = self._cached._replace(stamp=_NEVER)
        self._failed_at_stamp = self._stamp()
        if self._cached.listing is not None:
            self._tried_for_calls = self._failed_at_stamp
        self._failed_slowly = (
            isinstance(error, TimeoutError) or time.monotonic() - self._refresh_started > _SLOW_FAILURE
        )
        if isinstance(error, LoginRequiredError):  # Each lookup tries again, so that a login counts at once.
            self._cached = _Cached()  # Nothing in the old list can be called.
            self._failed_slowly = False
            self._backoff.reset()
            if isinstance(earlier, LoginRequiredError):
                return
        elif self._reconnector.session is not None:  # Otherwise the reconnector's back-off sets the pace.
            self._backoff.fail(at_least=wait_demanded_by(error))
        logger.warning("Listing tools failed. %s", error, extra={"is_reported": True})
