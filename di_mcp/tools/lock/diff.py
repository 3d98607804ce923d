"""What changed between two sets of pins, and whether it breaks a caller."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from di_mcp.schemas import entries, members
from di_mcp.tools.lock.file import PINNED, Entry, Pins, is_same, same_definition

_PROSE = frozenset({"title", "description", "examples", "default", "deprecated", "$comment", "$schema"})
_LOWER_BOUNDS = frozenset({"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"})
_UPPER_BOUNDS = frozenset({"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"})
_ALTERNATIVES = frozenset({"anyOf", "oneOf", "allOf", "prefixItems"})

# What changed, and whether it breaks a caller.
Finding = tuple[str, bool]


class Change(NamedTuple):
    client: str
    tool: str
    what: str
    breaking: bool


def compare(old: Pins, new: Pins) -> list[Change]:
    return [
        Change(client, tool, *finding)
        for client in sorted(old.keys() | new.keys())
        for tool in sorted(old.get(client, {}).keys() | new.get(client, {}).keys())
        for finding in _compare_tool(old.get(client, {}).get(tool), new.get(client, {}).get(tool))
    ]


def _compare_tool(old: Entry | None, new: Entry | None) -> Iterator[Finding]:
    if old is None or new is None:
        yield ("the tool is new", False) if old is None else ("the tool is gone", True)
        return
    if old["name"] != new["name"]:
        yield f"exposed name: {old['name']} -> {new['name']}", True
    if same_definition(old, new):
        return
    for key in PINNED:
        before, after = old.get(key), new.get(key)
        if is_same(before, after, key):
            continue
        if key.endswith("_schema") and before is not None and after is not None:
            is_input = key == "input_schema"
            yield from _compare_schema(
                "arguments" if is_input else "result", before, after, is_input=is_input
            )
        else:
            yield _changed(key, before, after), key == "output_schema" and after is None


def _compare_schema(where: str, old: Any, new: Any, *, is_input: bool) -> Iterator[Finding]:
    """An input breaks callers when it accepts less, and an output when it may hold more."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if not is_same(old, new):
            yield _changed(where, old, new), True
        return
    yield from _compare_properties(where, old, new, is_input=is_input)
    for key in sorted((old.keys() | new.keys()) - {"properties", "required"}):
        before, after = old.get(key), new.get(key)
        if is_same(before, after, key) and (key in old) == (key in new):
            continue
        if (
            key in ("$defs", "definitions")
            and isinstance(before or {}, dict)
            and isinstance(after or {}, dict)
        ):
            yield from _compare_definitions(where, before or {}, after or {}, is_input=is_input)
        elif key == "items" and before is not None and after is not None:
            yield from _compare_schema(f"{where}[]", before, after, is_input=is_input)
        elif (
            key in _ALTERNATIVES
            and isinstance(before, list)
            and isinstance(after, list)
            and len(before) == len(after)
        ):
            for pair in zip(before, after, strict=True):
                yield from _compare_schema(where, *pair, is_input=is_input)
        else:
            wider, narrower = (after, before) if is_input else (before, after)
            yield (
                _changed(f"{where}: {key}", before, after),
                not (key in _PROSE or _covers(key, wider, narrower)),
            )


def _compare_properties(
    where: str, old: dict[str, Any], new: dict[str, Any], *, is_input: bool
) -> Iterator[Finding]:
    before, after = entries(old, "properties"), entries(new, "properties")
    was_required, is_required = (set(map(str, members(each, "required"))) for each in (old, new))
    for name in sorted(before.keys() | after.keys() | was_required | is_required):
        place, required = f"{where}.{name}", name in is_required
        if name in before and name not in after:
            yield f"{place} is gone", True
        elif name in after and name not in before:
            yield f"{place} is new and {'required' if required else 'optional'}", is_input and required
        else:
            if (name in was_required) != required:
                yield f"{place} is now {'required' if required else 'optional'}", is_input == required
            yield from _compare_schema(place, before.get(name), after.get(name), is_input=is_input)


def _compare_definitions(
    where: str, old: dict[str, Any], new: dict[str, Any], *, is_input: bool
) -> Iterator[Finding]:
    for name in sorted(old.keys() | new.keys()):
        if name in old and name in new:
            yield from _compare_schema(f"{where} type {name}", old[name], new[name], is_input=is_input)
        else:
            yield f"{where} type {name} is {'new' if name in new else 'gone'}", False


def _covers(keyword: str, wider: Any, narrower: Any) -> bool:
    """Tell whether one value of a keyword surely allows all that the other does."""
    if wider is None or (keyword == "additionalProperties" and wider is True):
        return keyword != "type"
    if keyword in ("enum", "anyOf") and isinstance(wider, list) and isinstance(narrower, list):
        return all(item in wider for item in narrower)
    if isinstance(wider, int | float) and isinstance(narrower, int | float):
        return (keyword in _LOWER_BOUNDS and wider < narrower) or (
            keyword in _UPPER_BOUNDS and wider > narrower
        )
    return False


def _changed(what: str, before: Any, after: Any) -> str:
    return f"{what}: {_shown(before)} -> {_shown(after)}"


def _shown(value: Any) -> str:
    return "(none)" if value is None else json.dumps(value, sort_keys=True)
