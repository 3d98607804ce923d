"""Fetches a server's lists, page by page, and notes what each tool's definition demands of a call."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import Tool
from pydantic_core import to_json

from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.operations.requests import request
from di_mcp.client.protocol.headers import Path, argument_headers, mirrored_arguments
from di_mcp.client.results import items_in, parse_tools
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import LimitError, ProtocolError, ServerError
from di_mcp.transports.wire import METHOD_NOT_FOUND, Message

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


async def list_all(reconnector: Reconnector, method: str) -> Pages:
    member, identifier = _SHAPES[method]
    client = reconnector.client
    items: dict[object, Any] = {}
    ttls = []
    cursors: set[str] = set()
    params: dict[str, Any] = {}
    belongs_to_tenant = reconnector.spec.tenant is not None
    max_pages, max_items = (
        (MAX_TENANT_PAGES, MAX_TENANT_ITEMS) if belongs_to_tenant else (MAX_PAGES, MAX_ITEMS)
    )
    max_size = reconnector.spec.settings.max_message_size * (1 if belongs_to_tenant else MAX_SIZE_IN_MESSAGES)
    size, is_private = 0, False
    while len(cursors) < max_pages:
        page = await _fetch(reconnector, method, params)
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


async def _fetch(reconnector: Reconnector, method: str, params: dict[str, Any]) -> dict[str, Any]:
    try:
        return await request(reconnector, method, params)
    except ServerError as error:
        # Some servers list what they never declared, so we ask even then. Many have no templates.
        kind = method.partition("/")[0]
        declared = kind == "skills" or (
            reconnector.session and getattr(reconnector.session.info.capabilities, kind)
        )
        if error.code == METHOD_NOT_FOUND and (not declared or "templates" in method):
            return {}
        if params.get("cursor") == "":  # It meant "no more", and is no cursor to this server.
            return {}
        raise


_TOOLS_AT_A_TIME = 200


class ToolNeeds(NamedTuple):
    """What a tool's definition demands of a request."""

    mirrored: Mapping[str, Path]
    is_task: bool


@dataclass(frozen=True, eq=False)
class Listing:
    """A source's tools at one moment. A new listing is a new object, which tells providers to follow."""

    info: ConnectionInfo
    tools: list[Tool]
    needs: Mapping[str, ToolNeeds] = field(default_factory=dict)
    ttl: float | None = None
    is_private: bool = False

    def fit(self, params: Message) -> tuple[Message, dict[str, str] | None]:
        """Return a call's parameters and headers, as the tool's definition demands them."""
        if (needs := self.needs.get(params["name"])) is None:
            return params, None
        headers = argument_headers(needs.mirrored, params["arguments"])
        return {**params, "task": {}} if needs.is_task else params, headers


async def list_tools(reconnector: Reconnector) -> Listing:
    pages = await list_all(reconnector, "tools/list")
    session = await reconnector.connect()
    tools, needs = [], {}
    async for tool in _parsed(pages.items, reconnector.client):
        try:
            mirrored = mirrored_arguments(tool.input_schema) if session.mirrors_arguments else {}
        except ValueError as reason:
            logger.warning(
                "Client %r: left out the tool %r, whose x-mcp-header %s",
                reconnector.client,
                tool.name,
                reason,
            )
            continue
        is_task = (
            session.has_task_tools
            and tool.execution is not None
            and tool.execution.task_support == "required"
        )
        if mirrored or is_task:
            needs[tool.name] = ToolNeeds(mirrored, is_task)
        tools.append(tool)
    return Listing(session.info, tools, needs, pages.ttl, pages.is_private)


async def _parsed(items: list[Any], client: str) -> AsyncIterator[Tool]:
    """A long list would hold up every other client, so the loop gets a turn between its parts."""
    for start in range(0, len(items), _TOOLS_AT_A_TIME):
        if start:
            await asyncio.sleep(0)
        for tool in parse_tools(items[start : start + _TOOLS_AT_A_TIME], client):
            yield tool
