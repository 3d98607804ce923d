"""`tools` and `check`, which report what each server offers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich.text import Text

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, OnlyClient, Toolset, provider_of
from di_mcp.connections.connections import survey
from di_mcp.connections.status import Finding
from di_mcp.container import MCPContainer
from di_mcp.context import current_context
from di_mcp.errors import UsageError
from di_mcp.integrations.limits import ModelAPI
from di_mcp.runtime import Deadline, run_blocking
from di_mcp.schemas import entries, flatten, members, variants
from di_mcp.tools.exposure import ToolDefinition, check_unique
from di_mcp.tools.index import Wanted

_LIMITS = ("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems", "format", "pattern")
_DEEPEST = 3
_STYLES = {"ok": "green", "failed": "bold red", "disabled": "dim"}


def tools(
    container: MCPContainer,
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
    as_json: AsJSON = False,
) -> None:
    """List the exposed tools, or show one."""
    if api and show_all:
        raise UsageError(
            "--format prints what a model gets, which excludes hidden tools.", fix="Leave out --all."
        )
    provider = provider_of(container, toolset)
    findings = survey_of(container, toolset, live=False, only=name) if name else []
    if name and not findings:
        found = run_blocking(provider.handle.find(Wanted(name, None), current_context(), Deadline(None)))
        _show(found, api, as_json=as_json)
        return
    findings = findings or survey_of(container, toolset, live=False)
    exposed: Sequence[ToolDefinition] = [tool for each in findings for tool in each.exposed.tools]
    check_unique(exposed)
    if search is not None:
        exposed = [each for each in run_blocking(provider.search(search)) if name in (None, each.client_name)]
    elif provider.handle.index().search and not name:
        exposed = list(run_blocking(provider.get_tool_callbacks()))
    rows: list[tuple[ToolDefinition, str | None]] = [(tool, None) for tool in exposed]
    if show_all:
        rows += [hidden for each in findings for hidden in each.exposed.hidden]
    if api:
        _print_definitions(exposed, api)
    elif as_json:
        output.data([_describe(tool) | ({"hidden_by": rule} if show_all else {}) for tool, rule in rows])
    else:
        headers = ["Tool", "Client", "Description", *(["Hidden by"] if show_all else [])]
        cells = [
            [tool.name, tool.client_name, output.summary(tool.description), by or ""] for tool, by in rows
        ]
        output.table(headers, [row[: len(headers)] for row in cells])
    if report_failures(findings):
        raise typer.Exit(1)


def check(container: MCPContainer, client: OnlyClient = None, as_json: AsJSON = False) -> None:
    """Connect to each client, and report its state or what is wrong."""
    findings = [each for each in survey_of(container, only=client) if not each.is_local]
    if client and not findings:
        container.clients()[client]  # Its error names the clients that there are.
    reports = {each.name: _report(each) for each in findings}
    problems = [each.problem for each in findings if each.problem]
    if as_json:
        output.data(reports)
    else:
        rows = [_row(name, report) for name, report in reports.items()]
        output.table(["Client", "State", "Protocol", "Server", "Tools", "Time"], rows)
        for problem in problems:
            output.text("")
            output.text(problem, "red")
    if problems:
        raise typer.Exit(1)


def survey_of(
    container: MCPContainer, toolset: str | None = None, *, live: bool = True, only: str | None = None
) -> list[Finding]:
    """Return what `connections.status` finds of each client. With `live`, lazy ones are asked too."""
    handle = provider_of(container, toolset).handle
    asked = [
        client
        for name, client in container.clients().items()
        if name in handle.index().own.by_name and only in (None, name)
    ]
    with output.starting(asked, container.events()):
        return run_blocking(survey(handle, container.settings(), current_context(), live=live, only=only))


def report_failures(findings: list[Finding]) -> bool:
    """Print each failure, and return whether there was one."""
    failures = [each.failure for each in findings if each.failure]
    for failure in failures:
        output.error(failure)
    return bool(failures)


def _show(tool: ToolDefinition, api: ModelAPI | None, *, as_json: bool) -> None:
    if api:
        _print_definitions([tool], api)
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
        description = str(own.get("description", "")) + (f" ({', '.join(limits)})" if limits else "")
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


def _print_definitions(tools: Iterable[Any], api: ModelAPI) -> None:
    from di_mcp.integrations.model_apis import definitions_for

    output.data(definitions_for(api, tools))


def _describe(callback: ToolDefinition) -> dict[str, Any]:
    return {
        "name": callback.name,
        "client": callback.client_name,
        "original_name": callback.original_name,
        "description": callback.description,
        "input_schema": callback.input_schema,
    } | ({"needs_approval": True} if callback.needs_approval else {})


def _report(finding: Finding) -> dict[str, Any]:
    info, problem = finding.exposed.info, finding.problem
    return {
        "state": "disabled" if finding.is_disabled else "failed" if problem else "ok",
        "protocol": info.protocol_version if info else None,
        "server": finding.server,
        "tools": None if finding.is_disabled or finding.failure else len(finding.exposed.tools),
        "seconds": None if finding.is_disabled else round(finding.seconds, 3),
        "error": problem.reason if problem else None,
        "fix": problem.fix if problem else None,
    }


def _row(name: str, report: dict[str, Any]) -> list[object]:
    cells = ["-" if report[key] is None else report[key] for key in ("protocol", "server", "tools")]
    seconds = "-" if report["seconds"] is None else f"{report['seconds']:.2f} s"
    return [name, Text(report["state"], _STYLES[report["state"]]), *cells, seconds]
