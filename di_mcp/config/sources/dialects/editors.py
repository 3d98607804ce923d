"""The switches and rules of Zed, Cursor and VS Code."""

import re
from collections.abc import Iterator

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.sources.dialects.rules import Rule, RuleApplier, effect_of, for_another_agent
from di_mcp.config.text import is_off
from di_mcp.config.tree import Table

_ZED_PREFIX = "mcp:{}:"


def apply_zed(file: HostFile, applier: RuleApplier) -> None:
    document, key = file.document, "context_server_timeout"
    if key in document:
        file.give_default("timeout", document[key], document.origins[key])
    for agent in (document.table("agent"), document.table("assistant")):
        applier.filter_tools(list(_zed_permissions(agent.table("tool_permissions"))), _ZED_PREFIX)
        for name in (profiles := agent.table("profiles")):
            rules = list(_zed_profile(profiles, name))
            if name != agent.get("default_profile", "write"):
                rules = for_another_agent(rules)
            applier.filter_tools(rules, _ZED_PREFIX)


def apply_cursor(file: HostFile, applier: RuleApplier) -> None:
    if file.path.parent.name == ".cursor":
        for name in ("cli.json", "cli-config.json"):
            for settings in file.read_other(file.path.with_name(name)):
                rules = [
                    rule._replace(pattern=found[1] if ":" in found[1] else f"{found[1]}:*")
                    for rule in applier.rules_in(settings.table("permissions"), "deny", "deny")
                    if (found := re.fullmatch(r"Mcp\((.+)\)", rule.pattern, re.IGNORECASE))
                ]
                applier.filter_tools(rules, "{}:")


def apply_vs_code(file: HostFile, applier: RuleApplier) -> None:
    documents = [file.document, file.document.table("settings")]
    if file.path.match(".vscode/mcp.json"):
        try:
            documents += file.read_other(file.path.with_name("settings.json"))
        except InvalidError as error:  # the editor takes faults there, such as a key that is given twice
            warn(file.origin, f"{error} Its off switches are not applied.")
    for settings in documents:
        for key in ("chat.mcp.enabled", "chat.mcp.access"):
            if is_off(settings.get(key)) or settings.get(key) == "none":
                applier.disable(file.clients, settings.origins[key])


def _zed_permissions(permissions: Table) -> Iterator[Rule]:
    if "default" in permissions:
        yield Rule("*", effect_of(permissions["default"]), permissions.origins["default"])
    for name in (tools := permissions.table("tools")):
        if "default" in (tool := tools.table(name)):
            yield Rule(name, effect_of(tool["default"]), tools.origins[name])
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
            yield Rule(_ZED_PREFIX.format(server) + tool, effect_of(switch), tools.origins[tool])
