"""One client through every reload, close and start. `MCPClient` and the providers both go through it."""

import threading
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from di_mcp.client.connection.connection import Connection
from di_mcp.client.entry import ClientEntry, Reference
from di_mcp.client.progress import ProgressCallback, with_progress
from di_mcp.client.protocol.session import Deliver
from di_mcp.client.request_timeout import RequestTimeout
from di_mcp.context import current_context
from di_mcp.errors import ClientClosedError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.runtime.io import shut_down_error
from di_mcp.tool_result import ToolResult
from di_mcp.transports.wire import Message

T = TypeVar("T")


class ClientHandle:
    """Its work goes to the connection of the caller that the ambient context names.

    Args:
        reference: Has the clients in force. With none, the entry is fixed and the runtime is its own.
    """

    def __init__(
        self, entry: ClientEntry, runtime: Runtime, events: MCPEvents, reference: Reference | None
    ) -> None:
        self.name = entry.name
        self.runtime = runtime
        self.events = events
        self.reference = reference
        self._last_entry = entry
        self._lock = threading.RLock()

    @property
    def entry(self) -> ClientEntry:
        """The entry in force, or the last one of a client that was removed."""
        if self.reference is not None:
            self._last_entry = self.reference.current.entries.get(self.name) or self._last_entry
        return self._last_entry

    @property
    def is_removed(self) -> bool:
        return self.reference is not None and self.name not in self.reference.current.entries

    @property
    def is_needed(self) -> bool:
        """Whether the service is ready only with it: it is required, and can connect with no caller."""
        entry = self.entry
        return entry.options.settings.required and entry.pool.callers.is_named_by({})

    @property
    def is_started(self) -> bool:
        has_connected = any(each.server.info for each in self.entry.pool.connections)
        return has_connected or self.entry.history.started_in == self.runtime.generation

    @property
    def is_open(self) -> bool:
        with suppress(ClientClosedError):
            return bool(self.open_entry())
        return False

    def open_entry(self) -> ClientEntry:
        """Return the entry in force, or raise the reason why calls are refused."""
        entry = self._last_entry if self.reference is None else self.reference.current.entries.get(self.name)
        if entry is None:
            reason, fix = "was removed from the settings, or disabled.", "Put it back, and reload."
        elif not entry.options.settings.enabled:
            reason, fix = "is disabled.", "Set `enabled: true`."
        elif entry.history.closed_in == self.runtime.generation:
            reason, fix = "is closed.", "Call start() to use it again."
        elif self.runtime.closed:
            raise shut_down_error(self.name)
        else:
            return entry
        raise ClientClosedError(f"the client {reason}", client=self.name, fix=fix)

    def connection(self) -> Connection:
        """On the I/O loop. Pools are retired there too, so the one in force is not yet."""
        entry, context = self.open_entry(), current_context()
        if (connection := entry.pool.peek(context)) is None:
            connection, history = entry.pool.add(context), entry.history
            history.pools = [pool for pool in {entry.pool, *history.pools} if not pool.is_empty]
        connection.enter(context)
        return connection

    async def connect(self) -> None:
        """On the I/O loop."""
        with self.connection().in_use() as server:
            await server.connect()

    def run(
        self, what: str, seconds: float | None, work: Callable[[Connection], Awaitable[T]]
    ) -> Awaitable[T]:
        """Do the work on the I/O loop, within that time or else the client's `timeout`."""

        def on_loop() -> Awaitable[T]:
            connection = self.connection()
            return connection.with_deadline(timeout, work, connection)

        timeout = RequestTimeout(what, seconds, self.open_entry(), self.runtime)
        return self.runtime.run_on_loop(on_loop, limit=timeout)

    def call_tool(
        self,
        name: str,
        arguments: Message,
        meta: Mapping[str, Any] | None,
        seconds: float | None,
        on_progress: ProgressCallback | None,
    ) -> Awaitable[ToolResult]:
        params = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = dict(meta)
        entry = self.open_entry()
        retry = entry.options.settings.tools.retry
        timeout = RequestTimeout(f"the call of {name!r}", seconds, entry, self.runtime)
        if on_progress is None:
            return self.runtime.run_on_loop(self._call_tool, params, retry, timeout, None, limit=timeout)
        return with_progress(
            self.runtime, on_progress, timeout, partial(self._call_tool, params, retry, timeout)
        )

    async def start(self) -> None:
        history = self.entry.history
        if history.closed_in == self.runtime.generation:
            await self.wait_until_closed()
            with self._lock:
                if self.reference is None:
                    self.runtime.reopen()
                else:
                    history.closed_in = 0
        if self.open_entry().pool.callers.is_named_by(current_context()):
            await self.runtime.run_on_loop(self.connect)
        history.started_in = self.runtime.generation

    def begin_closing(self) -> None:
        """This part awaits nothing, so a cancelled `close` still closes."""
        history = self.entry.history
        with self._lock:
            history.closed_in, history.started_in = self.runtime.generation, 0
            if self.reference is None:
                self.runtime.begin_closing()
            else:
                self.runtime.call_if_running(history.close_pools)

    async def wait_until_closed(self) -> None:
        if self.reference is None:
            await self.runtime.wait_until_closed()
        elif self.runtime.is_running:
            with suppress(ClientClosedError):  # The container is shutting down, and closes the pools itself.
                await self.runtime.run_on_loop(self._wait_for_pools)

    def _call_tool(
        self, params: Message, retry: tuple[str, ...], timeout: RequestTimeout, report: Deliver | None
    ) -> Awaitable[ToolResult]:
        connection = self.connection()
        return connection.with_deadline(
            timeout, Connection.call_tool, connection, params, retry, timeout.seconds, report
        )

    async def _wait_for_pools(self) -> None:
        for pool in self.entry.history.pools:
            await pool.wait_until_closed()
