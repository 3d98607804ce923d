"""Applies `tools.overrides`: to the definition that is offered, and to each call's arguments."""

import json
from contextlib import suppress
from copy import deepcopy
from typing import Any

from mcp_types import Tool, ToolAnnotations

from di_mcp.client.caller import context_text
from di_mcp.config import ToolOverride
from di_mcp.config.models.fields import Template
from di_mcp.context import CallContext
from di_mcp.json_pointer import follow, steps

# The keywords whose schemas describe the same object, and those that are keyed by its properties.
_SAME_OBJECT = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_BY_PROPERTY = ("properties", "default", *_DEPENDENCIES)


def lacking_arguments(tool: Tool, override: ToolOverride) -> list[str]:
    return [name for name in override.arguments if name not in _properties(tool)]


def offered(tool: Tool, override: ToolOverride) -> Tool:
    """Return the definition as everyone is shown it."""
    schema = deepcopy(tool.input_schema)
    for name, argument in override.arguments.items():
        if name not in _properties(tool):
            continue
        if argument.is_hidden:
            _remove(schema, name)
            continue
        own = schema["properties"][name]
        own = schema["properties"][name] = own if isinstance(own, dict) else {}
        if argument.description is not None:
            own["description"] = argument.description
        if argument.has_default:
            own["default"] = _fitted(argument.default, own)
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
    hidden = {name for name, argument in known.items() if argument.is_hidden}
    # Some servers match names without regard to case, and would take `Organization` for `organization`.
    alike = {name.casefold() for name in hidden}
    return {
        name: _fitted(deepcopy(argument.default), properties[name])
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
    return visible(arguments, tool, override) | {
        name: _fitted(_filled(argument.value, context, client), _properties(tool)[name])
        for name, argument in override.arguments.items()
        if argument.is_hidden and name in _properties(tool)
    }


def _properties(tool: Tool) -> dict[str, Any]:
    properties = tool.input_schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _remove(root: dict[str, Any], name: str) -> None:
    _copy_what_refers_to(["properties", name], root, deepcopy(root))
    waiting: list[Any] = [root]
    seen = set()
    while waiting:
        if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        _unrequire(schema, name)
        for table in (*map(schema.get, _BY_PROPERTY), *_listed(schema.get("examples"))):
            if isinstance(table, dict):
                table.pop(name, None)
        for table in map(schema.get, _DEPENDENCIES):
            for dependent in table.values() if isinstance(table, dict) else ():
                if isinstance(dependent, list) and name in dependent:
                    dependent.remove(name)
                waiting.append(dependent)
        waiting += [each for keyword in _SAME_OBJECT for each in _listed(schema.get(keyword))]
        waiting.append(follow(root, schema.get("$ref")))


def _copy_what_refers_to(path: list[str], schema: Any, original: dict[str, Any]) -> None:
    """Some generators write an argument's type as a reference to an earlier argument."""
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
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


def _fitted(value: Any, schema: Any) -> Any:
    """The context gives text, and YAML makes a number of `123`. The argument's type decides."""
    branches = (
        [schema, *schema["anyOf"]]
        if isinstance(schema, dict) and isinstance(schema.get("anyOf"), list)
        else [schema]
    )
    declared = [each.get("type") for each in branches if isinstance(each, dict)]
    kinds = {str(kind) for each in declared for kind in (each if isinstance(each, list) else [each])} - {
        "None",
        "null",
    }
    if kinds == {"string"} and isinstance(value, int | float):
        return json.dumps(value)
    if kinds and kinds <= {"integer", "number", "boolean"} and isinstance(value, str):
        with suppress(ValueError):
            if isinstance(parsed := json.loads(value.lower()), int | float):
                return parsed
    return value
