"""`config`, `init` and `schema`."""

import json
import sys
from os.path import relpath
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, Target
from di_mcp.config.report import explain as explain_settings
from di_mcp.config.report import other_hosts_files, schema_text, write_starter
from di_mcp.errors import UsageError

_ALWAYS_SHOWN = (".transport", ".timeout")


def config(
    target: Target,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each value's source, and the variable that overrides it.")
    ] = False,
    show_all: Annotated[
        bool, typer.Option("--all", help="Add the keys that have their default value.")
    ] = False,
    as_json: AsJSON = False,
) -> None:
    """Show the settings in force, with secrets masked."""
    settings = target.settings()
    values = [
        (".".join(map(str, path)), value, source, variable)
        for path, value, source, variable in explain_settings(settings)
    ]
    if as_json:
        document = settings.model_dump(mode="json", by_alias=True)
        if explain:
            document["sources"] = {
                path: {"source": source, "variable": variable} for path, _, source, variable in values
            }
        output.data(document)
        return
    shown = [
        [path, _as_text(value), source, variable or ""]
        for path, value, source, variable in values
        if show_all or source != "default" or (path.startswith("clients.") and path.endswith(_ALWAYS_SHOWN))
    ]
    if not explain:
        output.table(["Key", "Value"], [row[:2] for row in shown])
    elif output.out.is_terminal:  # In a table, the variables would be broken across lines.
        for path, value, source, variable in shown:
            output.out.print(output.safe(path, "cyan"), "=", output.safe(value))
            output.text(f"    from {source}" + (f"; override with {variable}" if variable else ""), "dim")
    else:
        output.table(["Key", "Value", "Source", "Override with"], shown)


def init(
    target: Target,
    imports: Annotated[
        bool | None,
        typer.Option(
            "--import/--no-import", help="Import the other hosts' files in this project. By default, ask."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a starter config: mcp.yaml, or the file that --config names."""
    if target.profile or target.container or len(target.config or ()) > 1:
        raise UsageError(
            "init writes one starter file.",
            fix="Name it with one --config, and leave out --profile and --container.",
        )
    chosen = _files_to_import(imports=imports)
    for file in write_starter((target.config or [Path("mcp.yaml")])[0], chosen, overwrite=force):
        output.text(f"Wrote {relpath(file)}")
    output.text("Next: di-mcp check")


def schema(target: Target, as_json: AsJSON = False) -> None:
    """Print the JSON Schema of config files, for editors. It is the same for every config."""
    output.text(schema_text())


def _files_to_import(*, imports: bool | None) -> list[Path]:
    found = other_hosts_files(Path.cwd())
    if imports is not None:
        return list(found) if imports else []
    if sys.stdin.isatty() and sys.stdout.isatty():  # Windows takes NUL for a terminal.
        return [
            file
            for file in found
            if typer.confirm(output.safe(f"Import {relpath(file)}?").plain, default=True)
        ]
    for file in found:
        output.text(
            f"Found {relpath(file)}. To use its servers, list it under `import:`, or add --import --force."
        )
    return []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)
