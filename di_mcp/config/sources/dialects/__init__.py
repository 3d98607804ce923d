"""Reads other hosts' files as if they were ours. docs/dialects.md has the table."""

import os
from pathlib import Path

from di_mcp.config.key_shapes import SCALAR
from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import known_hosts
from di_mcp.config.sources.dialects.host_file import HostFile, tables_in, warn
from di_mcp.config.sources.dialects.host_rules import apply_rules
from di_mcp.config.sources.dialects.servers import ServerEntry
from di_mcp.config.sources.dialects.spring import translate_spring
from di_mcp.config.sources.environment import Environment
from di_mcp.config.tree import Source, Table, merge

_NO_SERVERS = "declares no servers."
_OUR_KEYS = ("defaults", "toolsets", "import", "lock", "tool_filter", "caller_filter", "interceptors")
_BUILT_INTO_GOOSE = ("builtin", "platform", "frontend", "inline_python")
_SECRETS_FILES = {
    "mcp_agent.config.yaml": "mcp_agent.secrets.yaml",
    "mcp-agent.config.yaml": "mcp-agent.secrets.yaml",
    "fastagent.config.yaml": "fastagent.secrets.yaml",
    "fast-agent.yaml": "fast-agent.secrets.yaml",
}


def translate(documents: list[Table], path: Path, source: Source, environment: Environment) -> Table | None:
    """Return another host's file in our keys, or None if it is no other host's.

    `source` takes on the host's variables and workspace.
    """
    if known_hosts.is_registry_entry(documents[0]):
        raise InvalidError(
            "is a registry's entry, which says how to get a server and declares none.",
            fix="Under `clients`, give a `url` from its remotes, or a `command` that runs its package.",
        )
    host = known_hosts.recognize(documents, path)
    if host is None:
        return None
    workspace = known_hosts.workspace_of(path, environment.folder)
    source.syntax, source.folder, source.skips_unset = host.syntax, workspace, host.skips_unset
    source.constants = _constants(documents[0], workspace, path)
    file = HostFile(host, path, documents, source, environment)
    settings = translate_spring(file) if host is known_hosts.SPRING else _translate_servers(file)
    settings.put("clients", file.clients, file.origin)
    if not file.clients and "import" not in settings:
        warn(file.origin, _NO_SERVERS)
    return settings


def _translate_servers(file: HostFile) -> Table:
    document = file.document
    _add_servers(file, servers := _find_servers(file))
    _warn_of_stray_servers(file, servers)
    if file.path.name == ".claude.json":
        _add_servers(file, document.table("projects", file.current.as_posix(), "mcpServers"))
    apply_rules(file)
    if file.host.root:  # in a bare map, every key is a server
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
    folders = {"CLAUDE_PROJECT_DIR": workspace, "CLAUDE_PLUGIN_ROOT": plugin, "extensionPath": path.parent}
    constants |= {name: os.environ.get(name, str(folder)) for name, folder in folders.items()}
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
        client = ServerEntry(name, entry, file).translate()
        if client.keys() & {"command", "url"} or not ("settings" in entry or client.get("enabled") is False):
            file.clients.put(name, client, origin)
        elif client.get("enabled") is not False:
            warn(origin, f"skipped {name!r}, which only an extension of {file.host.name} can start.")


def _find_servers(file: HostFile) -> Table:
    """Return each server's entry, by its name."""
    document, host = file.document, file.host
    parent = document.table(*host.root[:-1])
    found = parent.get(host.root[-1]) if host.root else document
    if host is known_hosts.CONTINUE and all(isinstance(entry, Table) and entry for entry in found or ()):
        return _by_name(tables_in(found))
    if not isinstance(found, Table | None):
        raise InvalidError(
            f"{host.root[-1]} must map names to servers.", line=parent.origins[host.root[-1]].line
        )
    servers = found or Table()
    if host is known_hosts.AGENTS:
        return _with_secrets(file, servers)
    if host is known_hosts.GOOSE:
        return servers.without(
            name for name in servers if servers.table(name).get("type") in _BUILT_INTO_GOOSE
        )
    if host is known_hosts.OPENCODE and not servers.table("timeout").keys() & {"command", "url"}:
        return servers.without(["timeout"])
    if host is known_hosts.OPENCODE_2:  # a file may still hold servers in the first format
        for name in parent:
            if name not in servers and isinstance(parent.table(name).get("type"), str):
                servers.put(name, parent[name], parent.origins[name])
    return servers


def _with_secrets(file: HostFile, servers: Table) -> Table:
    """Return the servers of mcp-agent or fast-agent, under the keys that its secrets file gives them."""
    if "targets" in (mcp := file.document.table("mcp")):
        warn(mcp.origins["targets"], "mcp.targets is not read. Give each a name under mcp.servers.")
    merged = Table()
    merge(merged, servers, SCALAR)  # a copy, since aliases share their tables
    if name := _SECRETS_FILES.get(file.path.name):
        for document in file.read_other(file.path.with_name(name)):
            secrets = document.table("mcp", "servers")
            for server in secrets.keys() & merged.keys():
                merge(merged.table(server), secrets.table(server), SCALAR)
    return merged


def _warn_of_stray_servers(file: HostFile, servers: Table) -> None:
    """Name the servers that are not read, as after a brace that closes too early."""
    document, root = file.document, file.host.root
    # Claude Code keeps other projects' servers under `projects`.
    at_root = document.table(*root[:-1]).get(root[-1]) if root else None
    read = {id(each) for each in (at_root, document.get("projects"), *servers.values())}
    for key, origin in known_hosts.stray_servers(document, read) if root else ():
        cause = f"{key} is ignored, since this file is read from {'.'.join(root)}."
        warn(origin, f"{cause} Move its servers there, or to a file of their own.")


def refuse_unknown(document: Table, path: Path) -> None:
    """Say what a file is, if it has none of our keys and no servers that can be read."""
    for key, origin in known_hosts.stray_servers(document, ()):
        if "mcp" in key.lower():
            cause = f"has servers under {key}, where di-mcp does not look for them."
            raise InvalidError(cause, fix="Put them under `mcpServers`, at the top.", line=origin.line)
    if known_hosts.is_hosts_settings(document, path):
        raise InvalidError(_NO_SERVERS, fix="Name the file that does, or list them under `clients`.")


def _by_name(entries: list[Table]) -> Table:
    servers = Table()
    for entry in entries:
        if "name" in entry:
            servers.add(str(entry["name"]), entry, entry.origins["name"])
        else:
            warn(next(iter(entry.origins.values())), "skipped a server that has no name.")
    return servers
