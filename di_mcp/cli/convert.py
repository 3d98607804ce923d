"""Turns the text of key=value arguments into the types that a tool's schema asks for."""

import json
import math
from typing import Any

from pydantic import TypeAdapter

from di_mcp.errors import ToolArgumentsError, did_you_mean, list_names
from di_mcp.json_pointer import follow
from di_mcp.tools.exposure import ToolDefinition
from di_mcp.tools.schemas import entries, members

_BOOLEAN = TypeAdapter(bool)
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_DEEPEST_REFERENCE = 8


def convert_arguments(pairs: dict[str, str], callback: ToolDefinition) -> dict[str, Any]:
    schema = callback.input_schema
    known = entries(schema, "properties")
    converted = {}
    for key, text in pairs.items():
        if key not in known and schema.get("additionalProperties") is False:
            raise ToolArgumentsError(
                f"{callback.name!r} has no argument {key!r}.{did_you_mean(key, known)}",
                client=callback.client_name,
                fix=f"Its arguments are: {list_names(known)}.",
            )
        options = _options(known.get(key), schema)
        try:
            converted[key] = _convert(text, options, schema)
        except ValueError:
            wanted = " or ".join(dict.fromkeys(kind for kind, _ in options))
            raise ToolArgumentsError(
                f"the argument {key!r} of {callback.name!r} must be of type {wanted}.",
                client=callback.client_name,
                fix="Write arrays and objects as JSON, and booleans as true or false.",
            ) from None
    return converted


def _options(schema: Any, root: dict[str, Any], depth: int = 0) -> list[tuple[str, dict[str, Any]]]:
    """Return each type that the schema allows, with the subschema that says so."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return []
    kinds = schema.get("type") or [_TYPE_NAMES.get(type(value), "null") for value in members(schema, "enum")]
    found = [(str(kind), schema) for kind in (kinds if isinstance(kinds, list) else [kinds])]
    others = [other for key in ("anyOf", "oneOf", "allOf") for other in members(schema, key)]
    others.append(follow(root, schema.get("$ref")))
    return found + [option for other in others for option in _options(other, root, depth + 1)]


def _convert(text: str, options: list[tuple[str, dict[str, Any]]], root: dict[str, Any]) -> Any:
    if not options:
        try:
            return _parse_json(text)
        except ValueError:
            return text
    for kind, schema in sorted(options, key=lambda option: option[0] == "string"):  # Any text is a string.
        try:
            return _as(kind, text, schema, root)
        except (KeyError, ValueError):
            continue
    raise ValueError


def _as(kind: str, text: str, schema: dict[str, Any], root: dict[str, Any]) -> Any:
    if kind == "string":
        return text
    if kind == "boolean":
        return _BOOLEAN.validate_python(text)
    if kind == "integer" or (kind == "number" and text.lstrip("+-").isdecimal()):
        return int(text)
    if kind == "number" and math.isfinite(number := float(text)):
        return number
    if kind == "array" and not text.lstrip().startswith("["):
        return [_convert(item, _options(schema.get("items"), root), root) for item in text.split(",") if text]
    value = _parse_json(text)
    if _TYPE_NAMES.get(type(value), "null") != kind:
        raise ValueError
    return value


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
