"""Turns `DI_MCP_...` variables into a layer, matching their upper-case words to the declared keys."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from di_mcp.config.key_shapes import Shape
from di_mcp.config.problems import InvalidError, KeyPath, Problem
from di_mcp.config.text import Expanded, Unquoted, reads_as_json, with_context_keys
from di_mcp.config.tree import Origin, Table, check_depth, merge
from di_mcp.errors import did_you_mean, list_names

# Variables that steer loading or a command, and so are not keys.
CONTROLS = ("CONFIG", "PROFILE", "SECRETS_DIR", "SERVE_TOKEN")
# What Kubernetes injects for a service called di-mcp, or di-mcp-anything.
_SERVICE_LINK = re.compile(r"(?!.*__)(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP|SCTP)\w*)?)")
_TAKES_JSON = {"[": {"list", "json"}, "{": {"model", "map", "json"}}


class Override(NamedTuple):
    """A variable or a secret file. `name` comes without the prefix."""

    name: str
    text: str
    origin: Origin
    is_secret: bool = False


def variable_for(path: KeyPath, prefix: str, root: Shape) -> str:
    """Return the name of the variable that overrides the key at `path`."""
    words = [_spellings(str(key))[0] for key in path]
    if root.at(path[:-1]).kind == "map" and path[-2] == "env":
        words[-1] = str(path[-1])
    return prefix + "__".join(words)


def names_a_key(name: str, root: Shape) -> bool:
    return name.partition("__")[0].lower() in root.fields


class OverrideReader:
    """Reads overrides into layers.

    Args:
        declared: The trees whose names a variable can reach. Each layer that is read joins them.
    """

    def __init__(self, root: Shape, prefix: str, declared: Sequence[Table], problems: list[Problem]) -> None:
        self._root = root
        self._prefix = prefix
        self._problems = problems
        self._names: dict[KeyPath, dict[str, set[str]]] = {}
        for tree in declared:
            self._declare(tree, (), root)

    def read(self, overrides: Sequence[Override]) -> Table:
        layer = Table()
        # A whole section in JSON comes before the single keys that refine it.
        for override in sorted(overrides, key=lambda override: (override.name.count("__"), override.name)):
            if self._is_for_others(override.name.upper()):
                continue
            path: tuple[str, ...] = ()
            try:
                path = self._path(override.name.split("__"))
                value = _parse(override, path, self._root)
            except InvalidError as error:
                self._problems.append(error.at(override.origin, path))
                continue
            table = Table()
            table.open(*path[:-1], origin=override.origin).put(path[-1], value, override.origin)
            self._declare(table, (), self._root)
            merge(layer, table, self._root)
        return layer

    def _is_for_others(self, name: str) -> bool:
        """Tell whether a variable with our prefix is no override, and so must not be reported as unknown."""
        if names_a_key(name, self._root):
            return False
        # DI_MCP_B_CLIENTS__... belongs to a container whose prefix is DI_MCP_B_.
        words = name.partition("__")[0].split("_")
        tails = ("_".join(words[start:]) for start in range(len(words) if words[0] else 0))
        return _SERVICE_LINK.fullmatch(name) is not None or any(
            (tail in CONTROLS and "__" not in name)
            or tail.startswith("INPUT_")
            or tail.lower() in self._root.fields
            for tail in tails
        )

    def _declare(self, table: Table, path: KeyPath, shape: Shape) -> None:
        for key, value in table.items():
            if shape.kind in {"map", "json"}:
                names = self._names.setdefault(path, {})
                for spelling in _spellings(key):
                    names.setdefault(spelling, set()).add(key)
            if isinstance(value, Table):
                self._declare(value, (*path, key), shape.child(key))

    def _path(self, words: list[str]) -> tuple[str, ...]:
        check_depth(len(words))
        path: tuple[str, ...] = ()
        shape, used = self._root, 0
        while used < len(words):
            if shape.kind == "model":
                key, length = self._field(shape, words, used), 1
            elif shape.kind in {"map", "json"} and words[used:] != [""]:
                key, length = self._entry(path, shape, words[used:])
            else:
                whole = self._prefix + "__".join(words[:used])
                raise InvalidError("unknown variable.", fix=f"Set the whole value, in {whole}.")
            path, shape, used = (*path, key), shape.child(key), used + length
        return path

    def _field(self, shape: Shape, words: list[str], index: int) -> str:
        if words[index].lower() in shape.fields:
            return words[index].lower()
        known = [key.upper() for key in shape.fields] + list(CONTROLS if index == 0 else ())
        word = words[index].upper()
        nearest = re.findall(r"'(.*)'", did_you_mean(word, known))
        # One underscore in place of two is the commonest slip.
        split = [f"{key}__{word.removeprefix(key + '_')}" for key in known if word.startswith(key + "_")]
        nested = [
            guess for guess in split if shape.child(guess.partition("__")[0].lower()).kind in {"model", "map"}
        ]
        guesses = nested if nested and not (nearest and len(nearest[0]) >= len(word) - 2) else nearest
        if word.lower() in shape.child("defaults").fields:
            guesses = [f"DEFAULTS__{word}"]
        if not guesses:
            raise InvalidError(
                "unknown variable.", fix=f"In place of {word!r}, use one of: {list_names(known)}."
            )
        meant = self._prefix + "__".join([*words[:index], guesses[0], *words[index + 1 :]])
        raise InvalidError(f"unknown variable. Did you mean {meant}?")

    def _entry(self, path: KeyPath, shape: Shape, words: list[str]) -> tuple[str, int]:
        """Return the key of a map that `words` start with, and how many words it takes."""
        item = shape.child("")
        lengths = range(1, len(words) + 1) if item.kind in {"model", "json"} else [len(words)]
        scopes = [path, ("defaults", *path[2:])] if path[0] == "clients" and len(path) > 2 else [path]
        for length in lengths:
            typed = "__".join(words[:length])
            if item.kind == "model" and words[length:] and words[length].lower() not in item.fields:
                continue
            spelling = re.sub(r"\W", "_", typed).upper()
            matches = {key for scope in scopes for key in self._names.get(scope, {}).get(spelling, ())}
            if path[-1] == "env" and typed in matches:
                return typed, length
            if len({key.lower() for key in matches} if shape.holds_headers else matches) > 1:
                raise InvalidError(
                    f"is ambiguous: {typed} matches {' and '.join(map(repr, sorted(matches)))}.",
                    fix="Rename one of them, or give the exact name as a JSON key one level up.",
                )
            if matches:
                return min(matches), length
        return _new_key(path, shape, "__".join(words[: lengths[0]])), lengths[0]


def _new_key(path: KeyPath, shape: Shape, typed: str) -> str:
    if shape.holds_headers:
        return typed.replace("_", "-").title()
    return typed if path[-1] == "env" or not typed.isupper() else typed.lower()


def _spellings(key: str) -> list[str]:
    """Return the ways to write `key` in a variable's name, the one that every shell accepts first."""
    if key.isascii() and key.isalnum():
        return [key.upper()]
    exact = re.sub(r"\W", "_", key).upper()
    unaccented = "".join(
        char for char in unicodedata.normalize("NFKD", key) if not unicodedata.combining(char)
    )
    return [re.sub(r"[\W_]+", "_", unaccented).strip("_").upper() or exact, exact]


def _parse(override: Override, path: tuple[str, ...], root: Shape) -> Any:
    shape, text = root.at(path), override.text
    final = partial(final_text, origin=override.origin, shape=shape, is_secret=override.is_secret)
    opening = text.lstrip()[:1]
    if text == "null":
        return None
    if shape.kind in _TAKES_JSON.get(opening, ()):
        from di_mcp.config.sources.formats.jsonc import parse_jsonc

        return final(parse_jsonc(text, override.origin.source))
    if shape.kind == "list":
        if path[-1] == "args" and re.search(r"[,\s]", text.strip()):
            cause = "is ambiguous: an argument may hold commas and spaces."
            raise InvalidError(cause, fix='Write the list as JSON: ["--port", "8080"].')
        return final([item.strip() for item in text.split(",") if item.strip()])
    if shape.kind == "map" or (shape.kind == "model" and path[-1] not in {"auth", "oauth", "search"}):
        raise InvalidError(
            "must be a JSON object.",
            fix="To set one key in it, end the name in two underscores and that key.",
        )
    return Unquoted(text) if shape.kind == "json" and reads_as_json(text) else final(text)


def final_text(value: Any, origin: Origin, shape: Shape, *, is_secret: bool = False) -> Any:
    """Mark all text in `value` as literal, apart from `${context:key}` where that works and is no secret."""
    if type(value) in (list, tuple):
        return [final_text(item, origin, shape.child(0), is_secret=is_secret) for item in value]
    if isinstance(value, Table):
        for key, item in value.items():
            value.put(key, final_text(item, origin, shape.child(key), is_secret=is_secret), origin)
    elif type(value) is str and is_secret:
        return Expanded.of(value, substituted={value: "secret file"})
    elif type(value) is str:
        return with_context_keys(value) if shape.takes_context else Expanded.of(value)
    return value
