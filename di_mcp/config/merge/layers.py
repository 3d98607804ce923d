"""Collects the layers of all sources, and merges them into one tree with variables not yet expanded."""

from collections.abc import Sequence
from typing import Any

from pydantic_settings import BaseSettings, PydanticBaseSettingsSource

from di_mcp.config.key_shapes import Shape
from di_mcp.config.merge.precedence import warn_of_lifted_filters
from di_mcp.config.models.sections import LOCK_NAME
from di_mcp.config.problems import Problem, logger
from di_mcp.config.sources import standard
from di_mcp.config.sources.env_overrides import Override, OverrideReader, final_text
from di_mcp.config.sources.environment import Environment, nothing_found
from di_mcp.config.sources.standard import SourceValues, StandardSource
from di_mcp.config.tree import Layer, Origin, Source, Table, as_layer, merge
from di_mcp.errors import ConfigError


class Collector(StandardSource):
    """Asks the sources that a class chooses, and keeps their values apart: a merge would lose the origins.

    It is itself a source, and is placed after each of the others.
    """

    def __init__(self, settings_cls: type[BaseSettings], environment: Environment) -> None:
        super().__init__(settings_cls, environment)
        self._results: list[SourceValues] = []
        self._waiting: list[PydanticBaseSettingsSource] = []

    def collect(self) -> list[SourceValues]:
        """Return what each source gives, the weakest first."""
        try:
            self._ask_sources()
            return self._results
        except Exception as error:
            if isinstance(error, ConfigError) or (
                self._waiting and isinstance(self._waiting[0], StandardSource)
            ):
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
            init_settings=standard.ArgumentsSource(cls, environment),
            env_settings=standard.EnvironmentSource(cls, environment),
            dotenv_settings=standard.DotEnvSource(cls, environment),
            file_secret_settings=standard.SecretsFolderSource(cls, environment),
        )
        self._waiting = list(chosen)
        # The hook has no argument for the files, so a subclass that lists its arguments leaves them out.
        if not any(isinstance(source, standard.ConfigFilesSource) for source in chosen):
            self._waiting.append(standard.ConfigFilesSource(cls, environment))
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
        self._results.insert(
            0, values if isinstance(values, SourceValues) else self._layer_from(values, name)
        )
        del self._waiting[0]
        return {}

    def _layer_from(self, values: dict[str, Any], name: str) -> SourceValues:
        """Turn the values of a subclass's own source into a layer."""
        if not all(isinstance(key, str) for key in values):
            raise ConfigError(f"{name}: a key is not text.", fix="Return top-level keys, such as clients.")
        layer = as_layer(values, Source(name, self.environment.folder), self._root)
        if "import" in layer.table:
            raise ConfigError(f"{name}: import: this source cannot name files.", fix="Pass them to load().")
        return SourceValues(final_text(layer.table, Origin(layer.source), self._root), [layer])


def _name_of(source: object) -> str:
    """Return the name under which pydantic-settings keeps a source's values."""
    return getattr(source, "__name__", type(source).__name__)


def merge_layers(
    layers: Sequence[Layer | list[Override]], root: Shape, environment: Environment
) -> tuple[Table, list[Problem]]:
    """Return the tree, in which a later layer wins, and what is wrong so far."""
    tree, problems, reader = Table(), list[Problem](), None
    for rank, layer in enumerate(layers):
        if isinstance(layer, Layer):
            layer.source.rank = rank
            _merge_layer(tree, layer.table, root, problems)
        elif layer:
            for override in layer:
                override.origin.source.rank = rank
            if reader is None:  # a variable also reaches the names that a stronger layer declares
                stronger = [each.table for each in layers[rank:] if isinstance(each, Layer)]
                reader = OverrideReader(root, environment.prefix or "", [tree, *stronger], problems)
            _merge_layer(tree, reader.read(layer), root, problems)

    tables, paths = [layer for layer in layers if isinstance(layer, Layer)], environment.config_paths
    is_declared = any(layer.source.is_file or "clients" in layer.table for layer in tables)
    if not (is_declared or tree.get("clients") or problems):
        raise nothing_found(environment.folder, environment.prefix)
    if not tree and not problems:
        logger.warning("%s is empty, so there are no clients.", paths[0])
    if "import" in tree:
        tree["import"] = [layer.imported_from for layer in tables if layer.imported_from]
    if isinstance(tree.get("lock"), Table | None) and tree.table("lock").get("path") is None:
        default = Origin(Source("default", paths[0].parent if paths else environment.folder))
        tree.open("lock", default).put("path", LOCK_NAME, default)
    return tree, problems


def _merge_layer(tree: Table, layer: Table, root: Shape, problems: list[Problem]) -> None:
    for key in ("clients", "defaults", "toolsets"):
        if key in layer and layer[key] is None:  # its entries are commented out; that removes nothing
            del layer[key]
    clients = layer.table("clients")
    for name, client in clients.items():
        if client is None and name not in tree.table("clients"):
            fix = "Give it a command or a url, indented below its name."
            problems.append(Problem("is empty.", ("clients", name), str(clients.origins[name]), fix))
    warn_of_lifted_filters(tree, layer)
    merge(tree, layer, root)
