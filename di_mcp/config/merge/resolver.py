"""Turns the merged tree into the models' input: applies defaults, expands variables, and skips clients."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from di_mcp.config.key_shapes import SCALAR, Shape
from di_mcp.config.merge.layers import default_filters, effective_client, server_kind
from di_mcp.config.models.client import NO_SERVER, SERVER_KEYS, ClientDefaults
from di_mcp.config.models.command_line import split_command
from di_mcp.config.problems import Hints, InvalidError, KeyPath, Problem, config_error, fatal_at, logger
from di_mcp.config.sources.environment import ClientRepair
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.sources.formats import windows_paths
from di_mcp.config.sources.interpolation import Variables, is_host_file, unfilled_variable
from di_mcp.config.text import Expanded, Verbatim, is_off, names_in, strings_in, substitutions_in
from di_mcp.config.tree import Computed, Expansion, ExpansionError, Origin, Source, Table, Unsupported
from di_mcp.errors import list_names
from di_mcp.redaction import printable

# Nothing, or words such as <your-server> and YOUR_URL_HERE.
_PLACEHOLDERS = {"url": re.compile(r"[^.:/${]*"), "command": re.compile(r"\s*(<[^<>]*>)?\s*")}
# After it, a variable is meant for the shell or the interpreter.
_SCRIPT_FLAG = re.compile(r"-[il]*c|/c|-command|--eval", re.IGNORECASE)


class Resolver:
    """Turns a merged tree into the input of `MCPSettings`, and gathers what is wrong with it.

    Attributes:
        origins: Where each key that was kept came from.
        problems: What is wrong so far.
    """

    def __init__(
        self,
        root: Shape,
        variables: Variables,
        problems: Iterable[Problem] = (),
        repair: ClientRepair | None = None,
    ) -> None:
        self._root = root
        self._variables = variables
        self._repair = repair
        self._hints = Hints()
        self.origins: dict[KeyPath, Origin] = {}
        self.problems = list(problems)

    def resolve(self, tree: Table) -> dict[str, Any]:
        values = {}
        for key, value in tree.items():
            self.origins[key,] = tree.origins[key]
            if key == "clients" and isinstance(value, Table):
                values[key] = self._clients(tree)
            elif key == "defaults" and isinstance(value, Table):
                values[key] = self._lenient_table(value, (key,))
            elif value is not None or key not in self._root.fields:
                values[key] = self._value(value, (key,), tree.origins[key])
        self._check_toolsets(values)
        return values

    def add_problems(self, found: Iterable[Problem]) -> None:
        """Add the models' validation problems, except those that follow from one already reported."""
        known = {each.path for each in self.problems if each.path and not each.cause.startswith(NO_SERVER)}
        found = list(found)
        in_defaults = {(each.path[1:], each.cause) for each in found if each.path[:1] == ("defaults",)}
        for problem in found:
            follows = any(problem.path[: length + 1] in known for length in range(len(problem.path)))
            if not follows and not (problem.client and (problem.path[2:], problem.cause) in in_defaults):
                self._report(problem.cause, problem.path, problem.fix)

    def _check_toolsets(self, values: dict[str, Any]) -> None:
        toolsets, clients = values.get("toolsets"), values.get("clients", {})
        if not isinstance(toolsets, dict) or not isinstance(clients, dict):
            return
        for name, toolset in toolsets.items():
            members = toolset.get("clients") if isinstance(toolset, dict) else None
            for member in names_in(members):
                if isinstance(member, str) and member != "local" and member not in clients:
                    cause = f"no client is called {member!r}.{self._hints.did_you_mean(member, clients)}"
                    fix = f"Use one of: {list_names([*clients, 'local'])}."
                    self._report(cause, ("toolsets", name, "clients"), fix)

    def _clients(self, tree: Table) -> dict[str, Any]:
        """Give each client its defaults and working folder, and skip those that cannot be used."""
        clients, defaults = tree.table("clients"), tree.table("defaults")
        if defaults:
            fix = "Move what only some clients need out of defaults."
            copies = Expansion(f"copied into {len(clients):,} clients, they make", fix)
            with fatal_at(tree.origins["defaults"], ("defaults",)):
                copies.add_copies(defaults, times=len(clients))
        resolved = {}
        for name, own in clients.items():
            path = ("clients", name)
            self.origins[path] = origin = clients.origins[name]
            if isinstance(own, Table):
                shape = self._root.at(path)
                client = effective_client(own, defaults, shape)
                resolved[name] = values = self._client(client, path, origin)
                if not self._is_disabled(client):
                    self._add_default_filters(values, default_filters(name, own, defaults), defaults)
                if _lacks_server(client, shape):
                    hint = self._hints.did_you_mean(name, (other for other in clients if other != name))
                    fix = "Correct its name, or give it a command or a url."
                    self._report(NO_SERVER + hint, path, fix)
                    values["enabled"] = False  # so that the model does not say it again
            elif own is not None:
                resolved[name] = own
        return resolved

    def _add_default_filters(self, values: dict[str, Any], keys: list[str], defaults: Table) -> None:
        tools = defaults.table("tools")
        for key in keys if values.get("tools") else ():
            ours = self._value(tools[key], ("defaults", "tools", key), tools.origins[key])
            values["tools"][key] += names_in(ours)

    def _client(self, client: Table, path: KeyPath, origin: Origin) -> dict[str, Any]:
        kind = server_kind(client)
        if kind in {"command", "preset"} and client.get("cwd") is None and origin.source.is_file:
            client.put("cwd", origin.source.folder, origin)
        if self._is_disabled(client):
            return self._disabled_client(client, path, kind)
        problems = self.problems
        before = len(problems)
        for key in client.keys() & {"command", "args"}:
            client.origins[key] = client.origins[key]._replace(in_env=frozenset(client.table("env")))
        values = self._table(client, path)
        if kind and _is_placeholder(kind, values.get(kind), client.origins[kind].source):
            fix = "Fill it in, there or in your own file."
            self._report("is only a placeholder.", (*path, kind), fix, skips_client=True)
        if kind and self._repair:
            problems[before:] = self._repair(values, kind, problems[before:])
        reasons = [problem for problem in problems[before:] if problem.skips_client]
        if reasons and is_off(values.get("required", False)):
            for reason in reasons:
                logger.warning("%s", printable(f"{reason} The server is skipped. {reason.fix}"))
            del problems[before:]
            client.put("enabled", value=False, origin=origin)
            return self._disabled_client(client, path, kind)
        is_script = any(map(_SCRIPT_FLAG.fullmatch, strings_in(client.get("args"))))
        _warn_of_unfilled(client, path, ["url", "headers", "auth", "env", *([] if is_script else ["args"])])
        if kind == "command":
            with suppress(InvalidError):  # the model will say what is wrong with it
                _anchor_command(values, client.origins["command"].source)
        return values

    def _disabled_client(self, client: Table, path: KeyPath, kind: str | None) -> dict[str, Any]:
        values = self._lenient_table(client, path)
        _drop_invalid_host_keys(values, client)
        if kind and kind not in values:
            values.setdefault("transport", "http" if kind == "url" else "stdio")
        return values

    def _is_disabled(self, client: Table) -> bool:
        enabled = client.get("enabled")
        try:
            if isinstance(enabled, str | Computed):
                enabled = self._expand(enabled, client.origins["enabled"])
        except InvalidError:
            return False
        return is_off(enabled)

    def _lenient_table(self, table: Table, path: KeyPath) -> dict[str, Any]:
        """Resolve settings that may never be used, leaving out each key that lacks a variable."""
        before = len(self.problems)
        values = self._table(table, path)
        failed = {problem.path[len(path)] for problem in self.problems[before:]}
        del self.problems[before:]
        return {key: value for key, value in values.items() if key not in failed}

    def _table(self, table: Table, path: KeyPath) -> dict[str, Any]:
        values, shape = {}, self._root.at(path)
        for key, value in table.items():
            here, child = (*path, key), shape.child(key)
            if value is None and child.kind != "json" and (shape.kind == "map" or key in shape.fields):
                continue  # null restores the default
            self.origins[here] = table.origins[key]
            if isinstance(value, Unsupported):
                cause = f"is not supported, and {value.consequence}."
                fix = f"Disable this client, or accept that: in your own file, give it `{key}: null`."
                self._report(cause, here, fix, skips_client=value.skips_client)
                continue
            resolved = self._value(value, here, table.origins[key])
            if resolved is not None or value is None:  # a computed None leaves the key out
                values[key] = resolved
        return values

    def _value(self, value: Any, path: KeyPath, origin: Origin) -> Any:
        """Expand variables and make paths absolute. A value that fails is reported, and stays as written."""
        if isinstance(value, Table):
            return self._table(value, path)
        if isinstance(value, list | tuple) and not isinstance(value, Computed):
            return [self._value(item, (*path, index), origin) for index, item in enumerate(value)]
        shape = self._root.at(path)
        try:
            if isinstance(value, str) and not isinstance(value, Verbatim) and origin.source.is_file:
                _check_escapes(value, path, origin)
            if isinstance(value, str | Computed):
                value = self._expand(value, origin, shape)
            if shape.kind == "path" and isinstance(value, str | Path):
                if value == "" or "\0" in str(value):
                    raise InvalidError("is blank, or not a path.")
                return absolute(value, origin.source.folder)
        except ExpansionError as error:
            raise config_error([error.at(origin, path)]) from None
        except InvalidError as error:
            self._report(str(error), path, error.fix, skips_client=error.skips_client)
        return value

    def _expand(self, value: str | Computed, origin: Origin, shape: Shape = SCALAR) -> str | None:
        """Return the text with its variables expanded. A problem is raised, not reported."""
        if isinstance(value, Computed):
            texts = [self._variables.expand(text, origin) for text in value.texts]
            made = value.function(*texts)
            return made and Expanded.of(made, substituted=substitutions_in(texts))
        if not origin.source.is_file:
            return value
        text = self._variables.expand(value, origin, takes_context=shape.takes_context)
        return Expanded.of(text) if "${" in text and not isinstance(text, Expanded) else text

    def _report(self, cause: str, path: KeyPath, fix: str | None, *, skips_client: bool = False) -> None:
        """Add a problem, at the place where its key, or the nearest one above it, was written."""
        parents = (path[:length] for length in range(len(path), 0, -1))
        where = next((str(self.origins[parent]) for parent in parents if parent in self.origins), "")
        self.problems.append(Problem(cause, path, "" if where == "code" else where, fix, skips_client))


def _warn_of_unfilled(table: Table, path: KeyPath, keys: Iterable[str]) -> None:
    for key in filter(table.__contains__, keys):
        value, origin = table[key], table.origins[key]
        if isinstance(value, Table):
            _warn_of_unfilled(value, (*path, key), value)
        elif form := unfilled_variable(strings_in(value), origin):
            cause = f"holds a variable of the form {form}, which this file passes on as plain text."
            problem = printable(str(Problem(cause, (*path, key), str(origin))))
            logger.warning("%s To fill it in, set this key with ${NAME} in your own file.", problem)


def _lacks_server(client: Table, shape: Shape) -> bool:
    # An unknown key may be a misspelt `command` or `url`, which the model reports better.
    return not client.keys() & SERVER_KEYS.keys() and client.keys() <= shape.fields.keys()


def _is_placeholder(kind: str, value: Any, source: Source) -> bool:
    pattern = _PLACEHOLDERS.get(kind)
    return bool(pattern and is_host_file(source) and isinstance(value, str) and pattern.fullmatch(value))


def _drop_invalid_host_keys(values: dict[str, Any], client: Table) -> None:
    """Let a disabled server of another host hold what we cannot use: a placeholder, a WebSocket URL."""
    foreign = {key: value for key, value in values.items() if is_host_file(client.origins[key].source)}
    try:
        ClientDefaults.model_validate(foreign)
    except ValidationError as error:
        for detail in error.errors():
            values.pop(str(detail["loc"][0]) if detail["loc"] else "", None)


def _anchor_command(values: dict[str, Any], source: Source) -> None:
    """Keep `./server` pointing where it was written when the child runs elsewhere."""
    command = values["command"]
    if is_host_file(source) or not isinstance(command, str) or values.get("cwd") in (None, source.folder):
        return
    name, *args = [command] if values.get("args") else split_command(command, source.folder)
    if "/" in name and os.access(program := absolute(name, source.folder), os.F_OK):
        values["command"] = Expanded.of(str(program), substituted=substitutions_in(name))
        if args:
            values["args"] = args


def _check_escapes(value: str, path: KeyPath, origin: Origin) -> None:
    """Point out a Windows path that lost its backslashes between double quotes."""
    typed = windows_paths.as_typed(value)
    if windows_paths.is_path(typed, str(path[-1])):
        raise InvalidError("is a Windows path whose backslashes became escapes.", fix="Use 'single quotes'.")
    if windows_paths.may_be_path(typed):
        logger.warning("%s", Problem(windows_paths.AMBIGUOUS, path, str(origin)))
