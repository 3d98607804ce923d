"""`lock`, `generate`, `invalidate` and `serve`."""

import asyncio
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.cli.options import AsJSON, ContextPairs, OnlyClient, Target, Toolset, parse_pairs
from di_mcp.cli.tools import report_failures, survey_of
from di_mcp.codegen import is_current, refuse_foreign_file, render_module, write_module
from di_mcp.config import ClientSettings, ToolSettings
from di_mcp.config.sources.environment import Environment, LoadRequest
from di_mcp.container import MCPContainer
from di_mcp.container.handles import Registry
from di_mcp.errors import ConfigError, MCPError, NewerLockError, UsageError
from di_mcp.extras import needs_extra
from di_mcp.globs import matcher
from di_mcp.redaction import redact_data
from di_mcp.tools.exposure import check_unique
from di_mcp.tools.lock.diff import Change, compare
from di_mcp.tools.lock.file import HOW_TO_EXEMPT, Entry, LockFile, as_tool, entry_for, read_lock, write_lock
from di_mcp.tools.overrides import Overrides, offered

# Every caller's tools are pinned, whatever the file says now.
FOR_PINNING: dict[str, Any] = {"lock": {"mode": "off"}, "caller_filter": None}
_TOKEN_VARIABLE = "DI_MCP_SERVE_TOKEN"


def lock(
    container: MCPContainer,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if the servers differ from the file.")
    ] = False,
    as_json: AsJSON = False,
) -> None:
    """Pin the exposed tools in mcp.lock."""
    clients, path = container.settings().clients, container.settings().lock.path
    old = _old_lock(path, check=check)
    new = _live_lock(container)
    changes = []
    if old is not None:
        _keep_disabled_clients(old, new, clients)
        changes = [change for change in compare(old.pins, new.pins) if not _is_unpinned(change, clients)]
    if not check:
        write_lock(path, new)
    if as_json:
        output.data({"path": str(path), "changes": [change._asdict() for change in changes]})
    else:
        for change in sorted(changes, key=lambda change: not change.breaking):
            label, style = ("BREAKING", "red") if change.breaking else ("changed ", "yellow")
            output.text(f"{label} {change.client}/{change.tool}: {change.what}", style)
        pinned = f"Pinned {sum(map(len, new.pins.values()))} tools in {path}"
        output.text(_verdict(changes, path.name) if check else pinned)
    if check and changes:
        output.note(HOW_TO_EXEMPT)
        raise typer.Exit(1)


def generate(
    container: MCPContainer,
    path: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The Python file to write.")],
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if the file is stale or missing.")
    ] = False,
) -> None:
    """Write typed classes for the tools in mcp.lock, or else for those of the live servers."""
    if not check:
        refuse_foreign_file(path)  # Before any server is started.
    lock = container.settings().lock.path
    if lock.exists():
        pins, origin = read_lock(lock).pins, lock.name
    else:
        pins, origin = _live_lock(container).pins, "the servers"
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


def invalidate(target: Target, client: OnlyClient = None) -> None:
    """Drop the tool cache of every worker, through Redis."""
    settings = target.settings()
    if not settings.redis_url:
        raise ConfigError("There is no way to reach the workers.", fix="Set `redis_url`, for them and here.")
    # It explains an unknown name.
    declared = Registry("client", lambda: settings.clients, lambda name, _: name)
    names = None if client is None else [declared[client]]
    from di_mcp.container.bus import TOOLS_CHANGED, Bus

    bus = Bus(settings.redis_url.get_secret_value())
    heard = asyncio.run(bus.publish(TOOLS_CHANGED, {"clients": names}))
    output.text(f"Told {heard} {'process' if heard == 1 else 'processes'}.")


def serve(
    target: Target,
    toolset: Toolset = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve HTTP on this loopback port, not stdio."),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Demand no token, so that any program can use the port.")
    ] = False,
    context: ContextPairs = None,
) -> None:
    """Offer all the tools as one MCP server."""
    with needs_extra("serve", "Serving"):
        from di_mcp.cli.serve.endpoints import Loopback, Stdio
        from di_mcp.cli.serve.process import ServeProcess

    output.show_whole_log()
    if no_auth and port is None:
        raise UsageError("--no-auth has no effect without --port.", fix="Add --port, or leave it out.")
    given = None if port is None or no_auth else _given_token(target)
    token = None if no_auth else given or secrets.token_urlsafe(32)
    endpoint = Stdio() if port is None else Loopback(port, token)  # First: the config's modules may print.
    values = parse_pairs(context or [], "--context")
    process = ServeProcess(target, toolset, values, endpoint)
    if isinstance(endpoint, Loopback):
        # A token that the owner chose is known to them, and must not end up in a log.
        output.note(f"Serving at {endpoint.url}" + (f"?token={token}" if token and not given else ""))
        if given:
            output.note(
                f"A host must send {_TOKEN_VARIABLE} as a bearer token, or as ?token= in the address."
            )
    asyncio.run(process.run())


def _live_lock(container: MCPContainer) -> LockFile:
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


def _verdict(changes: list[Change], name: str) -> str:
    if not changes:
        return f"The servers match {name}."
    breaking = sum(change.breaking for change in changes)
    others = len(changes) - breaking
    counts = f"{breaking} breaking, {others} other" if breaking else f"{others}, all compatible"
    return f"Differences from {name}: {counts}. Accept them with `di-mcp lock`."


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


def _given_token(target: Target) -> str | None:
    """Like every variable of di-mcp's, it may be in a .env file."""
    request = LoadRequest(tuple(target.config or ()), target.profile, "DI_MCP_", {}, Path.cwd(), None)
    return Environment(request).control("SERVE_TOKEN") or None
