"""Reads a tool's JSON Schema, which is untrusted. A keyword of the wrong form counts as absent."""

from typing import Any

from di_mcp.json_pointer import follow

Schema = dict[str, Any]


def members(schema: Any, key: str) -> list[Any]:
    """Return the list under `key`, or an empty one if something else is there."""
    return value if isinstance(schema, dict) and isinstance(value := schema.get(key), list) else []


def entries(schema: Any, key: str) -> Schema:
    """Return the mapping under `key`, or an empty one if something else is there."""
    return value if isinstance(schema, dict) and isinstance(value := schema.get(key), dict) else {}


def variants(schema: Any) -> list[Any]:
    return members(schema, "anyOf") or members(schema, "oneOf")


def named_types(schema: Any) -> set[str]:
    kinds = members(schema, "type") or [schema.get("type") if isinstance(schema, dict) else None]
    return {kind for kind in kinds if isinstance(kind, str)}


def flatten(schema: Any, root: Any) -> Schema:
    """Merge a part of `root` with its `$ref` and `allOf`. Where two give one keyword, the first is kept."""
    flat: Schema = {}
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        merged: Schema = {"required": members(flat, "required") + members(part, "required")}
        if isinstance(part.get("properties"), dict):
            merged["properties"] = part["properties"] | entries(flat, "properties")
        flat = part | flat | merged
        waiting += reversed([follow(root, part.get("$ref")), *members(part, "allOf")])
    return flat
