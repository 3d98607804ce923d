"""Turns a server's notifications into signals."""

from collections.abc import Sequence

from di_mcp.client.scope import Scope
from di_mcp.transports.wire import Message

RESOURCE_UPDATED = "notifications/resources/updated"
LIST_CHANGES = {
    "notifications/tools/list_changed": "tools_changed",
    "notifications/prompts/list_changed": "prompts_changed",
    "notifications/resources/list_changed": "resources_changed",
}


def announce(scope: Scope, method: str, params: Message) -> None:
    events, name = scope.events, scope.name
    if method in LIST_CHANGES:
        getattr(events, LIST_CHANGES[method]).send(name)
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
