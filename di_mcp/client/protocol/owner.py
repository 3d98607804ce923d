"""What a session needs of its connection, which answers the server and passes its notifications on."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from di_mcp.client import handlers
from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.spec import ConnectionSpec
from di_mcp.events import ConnectionChanges, MCPEvents
from di_mcp.runtime import Deadline, current_deadline
from di_mcp.runtime.waiting import check_deadlines_in
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.client")


@dataclass(frozen=True, eq=False, slots=True)
class SessionOwner:
    """One caller's connection, as its sessions see it.

    Attributes:
        caller_values: The context values that all its calls have.
        under_way: The deadlines of its requests.
    """

    spec: ConnectionSpec
    events: MCPEvents
    tools_changed: ConnectionChanges
    caller_values: Mapping[str, object]
    under_way: set[Deadline] = field(default_factory=set)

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


RESOURCE_UPDATED = "notifications/resources/updated"
LIST_CHANGES = tuple(f"notifications/{kind}/list_changed" for kind in ("tools", "prompts", "resources"))


def announce(owner: SessionOwner, method: str, params: Message) -> None:
    events, name = owner.events, owner.spec.name
    if method == "notifications/tools/list_changed":
        owner.tools_changed.send()
    elif method == "notifications/prompts/list_changed":
        events.prompts_changed.send(name)
    elif method == "notifications/resources/list_changed":
        events.resources_changed.send(name)
    elif method == RESOURCE_UPDATED:
        events.resource_updated.send(name, uri=params.get("uri"))
    elif method == "notifications/message":
        events.log.send(name, level=params.get("level"), logger=params.get("logger"), data=params.get("data"))
    elif method == "notifications/progress":
        events.progress.send(
            name,
            token=params.get("progressToken"),
            progress=params.get("progress"),
            total=params.get("total"),
            message=params.get("message"),
        )


def is_update_of(message: Message, uris: Sequence[str]) -> bool:
    """Tell whether a notification is about one of these resources, or a part of one."""
    uri = str(message["params"].get("uri"))
    return message["method"] == RESOURCE_UPDATED and any(
        uri == wanted or uri.startswith((wanted.rstrip("/") + "/", wanted + "#", wanted + "?"))
        for wanted in uris
    )
