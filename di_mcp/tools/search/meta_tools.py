"""The two tools that a toolset with `search` offers in place of all the others."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import mcp_types as types

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.errors import ToolArgumentsError
from di_mcp.tool_result import ToolResult
from di_mcp.tools.exposure import ToolDefinition

SEARCH, CALL = "search_tools", "call_tool"
CLIENT = "search"


def inner_call(arguments: Arguments) -> tuple[str, Arguments]:
    """Return the name and the arguments that a call of `call_tool` holds."""
    given = parse_arguments(arguments, CALL, CLIENT)
    if not isinstance(given.get("name"), str) or given.keys() - {"name", "arguments"}:
        raise _malformed(CALL, '{"name": "a_tool", "arguments": {...}}')
    return given["name"], given.get("arguments")


def query_in(arguments: Mapping[str, Any]) -> str:
    """Return the query that a call of `search_tools` holds."""
    query = arguments.get("query")
    if not (isinstance(query, str) and query.strip()):
        raise _malformed(SEARCH, '{"query": "what you want to do"}')
    return query


def search_result(tools: Sequence[ToolDefinition]) -> ToolResult:
    found = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
        | ({"needs_approval": True} if tool.needs_approval else {})
        for tool in tools
    ]
    text = json.dumps(found, ensure_ascii=False, separators=(",", ":"))
    return ToolResult(
        content=[types.TextContent(text=text if found else "No tool matches. Try other words.")],
        structured_content={"tools": json.loads(text)},  # A copy, since the schemas are shared.
    )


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


META_TOOLS = {tool.name: ToolDefinition(tool.name, CLIENT, tool) for tool in _definitions()}
