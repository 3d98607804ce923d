"""Reads a tool's JSON Schema, which is untrusted, and follows its references such as `#/$defs/Item`.

A keyword of the wrong form counts as absent.
"""

from typing import Any, TypeGuard
from urllib.parse import unquote

Schema = dict[str, Any]
# What these hold is data, however much it looks like a schema.
DATA_KEYWORDS = frozenset({"const", "default", "enum", "examples"})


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


def is_pointer(reference: object) -> TypeGuard[str]:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def steps(reference: object) -> list[str]:
    """Return the keys that a pointer leads through. Anything else has none."""
    parts = unquote(reference).split("/")[1:] if is_pointer(reference) else []
    return [part.replace("~1", "/").replace("~0", "~") for part in parts]


def follow(document: Any, reference: object) -> Any:
    """Return what a pointer leads to, or None."""
    value = document if is_pointer(reference) else None
    for step in steps(reference):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
