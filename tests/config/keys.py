"""Every key that holds a value, read from the JSON Schema."""

import json
from typing import NamedTuple

from di_mcp.config.report import schema_text


class Key(NamedTuple):
    path: tuple[str, ...]
    schema: dict


def all_keys():
    """Return the keys outside `defaults`, with NAME for a client or toolset and KEY for a map's entry."""
    root = json.loads(schema_text())

    def walk(schema, path):
        schema = schema.get("anyOf", [schema])[0]
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
        if "properties" in schema:
            for name, field in schema["properties"].items():
                yield from walk(field, (*path, name))
        elif schema.get("type") == "object":
            entry = schema["additionalProperties"]
            yield from walk({} if entry is True else entry, (*path, "NAME" if len(path) == 1 else "KEY"))
        else:
            yield Key(path, schema)

    return [key for key in walk(root, ()) if "defaults" not in key.path[:2]]
