"""Finds the servers in another host's file, under the keys that are its root."""

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import agents, hosts
from di_mcp.config.sources.dialects.host_file import HostFile, tables_in, warn
from di_mcp.config.tree import Table

_BUILT_INTO_GOOSE = ("builtin", "platform", "frontend", "inline_python")
# These tell a table of servers from other settings under a word such as `mcp` or `extensions`.
_SIGNS_OF_A_SERVER = {"command", "cmd", "url", "uri", "serverUrl", "httpUrl", "target", "transport"}


def find_servers(file: HostFile) -> Table:
    """Return each server's entry, by its name."""
    document, host = file.document, file.host
    parent = document.table(*host.root[:-1])
    found = parent.get(host.root[-1]) if host.root else document
    if host is hosts.CONTINUE and all(isinstance(entry, Table) and entry for entry in found or ()):
        return _by_name(tables_in(found))
    if not isinstance(found, Table | None):
        raise InvalidError(
            f"{host.root[-1]} must map names to servers.", line=parent.origins[host.root[-1]].line
        )
    servers = found or Table()
    if host is hosts.AGENTS:
        return agents.with_secrets(file, servers)
    if host is hosts.GOOSE:
        return servers.without(
            name for name in servers if servers.table(name).get("type") in _BUILT_INTO_GOOSE
        )
    if host is hosts.OPENCODE and not servers.table("timeout").keys() & {"command", "url"}:
        return servers.without(["timeout"])
    if host is hosts.OPENCODE_2:  # a file may still hold servers in the first format
        for name in parent:
            if name not in servers and isinstance(parent.table(name).get("type"), str):
                servers.put(name, parent[name], parent.origins[name])
    return servers


def warn_of_other_roots(file: HostFile) -> None:
    """Name each place with servers that are not read, as in a file that was pasted together from two."""
    own = file.host.root
    for root in hosts.ROOTS:
        is_read = root[: len(own)] == own or own[: len(root)] == root  # `mcp` holds `mcp.servers`
        if not is_read and hosts.keys_of(file.document.table(*root)) & _SIGNS_OF_A_SERVER:
            warn(
                file.document.table(*root[:-1]).origins[root[-1]],
                f"{'.'.join(root)} is ignored, since this file is read from {'.'.join(own)}. "
                "Move its servers there, or to a file of their own.",
            )


def _by_name(entries: list[Table]) -> Table:
    servers = Table()
    for entry in entries:
        if "name" in entry:
            servers.add(str(entry["name"]), entry, entry.origins["name"])
        else:
            warn(next(iter(entry.origins.values())), "skipped a server that has no name.")
    return servers
