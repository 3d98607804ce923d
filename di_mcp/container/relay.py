"""Repeats invalidations, tenants' changes and releases in the service's other processes."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from di_mcp.client.caller import Selection, context_text
from di_mcp.container.bus import RELEASED, TENANT_CHANGED, TOOLS_CHANGED, Bus
from di_mcp.container.outbox import Outbox
from di_mcp.container.reloader import Reloader
from di_mcp.errors import ClientClosedError
from di_mcp.events import MCPEvents
from di_mcp.runtime import LoopLocal, Runtime

# True in the task that listens, so that what it repeats here is not sent round again.
_is_repeating = ContextVar("di_mcp_is_repeating", default=False)


class Relay:
    def __init__(self, bus: Bus, reloader: Reloader, runtime: Runtime, events: MCPEvents) -> None:
        self._bus = bus
        self._reloader = reloader
        self._runtime = runtime
        self._events = events
        self._outbox = LoopLocal(partial(Outbox, bus))
        reloader.current.factory.shared.login_ended.connect(self.tell_of_selection)

    def tell_of_invalidation(self, clients: list[str]) -> None:
        self._tell(TOOLS_CHANGED, {"clients": clients})

    def tell_of_selection(self, selection: Selection) -> None:
        message = {"digests": selection.digests, "clients": selection.clients, "action": selection.action}
        self._tell(RELEASED, message)

    def tell_of_tenant(self, tenant: object) -> None:
        if not _is_repeating.get():
            key = self._reloader.current.settings.tenants.key
            self._tell(TENANT_CHANGED, {"tenant": None if tenant is None else context_text(key, tenant)})

    async def listen(self) -> None:
        _is_repeating.set(True)
        await self._bus.listen(self._repeat, self._doubt_everything)

    def _tell(self, topic: str, message: dict[str, Any]) -> None:
        with suppress(ClientClosedError):
            self._runtime.submit(self._publish, topic, message)

    def _repeat(self, topic: str, message: dict[str, Any]) -> None:
        deployment = self._reloader.current
        if topic == RELEASED:
            action = message.get("action", "release")
            deployment.apply(Selection(message["digests"], message["clients"], action, is_relayed=True))
        elif topic == TENANT_CHANGED:
            self._events.tenant_changed.send(message["tenant"])
        else:
            for name in deployment.entries:
                if message["clients"] is None or name in message["clients"]:
                    self._events.tools_changed.send(name)

    def _doubt_everything(self) -> None:
        self._repeat(TOOLS_CHANGED, {"clients": None})
        self._repeat(TENANT_CHANGED, {"tenant": None})

    async def _publish(self, topic: str, message: dict[str, Any]) -> None:
        outbox = self._outbox.get()
        self._runtime.register(outbox.flush)
        outbox.put(topic, message)
