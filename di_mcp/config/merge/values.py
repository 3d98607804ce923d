"""Makes single values final: variables expanded and paths absolute."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from di_mcp.config.key_shapes import SCALAR, Shape
from di_mcp.config.problems import InvalidError, KeyPath, Problem, UnusableClientError, config_error, logger
from di_mcp.config.size_limits import ExpansionError
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.sources.formats import windows_paths
from di_mcp.config.sources.interpolation import Variables
from di_mcp.config.text import Expanded, Verbatim, substitutions_in
from di_mcp.config.tree import Computed, Origin, Table, Unsupported


class ValueResolver:
    """Resolves the values of one tree. A value that fails is reported, and stays as it was written.

    Attributes:
        origins: Where each key that was kept came from.
        problems: What is wrong so far.
    """

    def __init__(self, root: Shape, variables: Variables, problems: Iterable[Problem] = ()) -> None:
        self._root = root
        self._variables = variables
        self.origins: dict[KeyPath, Origin] = {}
        self.problems = list(problems)

    def resolve_leniently(self, table: Table, path: KeyPath) -> dict[str, Any]:
        """Resolve settings that may never be used, leaving out each key that lacks a variable."""
        before = len(self.problems)
        values = self.resolve_table(table, path)
        failed = {problem.path[len(path)] for problem in self.problems[before:]}
        del self.problems[before:]
        return {key: value for key, value in values.items() if key not in failed}

    def expand(self, value: str | Computed, origin: Origin, shape: Shape = SCALAR) -> str | None:
        """Return the text with its variables expanded. A problem is raised, not reported."""
        if isinstance(value, Computed):
            texts = [self._variables.expand(text, origin) for text in value.texts]
            made = value.function(*texts)
            return made and Expanded.of(made, substituted=substitutions_in(texts))
        if not origin.source.is_file:
            return value
        text = self._variables.expand(value, origin, takes_context=shape.takes_context)
        return Expanded.of(text) if "${" in text and not isinstance(text, Expanded) else text

    def report(self, cause: str, path: KeyPath, fix: str | None, *, skips_client: bool = False) -> None:
        """Add a problem, at the place where its key, or the nearest one above it, was written."""
        parents = (path[:length] for length in range(len(path), 0, -1))
        where = next((str(self.origins[parent]) for parent in parents if parent in self.origins), "")
        self.problems.append(Problem(cause, path, "" if where == "code" else where, fix, skips_client))

    def resolve(self, value: Any, path: KeyPath, origin: Origin) -> Any:
        if isinstance(value, Table):
            return self.resolve_table(value, path)
        if isinstance(value, list | tuple) and not isinstance(value, Computed):
            return [self.resolve(item, (*path, index), origin) for index, item in enumerate(value)]
        shape = self._root.at(path)
        try:
            if isinstance(value, str) and not isinstance(value, Verbatim) and origin.source.is_file:
                _check_escapes(value, path, origin)
            if isinstance(value, str | Computed):
                value = self.expand(value, origin, shape)
            if shape.kind == "path" and isinstance(value, str | Path):
                if value == "" or "\0" in str(value):
                    raise InvalidError("is blank, or not a path.")
                return absolute(value, origin.source.folder)
        except ExpansionError as error:
            raise config_error([error.at(origin, path)]) from None
        except InvalidError as error:
            self.report(str(error), path, error.fix, skips_client=isinstance(error, UnusableClientError))
        return value

    def resolve_table(self, table: Table, path: KeyPath) -> dict[str, Any]:
        values, shape = {}, self._root.at(path)
        for key, value in table.items():
            here, child = (*path, key), shape.child(key)
            if value is None and child.kind != "json" and (shape.kind == "map" or key in shape.fields):
                continue  # null restores the default
            self.origins[here] = table.origins[key]
            if isinstance(value, Unsupported):
                cause = f"is not supported, and {value.consequence}."
                fix = f"Disable this client, or accept that: in your own file, give it `{key}: null`."
                self.report(cause, here, fix, skips_client=value.skips_client)
                continue
            resolved = self.resolve(value, here, table.origins[key])
            if resolved is not None or value is None:  # a computed None leaves the key out
                values[key] = resolved
        return values


def _check_escapes(value: str, path: KeyPath, origin: Origin) -> None:
    """Point out a Windows path that lost its backslashes between double quotes."""
    typed = windows_paths.as_typed(value)
    if windows_paths.is_path(typed, str(path[-1])):
        raise InvalidError("is a Windows path whose backslashes became escapes.", fix="Use 'single quotes'.")
    if windows_paths.may_be_path(typed):
        logger.warning("%s", Problem(windows_paths.AMBIGUOUS, path, str(origin)))
