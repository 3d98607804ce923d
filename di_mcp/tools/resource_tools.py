"""The two tools behind `tools.resources`, for models that only know tools."""

from typing import Any

import mcp_types as types

from di_mcp.client import MCPClient
from di_mcp.client.handle import ClientHandle
from di_mcp.errors import ToolArgumentsError
from di_mcp.tool_result import ToolResult
from di_mcp.tools.local_tool import as_result

_PAGE = 200
_SHOWN = {"uri", "uri_template", "name", "description", "mime_type"}
_READ_ONLY = types.ToolAnnotations(read_only_hint=True)


def resource_tools(client: str) -> list[types.Tool]:
    offset = {"type": "integer", "description": "How many to skip, for the next page."}
    uri = {"type": "string", "description": "From the list, or a template with its fields filled in."}
    return [
        types.Tool(
            name="list_resources",
            description=f"List the resources of {client}, such as files and records, and its URI templates.",
            input_schema={"type": "object", "properties": {"offset": offset}},
            annotations=_READ_ONLY,
        ),
        types.Tool(
            name="read_resource",
            description=f"Read one resource of {client}.",
            input_schema={"type": "object", "properties": {"uri": uri}, "required": ["uri"]},
            annotations=_READ_ONLY,
        ),
    ]


async def call_resource_tool(
    handle: ClientHandle, name: str, arguments: dict[str, Any], timeout: float | None
) -> ToolResult:
    client = MCPClient(_handle=handle)
    uri, offset = arguments.get("uri"), arguments.get("offset") or 0
    if name == "read_resource" and isinstance(uri, str):
        read = await client.read_resource(uri, timeout=timeout)
        return ToolResult(content=[types.EmbeddedResource(resource=each) for each in read.contents])
    if name == "list_resources" and isinstance(offset, int) and offset >= 0:
        items = [
            *await client.list_resources(timeout=timeout),
            *await client.list_resource_templates(timeout=timeout),
        ]
        page = [
            each.model_dump(mode="json", by_alias=True, include=_SHOWN, exclude_none=True)
            for each in items[offset : offset + _PAGE]
        ]
        data: dict[str, Any] = {"resources": page}
        if len(items) > offset + _PAGE:
            data["next_offset"] = offset + _PAGE
        return as_result(data)
    raise ToolArgumentsError(
        "the arguments do not fit the tool's schema.",
        client=client.name,
        fix="Correct them and call again.",
    )
