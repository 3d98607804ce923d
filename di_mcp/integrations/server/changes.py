"""Tells each host when its own list of tools may have changed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import mcp_types as types
from mcp import MCPError as RPCError

from di_mcp.context import CallContext
from di_mcp.errors import MCPError
from di_mcp.integrations.server.hosts import CallerId, tenant_text
from di_mcp.tools.handle import ProviderHandle

MAX_LISTENERS = 10_000
MAX_LISTENERS_OF_ONE = 1_000
# Changes come in bursts, and a host lists again for each that it is told of.
_PAUSE_FOR_EACH = 0.2
# Notices to many hosts are spread out, so that the loop has time for other requests.
_PAUSE_BETWEEN_HOSTS = 0.001


class Listener:
    """One host that listens. However slowly it reads, all that is kept for it is that a notice is due."""

    def __init__(self, context: CallContext) -> None:
        self.context = context
        self.is_due = self.is_ended = False
        self.woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def note_change(self) -> None:
        if not self.is_due:
            self.is_due = True
            self._loop.call_soon_threadsafe(self.woken.set)


class Listeners:
    """A server's listeners, by their tenant, or by their caller where there is no tenant.

    A signal names only a client and its tenant, so it concerns the callers whose cache has become stale.
    The receivers run on any thread, and ask no server: a caller's credentials may be old by now.
    """

    def __init__(self, handle: ProviderHandle) -> None:
        self._handle = handle
        self._by_owner: dict[str | CallerId, tuple[Listener, ...]] = {}
        self._count = 0
        self._next_notice = 0.0

    @contextmanager
    def add(self, caller: CallerId, context: CallContext) -> Iterator[Listener]:
        owner, listener = caller.tenant or caller, Listener(context)
        others = self._by_owner.get(owner, ())
        if self._count >= MAX_LISTENERS or len(others) >= MAX_LISTENERS_OF_ONE:
            raise RPCError(types.INTERNAL_ERROR, "Too many hosts are listening for changes already.")
        for events in self._handle.events:  # Each receiver is held once, and weakly.
            events.tools_changed.connect(self._on_tools_changed)
            events.connected.connect(self._on_connected)
            events.tenant_changed.connect(self._on_tenant_changed)
            events.reloaded.connect(self._note_change)
        self._by_owner[owner] = (*others, listener)
        self._count += 1
        try:
            yield listener
        finally:
            self._count -= 1
            self._by_owner[owner] = tuple(each for each in self._by_owner[owner] if each is not listener)
            if not self._by_owner[owner]:
                del self._by_owner[owner]

    async def forward_changes(self, listener: Listener, notify: Callable[[], Awaitable[None]]) -> None:
        """Notify after each change, until `end_all`."""
        while await listener.woken.wait() and not listener.is_ended:
            listener.woken.clear()
            self._next_notice = max(time.monotonic(), self._next_notice + _PAUSE_BETWEEN_HOSTS)
            await asyncio.sleep(self._next_notice - time.monotonic())
            listener.is_due = False
            await notify()
            await asyncio.sleep(_PAUSE_FOR_EACH)

    def end_all(self) -> None:
        for listener in self._of(None):
            listener.is_ended = True
            listener.woken.set()

    def _of(self, tenant: object) -> list[Listener]:
        """Return a tenant's listeners, or all for None."""
        if tenant is None:
            return [listener for group in list(self._by_owner.values()) for listener in group]
        return list(self._by_owner.get(tenant_text(tenant), ()))

    def _on_tools_changed(self, client: object, tenant: object = None, **_: object) -> None:
        for listener in self._of(tenant):
            if not listener.is_due and self._is_stale(getattr(client, "name", client), listener.context):
                listener.note_change()

    def _on_connected(self, client: str, **keywords: object) -> None:
        """A lazy client's live list takes the place of the lock file's."""
        if any(each.pinned for each in self._handle.index(must_be_open=False).own.by_name.get(client, ())):
            self._on_tools_changed(client, **keywords)

    def _on_tenant_changed(self, tenant: object, **_: object) -> None:
        if self._handle.index(must_be_open=False).tenants:
            self._note_change(tenant)

    def _note_change(self, tenant: object) -> None:
        for listener in self._of(tenant):
            listener.note_change()

    def _is_stale(self, client: object, context: CallContext) -> bool:
        index = self._handle.index(must_be_open=False)
        groups = [index.own]
        with suppress(MCPError):  # The caller's tenant is no text.
            groups.append(index.last_of_tenant(context).sources)
        for group in groups:
            for source in group.by_name.get(client, ()) if isinstance(client, str) else group.all:
                with suppress(MCPError):  # It is closed, or not for this caller.
                    if source.cached(context) is None:
                        return True
        return False
