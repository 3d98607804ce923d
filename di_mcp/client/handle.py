"""One client through every reload, close and start. `MCPClient` and the providers both go through it."""

import logging
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from di_mcp.client.connection.connection import Connection
from di_mcp.client.entry import ClientEntry, Reloadable
from di_mcp.client.operations.paused import PausedCall, Resume
from di_mcp.client.operations.requests import OutgoingCall
from di_mcp.context import CallContext, current_context
from di_mcp.errors import ClientClosedError
from di_mcp.events import MCPEvents
from di_mcp.globs import matcher
from di_mcp.logs import about
from di_mcp.runtime import Channel, Deadline, Runtime, call_user
from di_mcp.runtime.io import Lease, shut_down_error
from di_mcp.tool_result import ToolResult
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")

T = TypeVar("T")
ProgressCallback = Callable[[float, float | None, str | None], Any]

# Reports past this are dropped until the callback catches up.
_QUEUED_REPORTS = 1000
_LONGEST_REPORT = 1000


class ClientHandle:
    """Hands each request to the I/O loop, on the connection of the caller that the ambient context names.

    Args:
        owner: Has the clients in force. With none, the entry is fixed and the runtime is its own.
        lease: Given if the application holds this handle.
    """

    def __init__(
        self,
        entry: ClientEntry,
        runtime: Runtime,
        events: MCPEvents,
        owner: Reloadable | None,
        lease: Lease | None = None,
    ) -> None:
        self.name = entry.name
        self.runtime = runtime
        self.events = events
        self.owner = owner
        self._lease = lease
        self._last_entry = entry
        self._lock = threading.RLock()

    @property
    def entry(self) -> ClientEntry:
        """The entry in force, or the last one of a client that was removed."""
        if self.owner is not None:
            self._last_entry = self.owner.current.entries.get(self.name) or self._last_entry
        return self._last_entry

    @property
    def is_removed(self) -> bool:
        return self.owner is not None and self.name not in self.owner.current.entries

    @property
    def is_needed(self) -> bool:
        """Whether the service is ready only with it: it is required, and can connect with no caller."""
        entry = self.entry
        return entry.options.settings.required and entry.pool.callers.is_named_by({})

    @property
    def is_started(self) -> bool:
        has_connected = any(each.reconnector.info for each in self.entry.pool.connections)
        return has_connected or self.entry.history.started_in == self.runtime.generation

    @property
    def is_open(self) -> bool:
        with suppress(ClientClosedError):
            return bool(self.open_entry())
        return False

    def open_entry(self) -> ClientEntry:
        """Return the entry in force, or raise the reason why calls are refused."""
        entry = self._last_entry if self.owner is None else self.owner.current.entries.get(self.name)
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

    def logging_for(self, context: CallContext) -> AbstractContextManager[None]:
        """Name this client and that context's tenant in what the block logs."""
        return about(self.entry.pool.callers.subject_in(context))

    def connection(self) -> Connection:
        """Return the current caller's connection, adding one if needed. Call it on the I/O loop."""
        entry, context = self.open_entry(), current_context()
        if (connection := entry.pool.peek(context)) is None:
            connection, history = entry.pool.add(context), entry.history
            history.pools = [pool for pool in {entry.pool, *history.pools} if not pool.is_empty]
        connection.enter(context)
        return connection

    async def connect(self) -> None:
        """On the I/O loop."""
        with self.connection().in_use() as reconnector:
            await reconnector.connect()

    def run(self, what: str, deadline: Deadline, work: Callable[[Connection], Awaitable[T]]) -> Awaitable[T]:
        """Do the work on the I/O loop, within the deadline."""

        def on_loop() -> Awaitable[T]:
            connection = self.connection()
            return connection.run(deadline, work, connection)

        self._start(deadline, what, self.open_entry())
        return self.runtime.run_on_loop(on_loop, deadline=deadline)

    def call_tool(
        self,
        name: str,
        arguments: Message,
        meta: Mapping[str, Any] | None,
        deadline: Deadline,
        on_progress: ProgressCallback | None,
        resume: Resume | None,
    ) -> Awaitable[ToolResult]:
        params = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = dict(meta)
        entry = self.open_entry()
        settings = entry.options.settings
        call = OutgoingCall(params, matcher(settings.tools.retry)(name))
        if settings.elicitation == "pause":
            call.caller = entry.pool.callers.fingerprint(current_context())
        if resume is not None:
            call.resumed = PausedCall.read(resume.state, self.name, name, current_context())
            call.answers = call.resumed.checked_answers(resume.answers)
        self._start(deadline, f"the call of {name!r}", entry)
        if on_progress is None:
            return self.runtime.run_on_loop(self._call_tool, call, deadline, deadline=deadline)
        return self._call_with_progress(call, deadline, on_progress)

    async def start(self) -> None:
        history = self.entry.history
        if history.closed_in == self.runtime.generation:
            await self.wait_until_closed()
            with self._lock:
                if self.owner is None:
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
            if self.owner is None:
                self.runtime.begin_closing()
            else:
                self.runtime.call_if_running(history.close_pools)

    async def wait_until_closed(self) -> None:
        if self.owner is None:
            await self.runtime.wait_until_closed()
        elif self.runtime.is_running:
            with suppress(ClientClosedError):  # The container is shutting down, and closes the pools itself.
                await self.runtime.run_on_loop(self._wait_for_pools)

    def _start(self, deadline: Deadline, what: str, entry: ClientEntry) -> None:
        deadline.start(what, self.name, entry.options.settings.timeout)
        entry.pool.pause_until_connected(deadline, current_context())

    def _call_tool(self, call: OutgoingCall, deadline: Deadline) -> Awaitable[ToolResult]:
        return self.connection().call_tool(call, deadline)

    async def _call_with_progress(
        self, call: OutgoingCall, deadline: Deadline, callback: ProgressCallback
    ) -> ToolResult:
        """Report progress where the caller runs, in order and before the call returns."""
        reports: Channel[Message] = Channel(_QUEUED_REPORTS)
        entry = self.entry

        def note_report(report: Message) -> None:
            call.may_have_run = True  # Whatever error may follow.
            if entry.pool.spec.tenant is not None:  # A slow callback keeps many waiting.
                report = {key: _short(report.get(key)) for key in ("progress", "total", "message")}
            reports.put(report)

        call.on_progress = note_report
        job = self.runtime.submit(self._call_tool, call, deadline, on_done=reports.close, deadline=deadline)
        try:
            async for report in reports:
                if time.monotonic() > deadline.due:  # A slow callback must not keep the caller past it.
                    continue
                try:
                    await call_user(
                        callback, report.get("progress"), report.get("total"), report.get("message")
                    )
                except Exception:  # The tool is running, and its result must not be lost to this.
                    with self.logging_for(current_context()):
                        logger.exception("The progress callback failed")
        finally:
            job.cancel()
        return job.result()

    async def _wait_for_pools(self) -> None:
        for pool in self.entry.history.pools:
            await pool.wait_until_closed()


def _short(value: object) -> object:
    if isinstance(value, str):
        return value[:_LONGEST_REPORT]
    return value if isinstance(value, float | int) else None
