"""Repairs each keyword of a schema by itself, at any depth."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from di_mcp.config.text import children
from di_mcp.integrations.limits import Limits

JSON = dict[str, Any]

# These also bound every recursion over a schema.
MOST_LEVELS = 100
MOST_VALUES = 200_000

_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_PATTERN_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)
_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\s": r" \t\r\n"}
_ANCHOR = re.compile(r"[A-Za-z_][-A-Za-z0-9._]*")

_ONE_SCHEMA = frozenset(
    {"additionalProperties", "contains", "contentSchema", "else", "if", "items", "not", "propertyNames"}
    | {"then", "unevaluatedItems", "unevaluatedProperties"}
)
_SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
SCHEMA_MAPS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)


class UnrepairableError(Exception):
    """No API would take the schema. The text completes "The tool is not offered, since ..."."""


def check_size(value: Any) -> None:
    level, count = [value], 0
    for _ in range(MOST_LEVELS):
        level = [inner for each in level for inner in children(each)]
        count += len(level)
        if count > MOST_VALUES:
            raise UnrepairableError(f"its schema has more than {MOST_VALUES} values")
        if not level:
            return
    raise UnrepairableError(f"its schema is more than {MOST_LEVELS} levels deep")


def subschemas(schema: JSON) -> Iterator[JSON]:
    """Yield a schema and those in it. Each may be changed before the walk enters it."""
    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            yield node
            for key, value in node.items():
                if key in _ONE_SCHEMA:
                    waiting.append(value)
                elif key in _SCHEMA_LISTS or key in SCHEMA_MAPS:
                    waiting += children(value)


class Cleaner:
    """Copies schemas as valid 2020-12. Older forms are translated, and other faults dropped."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._copied = 0

    def clean(self, schema: JSON) -> JSON:
        self._copied += 1 + len(schema)
        if self._copied > 2 * MOST_VALUES:
            raise UnrepairableError("its schema's references are too many to mend")
        node: JSON = {}
        for key, value in _modernized(schema).items():
            if key in _ONE_SCHEMA:
                if isinstance(value, dict | bool):
                    node[key] = self._inner(value)
            elif key in _SCHEMA_LISTS:
                if isinstance(value, list) and value:
                    node[key] = list(map(self._inner, value))
            elif key in SCHEMA_MAPS:
                if isinstance(value, dict):
                    node[key] = {name: self._entry(key, each) for name, each in value.items()}
            elif _CHECKS.get(key, _is_json)(value):
                node[key] = value
        self._repair_pattern(node)
        kind = node.get("type", ())
        if self.limits.needs_items and (kind == "array" or (isinstance(kind, list) and "array" in kind)):
            node.setdefault("items", {})
        return node

    def _repair_pattern(self, node: JSON) -> None:
        if self.limits.no_lookaround and _LOOKAROUND.search(node.get("pattern", "")):
            del node["pattern"]
        elif self.limits.plain_classes and "pattern" in node:
            node["pattern"] = _PATTERN_PART.sub(_spelled_out, node["pattern"])

    def _inner(self, value: Any) -> JSON | bool:
        if isinstance(value, dict):
            return self.clean(value)
        if value in _TYPES:  # As in {"properties": {"path": "string"}}.
            return self.clean({"type": value})
        return value if isinstance(value, bool) else {}

    def _entry(self, key: str, value: Any) -> Any:
        return value if key == "dependencies" and _is_names(value) else self._inner(value)


def canonical(schema: JSON) -> JSON:
    """Return a copy in one fixed order. A lock file sorts keys, and some servers build lists from sets."""
    copy: JSON = json.loads(json.dumps(schema, sort_keys=True))
    for node in subschemas(copy):
        for keyword in ("enum", "required", "type"):
            if isinstance(node.get(keyword), list):
                node[keyword].sort(
                    key=lambda each: (not _is_number(each), each if _is_number(each) else repr(each))
                )
    return copy


def _spelled_out(part: re.Match[str]) -> str:
    """Rewrite one escape, or one class in brackets."""
    text = part[0]
    if text.startswith("["):
        # After a class, a hyphen stands for itself. After a single character it would make a range.
        return re.sub(r"(\\.)(-?)", _in_brackets, text)
    return f"[{'^' if text.isupper() else ''}{_CLASSES[text.lower()]}]" if text.lower() in _CLASSES else text


def _in_brackets(escape: re.Match[str]) -> str:
    if escape[1] not in _CLASSES:
        return escape[0]
    is_last = escape.string[escape.end() :] == "]"
    return _CLASSES[escape[1]] + (escape[2] if is_last else escape[2].replace("-", r"\-"))


def _modernized(schema: JSON) -> JSON:
    node = dict(schema)
    if isinstance(node.get("items"), list):
        node.setdefault("prefixItems", node["items"])
        node["items"] = node.pop("additionalItems", {})
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(exclusive) is True and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), list):
        node["required"] = list(dict.fromkeys(filter(_is_text, node["required"])))
    if isinstance(node.get("type"), list) and all(each in _TYPES for each in node["type"]):
        node["type"] = list(dict.fromkeys(node["type"]))
    return node


def _is_json(value: Any) -> bool:
    """Python reads NaN and Infinity, and no API does."""
    return math.isfinite(value) if isinstance(value, float) else all(map(_is_json, children(value)))


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and _is_json(value)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and _is_json(value)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_text, value)) and len(set(value)) == len(value)


def _is_type(value: Any) -> bool:
    return value in _TYPES or (_is_names(value) and bool(value) and all(each in _TYPES for each in value))


def _is_anchor(value: Any) -> bool:
    return _is_text(value) and _ANCHOR.fullmatch(value) is not None


def _map_of(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("$comment", "$dynamicRef", "$recursiveRef", "$ref", "$schema"), _is_text),
    **dict.fromkeys(("contentEncoding", "contentMediaType", "description", "format"), _is_text),
    **dict.fromkeys(("pattern", "title"), _is_text),
    **dict.fromkeys(("deprecated", "readOnly", "uniqueItems", "writeOnly"), _is_flag),
    **dict.fromkeys(("exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum"), _is_number),
    **dict.fromkeys(("maxContains", "maxItems", "maxLength", "maxProperties"), _is_count),
    **dict.fromkeys(("minContains", "minItems", "minLength", "minProperties"), _is_count),
    **dict.fromkeys(("enum", "examples"), _is_list),
    **dict.fromkeys(("$anchor", "$dynamicAnchor", "$recursiveAnchor"), _is_anchor),
    "$id": lambda value: _is_text(value) and not value.partition("#")[2],
    "$vocabulary": _map_of(_is_flag),
    "dependentRequired": _map_of(_is_names),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "required": _is_names,
    "type": _is_type,
}
