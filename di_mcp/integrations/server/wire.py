"""Definitions and results as a host gets them: without credentials, and in its revision's form."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import mcp_types as types
from mcp_types.methods import serialize_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter, ValidationError

from di_mcp.client.results import wire_form
from di_mcp.context import CallContext
from di_mcp.redaction import Secrets, redact, redact_data, redact_in_steps
from di_mcp.runtime.pacing import Steps
from di_mcp.tool_result import ToolResult, mark_unknown
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.sources import ToolSource
from di_mcp.transports.wire import META_PREFIX

logger = logging.getLogger("di_mcp.integrations")

# These describe the server's own connection, or point to resources, which are not offered.
_NOT_PASSED_ON = (META_PREFIX, "ui/")
# A short password may occur by chance in base64 or in a word of the protocol, which masking would break.
_NOT_TEXT = ("type", "mimeType", "annotations", "data", "blob")
_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)


@dataclass(frozen=True)
class Mask:
    """Masks the secrets that these sources have for one caller, as strictly as the command line does."""

    sources: Sequence[ToolSource]
    context: CallContext

    def data(self, value: Any) -> Any:
        return self._apply(partial(redact_data, own=self._own), value)

    async def large_data(self, value: Any, steps: Steps) -> Any:
        """Like `data`, for a value that may be too large for one step."""
        values = [value]
        for masking in [source.masking(self.context) for source in self.sources] or [nullcontext()]:
            with masking:
                for _ in redact_in_steps(values, self._own):
                    await steps.next()
        return values[0]

    @property
    def _own(self) -> list[Secrets]:
        return [each for source in self.sources if source.settings for each in source.settings.__secrets__()]

    def message(self, text: str) -> Any:
        return self._apply(redact, text)

    def _apply(self, mask: Callable[[Any], Any], value: Any) -> Any:
        for source in self.sources:
            with source.masking(self.context):
                value = mask(value)
        return value if self.sources else mask(value)


class DefinitionMask(Mask):
    """Leaves a password that is only a word, such as "postgres": it may be part of a name that is needed."""

    @property
    def _own(self) -> list[Secrets]:
        return []


def fits(method: str, version: str, result: types.Result) -> bool:
    """Tell whether the SDK will send this result in that revision."""
    try:
        serialize_server_result(method, version, wire_form(result))
    except ValidationError:
        return False
    return True


def definition(callback: ToolCallback, mask: DefinitionMask, version: str) -> types.Tool | None:
    """Return None for a tool that the revision cannot describe, since it would fail the whole list."""
    offered = wire_form(callback.tool) | {
        "inputSchema": _without_headers(callback.input_schema),
        "execution": None,  # A task is awaited for the host.
        "_meta": _passed_on(callback.tool.meta),
    }
    whole = types.Tool.model_validate(mask.data(offered) | {"name": callback.name})
    for tool in (whole, whole.model_copy(update={"output_schema": None})):
        if fits("tools/list", version, types.ListToolsResult(tools=[tool])):
            return tool
    logger.warning(
        "The tool %r is not offered to the host, since its definition is not valid in %s. Its server has "
        "to mend that; `tools.exclude` ends this warning.",
        callback.name,
        version,
    )
    return None


async def call_result(
    result: ToolResult, output_schema: dict[str, Any] | None, mask: Mask, version: str
) -> types.CallToolResult:
    """Return the result as a host gets it. A large one is masked in steps, since others share this loop."""
    content: list[Any] = []
    data, steps = result.data, Steps()
    for block in chain(map(wire_form, result.content), map(_text, map(mark_unknown, result.unknown_content))):
        await steps.next()
        content.append(block)
    # Hosts throw such a result away unless it is a failure. `limit_result_size` makes them, for one.
    lacks_data = output_schema is not None and data is None and not result.is_error
    if lacks_data:
        content.append(_text("The tool ran, but its structured content is missing. Do not repeat the call."))
    if version not in MODERN_PROTOCOL_VERSIONS and not isinstance(data, dict | None):
        if not any(block["type"] == "text" for block in content):
            content.append(_text(json.dumps(data, ensure_ascii=False)))
        data = None
    for at, block in enumerate(content):
        await steps.next()
        content[at] = _BLOCK.validate_python(_masked(block, mask, is_error=result.is_error))
    return types.CallToolResult.model_validate(
        {
            "content": content,
            "structuredContent": await mask.large_data(data, steps),
            "isError": result.is_error or lacks_data,
            "_meta": await mask.large_data(_passed_on(result.meta), steps),
        }
    )


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _masked(block: dict[str, Any], mask: Mask, *, is_error: bool) -> dict[str, Any]:
    def masked(key: str, value: Any) -> Any:
        if key == "resource":
            return _masked(value, mask, is_error=is_error)
        return mask.data(mask.message(value) if is_error and key == "text" else value)

    return {key: value if key in _NOT_TEXT else masked(key, value) for key, value in block.items()}


def _passed_on(meta: dict[str, Any] | None) -> dict[str, Any] | None:
    kept = {key: value for key, value in (meta or {}).items() if not f"{key}/".startswith(_NOT_PASSED_ON)}
    return kept or None


def _without_headers(schema: Any) -> Any:
    """Our client sends the server the headers that it asks for, so the host need not."""
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if keyword != "x-mcp-header"}
    if isinstance(properties := kept.get("properties"), dict):
        kept["properties"] = {name: _without_headers(each) for name, each in properties.items()}
    return kept
