"""Reads an untrusted JSON Schema. A keyword of the wrong form counts as absent."""

from typing import Any, NamedTuple

from di_mcp.json_pointer import follow
from di_mcp.redaction import MASK

Schema = dict[str, Any]
_SHAPING = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "properties", "required", "items", "enum", "const", "nullable"}
)


class Property(NamedTuple):
    key: str
    schema: Any
    required: bool


class SchemaDocument:
    """A tool's input or output schema. Only references to its own parts are followed."""

    def __init__(self, root: Any) -> None:
        self.root = root

    def follow(self, schema: Any) -> tuple[Any, str]:
        """Return what a mere reference stands for, and the name of that definition if it has one."""
        name, seen = "", set()
        while isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            shaping = _SHAPING & schema.keys()
            if shaping == {"$ref"}:
                name = str(schema["$ref"]).rpartition("/")[2].lstrip("#")
                schema = follow(self.root, schema["$ref"])
            elif shaping == {"allOf"} and len(members(schema, "allOf")) == 1:
                schema = schema["allOf"][0]
            else:
                break
        return schema, name

    def flatten(self, schema: Any) -> Schema:
        """Merge a schema with its `$ref` and `allOf`. Where two give the same keyword, the first is kept."""
        flat: Schema = {}
        waiting, seen = [schema], set()
        while waiting:
            part = waiting.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            merged: Schema = {"required": members(flat, "required") + members(part, "required")}
            if isinstance(part.get("properties"), dict):
                merged["properties"] = part["properties"] | _declared(flat)
            flat = part | flat | merged
            waiting += reversed([follow(self.root, part.get("$ref")), *members(part, "allOf")])
        return flat

    def properties(self, flat: Schema) -> list[Property]:
        """Return an object's properties, required ones first. Those of its variants are optional."""
        choices: dict[str, list[Any]] = {}
        for variant in variants(flat):
            for key, schema in _declared(self.flatten(variant)).items():
                choices.setdefault(key, []).append(schema)
        schemas = {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in choices.items()}
        required = {key for key in members(flat, "required") if isinstance(key, str) and MASK not in key}
        found = [
            Property(key, schema, key in required)
            for key, schema in (dict.fromkeys(required, True) | schemas | _declared(flat)).items()
            if schema is not False
        ]
        # Sorted, because the lock file does not keep the server's order.
        return sorted(found, key=lambda each: (not each.required, each.key))


def members(schema: Schema, key: str) -> list[Any]:
    """Return the list under `key`, or an empty one if something else is there."""
    value = schema.get(key)
    return value if isinstance(value, list) else []


def variants(flat: Schema) -> list[Any]:
    return members(flat, "anyOf") or members(flat, "oneOf")


def json_types(flat: Schema) -> list[str]:
    """Return the types that a schema names, or else the one that its keywords suggest."""
    named = {kind for kind in members(flat, "type") or [flat.get("type")] if isinstance(kind, str)}
    return sorted(named) or (["object"] if _declared(flat) else ["array"] if "items" in flat else [])


def allows_extra_keys(flat: Schema) -> bool:
    """Tell whether an object takes keys beyond its properties. One that lists properties must say so."""
    more = flat.get("additionalProperties", "properties" not in flat)
    return more is not False or bool(flat.get("patternProperties"))


def _declared(flat: Schema) -> Schema:
    properties = flat.get("properties")
    return properties if isinstance(properties, dict) else {}
