"""A client's life: created, started, closed, started again, and reconfigured on the way."""

import enum
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, Self

from di_mcp.client.connection.link import Link
from di_mcp.client.connection.pool import LinkPool
from di_mcp.client.handlers import capabilities_of
from di_mcp.client.info import ConnectionInfo
from di_mcp.client.scope import Scope
from di_mcp.config import ClientSettings
from di_mcp.context import CallContext, current_context
from di_mcp.errors import ClientClosedError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime

_CLOSED = "the client is closed.", "Call start() to use it again."
_DISABLED = "the client is disabled.", "Set `enabled: true`."
_REMOVED = "the client was removed from the settings, or disabled.", "Put it back, and reload."
_READ_AT_EACH_CALL = {"tools", "meta", "required", "timeout", "startup_timeout", "telemetry"}


class ClientState(enum.StrEnum):
    """Where a client is in its life. A crash does not change it; `is_alive` tells of that."""

    CREATED = "created"
    STARTED = "started"
    CLOSED = "closed"


class Lifecycle:
    """The part of `MCPClient` that is not the protocol."""

    def __init__(self, scope: Scope, runtime: Runtime | None) -> None:
        self._scope = scope
        self._owns_runtime = runtime is None
        self._runtime = runtime or Runtime()
        self._pool = LinkPool(scope, self._runtime)
        self._pool.closed = None if scope.settings.enabled else _DISABLED
        self._started = False
        self._entered = 0
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # dependency-injector copies a provider's arguments, and a connection has no copy.

    def __repr__(self) -> str:
        return f"<MCPClient {self.name!r} {self.settings.transport} {self.state}>"

    @property
    def name(self) -> str:
        return self._scope.name

    @property
    def settings(self) -> ClientSettings:
        return self._scope.settings

    @property
    def events(self) -> MCPEvents:
        return self._scope.events

    @property
    def state(self) -> ClientState:
        if self._pool.closed or self._runtime.closed:
            return ClientState.CLOSED
        return ClientState.STARTED if self._started or self._pool.info else ClientState.CREATED

    @property
    def is_alive(self) -> bool:
        """Whether the process or the connection is up right now."""
        return not self._pool.closed and self._pool.is_alive

    @property
    def info(self) -> ConnectionInfo | None:
        """What the server said of itself, or None before a connection. Per caller: the current one's."""
        if not self.settings.context_keys:
            return None if self._runtime.closed else self._pool.info
        link = self._pool.find(current_context())
        return link.session.info if link and link.session else None

    async def start(self, *, context: CallContext | None = None) -> None:
        """Connect now, also after a close. A per-caller client connects only if there is a caller."""
        if self._pool.closed is _CLOSED:
            await self._wait_until_closed()
            with self._lock:
                self._pool.closed = None
                if self._owns_runtime:
                    self._runtime.reopen()
        self._pool.check_open()
        context = current_context(context)
        if self.settings.context_keys <= context.keys():
            await self._run("connecting", context, None, Link.connect)
        self._started = True

    async def close(self) -> None:
        """End the process or session, and drop the cached tools. Calls raise until the next `start`."""
        self._begin_closing()
        await self._wait_until_closed()

    async def __aenter__(self) -> Self:
        """Start the client. It closes when the last of those who entered it leaves."""
        with self._lock:
            self._entered += 1
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._lock:
            self._entered -= 1
            if self._entered:
                return
            self._begin_closing()
        await self._wait_until_closed()

    def _begin_closing(self) -> None:
        """This part awaits nothing, so a cancelled `close` still closes."""
        with self._lock:
            self._pool.closed = self._pool.closed or _CLOSED
            self._disconnect()
            if self._owns_runtime:
                self._runtime.begin_closing()
            else:
                self._runtime.submit_if_running(self._pool.close_links)

    async def _wait_until_closed(self) -> None:
        if self._owns_runtime:
            await self._runtime.wait_until_closed()
        elif self._runtime.is_running:
            with suppress(ClientClosedError):  # The container is shutting down, and closes the links itself.
                await self._runtime.run(self._pool.close_links)

    def _disconnect(self) -> None:
        """Let go of the links, which close once their calls have ended."""
        self._started = False
        self._pool.renew()

    def _reset(self) -> None:
        self._pool.closed = None
        self._disconnect()

    def _remove(self) -> None:
        self._pool.closed = _REMOVED
        self._disconnect()

    def _reconfigure(self, new: Scope, *, new_http_client: bool) -> None:
        """Follow a reload. Only a change to what the connection is made from ends it."""
        old = self._scope
        keys = () if old.settings is new.settings else ClientSettings.model_fields.keys() - _READ_AT_EACH_CALL
        reconnect = (
            any(getattr(old.settings, key) != getattr(new.settings, key) for key in keys)
            or (new_http_client and new.settings.url is not None)
            or old.client_info != new.client_info
            or capabilities_of(old.handlers) != capabilities_of(new.handlers)
            or self._pool.dialer.env_file_has_changed()
        )
        vars(old).update(vars(new))
        if self._pool.closed is _REMOVED:
            self._pool.closed = None
        if reconnect:
            self._pool.renew()

    def _run(
        self, what: str, context: CallContext | None, timeout: float | None, *operation: Any
    ) -> Awaitable[Any]:
        return self._runtime.run(self._pool.link_for(current_context(context)).run, what, timeout, *operation)
