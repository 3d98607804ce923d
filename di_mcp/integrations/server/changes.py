"""Tells each host when its own list of tools may have changed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

import mcp_types as types
from mcp import MCPError as RPCError

from di_mcp.client.caller import context_text
from di_mcp.context import CallContext
from di_mcp.errors import MCPError
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.sources import ToolSource

MAX_LISTENERS = 10_000
# Changes come in bursts, and a host lists again for each that it is told of.
_PAUSE = 0.2


class Listener:
    """Picks out the signals that concern one caller's list.

    A signal names only the client, so it concerns this caller if the caller's cache has become stale.
    The receivers run on any thread, and ask no server: the caller's credentials may be old by now.
    """

    def __init__(self, handle: ProviderHandle, context: CallContext) -> None:
        self._handle = handle
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    async def forward_changes(self, notify: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            await self._changed.wait()
            self._changed.clear()
            await notify()
            await asyncio.sleep(_PAUSE)

    def on_tools_changed(self, client: object, **_: object) -> None:
        if any(map(self._is_stale, self._sources(client))):
            self._note_change()

    def on_connected(self, client: object, **_: object) -> None:
        """A lazy client's live list takes the place of the lock file's."""
        if any(source.pinned and self._is_stale(source) for source in self._sources(client)):
            self._note_change()

    def on_tenant_changed(self, tenant: object, **_: object) -> None:
        if (tenants := self._handle.index(must_be_open=False).tenants) is None:
            return
        with suppress(MCPError):  # This caller has no tenant.
            own = context_text(tenants.key, self._context.get(tenants.key))
            if tenant is None or context_text(tenants.key, tenant) == own:
                self._note_change()

    def on_reloaded(self, _sender: object) -> None:
        self._note_change()

    def _note_change(self) -> None:
        if not self._changed.is_set():
            self._loop.call_soon_threadsafe(self._changed.set)

    def _sources(self, client: object) -> list[ToolSource]:
        index, name = self._handle.index(must_be_open=False), getattr(client, "name", client)
        groups = [index.own, *([index.tenants.last(self._context).sources] if index.tenants else [])]
        if isinstance(name, str):
            return [source for group in groups for source in group.by_name.get(name, ())]
        return [source for group in groups for source in group.all]

    def _is_stale(self, source: ToolSource) -> bool:
        try:
            return source.cached(self._context) is None
        except MCPError:  # It is closed, or not for this caller.
            return False


class Listeners:
    def __init__(self, handle: ProviderHandle) -> None:
        self._handle = handle
        self._count = 0

    @contextmanager
    def add(self, context: CallContext) -> Iterator[Listener]:
        if self._count >= MAX_LISTENERS:
            raise RPCError(types.INTERNAL_ERROR, f"{MAX_LISTENERS} hosts are listening for changes already.")
        listener = Listener(self._handle, context)
        with ExitStack() as connected:
            for events in self._handle.events:
                connected.enter_context(events.tools_changed.connected_to(listener.on_tools_changed))
                connected.enter_context(events.connected.connected_to(listener.on_connected))
                connected.enter_context(events.tenant_changed.connected_to(listener.on_tenant_changed))
                connected.enter_context(events.reloaded.connected_to(listener.on_reloaded))
            self._count += 1
            try:
                yield listener
            finally:
                self._count -= 1
