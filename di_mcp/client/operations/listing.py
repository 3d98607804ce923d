"""Fetches a server's lists, page by page, and notes what each tool's definition demands of a call."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mcp_types import Tool
from pydantic_core import to_json

from di_mcp.client.handlers import ConnectionInfo
from di_mcp.client.operations.requests import request
from di_mcp.client.protocol.modern import Path, argument_headers, mirrored_arguments
from di_mcp.client.protocol.session import Session
from di_mcp.client.results import items_in, parse_items, with_schema
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.errors import LimitError, ProtocolError, ServerError
from di_mcp.redaction import excerpt
from di_mcp.runtime.budget import Hold
from di_mcp.runtime.pacing import Steps
from di_mcp.transports.wire import METHOD_NOT_FOUND, Message

logger = logging.getLogger("di_mcp.client")

MAX_PAGES = 2_000
MAX_ITEMS = 200_000
MAX_SIZE_IN_MESSAGES = 4
# Each page is a request, and a provider's rules are applied to a whole list in one step.
MAX_TENANT_PAGES, MAX_TENANT_ITEMS = 100, 1_000
# What a tool costs beside its JSON: its models, its callback and its entries in caches.
_TOOL_OVERHEAD = 3072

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
    weight: int


async def list_all(reconnector: Reconnector, method: str) -> Pages:
    (member, identifier), client, budget = _SHAPES[method], reconnector.client, reconnector.spec.budget.get()
    items: dict[object, Any] = {}
    ttls = []
    cursors: set[int] = set()
    params: dict[str, Any] = {}
    max_pages, max_items = (
        (MAX_TENANT_PAGES, MAX_TENANT_ITEMS) if budget.is_limited else (MAX_PAGES, MAX_ITEMS)
    )
    max_size = reconnector.spec.settings.max_message_size * MAX_SIZE_IN_MESSAGES
    size, weight, is_private = 0, 0, False
    with Hold(budget, client, f"its list of {member}") as earlier_pages:
        while len(cursors) < max_pages:
            page = await _fetch(reconnector, method, params)
            found, cursor, steps = _items_of(page, member, client), page.get("nextCursor"), Steps()
            if len(items) + len(found) > max_items:
                break
            for item in found:
                await steps.next()
                weight += budget.weigh(client, item)
                size += len(to_json(item)) if cursors or cursor else 0  # A single message has been measured.
                key = item.get(identifier) if isinstance(item, dict) else None
                items.setdefault(key if isinstance(key, str) else object(), item)
            if size > max_size:
                break
            is_private = is_private or page.get("cacheScope") == "private"
            if isinstance(ttl := page.get("ttlMs"), int | float) and ttl > 0:
                ttls.append(ttl / 1000)
            earlier_pages.resize(0 if cursor is None else weight + budget.weigh(client, cursor))
            if cursor is None or hash(repr(cursor)) in cursors:
                if cursor:  # An empty cursor that repeats is how some servers say "no more".
                    logger.warning(
                        "Client %r: %s repeats a cursor, so the list may be incomplete", client, method
                    )
                return Pages(list(items.values()), min(ttls, default=None), is_private, weight)
            cursors.add(hash(repr(cursor)))
            params = {"cursor": cursor}
            del page  # Whatever else it holds is not counted.
    raise LimitError(
        f"{method} goes on past {max_pages} pages or {max_items} items, or {max_size} bytes in all.",
        client=client,
        fix="Have the server list less. If its paging never ends, report that to its maintainers.",
    )


def _items_of(page: Message, member: str, client: str) -> list[Any]:
    if not isinstance(found := items_in(page, member, client) or [], list):
        raise ProtocolError(f"the server's answer holds no list of {member}.", client=client)
    return found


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
    hold: Hold | None = None

    def fit(self, params: Message) -> tuple[Message, dict[str, str] | None]:
        """Return a call's parameters and headers, as the tool's definition demands them."""
        if (needs := self.needs.get(params["name"])) is None:
            return params, None
        headers = argument_headers(needs.mirrored, params["arguments"])
        return {**params, "task": {}} if needs.is_task else params, headers


async def list_tools(reconnector: Reconnector) -> Listing:
    pages = await list_all(reconnector, "tools/list")
    session = await reconnector.connect()
    budget = session.budget
    if not budget.is_limited:
        return await _parsed(pages, session, None)
    # A tenant's users mostly get the same list, which then counts once.
    digest, steps = hashlib.sha256(repr((session.client, pages.ttl, pages.is_private)).encode()), Steps()
    for item in pages.items:
        await steps.next()
        digest.update(json.dumps(item).encode())  # On Windows, `to_json` stops short of our deepest message.
    known: Listing | None = budget.listings.get(digest.digest())
    if known is None or known.info != session.info:
        weight = pages.weight + len(pages.items) * _TOOL_OVERHEAD + session.kept.size
        hold = Hold(budget, session.client, "its list of tools").resize(weight)
        known = budget.listings[digest.digest()] = await _parsed(pages, session, hold)
    return known


async def _parsed(pages: Pages, session: Session, hold: Hold | None) -> Listing:
    tools, needs, steps = [], {}, Steps()
    for tool in await parse_items(Tool, map(with_schema, pages.items), session.client):
        await steps.next()
        try:
            mirrored = mirrored_arguments(tool.input_schema) if session.mirrors_arguments else {}
        except ValueError as reason:
            logger.warning(
                "Client %r: left out the tool %r, whose x-mcp-header %s",
                session.client,
                excerpt(tool.name),
                excerpt(str(reason)),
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
    return Listing(session.info, tools, needs, pages.ttl, pages.is_private, hold)
