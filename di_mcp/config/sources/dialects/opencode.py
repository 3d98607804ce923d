"""OpenCode's permissions, policies and shared timeouts, in both of its formats."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from di_mcp.config.sources.dialects.host_file import HostFile, as_list, tables_in, warn
from di_mcp.config.sources.dialects.rules import Rule, RuleApplier, effect_of, for_another_agent
from di_mcp.config.sources.dialects.servers import CATALOG_NOT_APPLIED, with_unit
from di_mcp.config.tree import Table

_PREFIX = "{}_"
_SHARED_TIMEOUTS = {
    "timeout": ("mcp.timeout.execution", "mcp.timeout.request", "experimental.mcp_timeout"),
    "startup_timeout": ("mcp.timeout.startup",),
}


def apply_opencode(file: HostFile, applier: RuleApplier) -> None:
    document = file.document
    applier.filter_tools(list(_permissions(file, document)), _PREFIX)
    for key in ("agent", "agents", "mode"):
        for name in (agents := document.table(key)):
            rules = list(_permissions(file, agents.table(name)))
            if name != document.get("default_agent", "build"):
                rules = for_another_agent(rules)
            applier.filter_tools(rules, _PREFIX)
    _apply_policies(file, applier)
    if "catalog" in (timeouts := document.table("mcp", "timeout")):
        warn(timeouts.origins["catalog"], f"mcp.timeout.catalog {CATALOG_NOT_APPLIED}")
    for key, places in _SHARED_TIMEOUTS.items():
        for *parents, name in (place.split(".") for place in places):
            table = document.table(*parents)
            if table.get(name) is not None:
                file.give_default(key, with_unit(table[name], "ms"), table.origins[name])


def _permissions(file: HostFile, table: Table) -> Iterator[Rule]:
    """Yield the rules under each key, whether they are one word, a mapping or a list of statements."""
    for key in ("tools", "permission", "permissions"):
        value = table.get(key)
        if isinstance(value, str):
            yield Rule("*", effect_of(file.try_expand(value)), table.origins[key])
        elif isinstance(value, Table) and not value.keys() >= {"action", "effect"}:
            for pattern, effects in value.items():
                for resource, effect in effects.items() if isinstance(effects, Table) else [("*", effects)]:
                    rule = Rule(pattern, effect_of(file.try_expand(effect)), value.origins[pattern])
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
            effect = effect_of(file.try_expand(entry.get("effect")))
            yield Rule(str(entry["action"]), effect, entry.origins["action"]), str(entry.get("resource", "*"))
        elif not (isinstance(entry, Table) and "permissions" in entry):
            warn(table.origins[key], f"a rule in {key} has no action, and is not applied.")


def _apply_policies(file: HostFile, applier: RuleApplier) -> None:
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
            applier.filter_tools(list(_permissions(file, policy)), _PREFIX)
    applier.switch_servers(servers)
    applier.filter_tools(tools, _PREFIX)
