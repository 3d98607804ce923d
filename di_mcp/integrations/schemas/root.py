"""Repairs what the APIs refuse only at the root of a schema. A sound root is returned itself."""

import json
import re
from itertools import count
from typing import Any, NamedTuple

from di_mcp.integrations.limits import Limits
from di_mcp.integrations.schemas.keywords import JSON, MOST_LEVELS, UnrepairableError, subschemas
from di_mcp.schemas import follow

_MOST_MERGED = 20_000
_LONGEST_NAME = 64
_NOT_PLAIN = re.compile(r"[^a-zA-Z0-9_.-]")
# These may speak of an argument by its old name.
_ABOUT_NAMES = frozenset(
    {"const", "default", "dependencies", "dependentRequired", "dependentSchemas", "else", "enum"}
    | {"examples", "if", "not", "propertyNames", "then"}
)


def flatten(root: JSON, limits: Limits) -> JSON:
    """Merge the arguments of the root's branches into the root, and drop the keywords that are refused."""
    if limits.not_at_root.isdisjoint(root) and not (limits.lone_refs and "$ref" in root):
        return root
    merged = _Merger(root).arguments_of(root, ())
    flat = {key: value for key, value in root.items() if key not in limits.not_at_root and key != "$ref"}
    flat["properties"] = merged.properties
    if merged.required:
        flat["required"] = merged.required
    return flat


def rename_arguments(root: JSON) -> tuple[JSON, dict[str, str]]:
    """Return the root with plain names for its arguments, and the old name for each new one."""
    taken = {*root["properties"], *root.get("required", ())}
    numbers = count(2)
    new_names: dict[str, str] = {}
    for name in root["properties"]:
        plain = stem = _NOT_PLAIN.sub("_", name)[:_LONGEST_NAME] or "_"
        if plain != name:
            while plain in taken:
                suffix = f"_{next(numbers)}"
                plain = stem[: _LONGEST_NAME - len(suffix)] + suffix
            taken.add(plain)
            new_names[name] = plain
    if not new_names:
        return root, {}
    if "$ref" in root:  # It may speak of the old names too, but its arguments must stay.
        merged = _Merger(root).arguments_of(root, ())
        rest = {key: value for key, value in root.items() if key != "$ref"}
        return rename_arguments(rest | {"properties": merged.properties, "required": merged.required})
    renamed = {key: value for key, value in root.items() if key not in _ABOUT_NAMES}
    renamed["properties"] = {new_names.get(name, name): each for name, each in root["properties"].items()}
    if "required" in root:
        renamed["required"] = [new_names.get(name, name) for name in root["required"]]
    return renamed, {new: old for old, new in new_names.items()}


class _Arguments(NamedTuple):
    properties: JSON
    required: list[str]


class _Merger:
    def __init__(self, document: JSON) -> None:
        self._document = document
        self._schemas = set(map(id, subschemas(document)))
        self._merged = 0

    def arguments_of(self, node: Any, above: tuple[int, ...]) -> _Arguments:
        if not isinstance(node, dict) or id(node) in above:
            return _Arguments({}, [])
        properties, required = node.get("properties", {}), node.get("required", [])
        self._merged += 1 + len(properties) + len(required)
        if self._merged > _MOST_MERGED or len(above) >= MOST_LEVELS:
            raise UnrepairableError("its schema has too many branches to merge")
        above = (*above, id(node))
        parts = [_Arguments(properties, required)]
        for branch in (self._target_of(node), *node.get("allOf", ())):
            parts.append(self.arguments_of(branch, above))
        for keyword in ("anyOf", "oneOf"):
            if options := [self.arguments_of(branch, above) for branch in node.get(keyword, ())]:
                always = set.intersection(*(set(each.required) for each in options))
                shared = [name for name in options[0].required if name in always]
                parts.append(_Arguments(_combined(options, "anyOf"), shared))
        names = dict.fromkeys(name for part in parts for name in part.required)
        return _Arguments(_combined(parts, "allOf"), list(names))

    def _target_of(self, node: JSON) -> Any:
        target = follow(self._document, node.get("$ref", ""))
        return target if id(target) in self._schemas else None


def _combined(parts: list[_Arguments], keyword: str) -> JSON:
    """Where the parts differ about an argument, it gets their schemas under the keyword."""
    found: dict[str, list[Any]] = {}
    for part in parts:
        for name, schema in part.properties.items():
            found.setdefault(name, []).append(schema)
    combined = {}
    for name, schemas in found.items():
        distinct = list({json.dumps(each): each for each in schemas}.values()) if schemas[1:] else schemas
        combined[name] = {keyword: distinct} if distinct[1:] else distinct[0]
    return combined
