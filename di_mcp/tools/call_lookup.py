"""Bounds the time that a call spends on finding its tool."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from di_mcp.client.connection.connection import Connection
from di_mcp.client.timeouts import SHORTEST_STEP, call_timeout, listing_wait, longest_start
from di_mcp.context import CallContext
from di_mcp.errors import ContextError, RequestTimeoutError
from di_mcp.runtime import OverdueError, within
from di_mcp.runtime.overdue import GRACE
from di_mcp.tools.sources.base import ToolSource
from di_mcp.tools.sources.server import ServerSource

T = TypeVar("T")


class CallLookup:
    """Its clock stands still while a server connects, which has `startup_timeout`.

    Args:
        sources: Gives those that may have the tool. A tenant's are known only once they are loaded.
        timeout: The call's own, which is told what the lookup has spent. Without one, the clients' apply.
    """

    def __init__(
        self, sources: Callable[[], Sequence[ToolSource]], context: CallContext, timeout: float | None
    ) -> None:
        self._sources = self._timed = sources
        self._context = context
        self._timeout = None if timeout is None else call_timeout(timeout, self._client())
        self._seconds = 0.0
        self._began = time.monotonic()

    @property
    def due(self) -> float:
        return self._running_since() + self._seconds

    async def wait(self, name: str, lookup: Callable[[], Awaitable[T]]) -> T:
        """Return what the lookup finds."""
        whole = self._whole_timeout()
        self._seconds = whole - (self._timeout.spent if self._timeout else 0) + GRACE
        try:
            return await self._run(lookup)
        except OverdueError:
            raise RequestTimeoutError(
                f"the call of {name!r} timed out after {whole:g} s, "
                "while the tools were still being listed. It was not sent.",
                client=self._client(),
                fix="If listing needs longer, raise `timeout` in the config or for this call.",
            ) from None

    async def wait_briefly(self, lookup: Callable[[], Awaitable[T]], at_hand: T, source: ToolSource) -> T:
        """Likewise, but if that is slow, what the source listed earlier will do."""
        self._timed = lambda: [source]
        seconds = listing_wait(self._whole_timeout())
        if any(each and each.tools.is_slower_than(seconds) for _, each in self._connections(self._sources())):
            return at_hand
        self._seconds = max(seconds, SHORTEST_STEP)
        with suppress(OverdueError):
            return await self._run(lookup)
        return at_hand

    async def _run(self, lookup: Callable[[], Awaitable[T]]) -> T:
        try:
            return await within(self, lookup())
        finally:
            if self._timeout is not None:
                self._timeout.spent += time.monotonic() - self._running_since()

    def _whole_timeout(self) -> float:
        if self._timeout is not None:
            return self._timeout
        return max((each.settings.timeout for each in self._timed() if each.settings), default=math.inf)

    def _running_since(self) -> float:
        times = [self._began]
        for source, connection in self._connections(self._timed()):
            if connection is None or connection.server.session is None:
                times.append(min(time.monotonic(), self._began + longest_start(source.settings)))
            else:
                times.append(connection.server.connected_at)
        return max(times)

    def _connections(self, sources: Sequence[ToolSource]) -> Iterator[tuple[ServerSource, Connection | None]]:
        for source in sources:
            with suppress(ContextError):
                if isinstance(source, ServerSource):
                    yield source, source.client.entry.pool.peek(self._context)

    def _client(self) -> str | None:
        sources = self._sources()
        return sources[0].name if len(sources) == 1 else None
