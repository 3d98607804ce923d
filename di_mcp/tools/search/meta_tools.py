"""The two tools that a toolset with `search` offers in place of all the others."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import mcp_types as types

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.progress import ProgressCallback
from di_mcp.context import CallContext, current_context
from di_mcp.errors import ToolArgumentsError
from di_mcp.tool_result import ToolResult
from di_mcp.tools.callback import Invocable, ToolCallback
from di_mcp.tools.exposed_tool import ExposedTool

SEARCH, CALL = "search_tools", "call_tool"
CLIENT = "search"


class MetaTools:
    """No policy sees these two. Each sees the tool that `call_tool` runs.

    Args:
        find: Gives the tool of an exposed name.
    """

    def __init__(
        self,
        search: Callable[[str, CallContext, float | None], Awaitable[Sequence[ToolCallback]]],
        find: Callable[[str, CallContext, float | None], Awaitable[ExposedTool]],
    ) -> None:
        self.by_name: dict[str, Invocable] = {SEARCH: _Search(search), CALL: _Call(find)}
        self.callbacks = {
            tool.name: ToolCallback(tool.name, CLIENT, tool, self._find) for tool in _definitions()
        }

    async def _find(self, name: str, context: CallContext, timeout: float | None, client: str) -> Invocable:
        return self.by_name[name]


def inner_call(arguments: Arguments) -> tuple[str, Arguments]:
    """Return the name and the arguments that a call of `call_tool` holds."""
    given = parse_arguments(arguments, CALL, CLIENT)
    if not isinstance(given.get("name"), str) or given.keys() - {"name", "arguments"}:
        raise _malformed(CALL, '{"name": "a_tool", "arguments": {...}}')
    return given["name"], given.get("arguments")


class _Search:
    def __init__(
        self, search: Callable[[str, CallContext, float | None], Awaitable[Sequence[ToolCallback]]]
    ) -> None:
        self._search = search

    async def invoke(
        self,
        arguments: Arguments,
        context: CallContext | None,
        meta: Mapping[str, Any] | None,
        timeout: float | None,
        on_progress: ProgressCallback | None,
        *,
        approved: bool,
    ) -> ToolResult:
        query = parse_arguments(arguments, SEARCH, CLIENT).get("query")
        if not (isinstance(query, str) and query.strip()):
            raise _malformed(SEARCH, '{"query": "what you want to do"}')
        found = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
            | ({"needs_approval": True} if tool.needs_approval else {})
            for tool in await self._search(query, current_context(context), timeout)
        ]
        text = (
            json.dumps(found, ensure_ascii=False, separators=(",", ":"))
            if found
            else "No tool matches. Try other words."
        )
        return ToolResult(
            content=[types.TextContent(text=text)],
            structured_content={"tools": json.loads(text) if found else []},
        )


class _Call:
    def __init__(self, find: Callable[[str, CallContext, float | None], Awaitable[ExposedTool]]) -> None:
        self._find = find

    async def invoke(
        self,
        arguments: Arguments,
        context: CallContext | None,
        meta: Mapping[str, Any] | None,
        timeout: float | None,
        on_progress: ProgressCallback | None,
        *,
        approved: bool,
    ) -> ToolResult:
        name, inner = inner_call(arguments)
        tool = await self._find(name, current_context(context), timeout)
        return await tool.invoke(inner, context, meta, timeout, on_progress, approved=approved)


def _definitions() -> list[types.Tool]:
    query = {"type": "string", "description": "What you want to do, in a few words."}
    name = {"type": "string", "description": f"The tool's name, as {SEARCH} gave it."}
    arguments = {
        "type": "object",
        "description": "What its input_schema asks for.",
        "additionalProperties": True,
    }
    return [
        types.Tool(
            name=SEARCH,
            description="Find tools for a task. Many more exist than you are shown, so search before "
            "you say that something cannot be done. "
            f"Gives each tool's name, description and input_schema, for {CALL}.",
            input_schema={"type": "object", "properties": {"query": query}, "required": ["query"]},
            annotations=types.ToolAnnotations(
                title="Search tools", read_only_hint=True, destructive_hint=False, open_world_hint=False
            ),
        ),
        types.Tool(
            name=CALL,
            description=f"Run a tool that {SEARCH} found.",
            input_schema={
                "type": "object",
                "properties": {"name": name, "arguments": arguments},
                "required": ["name"],
            },
            annotations=types.ToolAnnotations(
                title="Call a tool", read_only_hint=False, destructive_hint=True, open_world_hint=True
            ),
        ),
    ]


def _malformed(tool: str, example: str) -> ToolArgumentsError:
    return ToolArgumentsError(
        f"The arguments of {tool!r} do not fit its schema.", fix=f"Write them as {example}."
    )
