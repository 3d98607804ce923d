"""`check`."""

from typing import Any

import typer
from rich.text import Text

from di_mcp.cli import output
from di_mcp.cli.options import (
    AsJSON,
    ContextPairs,
    OnlyClient,
    Target,
    survey_of,
)
from di_mcp.connections.status import Finding

_STYLES = {"ok": "green", "failed": "bold red", "disabled": "dim"}


def check(
    target: Target, client: OnlyClient = None, context: ContextPairs = None, as_json: AsJSON = False
) -> None:
    """Connect to each client, and report its state or what is wrong."""
    with target.open(context) as container:
        findings = [each for each in survey_of(container, only=client) if not each.is_local]
        if client and not findings:
            container.clients()[client]  # Its error names the clients that there are.
        reports = {each.name: _report(each) for each in findings}
        problems = [each.problem for each in findings if each.problem]
        if as_json:
            output.data(reports)
        else:
            output.table(
                ["Client", "State", "Protocol", "Server", "Tools", "Time"],
                [_row(*item) for item in reports.items()],
            )
            for problem in problems:
                output.text("")
                output.text(problem, "red")
    if problems:
        raise typer.Exit(1)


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
