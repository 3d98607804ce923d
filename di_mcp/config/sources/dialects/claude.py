"""Claude Code's off switches and deny rules, most of which are in its settings files."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from di_mcp.config.sources.dialects.host_file import HostFile, as_list, warn
from di_mcp.config.sources.dialects.rules import Rule, RuleApplier
from di_mcp.config.tree import Table

_SETTINGS = ("settings.json", "settings.local.json")


def apply_claude(file: HostFile, applier: RuleApplier, current: Path) -> None:
    project = file.document.table("projects", current.as_posix())
    applier.disable_listed(project, "disabledMcpServers")
    documents = [file.document]
    for folder in _settings_folders(file.path, current):
        for path in map(folder.joinpath, _SETTINGS):
            if path != file.path:
                documents += file.read_other(path)
    for settings in documents:
        if file.path.name != ".claude.json":
            applier.disable_listed(settings, "disabledMcpjsonServers")
        for effect in ("ask", "deny"):
            rules = applier.rules_in(settings.table("permissions"), effect, effect)
            applier.filter_tools(
                [each for rule in rules for each in _for_tools(rule, file.clients)], "mcp__{}__"
            )
    _apply_server_lists(file, applier, documents)


def _settings_folders(path: Path, current: Path) -> list[Path]:
    if path.name == ".claude.json":
        return list(dict.fromkeys([path.with_name(".claude"), current / ".claude"]))
    if path.parent.name == ".claude":
        return [path.parent]
    return [path.with_name(".claude")] if path.name == ".mcp.json" else []


def _for_tools(rule: Rule, clients: Table) -> list[Rule]:
    name, _, arguments = rule.pattern.partition("(")
    if not (name.startswith("mcp__") or "*" in name):
        return []
    effect = "sometimes" if rule.effect == "deny" and arguments.strip("*)") else rule.effect
    # A rule that ends with the server's name stands for all its tools.
    names_a_server = (
        name.startswith("mcp__")
        and not name.endswith("*")
        and (name.count("__") == 1 or name.removeprefix("mcp__") in clients)
    )
    return [Rule(f"{name}__*" if names_a_server else name, effect, rule.origin)]


def _apply_server_lists(file: HostFile, applier: RuleApplier, documents: list[Table]) -> None:
    for key, is_denied in (("deniedMcpServers", True), ("allowedMcpServers", False)):
        given = [settings for settings in documents if settings.get(key) is not None]
        entries = [entry for settings in given for entry in as_list(settings[key])]
        applier.count_comparisons(entries)
        kinds = set(map(_kind, entries))
        if given:
            for name in file.clients:
                identifiers = _identifiers(file, name)
                if not is_denied and kinds & identifiers.keys() - {"serverName"}:
                    del identifiers["serverName"]  # once commands or URLs are listed, a name admits none
                if any(_matches(entry, identifiers) for entry in entries) == is_denied:
                    applier.disable([name], given[-1].origins[key])
        if None in kinds:
            warn(given[-1].origins[key], f"an entry of {key} has no serverName, serverUrl or serverCommand.")


def _identifiers(file: HostFile, name: str) -> dict[str, list[str]]:
    """Return what a list of servers can know this one by: its name, and its URL or command."""
    client = file.clients.table(name)
    kind, keys = ("serverUrl", ["url"]) if "url" in client else ("serverCommand", ["command", "args"])
    words = [file.try_expand(word) for key in keys for word in as_list(client.get(key))]
    return {"serverName": [name], kind: words}


def _kind(entry: Any) -> str | None:
    if not isinstance(entry, Table):
        return "serverName"
    return next((key for key in ("serverName", "serverUrl", "serverCommand") if key in entry), None)


def _matches(entry: Any, identifiers: dict[str, list[str]]) -> bool:
    kind = _kind(entry)
    if kind is None or kind not in identifiers:
        return False
    wanted = [str(word) for word in as_list(entry[kind] if isinstance(entry, Table) else entry)]
    if kind != "serverUrl":
        return wanted == identifiers[kind]
    # A pattern with no path stands for every path.
    patterns = [each if "/" in each.rpartition("//")[2] else f"{each}/*" for each in map(str.lower, wanted)]
    url = "".join(identifiers[kind]).lower()
    return any(fnmatchcase(url, pattern) or fnmatchcase(f"{url}/", pattern) for pattern in patterns)
