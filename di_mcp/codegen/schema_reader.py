"""What the classes are made from: a schema's definitions, properties and types."""

from typing import Any, NamedTuple

from di_mcp.json_pointer import follow
from di_mcp.redaction import MASK
from di_mcp.tools.schemas import Schema, entries, flatten, members, named_types, variants

_SHAPING = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "properties", "required", "items", "enum", "const", "nullable"}
)


class Property(NamedTuple):
    key: str
    schema: Any
    required: bool


def definition_of(schema: Any, root: Any) -> tuple[Any, str]:
    """Return what a mere reference stands for, and the name of that definition if it has one."""
    name, seen = "", set()
    while isinstance(schema, dict) and id(schema) not in seen:
        seen.add(id(schema))
        shaping = _SHAPING & schema.keys()
        if shaping == {"$ref"}:
            name = str(schema["$ref"]).rpartition("/")[2].lstrip("#")
            schema = follow(root, schema["$ref"])
        elif shaping == {"allOf"} and len(members(schema, "allOf")) == 1:
            schema = schema["allOf"][0]
        else:
            break
    return schema, name


def properties_of(flat: Schema, root: Any) -> list[Property]:
    """Return an object's properties, required ones first. Those of its variants are optional."""
    choices: dict[str, list[Any]] = {}
    for variant in variants(flat):
        for key, schema in entries(flatten(variant, root), "properties").items():
            choices.setdefault(key, []).append(schema)
    schemas = {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in choices.items()}
    required = {key for key in members(flat, "required") if isinstance(key, str) and MASK not in key}
    found = [
        Property(key, schema, key in required)
        for key, schema in (dict.fromkeys(required, True) | schemas | entries(flat, "properties")).items()
        if schema is not False
    ]
    # Sorted, because the lock file does not keep the server's order.
    return sorted(found, key=lambda each: (not each.required, each.key))


def json_types(flat: Schema) -> list[str]:
    """Return the types that a schema names, or else the one that its keywords suggest."""
    suggested = ["object"] if entries(flat, "properties") else ["array"] if "items" in flat else []
    return sorted(named_types(flat)) or suggested


def allows_extra_keys(flat: Schema) -> bool:
    """Tell whether an object takes keys beyond its properties. One that lists properties must say so."""
    more = flat.get("additionalProperties", "properties" not in flat)
    return more is not False or bool(flat.get("patternProperties"))
