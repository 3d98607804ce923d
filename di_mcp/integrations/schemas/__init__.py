"""Turns a tool's input schema into one that a model API takes.

A repair may lose a constraint. The server still checks each call against its own schema.
"""

import json
from typing import NamedTuple

from di_mcp.integrations.limits import Limits
from di_mcp.integrations.schemas.keywords import JSON, Cleaner, UnrepairableError, canonical, check_size
from di_mcp.integrations.schemas.references import break_loops, drop_siblings, relink
from di_mcp.integrations.schemas.root import flatten, rename_arguments

__all__ = ["Repaired", "UnrepairableError", "repair"]


class Repaired(NamedTuple):
    """A schema that an API takes.

    Attributes:
        schema: As JSON text, which is small to keep and quick to copy. One tool always gives the same.
        original_names: The server's name for each argument that was renamed.
    """

    schema: str
    original_names: dict[str, str]


def repair(schema: JSON, limits: Limits) -> Repaired:
    """Return the schema within these limits.

    Raises:
        UnrepairableError: The schema is too large or too deep, or its root is no object.
    """
    check_size(schema)
    schema = canonical(schema)
    kind = schema.get("type")
    if kind in ("array", "boolean", "integer", "null", "number", "string") and not schema.get("properties"):
        raise UnrepairableError(f"its arguments are of type {kind!r}, and a call carries an object")
    cleaner = Cleaner(limits)
    cleaned = cleaner.clean({**schema, "type": "object"})
    cleaned.setdefault("properties", {})
    root = flatten(cleaned, limits)
    root, original_names = rename_arguments(root) if limits.plain_names else (root, {})
    relink(root, cleaned, schema, cleaner)
    if limits.lone_refs:
        drop_siblings(root)
    if limits.plain_refs:
        break_loops(root)
    check_size(root)
    return Repaired(json.dumps(canonical(root)), original_names)
