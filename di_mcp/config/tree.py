"""Unvalidated settings as nested tables in which every key knows where it was written, and their limits.

The limits turn a wrong file or a runaway reference into a quick error. A tenant's input has its own.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from di_mcp.config.key_shapes import Shape
from di_mcp.config.problems import InvalidError, fatal_at
from di_mcp.config.text import children

_LONG_KEY = 1024  # shorter keys are not worth counting
_MAX_DEPTH = 64
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 16_000_000


@dataclass(eq=False, repr=False)
class Source:
    """A file, a variable or code.

    Attributes:
        label: Its name in messages.
        folder: What its relative paths start from.
        syntax: Finds the variables in its text. None means that the text is final.
        constants: The values of its host's own variables, such as `workspaceFolder`. A VS Code
            input has its default under `input:ID`, and `password:ID` if it is secret.
        properties: Its own keys that a variable may name, as in Spring. The environment wins over them.
        skips_unset: Whether an unset variable costs only its client.
        rank: Its place among the layers. The higher wins.
        is_file: Whether it is a config file, and so gives its clients a working folder.
    """

    label: str
    folder: Path | None = None
    syntax: re.Pattern[str] | None = None
    constants: Mapping[str, str] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    skips_unset: bool = False
    rank: int = 0
    is_file: bool = False


class Origin(NamedTuple):
    """Where a key was written. `syntax` and `file` are set only where they differ from those of `source`.

    For a program's arguments, `in_env` has the names in its `env`, which the program may fill in itself.
    """

    source: Source
    line: int = 0
    syntax: re.Pattern[str] | None = None
    file: Path | None = None
    in_env: frozenset[str] = frozenset()

    def __str__(self) -> str:
        label = str(self.file or self.source.label)
        return f"{label}:{self.line}" if self.line else label


class Unsupported(NamedTuple):
    """Another host's key that is unsafe to ignore. An enabled client with it is an error, or skipped."""

    consequence: str
    skips_client: bool = False


class Computed(NamedTuple):
    """A value that is made from texts once their variables are expanded. None leaves the key out."""

    function: Callable[..., str | None]
    texts: tuple[str, ...]


class Table(dict[str, Any]):
    """A mapping with an origin for each key."""

    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}

    def put(self, key: str, value: Any, origin: Origin) -> None:
        self[key] = value
        self.origins[key] = origin

    def add(self, key: str, value: Any, origin: Origin) -> None:
        """Put a key that was read from a file. Refuse one that is there already."""
        if len(key) > _LONG_KEY:  # each problem or warning repeats the keys above it
            names = Expansion("a long key, counted for each value under it, makes", "Shorten it.")
            names.add(characters=len(key) * _count_values(value), line=origin.line)
        if key in self:
            first = self.origins[key].line
            raise InvalidError(
                f"the key {key!r} is given twice, first on line {first}.", fix="Keep one.", line=origin.line
            )
        self.put(key, value, origin)

    def table(self, *keys: str) -> "Table":
        """Return the table that `keys` lead to, or an empty one if something else or nothing is there."""
        table = self
        for key in keys:
            table = value if isinstance(value := table.get(key), Table) else Table()
        return table

    def without(self, keys: Iterable[str]) -> "Table":
        left_out, rest = set(keys), Table()
        for key, value in self.items():
            if key not in left_out:
                rest.put(key, value, self.origins[key])
        return rest

    def open(self, *keys: str, origin: Origin) -> "Table":
        """Return the table that `keys` lead to, putting tables on the way if need be."""
        table = self
        for key in keys:
            if not isinstance(table.get(key), Table):
                table.put(key, Table(), origin)
            table = table[key]
        return table

    def rank(self, key: str) -> int:
        """Return the rank of the latest layer that wrote at or under `key`."""
        below = self.table(key)
        return max([self.origins[key].source.rank, *map(below.rank, below)])


def _count_values(value: Any) -> int:
    return 1 + sum(map(_count_values, children(value)))


class Layer(NamedTuple):
    """The keys of one file, or of one source that is not a file."""

    table: Table
    source: Source
    imported_from: Path | None = None


def as_layer(values: Mapping[str, Any], source: Source, root: Shape) -> Layer:
    """Turn mappings and settings objects from code into tables."""
    with fatal_at(source.label):
        return Layer(_as_tree(values, Origin(source), root, 0), source)


def _as_tree(value: Any, origin: Origin, shape: Shape, depth: int) -> Any:
    check_depth(depth)
    if hasattr(type(value), "__given_keys__"):  # a settings object
        value = value.__given_keys__()
    if not isinstance(value, Mapping) or shape.kind not in {"model", "map", "json"}:
        return value
    table = Table()
    for name, item in value.items():
        key = str(name).removesuffix("_") if shape.kind == "model" else str(name)
        table.put(key, _as_tree(item, origin, shape.child(key), depth + 1), origin)
    return table


def merge(target: Table, layer: Table, shape: Shape) -> None:
    """Lay `layer` over `target`, which is changed. Tables merge; everything else replaces."""
    headers = {name.lower(): name for name in target} if shape.holds_headers else {}
    for name, value in layer.items():
        key = headers.pop(name.lower(), name)
        if isinstance(value, Table):
            merge(target.open(key, origin=layer.origins[name]), value, shape.child(key))
        elif value is None and isinstance(target.get(key), Unsupported):
            del target[key]
        else:
            target.put(key, value, layer.origins[name])


class TooDeepError(InvalidError):
    """Something is nested past the limit. `what` starts the message."""

    def __init__(self, what: str = "is", *, line: int = 0) -> None:
        super().__init__(f"{what} nested more than {_MAX_DEPTH} levels deep.", line=line)


class ExpansionError(InvalidError):
    """Something expands past the limit. It ends the load, since each further key would fail too."""


def check_depth(depth: int, what: str = "is", *, line: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise TooDeepError(what, line=line)


class Expansion:
    """Counts what one step of loading is about to make, such as the copies that YAML aliases stand for.

    Args:
        what: Starts the error's message, as in "its aliases expand to".
        fix: The error's advice.
    """

    def __init__(self, what: str, fix: str) -> None:
        self._what = what
        self._fix = fix
        self._values = 0
        self._characters = 0

    def add(self, values: int = 0, characters: int = 0, *, line: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > _MAX_VALUES:
            limit = f"{_MAX_VALUES:,} values"
        elif self._characters > _MAX_CHARACTERS:
            limit = f"{_MAX_CHARACTERS:,} characters"
        else:
            return
        raise ExpansionError(f"{self._what} more than {limit}.", fix=self._fix, line=line)

    def add_copies(self, value: Any, times: int = 1, *, line: int = 0) -> None:
        """Count `times` copies of a value, with all the keys and values inside it."""
        characters = len(value) if isinstance(value, str) else 0
        if isinstance(value, dict):
            characters = sum(len(str(key)) for key in value)
        self.add(times, times * characters, line=line)
        for item in children(value):
            self.add_copies(item, times, line=line)
