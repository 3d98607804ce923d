"""`tools`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.cli.options import (
    AsJSON,
    ContextPairs,
    Target,
    Toolset,
    provider_of,
    report_failures,
    survey_of,
)
from di_mcp.context import current_context
from di_mcp.errors import UsageError
from di_mcp.integrations.limits import ModelAPI
from di_mcp.runtime import Deadline, run_blocking
from di_mcp.tools.callback import Callbacks
from di_mcp.tools.exposure import ToolDefinition, check_unique
from di_mcp.tools.index import Wanted
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.tools.schemas import entries, flatten, members, variants

_LIMITS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "format", "pattern")
_DEEPEST = 3


def tools(
    target: Target,
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="A client, for its tools, or a tool, for its arguments."),
    ] = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Add the hidden tools, and the rule that hid each.")
    ] = False,
    api: Annotated[
        ModelAPI | None, typer.Option("--format", help="Print a model API's tool definitions.")
    ] = None,
    search: Annotated[
        str | None, typer.Option("--search", metavar="TEXT", help="List the tools that fit best.")
    ] = None,
    toolset: Toolset = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """List the exposed tools, or show one."""
    if api and show_all:
        raise UsageError(
            "--format prints what a model gets, which excludes hidden tools.", fix="Leave out --all."
        )
    with target.open(context) as container:
        provider = provider_of(container, toolset)
        results = survey_of(container, toolset, live=False, only=name) if name else []
        if name and not results:
            found = run_blocking(provider.handle.find(Wanted(name, None), current_context(), Deadline(None)))
            return _show(found, provider, api, as_json=as_json)
        results = results or survey_of(container, toolset, live=False)
        exposed: Sequence[ToolDefinition] = [tool for result in results for tool in result.exposed.tools]
        check_unique(exposed)
        if search is not None:
            exposed = [
                each for each in run_blocking(provider.search(search)) if name in (None, each.client_name)
            ]
        elif provider.handle.index().search and not name:
            exposed = list(run_blocking(provider.get_tool_callbacks()))
        rows: list[tuple[ToolDefinition, str | None]] = [(callback, None) for callback in exposed]
        if show_all:
            rows += [hidden for result in results for hidden in result.exposed.hidden]
        if api:
            _print_definitions(exposed, provider, api)
        elif as_json:
            output.data(
                [_describe(callback) | ({"hidden_by": rule} if show_all else {}) for callback, rule in rows]
            )
        else:
            _print_table(rows, show_all=show_all)
        if report_failures(results):
            raise typer.Exit(1)
    return None


def _show(
    tool: ToolDefinition, provider: ToolCallbackProvider, api: ModelAPI | None, *, as_json: bool
) -> None:
    if api:
        _print_definitions([tool], provider, api)
    elif as_json:
        output.data(_describe(tool))
    else:
        approval = " It needs approval." if tool.needs_approval else ""
        output.text(
            f"{tool.name} is {tool.original_name} of the client {tool.client_name}.{approval}", "cyan"
        )
        output.text(f"\n{tool.description}\n" if tool.description else "")
        if rows := list(_arguments(tool.input_schema, tool.input_schema, "")):
            output.table(["Argument", "Type", "", "Description"], rows)
        else:
            output.text("It takes no arguments.")


def _arguments(schema: dict[str, Any], root: dict[str, Any], prefix: str) -> Iterator[list[str]]:
    """Yield a row for each property, followed by those of the objects in it."""
    for name, given in entries(schema, "properties").items():
        own = flatten(given, root)
        use = f"default {json.dumps(own['default'])}" if "default" in own else "optional"
        is_required = name in members(schema, "required")
        limits = [f"{key} {own[key]}" for key in _LIMITS if key in own]
        description = " ".join(
            [str(own.get("description", "")), *([f"({', '.join(limits)})"] if limits else [])]
        )
        yield [prefix + name, _type_of(own, root, 0), "required" if is_required else use, description.strip()]
        for choice in _choices(own, root) if prefix.count(".") < _DEEPEST else ():
            yield from _arguments(choice, root, f"{prefix}{name}.")
            yield from _arguments(flatten(choice.get("items"), root), root, f"{prefix}{name}[].")


def _type_of(schema: dict[str, Any], root: dict[str, Any], depth: int) -> str:
    words: list[str] = []
    for each in _choices(schema, root):
        kind, values = each.get("type", "any"), [each["const"]] if "const" in each else each.get("enum")
        if isinstance(values, list):
            words += map(json.dumps, values)
        elif kind == "array" and depth < _DEEPEST:
            words.append(f"array of {_type_of(flatten(each.get('items'), root), root, depth + 1)}")
        else:
            words += map(str, kind if isinstance(kind, list) else [kind])
    return " | ".join(words)


def _choices(schema: dict[str, Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    return [flatten(each, root) for each in variants(schema)] or [schema]


def _print_definitions(
    tools: Iterable[ToolDefinition], provider: ToolCallbackProvider, api: ModelAPI
) -> None:
    from di_mcp.integrations.model_apis import definitions_for

    output.data(definitions_for(api, map(Callbacks(provider.handle).of, tools)))


def _describe(callback: ToolDefinition) -> dict[str, Any]:
    return {
        "name": callback.name,
        "client": callback.client_name,
        "original_name": callback.original_name,
        "description": callback.description,
        "input_schema": callback.input_schema,
    } | ({"needs_approval": True} if callback.needs_approval else {})


def _print_table(rows: list[tuple[ToolDefinition, str | None]], *, show_all: bool) -> None:
    cells = [
        [tool.name, tool.client_name, output.summary(tool.description), rule or ""] for tool, rule in rows
    ]
    headers = ["Tool", "Client", "Description", *(["Hidden by"] if show_all else [])]
    output.table(headers, [row[: len(headers)] for row in cells])
