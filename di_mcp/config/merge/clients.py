"""Resolves each client: its defaults, its folder, and whether it is disabled or has to be skipped."""

import os
import re
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from di_mcp.config.merge.host_filters import keep_default_filters
from di_mcp.config.merge.switching import effective_client, server_kind
from di_mcp.config.merge.values import ValueResolver
from di_mcp.config.models.client import NO_SERVER, SERVER_KEYS, ClientDefaults
from di_mcp.config.models.command_line import split_command
from di_mcp.config.problems import Hints, InvalidError, KeyPath, config_error, logger
from di_mcp.config.shapes import Shape
from di_mcp.config.size_limits import Expansion, ExpansionError
from di_mcp.config.sources.environment import ClientRepair
from di_mcp.config.sources.paths import absolute
from di_mcp.config.sources.variables import is_foreign
from di_mcp.config.text import Expanded, is_off, substitutions_in
from di_mcp.config.tree import Computed, Origin, Source, Table
from di_mcp.redaction import printable

# Nothing, or words such as <your-server> and YOUR_URL_HERE.
_PLACEHOLDERS = {"url": re.compile(r"[^.:/${]*"), "command": re.compile(r"\s*(<[^<>]*>)?\s*")}


class ClientResolver:
    """Resolves the clients of one tree."""

    def __init__(self, root: Shape, resolver: ValueResolver, repair: ClientRepair | None) -> None:
        self._root = root
        self._resolver = resolver
        self._repair = repair
        self._hints = Hints()

    def resolve(self, tree: Table) -> dict[str, Any]:
        clients, defaults = tree.table("clients"), tree.table("defaults")
        if defaults:
            _check_size(defaults, len(clients), tree.origins["defaults"])
        resolved = {}
        for name, own in clients.items():
            path = ("clients", name)
            self._resolver.origins[path] = origin = clients.origins[name]
            if isinstance(own, Table):
                shape = self._root.at(path)
                client = effective_client(own, defaults, shape)
                resolved[name] = values = self._client(client, path, origin)
                if not self._is_disabled(client):
                    keep_default_filters(
                        name, values, own.table("tools"), defaults.table("tools"), self._resolver
                    )
                if _lacks_server(client, shape):
                    hint = self._hints.did_you_mean(name, (other for other in clients if other != name))
                    fix = "Correct its name, or give it a command or a url."
                    self._resolver.report(NO_SERVER + hint, path, fix)
                    values["enabled"] = False  # so that the model does not say it again
            elif own is not None:
                resolved[name] = own
        return resolved

    def _client(self, client: Table, path: KeyPath, origin: Origin) -> dict[str, Any]:
        kind = server_kind(client)
        if kind in {"command", "preset"} and client.get("cwd") is None and origin.source.is_file:
            client.put("cwd", origin.source.folder, origin)
        if self._is_disabled(client):
            return self._disabled_client(client, path, kind)
        problems = self._resolver.problems
        before = len(problems)
        values = self._resolver.resolve_table(client, path)
        if kind and _is_placeholder(kind, values.get(kind), client.origins[kind].source):
            fix = "Fill it in, there or in your own file."
            self._resolver.report("is only a placeholder.", (*path, kind), fix, skips_client=True)
        if kind and self._repair:
            problems[before:] = self._repair(values, kind, problems[before:])
        reasons = [problem for problem in problems[before:] if problem.skips_client]
        if reasons and is_off(values.get("required", False)):
            for reason in reasons:
                logger.warning("%s", printable(f"{reason} The server is skipped. {reason.fix}"))
            del problems[before:]
            client.put("enabled", value=False, origin=origin)
            return self._disabled_client(client, path, kind)
        if kind == "command":
            with suppress(InvalidError):  # the model will say what is wrong with it
                _anchor_command(values, client.origins["command"].source)
        return values

    def _disabled_client(self, client: Table, path: KeyPath, kind: str | None) -> dict[str, Any]:
        values = self._resolver.resolve_leniently(client, path)
        _drop_foreign_mistakes(values, client)
        if kind and kind not in values:
            values.setdefault("transport", "http" if kind == "url" else "stdio")
        return values

    def _is_disabled(self, client: Table) -> bool:
        enabled = client.get("enabled")
        try:
            if isinstance(enabled, str | Computed):
                enabled = self._resolver.expand(enabled, client.origins["enabled"])
        except InvalidError:
            return False
        return is_off(enabled)


def _lacks_server(client: Table, shape: Shape) -> bool:
    # An unknown key may be a misspelt `command` or `url`, which the model reports better.
    return not client.keys() & SERVER_KEYS.keys() and client.keys() <= shape.fields.keys()


def _check_size(defaults: Table, clients: int, origin: Origin) -> None:
    fix = "Move what only some clients need out of defaults."
    try:
        Expansion(f"copied into {clients:,} clients, they make", fix).add_copies(defaults, times=clients)
    except ExpansionError as error:
        raise config_error([error.at(origin, ("defaults",))]) from None


def _is_placeholder(kind: str, value: Any, source: Source) -> bool:
    pattern = _PLACEHOLDERS.get(kind)
    return bool(pattern and is_foreign(source) and isinstance(value, str) and pattern.fullmatch(value))


def _drop_foreign_mistakes(values: dict[str, Any], client: Table) -> None:
    """Let a disabled server of another host hold what we cannot use: a placeholder, a WebSocket URL."""
    foreign = {key: value for key, value in values.items() if is_foreign(client.origins[key].source)}
    try:
        ClientDefaults.model_validate(foreign)
    except ValidationError as error:
        for detail in error.errors():
            values.pop(str(detail["loc"][0]) if detail["loc"] else "", None)


def _anchor_command(values: dict[str, Any], source: Source) -> None:
    """Keep `./server` pointing where it was written when the child runs elsewhere."""
    command = values["command"]
    if is_foreign(source) or not isinstance(command, str) or values.get("cwd") in (None, source.folder):
        return
    name, *args = [command] if values.get("args") else split_command(command, source.folder)
    if "/" in name and os.access(program := absolute(name, source.folder), os.F_OK):
        values["command"] = Expanded.of(str(program), substituted=substitutions_in(name))
        if args:
            values["args"] = args
