"""Gemini CLI's lists of servers and tools, and its policy files."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from di_mcp.config.sources.dialects.host_file import HostFile, as_list, tables_in, warn
from di_mcp.config.sources.dialects.known_hosts import GEMINI_SYNTAX, GEMINI_WINDOWS_SYNTAX
from di_mcp.config.sources.dialects.rules import Rule, RuleApplier, effect_of
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.text import is_off
from di_mcp.config.tree import Table


def apply_gemini(file: HostFile, applier: RuleApplier) -> None:
    _switch_servers(file, applier)
    tools = file.document.table("tools")
    applier.apply_tool_list(tools, "exclude", "exclude")
    applier.apply_tool_list(tools, "confirmationRequired", "approval")
    if tools.get("core") is not None:
        warn(tools.origins["core"], "tools.core is not applied. Set `tools.include` in your own file.")
    applier.filter_tools(_policy_rules(file), "mcp_{}_")
    if sys.platform == "win32" and file.host.syntax is GEMINI_SYNTAX:
        for env in (file.clients.table(name, "env") for name in file.clients):
            env.origins = {key: at._replace(syntax=GEMINI_WINDOWS_SYNTAX) for key, at in env.origins.items()}


def _switch_servers(file: HostFile, applier: RuleApplier) -> None:
    document = file.document
    for table, allowed, excluded in (
        (document.table("mcp"), "allowed", "excluded"),
        (document, "allowMCPServers", "excludeMCPServers"),
    ):
        if table.get(allowed) is not None:
            others = Rule("*", "deny", table.origins[allowed])
            applier.switch_servers([others, *applier.rules_in(table, allowed, "allow")])
        applier.disable_listed(table, excluded)
    if is_off((admin := document.table("admin", "mcp")).get("enabled")):
        applier.disable(file.clients, admin.origins["enabled"])
    if file.path.parent.name == ".gemini":
        for states in file.read_other(file.path.with_name("mcp-server-enablement.json")):
            off = [name for name in states if is_off(states.table(name).get("enabled"))]
            applier.switch_servers([Rule(name, "deny", states.origins[name]) for name in off])


def _policy_rules(file: HostFile) -> list[Rule]:
    """Return the rules of the policy files. The administrator's come last, and so do high priorities."""
    own = [file.path.with_name("policies")] if file.path.parent.name == ".gemini" else []
    rules: list[Rule] = []
    for key, places in (("policyPaths", own), ("adminPolicyPaths", [])):
        folder, names = file.origin.source.folder, as_list(file.document.get(key))
        places += [absolute(file.expand(name), folder) for name in names]
        policies = [each for place in places for each in _policies_in(file, place)]
        entries = [each for policy in policies for each in tables_in(policy.get("rule"))]
        rules += [rule for entry in sorted(filter(None, entries), key=_strength) for rule in _rules_of(entry)]
    return rules


def _policies_in(file: HostFile, place: Path) -> list[Table]:
    # Unlike Path.is_dir, isdir never raises. Reading the place then says what is wrong with it.
    paths = sorted(place.glob("*.toml")) if os.path.isdir(place) else [place]  # noqa: PTH112
    return [policy for path in paths for policy in file.read_other(path)]


def _strength(entry: Table) -> tuple[int, bool]:
    priority = entry.get("priority")
    return priority if isinstance(priority, int) else 0, effect_of(entry.get("decision")) == "deny"


def _rules_of(entry: Table) -> Iterator[Rule]:
    effect, server = effect_of(entry.get("decision")), entry.get("mcpName")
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
