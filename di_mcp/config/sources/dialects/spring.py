"""Spring AI's application.yml and .properties, where the section sets the transport and `url` is a base.

Spring lets one key be written in many ways: `a.b`, `a[b]`, `aB`, `a_b` and nested.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import tool_lists
from di_mcp.config.sources.dialects.host_file import HostFile, as_list, warn
from di_mcp.config.sources.dialects.servers import ServerEntry, with_unit
from di_mcp.config.text import is_off
from di_mcp.config.tree import Computed, Expansion, Origin, Table, check_depth

# The section, its transport, and the key and default of its endpoint.
_SECTIONS = (
    ("stdio", "stdio", "", ""),
    ("streamable-http", "http", "endpoint", "/mcp"),
    ("sse", "sse", "sse-endpoint", "/sse"),
)
_SHARED_KEYS = ("enabled", "request-timeout", "toolcallback")
_SPRINGS_OWN = ("name", "version", "initialized", "type", "root-change-notification", "annotation-scanner")
_COMMA_OUTSIDE_VARIABLES = re.compile(r"(?:\$\{[^{}]*+\}|[^,])++")
_PART = re.compile(r"\[([^\[\]]*)\]|([^.\[]+)")
_HOLD_NAMES = {"connections", "env", "headers"}
_JOINED = {key.replace("-", ""): key for key in ("streamable-http", "sse-endpoint", "request-timeout")} | {
    "serversconfiguration": "servers-configuration",
    "toolcallback": "toolcallback",
}


def translate_spring(file: HostFile) -> Table:
    """Fill `file.clients`, and return the other settings."""
    plain = [document for document in file.documents if not _profiles_of(document)]
    file.origin.source.properties = _flat_properties(plain)
    section = client_section(plain)
    _check_keys(file, section, "", [*_SHARED_KEYS, *_SPRINGS_OWN, *(key for key, *_ in _SECTIONS)])
    for key, transport, endpoint_key, endpoint in _SECTIONS:
        known = ["connections", "servers-configuration"] if key == "stdio" else ["connections"]
        _check_keys(file, section.table(key), f"{key}.", known)
        connections = section.table(key, "connections")
        for name in connections:
            entry = connections.table(name)
            if "url" in entry:
                entry["url"] = Computed(
                    _join, (str(entry["url"] or ""), str(entry.pop(endpoint_key, endpoint)))
                )
            if isinstance(entry.get("args"), str):
                entry["args"] = [word.strip() for word in _COMMA_OUTSIDE_VARIABLES.findall(entry["args"])]
            entry.put("type", transport, connections.origins[name])
            client = ServerEntry(name, entry, file).translate()
            if "request-timeout" in section:
                timeout = with_unit(section["request-timeout"], "ms")
                client.put("timeout", timeout, section.origins["request-timeout"])
            unique = f"{name}-{transport}" if name in file.clients else name
            file.clients.put(unique, client, connections.origins[name])
    return _apply_switches(file, section)


def _check_keys(file: HostFile, table: Table, prefix: str, known: list[str]) -> None:
    for key in table:
        if key not in known:
            warn(table.origins[key], f"spring.ai.mcp.client.{prefix}{file.unknown_key(key, known)}")


def _apply_switches(file: HostFile, section: Table) -> Table:
    """Apply the two off switches, and import the file of further servers unless the client is off."""
    enabled, callbacks = section, section.table("toolcallback")
    for profile in _active_profiles(file):
        if _is_disabled(file, profile):
            enabled = profile
        if _is_disabled(file, profile.table("toolcallback")):
            callbacks = profile.table("toolcallback")
    settings, stdio = Table(), section.table("stdio")
    imported: list[str] = []
    if (name := stdio.get("servers-configuration")) and not _is_disabled(file, enabled):
        # The class path starts beside the file.
        path = file.path.parent / re.sub(r"^(classpath:/?|file:)", "", file.expand(name))
        settings.put("import", [path], stdio.origins["servers-configuration"])
        imported = [server for document in file.read_other(path) for server in document.table("mcpServers")]
    if "enabled" in enabled:
        for client in file.clients.values():
            client.put("enabled", enabled["enabled"], enabled.origins["enabled"])
    if _is_disabled(file, callbacks):
        for server in [*file.clients, *imported]:
            tool_lists.keep_only(
                file.clients.open(server, origin=file.origin), [], callbacks.origins["enabled"]
            )
    return settings


def _is_disabled(file: HostFile, table: Table) -> bool:
    return is_off(file.expand(table.get("enabled")))


def _active_profiles(file: HostFile) -> Iterator[Table]:
    """Yield the MCP keys of each active profile, from this file and from those beside it."""
    active: list[Any] = []
    with suppress(InvalidError):  # with a variable unset, no profile is chosen
        active = file.names(file.expand("${spring.profiles.active:}"))
    documents = [document for document in file.documents if set(_profiles_of(document)) & set(active)]
    for name in active:
        for suffix in (".properties", ".yml", ".yaml"):
            documents += file.read_other(file.path.parent / f"{file.path.stem}-{name}{suffix}")
    for section in filter(None, (client_section([document]) for document in documents)):
        for key in [key for key in section if key not in ("enabled", "toolcallback", *_SPRINGS_OWN)]:
            warn(section.origins[key], f"{key} is ignored, since only a profile's off switches are read.")
        yield section


def _join(base: str, endpoint: str) -> str:
    base, endpoint = base.rstrip("/"), "/" + endpoint.lstrip("/")
    # Spring AI wants only a base in `url`, but servers publish their whole address.
    return base if not base or base.endswith(endpoint) else base + endpoint


def client_section(documents: list[Table]) -> Table:
    """Return what the documents have under `spring.ai.mcp.client`. A later one wins."""
    section = _nested(documents).table("spring", "ai", "mcp", "client")
    _make_lists(section)
    return section


def _profiles_of(document: Table) -> list[str]:
    """Return the profiles under which a document holds, and none if it always does."""
    spring = _nested([document]).table("spring")
    activate = spring.table("config", "activate")
    names = activate.get("on-profile", "?") if activate else spring.get("profiles")
    if isinstance(names, Table):
        return []
    return [part for name in as_list(names) for part in re.split(r"[\s,|]+", str(name))]


def _flat_properties(documents: list[Table]) -> dict[str, str]:
    """Return each value under its whole dotted name, by which `${...}` refers to it."""
    names = Expansion("its properties make", "Move the MCP keys to a file of their own.")
    properties = {}
    for document in documents:
        for name, value in _leaves(document, ""):
            names.add(1, len(name))
            properties[name] = ",".join(map(str, as_list(value)))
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
        origin = table.origins[key]
        *parents, name = parts = _parts(key, path, origin)
        if isinstance(value, Table):
            _copy(value, into.open(*parts, origin=origin), (*path, *parts))
        else:
            into.open(*parents, origin=origin).put(name, value, origin)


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
