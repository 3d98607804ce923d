"""One caller's connection to a server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

from di_mcp.client.caller import Caller, Callers
from di_mcp.client.connection.limits import Slots
from di_mcp.client.connection.tool_cache import ToolCache
from di_mcp.client.operations import rounds
from di_mcp.client.operations.requests import request
from di_mcp.client.operations.tools import Listing
from di_mcp.client.protocol.owner import SessionOwner, timeout_of_call
from di_mcp.client.protocol.session import Deliver
from di_mcp.client.results import parse_tool_result
from di_mcp.client.sessions.capacity import Capacity
from di_mcp.client.sessions.factory import SessionFactory
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.state import CallerState, StateOwner
from di_mcp.client.timeouts import longest_start, timed_out
from di_mcp.context import CallContext
from di_mcp.errors import RequestTimeoutError, ServerError
from di_mcp.globs import matcher
from di_mcp.runtime import Timeout, in_empty_context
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


class Connection:
    """Lives on the I/O loop.

    Attributes:
        server: Its session, whichever that is by now.
    """

    def __init__(
        self, owner: SessionOwner, caller: Caller, parts: PoolParts, evict: Callable[[], None]
    ) -> None:
        settings = owner.spec.settings
        self.caller = caller
        self.server = Reconnector(owner, caller, parts.factory, parts.capacities, self.join)
        self.tools = ToolCache(owner, self.server, parts.callers.token_keys, self._list_tools)
        self.last_used = time.monotonic()
        self._options = owner.options
        self._asks_people = "elicitation" in owner.spec.capabilities
        self._slots = parts.slots
        self._capacities = parts.capacities
        self._evict = evict
        self._state = None
        if settings.stateful:
            digests = tuple((key, caller.digests[key]) for key in parts.callers.state_keys)
            self._state = CallerState(StateOwner(owner.spec.name, digests), owner.spec.shared.states)
        self._idle_timeout = settings.idle_timeout
        self._idle_timer: asyncio.TimerHandle | None = None
        self._deadlines = owner.deadlines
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
            self.server.backoff.reset()
            self.tools.forget_failure()

    @contextmanager
    def in_use(self) -> Iterator[Reconnector]:
        """Keep it open, unless the client itself is closed."""
        self._users += 1
        try:
            yield self.server
        finally:
            self._users -= 1
            self._after_use()

    @contextmanager
    def listened_to(self) -> Iterator[Reconnector]:
        """Like `in_use`, for an endless stream, which must not hold up a reload."""
        self._listeners += 1
        try:
            yield self.server
        finally:
            self._listeners -= 1
            self._after_use()

    async def with_deadline(self, timeout: Timeout, work: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """Connect within `startup_timeout`, then do the work within `timeout`. It is in use meanwhile."""
        self._users += 1
        try:
            if self.server.session is None:
                timeout.pause(longest_start(self._options().settings))
                await self.server.connect()
                timeout.resume()
            watched = self._deadlines.start(timeout)
            if self._asks_people:
                timeout_of_call.set(timeout)
            try:
                result = await work(*args)
            except BaseException as error:
                if self._deadlines.stop(timeout, watched) and isinstance(error, asyncio.CancelledError):
                    raise self._timed_out(timeout) from None
                raise
            self._deadlines.stop(timeout, watched)
            return result
        finally:
            self._users -= 1
            self._after_use()

    async def call_tool(
        self, params: Message, retry: tuple[str, ...], seconds: float, on_progress: Deliver | None
    ) -> ToolResult:
        """`retry` has the globs of the tools that are safe to send again."""
        slots, server = self._slots, self.server
        if not slots.take():
            await slots.wait()
        try:
            session = server.session or await server.connect()
            sent, headers = params, None
            if session.mirrors_arguments or session.has_task_tools:
                listing = await self.tools.for_call(params["name"], seconds)
                if listing is not None and listing.needs:
                    sent, headers = listing.fit(params)
            state = self._state  # A repeat would run in another session, without the state.
            repeatable = bool(retry) and state is None and matcher(retry)(params["name"])
            if state is not None:
                await state.claim()
            try:
                result = await request(
                    server, "tools/call", sent, headers, on_progress, repeatable=repeatable, state=state
                )
            except ServerError as error:
                # By the specification, this refusal comes before the tool runs. Its definition has changed.
                if error.code != HEADER_MISMATCH or not session.mirrors_arguments:
                    raise
                sent, headers = (await self.tools.list_now()).fit(params)
                result = await request(
                    server, "tools/call", sent, headers, on_progress, repeatable=repeatable, state=state
                )
            if "task" in sent:
                result = await rounds.await_legacy_task(server, result)
            elif result.get("resultType", "complete") != "complete":
                again = partial(
                    request,
                    server,
                    "tools/call",
                    headers=headers,
                    on_progress=on_progress,
                    repeatable=repeatable,
                )
                result = await rounds.finish(server, "tools/call", sent, result, again)
            return parse_tool_result(result)
        finally:
            slots.release()

    async def read(self, method: str, params: Message) -> Message:
        if not self._slots.take():
            await self._slots.wait()
        try:
            return await rounds.read(self.server, method, params)
        finally:
            self._slots.release()

    async def ping(self) -> None:
        session = await self.server.connect()
        await request(self.server, session.ping_method, {}, repeatable=True)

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
        await self.server.close()

    def _timed_out(self, timeout: Timeout) -> RequestTimeoutError:
        if self.server.session is not None:
            self.server.session.note_timeout()
        return timed_out(self.server.client, timeout, awaits_login=self.server.awaits_login)

    def _list_tools(self) -> Awaitable[Listing]:
        seconds = self._options().settings.timeout
        return self.with_deadline(Timeout("tools/list", seconds, seconds), self.tools.list_now)

    def _after_use(self) -> None:
        if self._users:
            return
        self.last_used = time.monotonic()
        for capacity in () if self._listeners else self._capacities:
            capacity.note_idle(self)
        if self._may_close is not None:
            self._may_close.set()
        elif self._idle_timeout is not None and self._idle_timer is None:
            self._rest_if_idle(self._idle_timeout)

    def _rest_if_idle(self, seconds: float) -> None:
        """One timer serves many calls: it is set again for what remains."""
        self._idle_timer = None
        if not self.is_idle:
            return
        if (remaining := self.last_used + seconds - time.monotonic()) > 0:
            loop = asyncio.get_running_loop()
            self._idle_timer = in_empty_context(loop.call_later, remaining, self._rest_if_idle, seconds)
        else:
            self.tools.keep()
            self.server.rest()
