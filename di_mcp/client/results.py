"""Servers' JSON as typed results. Each item is judged alone, so that an odd one never costs the rest."""

import json
import logging
from collections.abc import Iterable
from typing import Any, TypeVar

import mcp_types as types
from pydantic import BaseModel, ValidationError

from di_mcp.errors import LimitError, ProtocolError
from di_mcp.redaction import excerpt
from di_mcp.runtime.budget import Budget
from di_mcp.runtime.pacing import Steps
from di_mcp.tool_result import ToolResult, mark_unknown

logger = logging.getLogger("di_mcp.client")
Model = TypeVar("Model", bound=BaseModel)

_BLOCKS: dict[object, type[types.ContentBlock]] = {
    "text": types.TextContent,
    "image": types.ImageContent,
    "audio": types.AudioContent,
    "resource_link": types.ResourceLink,
    "resource": types.EmbeddedResource,
}

_BLOCKS_AT_ONCE, _MOST_BLOCKS_OF_TENANT = 100, 10_000
_LOGGED_ITEMS = 10

_SEE_IT_WHOLE = "Report it to the server's maintainers. `client.send` returns a reply as it came."
_ENVELOPE = frozenset({"_meta", "resultType", "ttlMs", "cacheScope"})
_RESULT_MEMBERS = _ENVELOPE | {"content", "structuredContent", "structured_content", "isError", "is_error"}
# What a page or a prompt may have beside its list, even if that is empty and left out.
_BESIDE_A_LIST = _ENVELOPE | {"nextCursor", "description"}
_BLOCK_MEMBERS = frozenset({"text", "data", "uri", "resource"})
_TEXT_MEMBERS = frozenset({"text", "annotations", "_meta"})


def wire_form(model: BaseModel) -> dict[str, Any]:
    """Return a result as the JSON that a server would send."""
    dumped = model.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(model, ToolResult):
        dumped["content"] += model.unknown_content
    return dumped


def as_result_object(value: Any) -> dict[str, Any]:
    """Return a tool's result as an object, whatever the server sent in its place."""
    if isinstance(value, dict):
        return value
    is_content = isinstance(value, str) or (isinstance(value, list) and all(map(_is_typed_block, value)))
    return {"content" if is_content else "structuredContent": value}


async def parse_tool_result(raw: dict[str, Any], client: str, budget: Budget) -> ToolResult:
    blocks = _as_list(raw.get("content"))
    if budget.is_limited and len(blocks) > _MOST_BLOCKS_OF_TENANT:
        reason = f"the result has more than {_MOST_BLOCKS_OF_TENANT} blocks."
        raise LimitError(reason, client=client, fix="Ask the server for less.")
    if blocks and len(blocks) <= _BLOCKS_AT_ONCE:
        budget.weigh(client, blocks)
        try:
            return ToolResult.model_validate(raw)
        except ValidationError:
            pass
    known, unknown, steps = [], [], Steps()
    for item in blocks:
        await steps.next()
        budget.weigh(client, item)
        if (block := _parse_block(item)) is not None:
            known.append(block)
        else:
            unknown.append(item)
    meta, data = raw.get("_meta"), raw.get("structuredContent", raw.get("structured_content"))
    others = {key: value for key, value in raw.items() if key not in _RESULT_MEMBERS}
    if others and not (known or unknown) and data is None:
        data, others = others, {}
    return ToolResult.model_validate(
        {
            **others,
            "content": known,
            "unknown_content": unknown,
            "structuredContent": data,
            "isError": raw.get("isError", raw.get("is_error")) not in (None, False, "false", ""),
            "_meta": meta if isinstance(meta, dict) else None,
        }
    )


async def parse_items(model: type[Model], items: Iterable[Any], client: str) -> list[Model]:
    parsed, skipped, steps = [], [], Steps()
    for item in items:
        await steps.next()
        if (found := parse_leniently(model, item)) is not None:
            parsed.append(found)
        else:
            skipped.append(item)
    for item in skipped[:_LOGGED_ITEMS]:
        logger.warning("Client %r: skipped a malformed %s: %s", client, model.__name__, excerpt(item, 120))
    if len(skipped) > _LOGGED_ITEMS:
        logger.warning("Client %r: skipped %d more malformed items", client, len(skipped) - _LOGGED_ITEMS)
    return parsed


def items_in(result: dict[str, Any], member: str, client: str) -> Any:
    """Return that member, or None. A result that has something else in its place is not an empty one."""
    if member not in result and any(result[key] for key in result.keys() - _BESIDE_A_LIST):
        raise ProtocolError(
            f"the server's answer has no `{member}`: {excerpt(result)}", client=client, fix=_SEE_IT_WHOLE
        )
    return result.get(member)


def parse_resource(raw: dict[str, Any], uri: str, client: str) -> types.ReadResourceResult:
    contents = [_parse_contents(item, uri) for item in _as_list(items_in(raw, "contents", client))]
    return parse_whole(types.ReadResourceResult, {**raw, "contents": contents}, client)


def parse_prompt(raw: dict[str, Any], client: str) -> types.GetPromptResult:
    messages = []
    for given in _as_list(items_in(raw, "messages", client)):
        message = _as_message(given)
        # The protocol has two roles. What a server says as "system" is an instruction, like a user's.
        role: types.Role = "assistant" if message.get("role") == "assistant" else "user"
        messages += [
            types.PromptMessage(
                role=role, content=_parse_block(block) or types.TextContent(text=mark_unknown(block))
            )
            for block in _as_list(message["content"])
        ]
    return parse_whole(types.GetPromptResult, {**raw, "messages": messages}, client)


def parse_whole(model: type[Model], raw: Any, client: str) -> Model:
    parsed = parse_leniently(model, raw)
    if parsed is None:
        reason = f"the server's answer is no {model.__name__}: {excerpt(raw)}"
        raise ProtocolError(reason, client=client, fix=_SEE_IT_WHOLE)
    return parsed


def parse_leniently(model: type[Model], raw: Any) -> Model | None:
    """Validate, doing without the optional members that are malformed."""
    if not isinstance(raw, dict):
        return None
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        malformed = {problem["loc"][0] for problem in error.errors(include_url=False) if problem["loc"]}
    if malformed.isdisjoint(raw):
        return None
    return parse_leniently(model, {key: value for key, value in raw.items() if key not in malformed})


def _parse_block(item: Any) -> types.ContentBlock | None:
    if isinstance(item, str):
        return types.TextContent(text=item)
    if not isinstance(item, dict):
        return None
    # With no type, a row of data that has a `text` among its members is not a block of text.
    kind = item.get("type", "text" if item.keys() <= _TEXT_MEMBERS else None)
    return parse_leniently(_BLOCKS[kind], item) if isinstance(kind, str) and kind in _BLOCKS else None


def _as_message(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        return {"content": given}
    if "content" in given:
        return given
    return {"role": given.get("role"), "content": {key: given[key] for key in given if key != "role"}}


def _is_typed_block(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and kind in _BLOCKS and not _BLOCK_MEMBERS.isdisjoint(item)


def _parse_contents(item: Any, uri: str) -> types.ResourceContents:
    given = {"uri": uri, **item} if isinstance(item, dict) else {"uri": uri}
    model = types.TextResourceContents if given.get("blob") is None else types.BlobResourceContents
    return parse_leniently(model, given) or types.TextResourceContents(
        uri=uri, text=item if isinstance(item, str) else json.dumps(item, ensure_ascii=False)
    )


def with_schema(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("inputSchema") is None:
        return {**tool, "inputSchema": tool.get("input_schema") or {"type": "object"}}
    return tool


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
