"""`generate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from di_mcp.cli import output
from di_mcp.cli.lock import FOR_PINNING, live_lock
from di_mcp.cli.options import ContextPairs, Target
from di_mcp.codegen import is_current, refuse_foreign_file, render_module, write_module
from di_mcp.config import ClientSettings, ToolSettings
from di_mcp.errors import ConfigError, MCPError
from di_mcp.globs import matcher
from di_mcp.tools.lock.file import Entry, as_tool, entry_for, read_lock
from di_mcp.tools.overrides import Overrides, offered


def generate(
    target: Target,
    path: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The Python file to write.")],
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if the file is stale or missing.")
    ] = False,
    context: ContextPairs = None,
) -> None:
    """Write typed classes for the tools in mcp.lock, or else for those of the live servers."""
    if not check:
        refuse_foreign_file(path)  # Before any server is started.
    with target.open(context, **FOR_PINNING) as container:
        lock = container.settings().lock.path
        if lock.exists():
            pins, origin = read_lock(lock).pins, lock.name
        else:
            pins, origin = live_lock(container).pins, "the servers"
        clients = container.settings().clients
        pins = {client: _as_offered(entries, clients.get(client)) for client, entries in pins.items()}
    if not pins:
        raise ConfigError(
            "There is no client to write a class for.",
            fix="Declare or enable one in the config. If there is a lock file, run `di-mcp lock` then.",
        )
    source = render_module(pins)
    if not check:
        write_module(path, source)
        count = sum(map(len, pins.values()))
        output.text(f"Wrote {path} from {origin}: {count} {'tool' if count == 1 else 'tools'}.")
    elif is_current(path, source):
        output.text(f"{path} matches {origin}.")
    else:
        raise MCPError(
            f"{path} does not match {origin}." if path.exists() else f"{path} does not exist.",
            fix="Run this command without --check.",
        )


def _as_offered(entries: Mapping[str, Entry], client: ClientSettings | None) -> dict[str, Entry]:
    """Return a client's pinned tools with its overrides and its approvals applied."""
    own = client.tools if client else ToolSettings()
    tools = [as_tool(name, entry) for name, entry in entries.items()]
    overrides, result = Overrides(own.overrides, tools, is_complete=False), {}
    for tool in tools:
        entry, override = entries[tool.name], overrides.of(tool)
        entry = entry_for(offered(tool, override), entry["name"]) if override else entry
        result[tool.name] = entry | {"needs_approval": matcher(own.approval)(tool.name)}
    return result
