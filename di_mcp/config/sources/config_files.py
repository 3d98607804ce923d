"""Reads config files, and the files that they import, into layers."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from di_mcp.config.key_shapes import Shape
from di_mcp.config.problems import InvalidError, Problem, config_error
from di_mcp.config.size_limits import check_depth
from di_mcp.config.sources.environment import PYPROJECT
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.sources.formats import read_documents
from di_mcp.config.sources.interpolation import OWN_SYNTAX, Variables
from di_mcp.config.tree import Layer, Origin, Source, Table


class FileReader:
    """Reads the config files of one load, and translates those of other hosts.

    Attributes:
        files: Every file that was read or looked for.
    """

    def __init__(self, root: Shape, variables: Variables, folder: Path) -> None:
        self._root = root
        self._variables = variables
        self._folder = folder
        self._problems: list[Problem] = []
        self._seen: set[str] = set()
        self.files: list[Path] = []

    def read_all(self, paths: Sequence[Path], importer: Table | None) -> list[Layer]:
        """Return the imported files, then `paths`. The `import` of `importer` replaces that of the files."""
        configs = [(self._read(path), path) for path in paths]
        importers = [(importer, [])] if importer else [(config.table, [path]) for config, path in configs]
        imported = [layer for table, chain in importers for layer in self._imports(table, chain)]
        if self._problems:  # with a file missing, most other complaints would be false
            raise config_error(self._problems)
        return [*imported, *(config for config, _ in configs)]

    def _read(self, path: Path, importer: Origin | None = None) -> Layer:
        self.files.append(path)
        source = Source(str(path), path.parent, OWN_SYNTAX, is_file=True)
        try:
            table = self._translate(read_documents(path, source), path, source)
        except InvalidError as error:
            cause = f"{error} It is imported by {importer}." if importer else str(error)
            self._problems.append(Problem(cause, where=str(Origin(source, error.line)), fix=error.fix))
            table = Table()
        return Layer(table, source, path if importer else None)

    def _imports(self, table: Table, chain: Sequence[Path]) -> Iterator[Layer]:
        """Yield the files under `import`, each after its own imports. `chain` holds those that led here."""
        names = table.get("import") or []
        for name in names if isinstance(names, list | tuple) else [names]:
            origin = table.origins["import"]
            try:
                path = self._import_path(name, origin, chain)
            except InvalidError as error:
                self._problems.append(error.at(origin, ("import",)))
                continue
            if os.path.realpath(path) not in self._seen:
                self._seen.add(os.path.realpath(path))
                layer = self._read(path, origin)
                yield from self._imports(layer.table, [*chain, path])
                yield layer

    def _import_path(self, name: object, origin: Origin, chain: Sequence[Path]) -> Path:
        if not isinstance(name, str | Path) or not str(name).isprintable():
            raise InvalidError("must be a list of paths.")
        path = absolute(self._variables.expand(str(name), origin), origin.source.folder)
        if os.path.realpath(path) in map(os.path.realpath, chain):
            cycle = " -> ".join(map(str, [*chain, path]))
            raise InvalidError(f"the imports form a cycle: {cycle}.", fix="Remove one of them.")
        check_depth(len(chain), "imports are")
        return path

    def _translate(self, documents: list[Table], path: Path, source: Source) -> Table:
        table = documents[0] if documents else Table()
        if path.name == PYPROJECT:
            if "di-mcp" not in table.table("tool"):
                raise InvalidError("has no [tool.di-mcp] table.")
            return table.table("tool").table("di-mcp")
        for key in list(table):
            if key == "$schema" or key.startswith("x-"):  # for editors, and a place for YAML anchors
                del table[key]
        if "clients" not in table and table.keys() - self._root.fields.keys():
            from di_mcp.config.sources.dialects import refuse_unknown, translate

            translated = translate(documents, path, source, self._folder, self._variables, self.files)
            if translated is not None:
                return translated
            if not table.keys() & self._root.fields.keys():
                refuse_unknown(table, path)
        if len(documents) > 1:
            raise InvalidError("holds several YAML documents.", fix="Remove the --- between them.")
        return table
