"""The pydantic-settings sources of `MCPSettings`. The stock ones lower-case names and keep no origins."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from di_mcp.config.key_shapes import shape_of
from di_mcp.config.problems import InvalidError, Problem, config_error, fatal_at
from di_mcp.config.sources.env_overrides import Override, OverrideReader, final_text, names_a_key
from di_mcp.config.sources.environment import PYPROJECT, Environment
from di_mcp.config.sources.filesystem import absolute
from di_mcp.config.sources.interpolation import OWN_SYNTAX, read_secret
from di_mcp.config.tree import Layer, Origin, Source, Table, as_layer, check_depth, merge
from di_mcp.errors import ConfigError


class SourceValues(Table):
    """What a source returns: its values, for later sources to see, and their layers, for the merge.

    Attributes:
        layers: The weakest first. Overrides stay as typed, since they may name what another source declares.
    """

    def __init__(self, table: Table, layers: Sequence[Layer | list[Override]]) -> None:
        self.update(table)
        self.origins = table.origins
        self.layers = layers

    def __repr__(self) -> str:
        return f"<values for {', '.join(self)}>"  # pydantic-settings can log it


class StandardSource(PydanticBaseSettingsSource):
    """A source that reads all its values at once."""

    def __init__(self, settings_cls: type[BaseSettings], environment: Environment) -> None:
        super().__init__(settings_cls)
        self.environment = environment
        self._root = shape_of(settings_cls)

    def get_field_value(self, field: Any, field_name: str) -> tuple[Any, str, bool]:
        return None, field_name, False

    def _merged(self, tables: list[Table]) -> Table:
        if len(tables) == 1:
            return tables[0]
        merged = Table()
        for table in tables:
            merge(merged, table, self._root)
        return merged


class ArgumentsSource(StandardSource):
    """The keyword arguments of `load`."""

    def __call__(self) -> SourceValues:
        request = self.environment.request
        layer = as_layer(request.overrides, Source("code", request.folder), self._root)
        return SourceValues(layer.table, [layer])


class _OverridesSource(StandardSource):
    """A source of names such as `DI_MCP_CLIENTS__WIKI__URL`."""

    def __call__(self) -> SourceValues:
        prefix = self.environment.prefix or ""
        layers = list(self._layers(prefix)) if prefix else []
        problems: list[Problem] = []
        tables = [OverrideReader(self._root, prefix, [], problems).read(layer) for layer in layers]
        if bad_imports := [problem for problem in problems if problem.path == ("import",)]:
            raise config_error(bad_imports)  # the others are judged in the merge, which knows every name
        return SourceValues(self._merged(tables), layers)

    @abstractmethod
    def _layers(self, prefix: str) -> Iterator[list[Override]]: ...


class EnvironmentSource(_OverridesSource):
    """The variables of the process."""

    def _layers(self, prefix: str) -> Iterator[list[Override]]:
        yield [
            Override(name[len(prefix) :], value, Origin(Source(name, self.environment.folder)))
            for name, value in self.environment.process.items()
            if name.upper().startswith(prefix)
        ]


class DotEnvSource(_OverridesSource):
    """The .env files beside the first config file and in the current folder."""

    def _layers(self, prefix: str) -> Iterator[list[Override]]:
        for path, assignments in self.environment.dotenv.items():
            yield [
                Override(name[len(prefix) :], value, Origin(Source(f"{name} in {path}", path.parent), line))
                for name, value, line in assignments
                if name.upper().startswith(prefix)
            ]


class SecretsFolderSource(_OverridesSource):
    """The files of the secrets folder that are named like an override, with or without the prefix."""

    def _layers(self, prefix: str) -> Iterator[list[Override]]:
        overrides = []
        for upper, path in self.environment.secrets.items():
            if upper.startswith(prefix) or names_a_key(upper, self._root):
                name = path.name[len(prefix) :] if upper.startswith(prefix) else path.name
                origin = Origin(Source(str(path), self.environment.folder))
                with fatal_at(""):
                    overrides.append(Override(name, read_secret(path), origin, is_secret=True))
        yield overrides


class ConfigFilesSource(StandardSource):
    """The config files, their profile's files, and the files that they import, ours or another host's."""

    def __call__(self) -> SourceValues:
        self._problems: list[Problem] = []
        self._imported: set[str] = set()
        configs = [(self._read(path), path) for path in self.environment.config_paths]
        # The `import` of a stronger source replaces those of the files.
        stronger = (values for values in self.settings_sources_data.values() if isinstance(values, Table))
        importer = next((values for values in stronger if "import" in values), None)
        importers = [(importer, [])] if importer else [(config.table, [path]) for config, path in configs]
        imported = [layer for table, chain in importers for layer in self._imports(table, chain)]
        if self._problems:  # with a file missing, most other complaints would be false
            raise config_error(self._problems)
        layers = [*imported, *(config for config, _ in configs)]
        return SourceValues(self._merged([layer.table for layer in layers]), layers)

    def _read(self, path: Path, importer: Origin | None = None) -> Layer:
        source = Source(str(path), path.parent, OWN_SYNTAX, is_file=True)
        try:
            table = self._translate(self.environment.read_config(path, source), path, source)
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
            if os.path.realpath(path) not in self._imported:
                self._imported.add(os.path.realpath(path))
                layer = self._read(path, origin)
                yield from self._imports(layer.table, [*chain, path])
                yield layer

    def _import_path(self, name: object, origin: Origin, chain: Sequence[Path]) -> Path:
        if not isinstance(name, str | Path) or not str(name).isprintable():
            raise InvalidError("must be a list of paths.")
        path = absolute(self.environment.variables.expand(str(name), origin), origin.source.folder)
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

            translated = translate(documents, path, source, self.environment)
            if translated is not None:
                return translated
            if not table.keys() & self._root.fields.keys():
                refuse_unknown(table, path)
        if len(documents) > 1:
            raise InvalidError("holds several YAML documents.", fix="Remove the --- between them.")
        return table


class Collector(StandardSource):
    """Asks the sources that a class chooses, and keeps their values apart: a merge would lose the origins.

    It is itself a source, and is placed after each of the others.
    """

    def __init__(self, settings_cls: type[BaseSettings], environment: Environment) -> None:
        super().__init__(settings_cls, environment)
        self._layers: list[Layer | list[Override]] = []
        self._waiting: list[PydanticBaseSettingsSource] = []

    def collect(self) -> list[Layer | list[Override]]:
        """Return the layers of all sources, the weakest first."""
        try:
            self._ask_sources()
            return self._layers
        except Exception as error:
            is_our_source = bool(self._waiting) and isinstance(self._waiting[0], StandardSource)
            if isinstance(error, ConfigError) or is_our_source:
                raise
            cause = f"failed with {type(error).__name__}, whose text may hold a secret and is left out."
        # Out here, so that no cause holds a value. A stock source reads as soon as the hook builds it.
        hook = f"{self.settings_cls.__name__}.settings_customise_sources"
        raise ConfigError(
            f"{_name_of(self._waiting[0]) if self._waiting else hook}: {cause}",
            fix="Call it by itself to see the error, or have it raise a ConfigError.",
        )

    def _ask_sources(self) -> None:
        cls, environment = self.settings_cls, self.environment
        chosen = cls.settings_customise_sources(
            cls,
            init_settings=ArgumentsSource(cls, environment),
            env_settings=EnvironmentSource(cls, environment),
            dotenv_settings=DotEnvSource(cls, environment),
            file_secret_settings=SecretsFolderSource(cls, environment),
        )
        self._waiting = list(chosen)
        # The hook has no argument for the files, so a subclass that lists its arguments leaves them out.
        if not any(isinstance(source, ConfigFilesSource) for source in chosen):
            self._waiting.append(ConfigFilesSource(cls, environment))
        sources = tuple(each for source in self._waiting for each in (source, self))

        class Asker(BaseSettings, extra="ignore"):
            """Only a `BaseSettings` can show each source what the earlier ones gave."""

            @classmethod
            def settings_customise_sources(cls, *_: Any, **__: Any) -> tuple[PydanticBaseSettingsSource, ...]:
                return sources

        Asker()

    def __call__(self) -> dict[str, Any]:
        name = _name_of(self._waiting[0])
        values = self.settings_sources_data[name]
        self._layers[:0] = values.layers if isinstance(values, SourceValues) else [self._layer(values, name)]
        del self._waiting[0]
        return {}

    def _layer(self, values: dict[str, Any], name: str) -> Layer:
        """Turn the values of a subclass's own source into a layer."""
        if not all(isinstance(key, str) for key in values):
            raise ConfigError(f"{name}: a key is not text.", fix="Return top-level keys, such as clients.")
        layer = as_layer(values, Source(name, self.environment.folder), self._root)
        if "import" in layer.table:
            raise ConfigError(f"{name}: import: this source cannot name files.", fix="Pass them to load().")
        return layer._replace(table=final_text(layer.table, Origin(layer.source), self._root))


def _name_of(source: object) -> str:
    """Return the name under which pydantic-settings keeps a source's values."""
    return getattr(source, "__name__", type(source).__name__)
