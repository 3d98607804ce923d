"""Another host's file while it is translated, and how its ordered rules disable clients and hide tools."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from di_mcp.config.problems import Hints, InvalidError, logger
from di_mcp.config.sources.dialects import tool_lists
from di_mcp.config.sources.dialects.known_hosts import Host
from di_mcp.config.sources.environment import Environment
from di_mcp.config.text import Expanded, as_names
from di_mcp.config.tree import Expansion, Origin, Source, Table
from di_mcp.redaction import printable

_WARNINGS = {
    "sometimes": "denies only some calls. di-mcp cannot tell which, so it hides the tool.",
    "elsewhere": "is for another agent or mode of the host, and is not applied. A toolset can do the same.",
}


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


class HostFile:
    """Another host's config file: its variables, the files beside it, and the clients that its rules act on.

    Attributes:
        document: Its first document. Only Spring's files have more.
        clients: Its servers in our keys, as far as they are translated.
        current: The current folder, for which some hosts keep further settings.
    """

    def __init__(
        self, host: Host, path: Path, documents: list[Table], source: Source, environment: Environment
    ) -> None:
        self.host = host
        self.path = path
        self.documents = documents
        self.document = documents[0]
        self.origin = Origin(source)
        self.current = environment.folder
        self.clients = Table()
        self._environment = environment
        self._hints = Hints()
        self._comparisons = Expansion("its rules, tried on each server, make", "Split the file.")

    def read_other(self, path: Path) -> list[Table]:
        """Return the documents of a further settings file of the host, and none if it is absent."""
        try:
            documents = self._environment.read_config(path, self.origin.source, is_optional=True)
        except InvalidError as error:
            where = Origin(self.origin.source, error.line, file=path)
            raise InvalidError(f"it is refined by {where}: {error}", fix=error.fix) from None
        # Its keys keep this file's source, so that they rank with it and our own keys refine them.
        _name_file(documents, path)
        return documents

    def give_default(self, key: str, value: Any, origin: Origin) -> None:
        """Set a key of each client that lacks it."""
        for client in self.clients.values():
            if key not in client:
                client.put(key, value, origin)

    def unknown_key(self, key: str, known: Iterable[str]) -> str:
        """Return the warning for a key that is ignored."""
        hint = self._hints.did_you_mean(key, known)
        name = re.sub(r"(?s)([:=]).+", r"\1...", key)  # a whole header may have been typed as a key
        return f"{name} is not a key that di-mcp reads, and is ignored.{hint}"

    def expand(self, value: Any) -> str:
        return self._environment.variables.expand(str(value), self.origin)

    def try_expand(self, value: Any) -> str:
        """Expand a text if that works. If not, the error comes later, and only for an enabled client."""
        try:
            return self.expand(value)
        except InvalidError:
            return str(value)

    def names(self, value: Any) -> list[Any]:
        """Return a list of names, which may be written as one text."""
        with suppress(InvalidError):  # it is reported later, if the client is enabled
            value = as_names(self.expand(value)) if isinstance(value, str) else value
        return as_list(value)

    def rules_in(self, table: Table, key: str, effect: str) -> list[Rule]:
        """Return a rule for each name in the list under `key`."""
        return [Rule(str(name), effect, table.origins[key]) for name in self.names(table.get(key))]

    def disable(self, names: Iterable[str], origin: Origin) -> None:
        for name in self.clients.keys() & names:
            self.clients.table(name).put("enabled", value=False, origin=origin)

    def disable_listed(self, table: Table, key: str) -> None:
        self.switch_servers(self.rules_in(table, key, "deny"))

    def switch_servers(self, rules: list[Rule]) -> None:
        """Disable each server whose last matching rule denies."""
        rules = self._expanded(rules)
        for name in self.clients:
            matching = [rule for rule in rules if tool_lists.covers(rule.pattern.lower(), name.lower())]
            if matching and matching[-1].effect != "allow":
                self.disable([name], matching[-1].origin)

    def filter_tools(self, rules: list[Rule], prefix: str = "") -> None:
        """Apply rules of which the last match wins. `prefix` starts a tool's name, with {} for its server."""
        rules = self._expanded(rules)
        for name in self.clients:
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
            for name in self.clients:
                globs = [rule.pattern.removeprefix(f"{name}__") for rule in rules]
                tool_lists.add(self.clients.table(name), ours, globs, table.origins[key])
        for prefix in ("mcp_{}_", "mcp__{}__"):
            self.filter_tools([rule for rule in rules if rule.pattern.startswith("mcp_")], prefix)

    def count_comparisons(self, compared: Any) -> None:
        """Count what is about to be compared with every server, against the limit on expansion."""
        self._comparisons.add_copies(compared, times=len(self.clients))

    def _expanded(self, rules: list[Rule]) -> list[Rule]:
        rules = [rule._replace(pattern=self.expand(rule.pattern)) for rule in rules]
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
        client = self.clients.table(name)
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
            tool_lists.add(self.clients.table(name), "approval", globs, rules[-1].origin)

    def _wider(self, glob: str, others: list[str]) -> str | None:
        self._comparisons.add_copies(others)
        return next((other for other in others if fnmatchcase(glob, other)), None)


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def tables_in(value: Any) -> list[Table]:
    return [item for item in as_list(value) if isinstance(item, Table)]


def warn(origin: Origin, message: str) -> None:
    logger.warning("%s", printable(f"{origin}: {message}"))


def _name_file(value: Any, path: Path) -> None:
    for table in tables_in(value):
        for key, item in table.items():
            table.origins[key] = table.origins[key]._replace(file=path)
            _name_file(item, path)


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
