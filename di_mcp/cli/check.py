"""`check`."""

from typing import Any

import typer
from rich.text import Text

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, ConfigFiles, ContextPairs, Profile, open_container
from di_mcp.cli.survey import Surveyed, survey
from di_mcp.client import MCPClient
from di_mcp.errors import DuplicateToolNameError, MCPError
from di_mcp.tools.exposure import check_unique

_STYLES = {"ok": "green", "failed": "bold red", "disabled": "dim"}


def check(
    config: ConfigFiles = None, profile: Profile = None, context: ContextPairs = None, as_json: AsJSON = False
) -> None:
    """Connect to each client, and report its state or what is wrong."""
    with open_container(config, profile, context) as container:
        results = survey(container)
        problems = _problems(results)
        found = {result.name: result for result in reversed(results) if not result.is_local}
        reports = {
            name: _report(container.clients().get(name), found.get(name), problems.get(name))
            for name in {**container.settings().clients, **found}
        }
        if as_json:
            output.data(reports)
        else:
            output.table(
                ["Client", "State", "Protocol", "Server", "Tools", "Time"],
                [_row(*item) for item in reports.items()],
            )
            for problem in problems.values():
                output.text("")
                output.text(problem, "red")
    if problems:
        raise typer.Exit(1)


def _problems(results: list[Surveyed]) -> dict[str, MCPError]:
    problems = {}
    seen: dict[str, Any] = {}
    # Local tools come first, so that a clash counts against the client.
    for result in sorted(results, key=lambda result: not result.is_local):
        problem = result.failure or result.exposed.absent or result.exposed.withheld
        try:
            check_unique(result.exposed.tools, seen)
        except DuplicateToolNameError as error:
            problem = problem or error
        if problem is not None:
            problems[result.name] = problem
    return problems


def _report(client: MCPClient | None, result: Surveyed | None, problem: MCPError | None) -> dict[str, Any]:
    listed = result.exposed.tools if result else ()
    info = client.info if client else listed[0].info if listed else None
    server = info.server_info if info else None
    return {
        "state": "disabled" if result is None else "failed" if problem else "ok",
        "protocol": info.protocol_version if info else None,
        "server": f"{server.name} {server.version}".strip() if server else None,
        "tools": len(result.exposed.tools) if result and not result.failure else None,
        "seconds": round(result.seconds, 3) if result else None,
        "error": problem.reason if problem else None,
        "fix": problem.fix if problem else None,
    }


def _row(name: str, report: dict[str, Any]) -> list[object]:
    cells = ["-" if report[key] is None else report[key] for key in ("protocol", "server", "tools")]
    seconds = "-" if report["seconds"] is None else f"{report['seconds']:.2f} s"
    return [name, Text(report["state"], _STYLES[report["state"]]), *cells, seconds]
