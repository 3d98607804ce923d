"""Applies `tools.overrides`: to the definition that is offered, and to each call's arguments."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from mcp_types import Tool, ToolAnnotations

from di_mcp.client.caller import context_text
from di_mcp.config import ToolOverride
from di_mcp.config.models.fields import Template
from di_mcp.config.models.sections import ArgumentOverride
from di_mcp.config.text import children
from di_mcp.context import CallContext
from di_mcp.errors import did_you_mean, list_names
from di_mcp.globs import is_exact, matcher
from di_mcp.schemas import entries, follow, members, named_types, steps

# The keywords whose schemas describe the same object, and those that are keyed by its properties.
_SAME_OBJECT = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_BY_PROPERTY = ("properties", "default", *_DEPENDENCIES)


class Overrides:
    """A client's `tools.overrides`, held against one listing of its tools.

    Args:
        is_complete: The listing has all the server's tools. One from the lock file lacks the hidden ones.
    """

    def __init__(
        self, settings: Mapping[str, ToolOverride], tools: Sequence[Tool], *, is_complete: bool
    ) -> None:
        self._settings = settings
        self._matches = {key: [tool for tool in tools if matcher((key,))(tool.name)] for key in settings}
        # By argument, the key that was to fix its value and matches no tool. That tool may have a new name.
        self._unapplied = {
            name: key
            for key, override in settings.items()
            for name in _pinned(override)
            if is_complete and not self._matches[key]
        }

    def of(self, tool: Tool) -> ToolOverride | None:
        """Return all that applies to a tool. A later glob wins over an earlier, and its name over both."""
        keys = [key for key in self._settings if key != tool.name and matcher((key,))(tool.name)]
        exact = self._settings.get(tool.name)
        if not keys:
            return exact
        merged: dict[str, Any] = {}
        arguments: dict[str, dict[str, Any]] = {}
        for override in [*(self._settings[key] for key in keys), *filter(None, [exact])]:
            merged |= override.model_dump(exclude={"arguments"}, exclude_none=True)
            for name, argument in override.arguments.items():
                own = arguments.setdefault(name, {})
                if argument.has_default and override is exact:  # No other glob undoes a glob's `value`.
                    own.pop("value", None)
                own |= {field: getattr(argument, field) for field in argument.model_fields_set}
                if "value" in own:
                    own.pop("default", None)
        built = {name: ArgumentOverride.model_construct(**own) for name, own in arguments.items()}
        return ToolOverride.model_construct(**merged, arguments=built)

    def withholding_rule(self, tool: Tool, override: ToolOverride | None) -> str | None:
        """Without its hidden value, a tool might reach what that was to keep it from."""
        if not self._settings:
            return None
        properties, exact = _properties(tool), self._settings.get(tool.name)
        if lacking := [name for name in _pinned(exact) if name not in properties]:
            return f"tools.overrides, whose value for {lacking[0]!r} fits no argument"
        for name, key in self._unapplied.items():
            if name in properties and name not in _pinned(override):
                return f"tools.overrides, whose value for {name!r} is under {key!r}, which matches no tool"
        return None

    def problems(self) -> Iterator[str]:
        """Describe the arguments and the globs that fit no tool."""
        for key, override in self._settings.items():
            tools, where = self._matches[key], f"tools.overrides.{key}"
            known = {name for tool in tools for name in _properties(tool)}
            lacking = [name for name in override.arguments if name not in known]
            if not tools and (pinned := _pinned(override)):
                yield f"{where} matches no tool, so those that take {list_names(pinned)} are withheld."
            elif tools and lacking and is_exact(key):
                effect = ", so the tool is withheld" if set(lacking) & set(_pinned(override)) else ""
                yield f"{where} names the argument {list_names(lacking)}, which the tool lacks{effect}."
            elif tools:  # One glob may serve many servers, so only what looks like a slip is reported.
                for name in lacking:
                    if hint := did_you_mean(name, known):
                        yield f"{where} names the argument {name}, which no tool has.{hint}"


def offered(tool: Tool, override: ToolOverride) -> Tool:
    """Return the definition as everyone is shown it."""
    schema = deepcopy(tool.input_schema)
    for name, argument in override.arguments.items():
        if name not in _properties(tool):
            continue
        if argument.is_hidden:
            _remove(schema, name)
            continue
        table = next(found for each in _same_object(schema) if name in (found := entries(each, "properties")))
        own = table[name] = table[name] if isinstance(table[name], dict) else {}
        if argument.description is not None:
            own["description"] = argument.description
        if argument.has_default:
            own["default"] = _as_schema_type(argument.default, own)
            _unrequire(schema, name)
    changes: dict[str, Any] = {"input_schema": schema}
    if override.description is not None:
        changes["description"] = override.description
    if override.read_only is not None:
        changes["annotations"] = (tool.annotations or ToolAnnotations()).model_copy(
            update={"read_only_hint": override.read_only}
        )
    return tool.model_copy(update=changes)


def visible(arguments: dict[str, Any], tool: Tool, override: ToolOverride) -> dict[str, Any]:
    """Return the arguments with the defaults added, and without the hidden ones."""
    properties = _properties(tool)
    known = {name: argument for name, argument in override.arguments.items() if name in properties}
    hidden = _pinned(override)  # Also where the schema lacks it, since a server may take more than it says.
    # Some servers match names without regard to case, and would take `Organization` for `organization`.
    alike = {name.casefold() for name in hidden}
    return {
        name: _as_schema_type(deepcopy(argument.default), properties[name])
        for name, argument in known.items()
        if argument.has_default
    } | {
        name: value
        for name, value in arguments.items()
        if name not in hidden and (name in properties or str(name).casefold() not in alike)
    }


def completed(
    arguments: dict[str, Any], tool: Tool, override: ToolOverride, context: CallContext, client: str
) -> dict[str, Any]:
    """Return the arguments as they are sent."""
    properties = _properties(tool)
    return visible(arguments, tool, override) | {
        name: _as_schema_type(_filled(argument.value, context, client), properties[name])
        for name, argument in override.arguments.items()
        if argument.is_hidden and name in properties
    }


def _pinned(override: ToolOverride | None) -> list[str]:
    return [name for name, argument in override.arguments.items() if argument.is_hidden] if override else []


def _properties(tool: Tool) -> dict[str, Any]:
    """Return the schema of each argument, wherever the tool's schema declares it."""
    tables = [table for each in _same_object(tool.input_schema) if (table := entries(each, "properties"))]
    return (
        tables[0] if len(tables) == 1 else {name: own for each in tables[::-1] for name, own in each.items()}
    )


def _same_object(root: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the schema, and each part of it that describes the arguments as a whole."""
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += _dependents(schema)
        waiting += [each for keyword in _SAME_OBJECT for each in _listed(schema.get(keyword))]
        waiting.append(follow(root, schema.get("$ref")))


def _remove(root: dict[str, Any], name: str) -> None:
    _copy_what_refers_to(["properties", name], root, deepcopy(root))
    for schema in _same_object(root):
        _unrequire(schema, name)
        for table in (*map(schema.get, _BY_PROPERTY), *_listed(schema.get("examples"))):
            if isinstance(table, dict):
                table.pop(name, None)
        for dependent in _dependents(schema):
            if isinstance(dependent, list) and name in dependent:
                dependent.remove(name)


def _dependents(schema: dict[str, Any]) -> list[Any]:
    return [each for keyword in _DEPENDENCIES for each in entries(schema, keyword).values()]


def _copy_what_refers_to(path: list[str], schema: Any, original: dict[str, Any]) -> None:
    """Some generators write an argument's type as a reference to an earlier argument."""
    for child in children(schema):
        _copy_what_refers_to(path, child, original)
    if isinstance(schema, dict) and steps(schema.get("$ref"))[: len(path)] == path:
        found = follow(original, schema.pop("$ref"))
        for keyword, value in found.items() if isinstance(found, dict) else ():
            if keyword not in ("title", "description"):
                schema.setdefault(keyword, deepcopy(value))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _unrequire(schema: dict[str, Any], name: str) -> None:
    if isinstance(schema.get("required"), list):
        schema["required"] = [each for each in schema["required"] if each != name]


def _filled(value: Any, context: CallContext, client: str) -> Any:
    if isinstance(value, Template):
        return value.render({key: context_text(key, context.get(key), client) for key in value.context_keys})
    if isinstance(value, dict):
        return {key: _filled(item, context, client) for key, item in value.items()}
    return [_filled(item, context, client) for item in value] if isinstance(value, list) else value


def _as_schema_type(value: Any, schema: Any) -> Any:
    """Convert a value to the argument's type: the context gives text, and YAML makes a number of `123`."""
    kinds = {kind for each in (schema, *members(schema, "anyOf")) for kind in named_types(each)} - {"null"}
    if kinds == {"string"} and isinstance(value, int | float):
        return json.dumps(value)
    if kinds and kinds <= {"integer", "number", "boolean"} and isinstance(value, str):
        with suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), int | float):
                return parsed
    return value
