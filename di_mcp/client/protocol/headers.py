"""The `Mcp-*` headers, which repeat parts of a request for gateways that do not read bodies."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

Path = tuple[str, ...]

_NAME_PARAMETER = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+\-.^_`|~]+")
_ANNOTATION = "x-mcp-header"
_HEADER_TYPES = ("string", "integer", "boolean")
_HOLD_DATA = frozenset({"const", "default", "enum", "examples"})
_HOLD_NAMED_SCHEMAS = frozenset({"$defs", "definitions", "dependentSchemas", "patternProperties"})


def routing_headers(version: str, method: str, params: Mapping[str, Any]) -> dict[str, str]:
    headers = {"mcp-protocol-version": version, "mcp-method": method}
    name = params.get(_NAME_PARAMETER.get(method, ""))
    if name is not None:
        headers["mcp-name"] = _encode(name)
    return headers


def mirrored_arguments(schema: Mapping[str, Any]) -> dict[str, Path]:
    """Return each header that a schema asks for, with its argument's path, or raise ValueError."""
    found: dict[str, Path] = {}
    for path, node in _annotated(schema, ()):
        name = node[_ANNOTATION]
        if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise ValueError(f"{name!r} is not a header name")
        if not path:
            raise ValueError(f"{name!r} is not on a property that `properties` alone lead to")
        if node.get("type") not in _HEADER_TYPES:
            raise ValueError(f"{name!r} is not on a string, an integer or a boolean")
        if found.setdefault(f"mcp-param-{name.lower()}", path) != path:
            raise ValueError(f"{name!r} is used twice")
    return found


def argument_headers(mirrored: Mapping[str, Path], arguments: Mapping[str, Any]) -> dict[str, str]:
    headers = {}
    for header, path in mirrored.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            headers[header] = _encode(value)
    return headers


def _annotated(node: Any, path: Path | None) -> Iterator[tuple[Path | None, Mapping[str, Any]]]:
    """Yield every annotated subschema. The path is None below any keyword but `properties`."""
    if isinstance(node, list):
        for item in node:
            yield from _annotated(item, None)
    elif isinstance(node, dict):
        if _ANNOTATION in node:
            yield path, node
        for keyword, value in node.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, child in value.items():
                    yield from _annotated(child, None if path is None else (*path, name))
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _annotated(list(value.values()), None)
            elif keyword not in _HOLD_DATA and isinstance(value, dict | list):
                yield from _annotated(value, None)


def _encode(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Of an enum member, the value and not the name.
    text = str.__str__(value) if isinstance(value, str) else str(value)
    looks_encoded = text.startswith("=?base64?") and text.endswith("?=")
    if text.isascii() and text.isprintable() and text == text.strip() and not looks_encoded:
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
