"""What a session needs of its connection, which answers the server and passes its notifications on."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from di_mcp.client import handlers
from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.spec import ConnectionSpec
from di_mcp.context import current_context
from di_mcp.events import ConnectionChanges, MCPEvents, Signal
from di_mcp.runtime import Deadline, current_deadline
from di_mcp.runtime.waiting import check_deadlines_in
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")

RESOURCE_UPDATED = "notifications/resources/updated"
LIST_CHANGES = tuple(f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources"))


@dataclass(frozen=True, eq=False, slots=True)
class SessionOwner:
    """One caller's connection, as its sessions see it.

    Attributes:
        caller_values: The context values that all its calls have.
        tenant: The one that it serves, or None if it serves all.
        under_way: The deadlines of its requests.
    """

    spec: ConnectionSpec
    events: MCPEvents
    tools_changed: ConnectionChanges
    caller_values: Mapping[str, object]
    tenant: object
    under_way: set[Deadline] = field(default_factory=set)

    def send(self, signal: Signal, **keywords: Any) -> None:
        """Send a signal about this connection."""
        signal.send(self.spec.name, tenant=self.tenant, **keywords)

    def announce(self, method: str, params: Message) -> None:
        """Send the signal that stands for a notification of the server's."""
        events = self.events
        if method == "notifications/tools/list_changed":
            self.tools_changed.send()
        elif method == "notifications/prompts/list_changed":
            self.send(events.prompts_changed)
        elif method == "notifications/resources/list_changed":
            self.send(events.resources_changed)
        elif method == RESOURCE_UPDATED:
            self.send(events.resource_updated, uri=params.get("uri"))
        elif method == "notifications/message":
            self.send(events.log, **{key: params.get(key) for key in ("level", "logger", "data")})
        elif method == "notifications/progress":
            events.progress.send(
                self.spec.name,
                tenant=current_context().get(self.spec.tenant_key, self.tenant),
                token=params.get("progressToken"),
                **{key: params.get(key) for key in ("progress", "total", "message")},
            )

    async def answer(self, info: ConnectionInfo, method: object, params: object) -> dict[str, Any]:
        """Answer the server's request. With `elicitation_timeout`, a person's time is not the call's."""
        options = self.spec.options()
        answering = handlers.answer(options.handlers, info, method, params)
        if method != "elicitation/create" or (seconds := options.settings.elicitation_timeout) is None:
            return await answering
        if (own := current_deadline.get()) in self.under_way:
            assert own is not None
            pauses, limit = [own.pause(seconds, is_for_person=True)], None
            check_deadlines_in(seconds)
        else:  # It may be any call's question. All get the time, and none is ended for want of an answer.
            pauses, limit = [each.pause(seconds) for each in self.under_way], seconds
        try:
            async with asyncio.timeout(limit) as timeout:
                return await answering
        except TimeoutError:
            if not timeout.expired():
                raise
            logger.warning(
                "Client %r: a question had no answer within %g s, and is cancelled", info.name, seconds
            )
            return {"action": "cancel"}
        finally:
            for pause in pauses:
                pause.end()


def is_update_of(message: Message, uris: Sequence[str]) -> bool:
    """Tell whether a notification is about one of these resources, or a part of one."""
    uri = str(message["params"].get("uri"))
    return message["method"] == RESOURCE_UPDATED and any(
        uri == wanted or uri.startswith((wanted.rstrip("/") + "/", wanted + "#", wanted + "?"))
        for wanted in uris
    )
