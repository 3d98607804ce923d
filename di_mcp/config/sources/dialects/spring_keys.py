"""Reads the many ways in which Spring lets one key be written: `a.b`, `a[b]`, `aB`, `a_b` and nested."""

import re
from collections.abc import Iterator
from typing import Any

from di_mcp.config.size_limits import Expansion, check_depth
from di_mcp.config.sources.dialects.host_file import listed
from di_mcp.config.tree import Origin, Table

_PART = re.compile(r"\[([^\[\]]*)\]|([^.\[]+)")
_HOLD_NAMES = {"connections", "env", "headers"}
_JOINED = {key.replace("-", ""): key for key in ("streamable-http", "sse-endpoint", "request-timeout")} | {
    "serversconfiguration": "servers-configuration",
    "toolcallback": "toolcallback",
}


def client_section(documents: list[Table]) -> Table:
    """Return what the documents have under `spring.ai.mcp.client`. A later one wins."""
    section = _nested(documents).table("spring", "ai", "mcp", "client")
    _make_lists(section)
    return section


def profiles_of(document: Table) -> list[str]:
    """Return the profiles under which a document holds, and none if it always does."""
    spring = _nested([document]).table("spring")
    activate = spring.table("config", "activate")
    names = activate.get("on-profile", "?") if activate else spring.get("profiles")
    return (
        []
        if isinstance(names, Table)
        else [part for name in listed(names) for part in re.split(r"[\s,|]+", str(name))]
    )


def flat_properties(documents: list[Table]) -> dict[str, str]:
    """Return each value under its whole dotted name, by which `${...}` refers to it."""
    names = Expansion("its properties make", "Move the MCP keys to a file of their own.")
    properties = {}
    for document in documents:
        for name, value in _leaves(document, ""):
            names.add(1, len(name))
            properties[name] = ",".join(map(str, listed(value)))
    return properties


def _leaves(table: Table, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, Table) else [(prefix + key, value)]


def _nested(documents: list[Table]) -> Table:
    everything = Table()
    for document in documents:
        _copy(document, everything, ())
    return everything


def _copy(table: Table, into: Table, path: tuple[str, ...]) -> None:
    for key, value in table.items():
        origin, target = table.origins[key], into
        *parents, name = parts = _parts(key, path, origin)
        for parent in parents:
            target = target.open(parent, origin)
        if isinstance(value, Table):
            _copy(value, target.open(name, origin), (*path, *parts))
        else:
            target.put(name, value, origin)


def _parts(key: str, path: tuple[str, ...], origin: Origin) -> list[str]:
    """Split a key, with `requestTimeout` spelled `request-timeout`. The user's names stay as typed."""
    if _holds_names(path):
        return [key.strip("[]")]
    parts: list[str] = []
    for found in _PART.finditer(key):
        check_depth(len(path) + len(parts) + 1, line=origin.line)
        here, part = (*path, *parts), found[2] or found[1]
        if not _holds_names(here):
            parts.append(_kebab(part))
        elif here[-1] == "connections" or found[1]:
            parts.append(part)
        else:  # the name of a variable or a header may hold dots
            return [*parts, key[found.start() :]]
    return parts or [key]


def _holds_names(path: tuple[str, ...]) -> bool:
    return bool(path) and path[-1] in _HOLD_NAMES and path[-2:-1] != ("connections",)


def _kebab(key: str) -> str:
    kebab = re.sub(r"(?<=[a-z])(?=[A-Z])|_", "-", key).lower()
    return _JOINED.get(kebab.replace("-", ""), kebab)


def _make_lists(table: Table) -> None:
    """Turn `args[0]` and `args[1]` into a list."""
    for key, value in table.items():
        if key == "args" and isinstance(value, Table) and all(map(str.isdecimal, value)):
            table[key] = [value[index] for index in sorted(value, key=lambda index: (len(index), index))]
        elif isinstance(value, Table):
            _make_lists(value)
