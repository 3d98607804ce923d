"""The pydantic-settings sources of `MCPSettings`. The stock ones lower-case names and keep no origins."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from di_mcp.config.key_shapes import shape_of
from di_mcp.config.problems import InvalidError, Problem, config_error
from di_mcp.config.sources.config_files import FileReader
from di_mcp.config.sources.env_overrides import Override, OverrideReader, names_a_key
from di_mcp.config.sources.environment import Environment
from di_mcp.config.sources.interpolation import read_secret
from di_mcp.config.tree import Layer, Origin, Source, Table, as_layer, merge


class SourceValues(Table):
    """What a source returns: its values, for later sources to see, and their layers, for the merge.

    Attributes:
        layers: The weakest first. Overrides stay as typed, since they may name what another source declares.
        files: The files that were read or looked for.
    """

    def __init__(
        self, table: Table, layers: Sequence[Layer | list[Override]], files: Sequence[Path] = ()
    ) -> None:
        self.update(table)
        self.origins = table.origins
        self.layers = layers
        self.files = files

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
                try:
                    overrides.append(Override(name, read_secret(path), origin, is_secret=True))
                except InvalidError as error:
                    raise config_error([error.at("")]) from None
        yield overrides


class ConfigFilesSource(StandardSource):
    """The config files, their profile's files, and the files that they import."""

    def __call__(self) -> SourceValues:
        reader = FileReader(self._root, self.environment.variables, self.environment.folder)
        stronger = (values for values in self.settings_sources_data.values() if isinstance(values, Table))
        importer = next((values for values in stronger if "import" in values), None)
        layers = reader.read_all(self.environment.config_paths, importer)
        return SourceValues(self._merged([layer.table for layer in layers]), layers, reader.files)
