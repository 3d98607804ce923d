"""The off switches and the rules that each host keeps outside its servers' entries."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import tool_lists
from di_mcp.config.sources.dialects.host_file import HostFile, Rule, as_list, tables_in, warn
from di_mcp.config.sources.dialects.known_hosts import GEMINI_SYNTAX, GEMINI_WINDOWS_SYNTAX
from di_mcp.config.sources.dialects.servers import CATALOG_NOT_APPLIED, with_unit
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.text import is_off, is_on
from di_mcp.config.tree import Table

_SERVERS = r"(mcp_?)?servers|mcps"
_DENIED_SERVERS = re.compile(rf"(disabled|excluded?|blocked)_?({_SERVERS})", re.IGNORECASE)
_ALLOWED = re.compile(rf"(enabled|allowed|included?)_?({_SERVERS})|(core)?tools", re.IGNORECASE)
_READ_ELSEWHERE = ("allowedMcpServers", "tool_filter")
_EFFECTS = {"allow": "allow", "ask": "ask", "ask_user": "ask", "confirm": "ask"}
_CLAUDE_SETTINGS = ("settings.json", "settings.local.json")
_OPENCODE_PREFIX = "{}_"
_OPENCODE_TIMEOUTS = {
    "timeout": ("mcp.timeout.execution", "mcp.timeout.request", "experimental.mcp_timeout"),
    "startup_timeout": ("mcp.timeout.startup",),
}
_ZED_PREFIX = "mcp:{}:"


def apply_rules(file: HostFile) -> None:
    """Disable the file's clients, hide their tools or make those need approval, as its host would."""
    if file.host.root in ((), ("mcpServers",)):  # several hosts share this root, and their keys do not clash
        _apply_claude(file)
        _apply_gemini(file)
        _apply_librechat(file)
    if apply := _RULES_BY_HOST.get(file.host.name):
        apply(file)
    if file.host.root:  # in a bare map, every key is a server
        _apply_top_level_lists(file)


def _apply_claude(file: HostFile) -> None:
    project = file.document.table("projects", file.current.as_posix())
    file.disable_listed(project, "disabledMcpServers")
    documents = [file.document]
    for folder in _claude_folders(file.path, file.current):
        for path in map(folder.joinpath, _CLAUDE_SETTINGS):
            if path != file.path:
                documents += file.read_other(path)
    for settings in documents:
        if file.path.name != ".claude.json":
            file.disable_listed(settings, "disabledMcpjsonServers")
        for effect in ("ask", "deny"):
            rules = file.rules_in(settings.table("permissions"), effect, effect)
            for_tools = [each for rule in rules for each in _claude_tool_rules(rule, file.clients)]
            file.filter_tools(for_tools, "mcp__{}__")
    _apply_claude_server_lists(file, documents)


def _claude_folders(path: Path, current: Path) -> list[Path]:
    if path.name == ".claude.json":
        return list(dict.fromkeys([path.with_name(".claude"), current / ".claude"]))
    if path.parent.name == ".claude":
        return [path.parent]
    return [path.with_name(".claude")] if path.name == ".mcp.json" else []


def _claude_tool_rules(rule: Rule, clients: Table) -> list[Rule]:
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


def _apply_claude_server_lists(file: HostFile, documents: list[Table]) -> None:
    for key, is_denied in (("deniedMcpServers", True), ("allowedMcpServers", False)):
        given = [settings for settings in documents if settings.get(key) is not None]
        entries = [entry for settings in given for entry in as_list(settings[key])]
        file.count_comparisons(entries)
        kinds = set(map(_kind, entries))
        if given:
            for name in file.clients:
                identifiers = _identifiers(file, name)
                if not is_denied and kinds & identifiers.keys() - {"serverName"}:
                    del identifiers["serverName"]  # once commands or URLs are listed, a name admits none
                if any(_matches(entry, identifiers) for entry in entries) == is_denied:
                    file.disable([name], given[-1].origins[key])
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


def _apply_gemini(file: HostFile) -> None:
    _switch_gemini_servers(file)
    tools = file.document.table("tools")
    file.apply_tool_list(tools, "exclude", "exclude")
    file.apply_tool_list(tools, "confirmationRequired", "approval")
    if tools.get("core") is not None:
        warn(tools.origins["core"], "tools.core is not applied. Set `tools.include` in your own file.")
    file.filter_tools(_gemini_policy_rules(file), "mcp_{}_")
    if sys.platform == "win32" and file.host.syntax is GEMINI_SYNTAX:
        for env in (file.clients.table(name, "env") for name in file.clients):
            env.origins = {key: at._replace(syntax=GEMINI_WINDOWS_SYNTAX) for key, at in env.origins.items()}


def _switch_gemini_servers(file: HostFile) -> None:
    document = file.document
    for table, allowed, excluded in (
        (document.table("mcp"), "allowed", "excluded"),
        (document, "allowMCPServers", "excludeMCPServers"),
    ):
        if table.get(allowed) is not None:
            others = Rule("*", "deny", table.origins[allowed])
            file.switch_servers([others, *file.rules_in(table, allowed, "allow")])
        file.disable_listed(table, excluded)
    if is_off((admin := document.table("admin", "mcp")).get("enabled")):
        file.disable(file.clients, admin.origins["enabled"])
    if file.path.parent.name == ".gemini":
        for states in file.read_other(file.path.with_name("mcp-server-enablement.json")):
            off = [name for name in states if is_off(states.table(name).get("enabled"))]
            file.switch_servers([Rule(name, "deny", states.origins[name]) for name in off])


def _gemini_policy_rules(file: HostFile) -> list[Rule]:
    """Return the rules of the policy files. The administrator's come last, and so do high priorities."""
    own = [file.path.with_name("policies")] if file.path.parent.name == ".gemini" else []
    rules: list[Rule] = []
    for key, places in (("policyPaths", own), ("adminPolicyPaths", [])):
        folder, names = file.origin.source.folder, as_list(file.document.get(key))
        places += [absolute(file.expand(name), folder) for name in names]
        policies = [each for place in places for each in _policies_in(file, place)]
        entries = [each for policy in policies for each in tables_in(policy.get("rule"))]
        rules += [
            rule for entry in sorted(filter(None, entries), key=_strength) for rule in _gemini_rules_of(entry)
        ]
    return rules


def _policies_in(file: HostFile, place: Path) -> list[Table]:
    # Unlike Path.is_dir, isdir never raises. Reading the place then says what is wrong with it.
    paths = sorted(place.glob("*.toml")) if os.path.isdir(place) else [place]  # noqa: PTH112
    return [policy for path in paths for policy in file.read_other(path)]


def _strength(entry: Table) -> tuple[int, bool]:
    priority = entry.get("priority")
    return priority if isinstance(priority, int) else 0, _effect_of(entry.get("decision")) == "deny"


def _gemini_rules_of(entry: Table) -> Iterator[Rule]:
    effect, server = _effect_of(entry.get("decision")), entry.get("mcpName")
    if entry.keys() & {"commandPrefix", "commandRegex"}:  # these are about its own shell tool
        return
    is_elsewhere = "subagent" in entry or "default" not in as_list(entry.get("modes") or "default")
    if is_elsewhere or entry.keys() & {"argsPattern", "toolAnnotations", "interactive"}:
        if effect == "allow":
            return
        if is_elsewhere or (effect == "deny" and entry.get("interactive") is True):
            effect = "elsewhere"
        elif effect == "deny":
            effect = "sometimes"
    for tool in as_list(entry.get("toolName", "*")):
        yield Rule(str(tool), effect, next(iter(entry.origins.values())), str(server) if server else None)


def _apply_opencode(file: HostFile) -> None:
    document = file.document
    file.filter_tools(list(_opencode_permissions(file, document)), _OPENCODE_PREFIX)
    for key in ("agent", "agents", "mode"):
        for name in (agents := document.table(key)):
            is_default = name == document.get("default_agent", "build")
            rules = _of_agent(_opencode_permissions(file, agents.table(name)), is_default=is_default)
            file.filter_tools(rules, _OPENCODE_PREFIX)
    _apply_opencode_policies(file)
    if "catalog" in (timeouts := document.table("mcp", "timeout")):
        warn(timeouts.origins["catalog"], f"mcp.timeout.catalog {CATALOG_NOT_APPLIED}")
    for key, places in _OPENCODE_TIMEOUTS.items():
        for *parents, name in (place.split(".") for place in places):
            table = document.table(*parents)
            if table.get(name) is not None:
                file.give_default(key, with_unit(table[name], "ms"), table.origins[name])


def _opencode_permissions(file: HostFile, table: Table) -> Iterator[Rule]:
    """Yield the rules under each key, whether they are one word, a mapping or a list of statements."""
    for key in ("tools", "permission", "permissions"):
        value = table.get(key)
        if isinstance(value, str):
            yield Rule("*", _effect_of(file.try_expand(value)), table.origins[key])
        elif isinstance(value, Table) and not value.keys() >= {"action", "effect"}:
            for pattern, effects in value.items():
                for resource, effect in effects.items() if isinstance(effects, Table) else [("*", effects)]:
                    rule = Rule(pattern, _effect_of(file.try_expand(effect)), value.origins[pattern])
                    yield from _for_resource(rule, resource)
        else:
            for rule, resource in _statements(file, table, key):
                yield from _for_resource(rule, resource)


def _for_resource(rule: Rule, resource: str) -> Iterator[Rule]:
    if fnmatchcase("*", resource):  # the resource of every MCP tool is a star
        yield rule
    elif rule.effect == "deny" and rule.pattern != "*":
        yield rule._replace(effect="sometimes")
    elif rule.effect == "ask" and rule.pattern != "*":
        yield rule


def _statements(file: HostFile, table: Table, key: str) -> Iterator[tuple[Rule, str]]:
    """Yield each statement's action as a rule, with its resource."""
    for entry in as_list(table.get(key)):
        if isinstance(entry, Table) and entry.get("action"):
            effect = _effect_of(file.try_expand(entry.get("effect")))
            yield Rule(str(entry["action"]), effect, entry.origins["action"]), str(entry.get("resource", "*"))
        elif not (isinstance(entry, Table) and "permissions" in entry):
            warn(table.origins[key], f"a rule in {key} has no action, and is not applied.")


def _apply_opencode_policies(file: HostFile) -> None:
    servers, tools = list[Rule](), list[Rule]()
    for table in (file.document.table("experimental"), file.document):
        for rule, resource in _statements(file, table, "policies"):
            if fnmatchcase("mcp.use", rule.pattern):
                servers.append(rule._replace(pattern=resource))
            elif rule.pattern == "integration.use" and resource.startswith("mcp:"):
                servers.append(rule._replace(pattern=resource.removeprefix("mcp:")))
            if fnmatchcase("tool.use", rule.pattern):
                tool, _, inner = file.expand(resource).partition(":")
                tools += _for_resource(rule._replace(pattern=tool), inner or "*")
        for policy in tables_in(table.get("policies")):
            file.filter_tools(list(_opencode_permissions(file, policy)), _OPENCODE_PREFIX)
    file.switch_servers(servers)
    file.filter_tools(tools, _OPENCODE_PREFIX)


def _apply_zed(file: HostFile) -> None:
    document, key = file.document, "context_server_timeout"
    if key in document:
        file.give_default("timeout", document[key], document.origins[key])
    for agent in (document.table("agent"), document.table("assistant")):
        file.filter_tools(list(_zed_permissions(agent.table("tool_permissions"))), _ZED_PREFIX)
        for name in (profiles := agent.table("profiles")):
            is_default = name == agent.get("default_profile", "write")
            file.filter_tools(_of_agent(_zed_profile(profiles, name), is_default=is_default), _ZED_PREFIX)


def _apply_cursor(file: HostFile) -> None:
    if file.path.parent.name == ".cursor":
        for name in ("cli.json", "cli-config.json"):
            for settings in file.read_other(file.path.with_name(name)):
                rules = [
                    rule._replace(pattern=found[1] if ":" in found[1] else f"{found[1]}:*")
                    for rule in file.rules_in(settings.table("permissions"), "deny", "deny")
                    if (found := re.fullmatch(r"Mcp\((.+)\)", rule.pattern, re.IGNORECASE))
                ]
                file.filter_tools(rules, "{}:")


def _apply_vs_code(file: HostFile) -> None:
    documents = [file.document, file.document.table("settings")]
    if file.path.match(".vscode/mcp.json"):
        try:
            documents += file.read_other(file.path.with_name("settings.json"))
        except InvalidError as error:  # the editor takes faults there, such as a key that is given twice
            warn(file.origin, f"{error} Its off switches are not applied.")
    for settings in documents:
        for key in ("chat.mcp.enabled", "chat.mcp.access"):
            if is_off(settings.get(key)) or settings.get(key) == "none":
                file.disable(file.clients, settings.origins[key])


def _zed_permissions(permissions: Table) -> Iterator[Rule]:
    if "default" in permissions:
        yield Rule("*", _effect_of(permissions["default"]), permissions.origins["default"])
    for name in (tools := permissions.table("tools")):
        if "default" in (tool := tools.table(name)):
            yield Rule(name, _effect_of(tool["default"]), tools.origins[name])
        if tool.get("always_confirm"):
            yield Rule(name, "ask", tools.origins[name])
        if tool.get("always_deny"):
            yield Rule(name, "sometimes", tools.origins[name])


def _zed_profile(profiles: Table, name: str) -> Iterator[Rule]:
    profile = profiles.table(name)
    if is_off(profile.get("enable_all_context_servers", name == "write")):
        yield Rule("*", "deny", profiles.origins[name])
    for server in profile.table("context_servers"):
        for tool, switch in (tools := profile.table("context_servers", server, "tools")).items():
            yield Rule(_ZED_PREFIX.format(server) + tool, _effect_of(switch), tools.origins[tool])


def _apply_goose(file: HostFile) -> None:
    for permissions in file.read_other(file.path.with_name("permission.yaml")):
        for key, effect in (("ask_before", "ask"), ("never_allow", "deny")):
            rules = file.rules_in(permissions.table("user"), key, effect)
            parts = [(rule, *rule.pattern.partition("__")) for rule in rules]
            file.filter_tools([rule._replace(server=server, pattern=tool) for rule, server, _, tool in parts])


def _apply_librechat(file: HostFile) -> None:
    settings = file.document.table("mcpSettings")
    allowed = [rule.pattern.lower() for rule in file.rules_in(settings, "allowedDomains", "allow")]
    file.count_comparisons(allowed)
    if allowed:
        for name in file.clients:
            url = file.clients.table(name).get("url")
            with suppress(ValueError):  # a URL that cannot be read is reported later
                if url and not any(_is_within(file.expand(url).lower(), domain) for domain in allowed):
                    file.disable([name], settings.origins["allowedDomains"])


def _is_within(url: str, domain: str) -> bool:
    """Match a URL with `example.com`, `*.example.com` or `https://example.com:8443`."""
    given, wanted = urlsplit(url), urlsplit(domain if "://" in domain else f"//{domain}")
    host, pattern = given.hostname or "", wanted.hostname or ""
    port = given.port or (443 if given.scheme == "https" else 80)
    return (
        (fnmatchcase(host, pattern) or f"*.{host}" == pattern)
        and wanted.scheme in ("", given.scheme)
        and wanted.port in (None, port)
    )


def _apply_top_level_lists(file: HostFile) -> None:
    """Apply the deny lists at the top of any host's file.

    An allow list only gives a warning, since it may be about the host's own tools or prompts.
    """
    document = file.document
    for key, value in document.items():
        if not value or key in _READ_ELSEWHERE:
            continue
        is_names = isinstance(value, list | str)
        if is_names and tool_lists.is_deny_list(key):
            file.apply_tool_list(document, key, "exclude")
        elif is_names and _DENIED_SERVERS.fullmatch(key):
            file.disable_listed(document, key)
        elif (is_names and _ALLOWED.fullmatch(key)) or tool_lists.may_hide_tools(key, value):
            warn(document.origins[key], f"{key} is not applied. Set `tools` or `enabled` in your own file.")


def _effect_of(word: Any) -> str:
    """Return allow, ask or deny. A word that we do not know denies, which is the safe reading."""
    return "allow" if is_on(word) else _EFFECTS.get(str(word).lower(), "deny")


def _of_agent(rules: Iterable[Rule], *, is_default: bool) -> list[Rule]:
    """Return the rules of one of a host's agents. Only the default's apply, and others give a warning."""
    if is_default:
        return list(rules)
    return [rule._replace(effect="elsewhere") for rule in rules if rule.effect != "allow"]


_RULES_BY_HOST = {
    "OpenCode": _apply_opencode,
    "Zed": _apply_zed,
    "VS Code": _apply_vs_code,
    "Cursor": _apply_cursor,
    "Goose": _apply_goose,
}
