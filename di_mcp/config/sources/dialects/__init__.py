"""Reads other hosts' files as if they were ours. docs/dialects.md has the table."""

import os
from pathlib import Path

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import agents, editors, hosts, roots
from di_mcp.config.sources.dialects.claude import apply_claude
from di_mcp.config.sources.dialects.gemini import apply_gemini
from di_mcp.config.sources.dialects.host_file import HostFile, tables_in, warn
from di_mcp.config.sources.dialects.opencode import apply_opencode
from di_mcp.config.sources.dialects.rules import RuleApplier
from di_mcp.config.sources.dialects.servers import translate_server
from di_mcp.config.sources.dialects.spring import translate_spring
from di_mcp.config.sources.dialects.top_level import apply_top_level
from di_mcp.config.sources.variables import Variables
from di_mcp.config.tree import Source, Table

NO_SERVERS = "declares no servers."
_OUR_KEYS = ("defaults", "toolsets", "import", "lock", "tool_filter", "caller_filter", "interceptors")
_RULES_BY_HOST = {
    "OpenCode": apply_opencode,
    "Zed": editors.apply_zed,
    "VS Code": editors.apply_vs_code,
    "Cursor": editors.apply_cursor,
    "Goose": agents.apply_goose,
}


def translate(
    documents: list[Table], path: Path, source: Source, current: Path, variables: Variables, files: list[Path]
) -> Table | None:
    """Return another host's file in our keys, or None if it is no other host's.

    `source` takes on the host's variables and workspace, and `files` the other files that were consulted.
    """
    host = hosts.recognize(documents, path)
    if host is None:
        return None
    workspace = hosts.workspace_of(path, current)
    source.syntax, source.folder, source.skips_unset = host.syntax, workspace, host.skips_unset
    source.constants = _constants(documents[0], workspace, path)
    file = HostFile(host, path, documents, source, variables)
    settings = translate_spring(file) if host is hosts.SPRING else _translate_servers(file, current)
    settings.put("clients", file.clients, file.origin)
    files += file.consulted
    if not file.clients and "import" not in settings:
        warn(file.origin, NO_SERVERS)
    return settings


def _translate_servers(file: HostFile, current: Path) -> Table:
    document, host = file.document, file.host
    _add_servers(file, roots.find_servers(file))
    roots.warn_of_other_roots(file)
    if file.path.name == ".claude.json":
        _add_servers(file, document.table("projects", current.as_posix(), "mcpServers"))
    applier = RuleApplier(file)
    if host.root in ((), ("mcpServers",)):  # several hosts share this root, and their keys do not clash
        apply_claude(file, applier, current)
        apply_gemini(file, applier)
        agents.apply_librechat(file, applier)
    if apply := _RULES_BY_HOST.get(host.name):
        apply(file, applier)
    if host.root:  # in a bare map, every key is a server
        apply_top_level(file, applier)
        for key in filter(document.__contains__, _OUR_KEYS):
            warn(document.origins[key], f"{key} is ignored here. Put it in a file that imports this one.")
    return Table()


def _constants(document: Table, workspace: Path, path: Path) -> dict[str, str]:
    constants = {
        **dict.fromkeys(("workspaceFolder", "workspaceRoot"), str(workspace)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
    }
    plugin = workspace if path.parent.name == ".claude-plugin" else path.parent
    for name, folder in (
        ("CLAUDE_PROJECT_DIR", workspace),
        ("CLAUDE_PLUGIN_ROOT", plugin),
        ("extensionPath", path.parent),
    ):
        constants[name] = os.environ.get(name, str(folder))
    mcp = document.table("mcp") or document.table("settings", "mcp")
    for entry in tables_in(document.get("inputs") or mcp.get("inputs")):
        if entry.get("default") is not None:
            constants[f"input:{entry.get('id')}"] = str(entry["default"])
        if entry.get("password"):
            constants[f"password:{entry.get('id')}"] = ""
    return constants


def _add_servers(file: HostFile, servers: Table) -> None:
    for name, entry in servers.items():
        origin = servers.origins[name]
        if not isinstance(entry, Table):
            raise InvalidError(f"the server {name!r} must be a mapping of keys to values.", line=origin.line)
        client = translate_server(name, entry, file)
        if client.keys() & {"command", "url"} or not ("settings" in entry or client.get("enabled") is False):
            file.clients.put(name, client, origin)
        elif client.get("enabled") is not False:
            warn(origin, f"skipped {name!r}, which only an extension of {file.host.name} can start.")
