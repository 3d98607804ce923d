"""`call`, and how it turns the text of key=value into the types that a tool's schema asks for."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic import TypeAdapter
from rich import progress

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, Toolset, parse_pairs, provider_of
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.results import wire_form
from di_mcp.container import MCPContainer
from di_mcp.context import current_context
from di_mcp.errors import (
    ApprovalRequiredError,
    ToolArgumentsError,
    ToolError,
    UsageError,
    did_you_mean,
    list_names,
)
from di_mcp.runtime import Deadline, run_blocking
from di_mcp.schemas import entries, follow, members
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted
from di_mcp.tools.search.meta_tools import META_TOOLS

_BOOLEAN = TypeAdapter(bool)
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_DEEPEST_REFERENCE = 8


def call(
    container: MCPContainer,
    name: Annotated[str, typer.Argument(help="The tool's exposed name.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="JSON | KEY=VALUE", help="The arguments. - reads JSON from stdin."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.001, metavar="SECONDS", help="In place of the setting.")
    ] = None,
    approve: Annotated[
        bool, typer.Option("--approve", help="Say yes to a tool that needs approval.")
    ] = False,
    toolset: Toolset = None,
    as_json: AsJSON = False,
) -> None:
    """Call a tool. Values of key=value are converted by the tool's schema."""
    handle = provider_of(container, toolset).handle
    with _progress(name) as on_progress:
        given = _read_arguments(arguments or [], handle, name)
        try:
            with Call(handle, Wanted(name, None), given, None, None, timeout, approved=approve) as running:
                tool = run_blocking(running.find())
                result = run_blocking(running.run(on_progress))
        except ApprovalRequiredError as error:
            raise ApprovalRequiredError(error.reason, client=error.client, fix="Add --approve.") from None
        except ToolError as error:
            if not as_json:
                raise
            result = error.result
    settings = tool.source.settings if isinstance(tool, ExposedTool) else None
    if as_json:
        output.data(output.masked(wire_form(result), settings))
    elif result.text:
        output.text(output.masked(result.text, settings))
    if result.is_error:
        raise typer.Exit(1)


def _read_arguments(words: list[str], handle: ProviderHandle, name: str) -> str | dict[str, Any]:
    if words == ["-"]:
        try:
            return sys.stdin.read()
        except UnicodeDecodeError:
            raise UsageError("The arguments on stdin are not UTF-8.", fix="Send them as UTF-8.") from None
    if len(words) == 1 and ("=" not in words[0] or words[0].lstrip().startswith(("{", "["))):
        return words[0]
    if not words:
        return {}
    tool = META_TOOLS.get(name) if handle.index().search else None
    tool = tool or run_blocking(handle.find(Wanted(name, None), current_context(), Deadline(None)))
    return _convert_arguments(parse_pairs(words, "the arguments"), tool)


@contextmanager
def _progress(name: str) -> Iterator[ProgressCallback | None]:
    if not output.err.is_terminal:
        yield None
        return
    description = progress.TextColumn("{task.description}", markup=False)
    measures = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
    columns = progress.SpinnerColumn(), description, *measures
    with progress.Progress(*columns, console=output.err, transient=True) as bar:
        task = bar.add_task(output.safe(name).plain, total=None)

        def advance(done: object, total: object, message: object) -> None:
            bar.update(task, description=output.safe(f"{name}: {message}" if message else name).plain)
            if isinstance(done, int | float) and isinstance(total, int | float):
                bar.update(task, completed=done, total=total)

        yield advance


def _convert_arguments(pairs: dict[str, str], callback: ToolDefinition) -> dict[str, Any]:
    schema = callback.input_schema
    known = entries(schema, "properties")
    converted = {}
    for key, text in pairs.items():
        if key not in known and schema.get("additionalProperties") is False:
            raise ToolArgumentsError(
                f"{callback.name!r} has no argument {key!r}.{did_you_mean(key, known)}",
                client=callback.client_name,
                fix=f"Its arguments are: {list_names(known)}.",
            )
        options = _options(known.get(key), schema)
        try:
            converted[key] = _convert(text, options, schema)
        except ValueError:
            wanted = " or ".join(dict.fromkeys(kind for kind, _ in options))
            raise ToolArgumentsError(
                f"the argument {key!r} of {callback.name!r} must be of type {wanted}.",
                client=callback.client_name,
                fix="Write arrays and objects as JSON, and booleans as true or false.",
            ) from None
    return converted


def _options(schema: Any, root: dict[str, Any], depth: int = 0) -> list[tuple[str, dict[str, Any]]]:
    """Return each type that the schema allows, with the subschema that says so."""
    if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
        return []
    kinds = schema.get("type") or [_TYPE_NAMES.get(type(value), "null") for value in members(schema, "enum")]
    found = [(str(kind), schema) for kind in (kinds if isinstance(kinds, list) else [kinds])]
    others = [other for key in ("anyOf", "oneOf", "allOf") for other in members(schema, key)]
    others.append(follow(root, schema.get("$ref")))
    return found + [option for other in others for option in _options(other, root, depth + 1)]


def _convert(text: str, options: list[tuple[str, dict[str, Any]]], root: dict[str, Any]) -> Any:
    if not options:
        try:
            return _parse_json(text)
        except ValueError:
            return text
    for kind, schema in sorted(options, key=lambda option: option[0] == "string"):  # Any text is a string.
        try:
            return _as(kind, text, schema, root)
        except (KeyError, ValueError):
            continue
    raise ValueError


def _as(kind: str, text: str, schema: dict[str, Any], root: dict[str, Any]) -> Any:
    if kind == "string":
        return text
    if kind == "boolean":
        return _BOOLEAN.validate_python(text)
    if kind == "integer" or (kind == "number" and text.lstrip("+-").isdecimal()):
        return int(text)
    if kind == "number" and math.isfinite(number := float(text)):
        return number
    if kind == "array" and not text.lstrip().startswith("["):
        return [_convert(item, _options(schema.get("items"), root), root) for item in text.split(",") if text]
    value = _parse_json(text)
    if _TYPE_NAMES.get(type(value), "null") != kind:
        raise ValueError
    return value


def _parse_json(text: str) -> Any:
    return json.loads(text, parse_constant=int)  # `int` refuses NaN and Infinity, which are not JSON.
