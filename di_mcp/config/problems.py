"""Collects what is wrong with the settings, and reports it in one error that quotes no value."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from di_mcp.config.key_shapes import shape_of
from di_mcp.errors import ConfigError, did_you_mean, list_names

logger = logging.getLogger("di_mcp.config")

KeyPath = tuple[str | int, ...]

_MOST_SHOWN = 50
_CAUSES = {
    "missing": "is missing.",
    "model_type": "must be a mapping of keys to values.",
    "dict_type": "must be a mapping of keys to values.",
    "tuple_type": "must be a list.",
    "string_type": "must be text.",
    "path_type": "must be a path.",
    "bool_type": "must be true or false.",
    "bool_parsing": "must be true or false.",
    "int_type": "must be a whole number.",
    "int_parsing": "must be a whole number.",
}


class InvalidError(ValueError):
    """A bad value or file, as validators and readers report it. Its text never quotes a value.

    With `skips_client`, a mistake in another host's file only disables its client, with a warning.
    """

    def __init__(
        self, cause: str, *, fix: str | None = None, key: str = "", line: int = 0, skips_client: bool = False
    ) -> None:
        super().__init__(cause)
        self.fix = fix
        self.key = key
        self.line = line
        self.skips_client = skips_client

    def at(self, where: object, path: KeyPath = ()) -> "Problem":
        """Return this error as a problem with the key at `path`, written in the place `where`."""
        return Problem(str(self), path, str(where), self.fix)


class Problem(NamedTuple):
    """One mistake in the settings: its cause, its key, and the file and line or variable that holds it."""

    cause: str
    path: KeyPath = ()
    where: str = ""
    fix: str | None = None
    skips_client: bool = False

    @property
    def client(self) -> str | None:
        return str(self.path[1]) if len(self.path) > 1 and self.path[0] == "clients" else None

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, dotted(self.path), self.cause) if part)


class Hints:
    """Suggests a name for the first mistakes only. Each hint searches every name, and so is slow."""

    def __init__(self) -> None:
        self._asked = 0

    def did_you_mean(self, name: str, known: Iterable[str]) -> str:
        self._asked += 1
        return did_you_mean(name, known) if self._asked <= _MOST_SHOWN else ""


def dotted(path: KeyPath) -> str:
    """Join a key path with dots. If `NAME=value` was typed in place of a name, leave out the value."""
    keys = [str(key) for key in path]
    if len(keys) > 1 and keys[-2] in {"env", "headers"}:
        keys[-1] = re.sub(r"(?s)([:=\s]).+", r"\1...", keys[-1])
    return ".".join(keys)


def config_error(problems: Sequence[Problem]) -> ConfigError:
    """Return one error that lists the problems."""
    problems = list(dict.fromkeys(problems))
    clients = {problem.client for problem in problems}
    client = problems[0].client if len(clients) == 1 else None
    if len(problems) == 1:
        return ConfigError(str(problems[0]), client=client, fix=problems[0].fix)
    lines = [f"- {each}" + (f"\n  Fix: {each.fix}" if each.fix else "") for each in problems[:_MOST_SHOWN]]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"- and {len(problems) - _MOST_SHOWN} more.")
    return ConfigError("\n".join([f"{len(problems)} problems in the settings:", *lines]), client=client)


@contextmanager
def fatal_at(where: object, path: KeyPath = ()) -> Iterator[None]:
    """End the load with a ConfigError that names the place, if the block raises an InvalidError."""
    try:
        yield
    except InvalidError as error:
        raise config_error([error.at(f"{where}:{error.line}" if error.line else where, path)]) from None


def problems_in(error: ValidationError, model: type[BaseModel]) -> Iterator[Problem]:
    """Yield pydantic's errors as problems, without their input values."""
    hints = Hints()
    for detail in error.errors(include_url=False):
        path = tuple(key for key in detail["loc"] if key != "[key]")
        context = detail.get("ctx", {})
        if isinstance(invalid := context.get("error"), InvalidError):
            yield invalid.at("", (*path, invalid.key) if invalid.key else path)
        elif detail["type"] == "extra_forbidden":
            known = shape_of(model).at(path[:-1]).fields
            hint = hints.did_you_mean(str(path[-1]).lower(), known)
            fix = None if hint else f"Use one of: {list_names(known)}."
            yield Problem(f"unknown key.{hint}", path, fix=fix)
        elif detail["type"] == "literal_error":
            hint = did_you_mean(str(detail["input"]).lower(), re.findall(r"'(.*?)'", context["expected"]))
            yield Problem(f"must be {context['expected']}.{hint}", path)
        else:
            cause = _CAUSES.get(detail["type"]) or detail["msg"].replace("Input should", "must") + "."
            yield Problem(cause, path)
