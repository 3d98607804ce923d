"""Applies the off switches and the ordered rules that hosts keep outside a server's entry."""

import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from di_mcp.config.size_limits import Expansion
from di_mcp.config.sources.dialects import tool_lists
from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.text import Expanded, is_on
from di_mcp.config.tree import Origin, Table

_EFFECTS = {"allow": "allow", "ask": "ask", "ask_user": "ask", "confirm": "ask"}
_WARNINGS = {
    "sometimes": "denies only some calls. di-mcp cannot tell which, so it hides the tool.",
    "elsewhere": "is for another agent or mode of the host, and is not applied. A toolset can do the same.",
}
_SERVERS = r"(mcp_?)?servers|mcps"
_DENIED_SERVERS = re.compile(rf"(disabled|excluded?|blocked)_?({_SERVERS})", re.IGNORECASE)
_ALLOWED = re.compile(rf"(enabled|allowed|included?)_?({_SERVERS})|(core)?tools", re.IGNORECASE)
_READ_ELSEWHERE = ("allowedMcpServers", "tool_filter")


class Rule(NamedTuple):
    """One rule of a host.

    Attributes:
        pattern: A glob over the names that the host gives to servers or tools.
        effect: allow, deny or ask. A deny for only some calls is `sometimes`, and one for another of the
            host's agents `elsewhere`.
        server: A glob over servers, if the rule names them apart. Then `pattern` is for a tool's own name.
    """

    pattern: str
    effect: str
    origin: Origin
    server: str | None = None


def effect_of(word: Any) -> str:
    """Return allow, ask or deny. A word that we do not know denies, which is the safe reading."""
    return "allow" if is_on(word) else _EFFECTS.get(str(word).lower(), "deny")


def for_another_agent(rules: list[Rule]) -> list[Rule]:
    """Mark the restrictions of a host's other agent, so that they only give a warning."""
    return [rule._replace(effect="elsewhere") for rule in rules if rule.effect != "allow"]


class RuleApplier:
    """Disables the clients of one file, hides their tools, or makes those need approval."""

    def __init__(self, file: HostFile) -> None:
        self._file = file
        self._clients = file.clients
        self._comparisons = Expansion("its rules, tried on each server, make", "Split the file.")

    def rules_in(self, table: Table, key: str, effect: str) -> list[Rule]:
        """Return a rule for each name in the list under `key`."""
        return [Rule(str(name), effect, table.origins[key]) for name in self._file.names(table.get(key))]

    def disable(self, names: Iterable[str], origin: Origin) -> None:
        for name in self._clients.keys() & names:
            self._clients.table(name).put("enabled", value=False, origin=origin)

    def disable_listed(self, table: Table, key: str) -> None:
        self.switch_servers(self.rules_in(table, key, "deny"))

    def switch_servers(self, rules: list[Rule]) -> None:
        """Disable each server whose last matching rule denies."""
        rules = self._expanded(rules)
        for name in self._clients:
            matching = [rule for rule in rules if tool_lists.covers(rule.pattern.lower(), name.lower())]
            if matching and matching[-1].effect != "allow":
                self.disable([name], matching[-1].origin)

    def filter_tools(self, rules: list[Rule], prefix: str = "") -> None:
        """Apply rules of which the last match wins. `prefix` starts a tool's name, with {} for its server."""
        rules = self._expanded(rules)
        for name in self._clients:
            own = [rule._replace(pattern=glob) for rule in rules for glob in _tool_globs(rule, name, prefix)]
            for glob, effect, origin, _ in own:
                if effect in _WARNINGS:
                    warn(origin, f"client {name!r}: the rule for {glob!r} {_WARNINGS[effect]}")
            self._hide_tools(name, own)
            self._require_approval(name, own)

    def apply_tool_list(self, table: Table, key: str, ours: Literal["exclude", "approval"]) -> None:
        """Add a list that holds for all servers to one of ours."""
        # A name may be followed by arguments. We cannot tell those calls apart, so it stands for all.
        listed = self.rules_in(table, key, "deny" if ours == "exclude" else "ask")
        rules = [rule._replace(pattern=rule.pattern.partition("(")[0]) for rule in listed]
        self.count_comparisons([rule.pattern for rule in rules])
        # A tool is called by its own name, or server__tool, mcp_server_tool or mcp__server__tool.
        if rules:
            for name in self._clients:
                globs = [rule.pattern.removeprefix(f"{name}__") for rule in rules]
                tool_lists.add(self._clients.table(name), ours, globs, table.origins[key])
        for prefix in ("mcp_{}_", "mcp__{}__"):
            self.filter_tools([rule for rule in rules if rule.pattern.startswith("mcp_")], prefix)

    def count_comparisons(self, compared: Any) -> None:
        """Count what is about to be compared with every server, against the limit on expansion."""
        self._comparisons.add_copies(compared, times=len(self._clients))

    def _expanded(self, rules: list[Rule]) -> list[Rule]:
        rules = [rule._replace(pattern=self._file.expand(rule.pattern)) for rule in rules]
        self.count_comparisons([rule.pattern for rule in rules])
        return rules

    def _hide_tools(self, name: str, rules: list[Rule]) -> None:
        include: list[str] | None = None
        exclude: list[str] = []
        for glob, effect, origin, _ in rules:
            if effect == "ask":  # it may hold for only some calls, so it lifts no deny
                if include == [] or self._wider(glob, exclude):
                    warn(origin, f"client {name!r}: {glob!r} stays hidden, since only an allow lifts a deny.")
            elif effect == "elsewhere":
                continue
            elif glob == "*":
                include, exclude = None if effect == "allow" else [], []
            elif effect != "allow":
                exclude.append(glob)
            else:
                exclude = [old for old in exclude if not tool_lists.covers(glob, old)]
                if include is not None:
                    include.append(glob)
                if wider := self._wider(glob, exclude):
                    warn(origin, f"client {name!r}: {glob!r} stays hidden, since {wider!r} is denied.")
        client = self._clients.table(name)
        if include:
            tool_lists.keep_only(client, list(map(Expanded.of, include)), rules[-1].origin)
        if exclude or include == []:
            globs = ["*"] if include == [] else _with_other_spellings(exclude)
            tool_lists.add(client, "exclude", list(map(Expanded.of, globs)), rules[-1].origin)

    def _require_approval(self, name: str, rules: list[Rule]) -> None:
        asked: list[str] = []
        for glob, effect, origin, _ in rules:
            if effect == "ask":
                asked.append(glob)
            elif effect == "allow":
                asked = [old for old in asked if not tool_lists.covers(glob, old)]
                if wider := self._wider(glob, asked):
                    warn(origin, f"client {name!r}: {glob!r} still needs approval, since {wider!r} does.")
        if asked:
            globs = list(map(Expanded.of, _with_other_spellings(asked)))
            tool_lists.add(self._clients.table(name), "approval", globs, rules[-1].origin)

    def _wider(self, glob: str, others: list[str]) -> str | None:
        self._comparisons.add_copies(others)
        return next((other for other in others if fnmatchcase(glob, other)), None)


def _tool_globs(rule: Rule, server: str, prefix: str) -> list[str]:
    """Return the globs over the server's own names for its tools that the rule stands for."""
    if rule.server is not None:  # hosts differ in a name's case and spaces
        is_meant = tool_lists.covers(*(name.lower().replace(" ", "") for name in (rule.server, server)))
        return [rule.pattern] if is_meant else []
    # Hosts write `my.db` as `my_db` there.
    starts = {prefix.format(name) for name in (server, re.sub(r"[^A-Za-z0-9_-]", "_", server))}
    return sorted({glob for start in starts for glob in _remainders(rule.pattern, start)})


def _remainders(pattern: str, start: str) -> set[str]:
    """Return what may be left of `pattern` once it has matched `start`."""
    pattern = re.sub(r"\*+", "*", pattern)
    places = {0}
    for char in start:
        places |= {place + 1 for place in places if pattern[place : place + 1] == "*"}
        stars = {place for place in places if pattern[place : place + 1] == "*"}
        places = stars | {place + 1 for place in places - stars if pattern[place : place + 1] in (char, "?")}
        if not places:
            break
    return {pattern[place:] for place in places} - {""}


def _with_other_spellings(globs: list[str]) -> Iterator[str]:
    """Yield each glob, and a variant that lets `admin_drop` match `admin.drop`, as it does in hosts."""
    for glob in globs:
        yield glob
        if "_" in glob and "[" not in glob:
            yield glob.replace("_", "[_./: ]")


def apply_top_level_lists(file: HostFile, applier: RuleApplier) -> None:
    """Apply the deny lists at the top of any host's file.

    An allow list only gives a warning, since it may be about the host's own tools or prompts.
    """
    document = file.document
    for key, value in document.items():
        if not value or key in _READ_ELSEWHERE:
            continue
        is_names = isinstance(value, list | str)
        if is_names and tool_lists.is_deny_list(key):
            applier.apply_tool_list(document, key, "exclude")
        elif is_names and _DENIED_SERVERS.fullmatch(key):
            applier.disable_listed(document, key)
        elif (is_names and _ALLOWED.fullmatch(key)) or tool_lists.may_hide_tools(key, value):
            warn(document.origins[key], f"{key} is not applied. Set `tools` or `enabled` in your own file.")
