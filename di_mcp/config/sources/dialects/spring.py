"""Spring AI's application.yml and .properties, where the section sets the transport and `url` is a base."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import filters
from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.sources.dialects.servers import translate_server
from di_mcp.config.sources.dialects.spring_keys import client_section, flat_properties, profiles_of
from di_mcp.config.sources.dialects.timeouts import with_unit
from di_mcp.config.text import is_off
from di_mcp.config.tree import Computed, Table

# The section, its transport, and the key and default of its endpoint.
_SECTIONS = (
    ("stdio", "stdio", "", ""),
    ("streamable-http", "http", "endpoint", "/mcp"),
    ("sse", "sse", "sse-endpoint", "/sse"),
)
_SHARED_KEYS = ("enabled", "request-timeout", "toolcallback")
_SPRINGS_OWN = ("name", "version", "initialized", "type", "root-change-notification", "annotation-scanner")
_COMMA_OUTSIDE_VARIABLES = re.compile(r"(?:\$\{[^{}]*+\}|[^,])++")


def translate_spring(file: HostFile) -> Table:
    """Fill `file.clients`, and return the other settings."""
    plain = [document for document in file.documents if not profiles_of(document)]
    file.origin.source.properties = flat_properties(plain)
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
            client = translate_server(name, entry, file)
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
        enabled = profile if _is_disabled(file, profile) else enabled
        callbacks = (
            profile.table("toolcallback") if _is_disabled(file, profile.table("toolcallback")) else callbacks
        )
    settings, stdio = Table(), section.table("stdio")
    imported: list[str] = []
    if (name := stdio.get("servers-configuration")) and not _is_disabled(file, enabled):
        # The class path starts beside the file.
        path = file.path.parent / re.sub(r"^(classpath:/?|file:)", "", file.expand(name))
        settings.put("import", [path], stdio.origins["servers-configuration"])
        imported = [server for document in file.read_other(path) for server in document.table("mcpServers")]
    for client in file.clients.values() if "enabled" in enabled else ():
        client.put("enabled", enabled["enabled"], enabled.origins["enabled"])
    for server in [*file.clients, *imported] if _is_disabled(file, callbacks) else ():
        filters.keep_only(file.clients.open(server, file.origin), [], callbacks.origins["enabled"])
    return settings


def _is_disabled(file: HostFile, table: Table) -> bool:
    return is_off(file.expand(table.get("enabled")))


def _active_profiles(file: HostFile) -> Iterator[Table]:
    """Yield the MCP keys of each active profile, from this file and from those beside it."""
    active: list[Any] = []
    with suppress(InvalidError):  # with a variable unset, no profile is chosen
        active = file.names(file.expand("${spring.profiles.active:}"))
    documents = [document for document in file.documents if set(profiles_of(document)) & set(active)]
    for name in active:
        for suffix in (".properties", ".yml", ".yaml"):
            documents += file.read_other(file.path.parent / f"{file.path.stem}-{name}{suffix}")
    for section in filter(None, (client_section([document]) for document in documents)):
        for key in [key for key in section if key not in ("enabled", "toolcallback", *_SPRINGS_OWN)]:
            warn(
                section.origins[key],
                f"{key} is ignored, since only a Spring profile's off switches are read.",
            )
        yield section


def _join(base: str, endpoint: str) -> str:
    base, endpoint = base.rstrip("/"), "/" + endpoint.lstrip("/")
    # Spring AI wants only a base in `url`, but servers publish their whole address.
    return base if not base or base.endswith(endpoint) else base + endpoint
