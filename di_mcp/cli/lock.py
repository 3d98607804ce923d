"""`lock`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.cli.options import (
    AsJSON,
    ContextPairs,
    Target,
    report_failures,
    survey_of,
)
from di_mcp.config import ClientSettings
from di_mcp.container import MCPContainer
from di_mcp.errors import ConfigError, MCPError, NewerLockError
from di_mcp.globs import matcher
from di_mcp.redaction import redact_data
from di_mcp.tools.exposure import check_unique
from di_mcp.tools.lock.diff import Change, compare
from di_mcp.tools.lock.file import LockFile, entry_for, read_lock, write_lock
from di_mcp.tools.lock.guard import HOW_TO_EXEMPT

# Every caller's tools are pinned, whatever the file says now.
FOR_PINNING: dict[str, Any] = {"lock": {"mode": "off"}, "caller_filter": None}


def lock(
    target: Target,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if the servers differ from the file.")
    ] = False,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """Pin the exposed tools in mcp.lock."""
    with target.open(context, **FOR_PINNING) as container:
        clients, path = container.settings().clients, container.settings().lock.path
        old = _old_lock(path, check=check)
        new = live_lock(container)
        changes = []
        if old is not None:
            _keep_disabled_clients(old, new, clients)
            changes = [change for change in compare(old.pins, new.pins) if not _is_unpinned(change, clients)]
        if not check:
            write_lock(path, new)
        if as_json:
            output.data({"path": str(path), "changes": [change._asdict() for change in changes]})
        else:
            _print_changes(changes)
            output.text(
                _verdict(changes, path.name)
                if check
                else f"Pinned {sum(map(len, new.pins.values()))} tools in {path}"
            )
    if check and changes:
        output.note(HOW_TO_EXEMPT)
        raise typer.Exit(1)


def live_lock(container: MCPContainer) -> LockFile:
    """Return the pins of the tools that the servers expose now. Every server must answer."""
    results = [
        each
        for each in survey_of(container)
        if not (each.is_local or each.is_tenants_own or each.is_disabled)
    ]
    if report_failures(results):
        raise MCPError("Not every server could be listed, so nothing was written.")
    check_unique(tool for result in results for tool in result.exposed.tools)
    lock = LockFile({}, {})
    for result in results:
        settings = container.settings().clients[result.name]
        own = list(settings.__secrets__())
        tools = [tool for tool in result.exposed.tools if not tool.is_added]
        lock.pins[result.name] = {
            tool.original.name: entry_for(tool.original, tool.name, own) for tool in tools
        }
        text = tools[0].info.instructions if settings.lazy and tools else None
        if text and redact_data(text, own) == text:  # Instructions that hold a secret stay out of the file.
            lock.instructions[result.name] = text
    return lock


def _old_lock(path: Path, *, check: bool) -> LockFile | None:
    """Return None if the file is missing or damaged, and is to be written anew."""
    try:
        return read_lock(path)
    except NewerLockError:
        raise
    except ConfigError as error:
        if check:
            output.error(error)
            raise typer.Exit(1) from None
        return None


def _keep_disabled_clients(old: LockFile, new: LockFile, clients: Mapping[str, ClientSettings]) -> None:
    """A client that is switched off here may be on in production, so it keeps its pins."""
    for name, tools in old.pins.items():
        if name in clients and not clients[name].enabled:
            new.pins[name] = tools
            if name in old.instructions:
                new.instructions[name] = old.instructions[name]


def _is_unpinned(change: Change, clients: Mapping[str, ClientSettings]) -> bool:
    return change.client in clients and matcher(clients[change.client].tools.unpinned)(change.tool)


def _print_changes(changes: list[Change]) -> None:
    for change in sorted(changes, key=lambda change: not change.breaking):
        label, style = ("BREAKING", "red") if change.breaking else ("changed ", "yellow")
        output.text(f"{label} {change.client}/{change.tool}: {change.what}", style)


def _verdict(changes: list[Change], name: str) -> str:
    if not changes:
        return f"The servers match {name}."
    breaking = sum(change.breaking for change in changes)
    counts = (
        f"{breaking} breaking, {len(changes) - breaking} other"
        if breaking
        else f"{len(changes)}, all compatible"
    )
    return f"Differences from {name}: {counts}. Accept them with `di-mcp lock`."
