"""Off switches and tool filters that hosts keep outside the server's entry."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from di_mcp.config.formats import read_documents
from di_mcp.config.problems import InvalidError
from di_mcp.config.tree import Origin, Source, Table


def apply_gemini_policy(clients: Table, document: Table) -> None:
    for table, allowed, excluded in (
        (document.table("mcp"), "allowed", "excluded"),
        (document, "allowMCPServers", "excludeMCPServers"),
    ):
        if table.get(allowed) is not None:
            _disable(clients, clients.keys() - _names(table, allowed), table.origins[allowed])
        if table.get(excluded):
            _disable(clients, set(_names(table, excluded)), table.origins[excluded])
    for table, key in ((document, "excludeTools"), (document.table("tools"), "exclude")):
        for name in clients if table.get(key) else ():
            tools = [tool.removeprefix(f"{name}__") for tool in _names(table, key)]
            _exclude(clients.table(name), tools, table.origins[key])


def apply_claude_settings(clients: Table, folder: Path, source: Source, files: list[Path]) -> None:
    """Honour `disabledMcpjsonServers` and denied tools in the settings beside a project's .mcp.json."""
    for path in (folder / ".claude" / "settings.json", folder / ".claude" / "settings.local.json"):
        files.append(path)
        try:
            documents = read_documents(path, Source(str(path))) if path.is_file() else []
        except InvalidError as error:
            raise InvalidError(
                f"its off switches are in {path}:{error.line}: {error}", fix=error.fix
            ) from None
        for settings in documents:
            origin = Origin(source)  # these count as part of .mcp.json, so that our own keys refine them
            _disable(clients, set(_names(settings, "disabledMcpjsonServers")), origin)
            for rule in _names(settings.table("permissions"), "deny"):
                server, _, tool = rule.removeprefix("mcp__").partition("__")
                if rule.startswith("mcp__") and server in clients:
                    _exclude(clients.table(server), [tool or "*"], origin)


def apply_opencode_tools(clients: Table, document: Table) -> None:
    """Turn globs over `server_tool` names into each client's filter. Later rules win."""
    for rules in (document.table("tools"), document.table("permission")):
        for pattern, allowed in rules.items():
            for name in clients:
                globs, client = _tool_globs(pattern, name), clients.table(name)
                if globs and allowed in (False, "deny"):
                    _exclude(client, globs, rules.origins[pattern])
                elif globs and allowed in (True, "allow"):
                    _allow_again(client.table("tools"), globs, rules.origins[pattern])


def _tool_globs(pattern: str, server: str) -> list[str]:
    """Return what is left of `pattern` once it has matched the server's name."""
    cuts = (cut for cut in range(1, len(pattern) + 1) if fnmatchcase(f"{server}_", pattern[:cut]))
    # A star that ends the matched part may go on matching in the tool's name.
    globs = (pattern[cut - (pattern[cut - 1] == "*") :] for cut in cuts)
    return list(dict.fromkeys(filter(None, globs)))


def _allow_again(tools: Table, globs: list[str], origin: Origin) -> None:
    excluded = tools.get("exclude", [])
    if "*" in excluded or "include" in tools:
        tools.put("include", [*tools.get("include", ()), *globs], origin)
    if excluded:
        tools["exclude"] = [
            old for old in excluded if old != "*" and not any(fnmatchcase(old, new) for new in globs)
        ]


def _names(table: Table, key: str) -> list[str]:
    value: Any = table.get(key) or []
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def _disable(clients: Table, names: set[str], origin: Origin) -> None:
    for name in names & clients.keys():
        clients.table(name).put("enabled", False, origin)


def _exclude(client: Table, globs: list[str], origin: Origin) -> None:
    tools = client.open("tools", origin)
    tools.put("exclude", [*_names(tools, "exclude"), *globs], origin)
