"""One caller's connection to a server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from di_mcp.client.caller import Caller, Callers
from di_mcp.client.connection.tool_cache import Fetched, ListingTimes, ToolCache
from di_mcp.client.limits import Capacity, Slots
from di_mcp.client.operations import rounds
from di_mcp.client.operations.listing import Listing
from di_mcp.client.operations.requests import OutgoingCall, request
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.results import parse_tool_result
from di_mcp.client.sessions.factory import SessionFactory
from di_mcp.client.sessions.reconnector import Reconnector, longest_connect
from di_mcp.client.state import CallerState, StateOwner
from di_mcp.context import CallContext
from di_mcp.errors import MAY_HAVE_BEEN_SENT, MCPError, RequestTimeoutError, ServerError
from di_mcp.runtime import (
    Deadline,
    OverdueError,
    Pause,
    current_deadline,
    descriptors,
    in_empty_context,
    within,
)
from di_mcp.tool_result import ToolResult
from di_mcp.transports.wire import HEADER_MISMATCH, Message

T = TypeVar("T")
Args = TypeVarTuple("Args")


class PoolParts(NamedTuple):
    """What the connections of one pool share."""

    factory: SessionFactory
    callers: Callers
    slots: Slots
    capacities: Sequence[Capacity]
    listing_times: ListingTimes


class Connection:
    """One caller's session and cached tools, with the requests that are under way. It lives on the I/O loop.

    Attributes:
        reconnector: Has the session, and opens another when that is lost.
    """

    def __init__(
        self, owner: SessionOwner, caller: Caller, parts: PoolParts, evict: Callable[[], None]
    ) -> None:
        settings = owner.spec.settings
        self.caller = caller
        self.reconnector = Reconnector(owner, caller, parts.factory, parts.capacities, self.join)
        self.tools = ToolCache(
            owner, self.reconnector, parts.callers.token_keys, self._list_tools, parts.listing_times
        )
        # It orders evictions, for which Windows' `monotonic` is too coarse.
        self.last_used = time.perf_counter()
        self._last_called = time.monotonic()
        self._options = owner.spec.options
        self._slots = parts.slots
        self._capacities = parts.capacities
        self._evict = evict
        self._state = None
        if settings.stateful:
            digests = tuple((key, caller.digests[key]) for key in parts.callers.state_keys)
            self._state = CallerState(StateOwner(owner.spec.name, digests), owner.spec.shared.states)
        self._idle_timeout = settings.idle_timeout
        self._idle_timer: asyncio.TimerHandle | None = None
        self._under_way = owner.under_way
        self._users = self._listeners = 0
        self._may_close: asyncio.Event | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._users or self._listeners)

    def join(self, capacity: Capacity) -> None:
        """Count against a bound, at the cost of an idle connection if need be."""
        if self._may_close is None:
            capacity.add(self, self._evict)

    def enter(self, context: CallContext) -> None:
        """Have this task work for a call with that context. A new token inherits no failure."""
        if self.caller.enter(context):
            self.reconnector.backoff.reset()
            self.tools.forget_failure()

    @contextmanager
    def in_use(self, *, is_lookup: bool = False) -> Iterator[Reconnector]:
        """Keep it open, unless the client itself is closed."""
        self._users += 1
        try:
            yield self.reconnector
        finally:
            self._users -= 1
            self._after_use(is_lookup=is_lookup)

    @contextmanager
    def listened_to(self) -> Iterator[Reconnector]:
        """Like `in_use`, for an endless stream, which must not hold up a reload."""
        self._listeners += 1
        try:
            yield self.reconnector
        finally:
            self._listeners -= 1
            self._after_use()

    async def run(
        self, deadline: Deadline, work: Callable[[*Args], Awaitable[T]], *args: *Args, is_lookup: bool = False
    ) -> T:
        """Connect within `startup_timeout`, then do the work within the deadline. It is in use meanwhile."""
        self._users += 1
        try:
            if self.reconnector.session is None:
                deadline.pause(longest_connect(self._options().settings))
                await self.reconnector.connect()
            deadline.resume()
            current_deadline.set(deadline)
            self._under_way.add(deadline)
            return await within(deadline, work(*args))
        except OverdueError:
            raise self._timed_out(deadline) from None
        finally:
            self._under_way.discard(deadline)
            self._users -= 1
            self._after_use(is_lookup=is_lookup)

    async def call_tool(self, call: OutgoingCall, deadline: Deadline) -> ToolResult:
        if self._state is not None:  # A repeat would run in another session, without the state.
            call.state, call.is_repeatable = self._state, False
        try:
            return await self.run(deadline, self._call_tool, call, deadline.timeout)
        except MCPError as error:
            if (explained := call.explain(error)) is error:
                raise
            raise explained from error.__cause__

    async def fetch_tools(self, until_connected: Pause | None, *, wait_for_retry: bool) -> Fetched:
        """Refresh the cached tools if they are stale. The pause ends as soon as there is a session."""
        if until_connected is not None and self.reconnector.session is None:
            self.reconnector.until_connected.add(until_connected)
        elif until_connected is not None:
            until_connected.end()
        try:
            with self.in_use(is_lookup=True):
                return await self.tools.for_lookup(wait_for_retry=wait_for_retry)
        finally:
            if until_connected is not None:
                self.reconnector.until_connected.discard(until_connected)
                until_connected.end()

    async def read(self, method: str, params: Message) -> Message:
        if not self._slots.take():
            await self._slots.wait()
        try:
            return await rounds.read(self.reconnector, method, params)
        finally:
            self._slots.release()

    async def ping(self) -> None:
        session = await self.reconnector.connect()
        await request(self.reconnector, session.ping_method, {})

    def retire(self, *, releases_state: bool) -> Coroutine[Any, Any, None]:
        """Return the work that closes it once its calls have ended, or after `interrupt`."""
        may_close = self._may_close = asyncio.Event()
        for capacity in self._capacities:
            capacity.discard(self)
        if self._state is not None:
            self._state.is_released = releases_state
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._after_use()
        return self._close(may_close)

    def interrupt(self) -> None:
        if self._may_close is not None:
            self._may_close.set()

    async def _close(self, may_close: asyncio.Event) -> None:
        await may_close.wait()
        self.tools.close()
        await self.reconnector.close()

    async def _call_tool(self, call: OutgoingCall, timeout: float) -> ToolResult:
        if not self._slots.take():
            await self._slots.wait()
        try:
            reconnector, params, headers = self.reconnector, call.params, None
            session = reconnector.session or await reconnector.connect()
            if session.mirrors_arguments or session.has_task_tools:
                listing = await self.tools.for_call(params["name"], timeout)
                params, headers = listing.fit(params) if listing else (params, None)
            if call.state is not None:
                await call.state.claim()
            resumed = call.resumed and call.resumed.result_in(session)
            with session.observe("tools/call", params) as call.observation:
                try:
                    result = resumed or await request(reconnector, "tools/call", params, headers, call)
                except ServerError as error:
                    # By the specification, this refusal comes before the tool runs. Its headers have changed.
                    if error.code != HEADER_MISMATCH or not session.mirrors_arguments:
                        raise
                    params, headers = (await self.tools.list_now()).fit(call.params)
                    result = await request(reconnector, "tools/call", params, headers, call)
                if "task" in params:
                    result = await rounds.await_legacy_task(reconnector, result, call)
                elif result.get("resultType", "complete") != "complete":
                    result = await rounds.finish(reconnector, "tools/call", params, result, headers, call)
                if call.observation is not None:
                    call.observation.note_tool_result(result)
            return await parse_tool_result(result, session.client, session.budget)
        finally:
            self._slots.release()

    def _timed_out(self, deadline: Deadline) -> RequestTimeoutError:
        if self.reconnector.session is not None:
            self.reconnector.session.note_timeout()
        when, key = f"after {deadline.timeout:g} s", "`timeout` in the config or for this call"
        if deadline.waited_for_person:
            when, key = "waiting for a person's answer", "`elicitation_timeout` in the config"
        fix = f"If it needs longer, raise {key}. {descriptors.advice()}".strip()
        if self.reconnector.awaits_login:
            when, fix = f"{when}, while a login was pending,", f"Finish the login, and try again. {fix}"
        reason = f"{deadline.what} timed out {when} and was cancelled. {MAY_HAVE_BEEN_SENT}"
        return RequestTimeoutError(reason, client=deadline.client, fix=fix)

    def _list_tools(self) -> Awaitable[Listing]:
        deadline = Deadline(None)
        deadline.start("tools/list", self.reconnector.client, self._options().settings.timeout)
        return self.run(deadline, self.tools.list_now, is_lookup=True)

    def _after_use(self, *, is_lookup: bool = False) -> None:
        """A lookup counts against eviction, but does not put off `idle_timeout`."""
        self.last_used = time.perf_counter()
        if not is_lookup:
            self._last_called = time.monotonic()
        if self._users:
            return
        for capacity in () if self._listeners else self._capacities:
            capacity.note_idle(self)
        if self._may_close is not None:
            self._may_close.set()
        elif self.reconnector.has_stream_past_budget:
            self._rest_if_idle(0)
        elif self._idle_timeout is not None and self._idle_timer is None:
            self._rest_if_idle(self._idle_timeout)

    def _rest_if_idle(self, seconds: float) -> None:
        """One timer serves many calls: it is set again for what remains."""
        self._idle_timer = None
        if not self.is_idle:
            return
        if (
            remaining := max(self._last_called, self.reconnector.connected_at) + seconds - time.monotonic()
        ) > 0:
            loop = asyncio.get_running_loop()
            self._idle_timer = in_empty_context(loop.call_later, remaining, self._rest_if_idle, seconds)
        else:
            self.tools.keep()
            self.reconnector.rest()
