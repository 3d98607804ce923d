"""Follows a listing's cursors."""

import logging
from typing import Any, NamedTuple

from pydantic_core import to_json

from di_mcp.client.operations.requests import request
from di_mcp.client.results import items_in
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import LimitError, ProtocolError, ServerError
from di_mcp.transports.wire import METHOD_NOT_FOUND

logger = logging.getLogger("di_mcp.client")

MAX_PAGES = 2_000
MAX_ITEMS = 200_000
MAX_SIZE_IN_MESSAGES = 4
# For a tenant's server, whose whole listing must also fit `max_message_size`.
MAX_TENANT_PAGES = 100
MAX_TENANT_ITEMS = 1_000

# The member that holds each method's items, and the one that identifies an item.
_SHAPES = {
    "tools/list": ("tools", "name"),
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
    "skills/list": ("skills", "uri"),
}


class Pages(NamedTuple):
    items: list[Any]
    ttl: float | None
    is_private: bool


async def list_all(server: Reconnector, method: str) -> Pages:
    member, identifier = _SHAPES[method]
    client = server.client
    items: dict[object, Any] = {}
    ttls = []
    cursors: set[str] = set()
    params: dict[str, Any] = {}
    is_tenants = server.spec.tenant is not None
    max_pages, max_items = (MAX_TENANT_PAGES, MAX_TENANT_ITEMS) if is_tenants else (MAX_PAGES, MAX_ITEMS)
    max_size = server.spec.settings.max_message_size * (1 if is_tenants else MAX_SIZE_IN_MESSAGES)
    size, is_private = 0, False
    while len(cursors) < max_pages:
        page = await _fetch(server, method, params)
        found = items_in(page, member, client) or []
        if not isinstance(found, list):
            raise ProtocolError(f"the answer to {method} holds no list of {member}.", client=client)
        cursor = page.get("nextCursor")
        size += len(to_json(page)) if cursors or cursor else 0  # A single message has been measured.
        if len(items) + len(found) > max_items or size > max_size:
            break
        is_private = is_private or page.get("cacheScope") == "private"
        for item in found:
            key = item.get(identifier) if isinstance(item, dict) else None
            items.setdefault(key if isinstance(key, str) else object(), item)
        if isinstance(ttl := page.get("ttlMs"), int | float) and ttl > 0:
            ttls.append(ttl / 1000)
        if cursor is None or repr(cursor) in cursors:
            if cursor:  # An empty cursor that repeats is how some servers say "no more".
                logger.warning(
                    "Client %r: %s repeats a cursor, so the list may be incomplete", client, method
                )
            return Pages(list(items.values()), min(ttls, default=None), is_private)
        cursors.add(repr(cursor))
        params = {"cursor": cursor}
    raise LimitError(
        f"{method} goes on past {max_pages} pages or {max_items} items, or {max_size} bytes in all.",
        client=client,
        fix="The server's paging probably never ends; report it to its maintainers.",
    )


async def _fetch(server: Reconnector, method: str, params: dict[str, Any]) -> dict[str, Any]:
    try:
        return await request(server, method, params, repeatable=True)
    except ServerError as error:
        # Some servers list what they never declared, so we ask even then. Many have no templates.
        kind = method.partition("/")[0]
        declared = kind == "skills" or (server.session and getattr(server.session.info.capabilities, kind))
        if error.code == METHOD_NOT_FOUND and (not declared or "templates" in method):
            return {}
        if params.get("cursor") == "":  # It meant "no more", and is no cursor to this server.
            return {}
        raise
