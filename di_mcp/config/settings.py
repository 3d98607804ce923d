"""`MCPSettings`, which holds all other settings and loads them."""

from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self, Unpack

from pydantic import BaseModel, Field, PrivateAttr, ValidationError
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from di_mcp.config.key_shapes import shape_of
from di_mcp.config.keys import SettingsKeys
from di_mcp.config.merge.layers import merge_layers
from di_mcp.config.merge.resolver import Resolver
from di_mcp.config.models.client import ClientDefaults, ClientSettings
from di_mcp.config.models.fields import (
    IMPORT_STRING_SCHEMA,
    ONE_OR_MANY,
    EncryptionKey,
    Importable,
    Name,
    Seconds,
    Secret,
    importable,
)
from di_mcp.config.models.sections import ClientInfoSettings, LockSettings, ResultsSettings, ToolsetSettings
from di_mcp.config.models.settings_base import Settings, section, setting
from di_mcp.config.models.tenants import TenantsSettings
from di_mcp.config.problems import KeyPath, config_error, problems_in
from di_mcp.config.sources.environment import Environment, LoadRequest, client_repair
from di_mcp.config.sources.interpolation import DEFAULT_PREFIX, Variables
from di_mcp.config.sources.standard import Collector, ConfigFilesSource, StandardSource
from di_mcp.config.tree import Origin, Source, Table, as_layer
from di_mcp.errors import ConfigError


class MCPSettings(BaseSettings, Settings):
    """All of di-mcp's settings. docs/settings.md describes each key.

    `MCPSettings.load()` reads files and the environment. `MCPSettings(...)` takes its arguments alone.

    Raises:
        ConfigError: With every problem that was found.
    """

    model_config = SettingsConfigDict(validate_default=False)

    clients: dict[Name, ClientSettings] = setting("The servers to use, by name.", default={})
    defaults: ClientDefaults = section("Values for every client.")
    toolsets: dict[Name, ToolsetSettings] = setting("Named subsets of the tools.", default={})
    import_: Annotated[tuple[Path, ...], ONE_OR_MANY] = Field(
        default=(), alias="import", description="Files to read first, ours or another host's."
    )
    client_info: ClientInfoSettings = section("How this application introduces itself.")
    lock: LockSettings = section("Pins the servers' tools.")
    watch: bool = setting("Reload when a file of the settings changes.", default=False)
    redis_url: Secret | None = setting("A Redis that links the workers' caches.")
    token_keys: Annotated[tuple[EncryptionKey, ...], ONE_OR_MANY] = setting(
        "Encrypt stored tokens: the first key writes, and any reads.", default=()
    )
    shutdown_grace: Seconds = setting("How long a shutdown lets calls finish.", default=0.0)
    tenant_clients: Importable = setting("Gives a tenant's own servers.")
    tenants: TenantsSettings = section("How those are used.")
    caller_filter: Importable = setting("Hides tools from some callers.")
    approval_policy: Importable = setting("Says which calls need a person's yes.")
    results: ResultsSettings = section("How much of a result a model gets.")
    embedder: Importable = setting("Turns texts into vectors, so that search knows meaning.")
    tool_filter: Importable = setting("Hides tools, on top of the config's rules.")
    name_prefix_generator: Annotated[Any, importable("default", "none"), IMPORT_STRING_SCHEMA] = setting(
        "Makes the exposed names: `default`, `none` or your own."
    )
    meta_converter: Annotated[Any, importable("allow_list", "all", "none"), IMPORT_STRING_SCHEMA] = setting(
        "Turns context into `_meta`: `allow_list`, `all`, `none` or your own."
    )
    http_client_factory: Importable = setting("Builds each httpx.AsyncClient.")
    handlers: Importable = setting("Elicitation, sampling and roots handlers.")
    interceptors: Annotated[tuple[Importable, ...], ONE_OR_MANY] = setting(
        "Wrap every tool call, the first outermost.", default=()
    )
    local_tools: Annotated[tuple[Importable, ...], ONE_OR_MANY] = setting(
        "Python functions, offered beside the servers' tools.", default=()
    )

    _request: LoadRequest | None = PrivateAttr(None)
    _origins: dict[KeyPath, Origin] = PrivateAttr({})
    _source_files: tuple[Path, ...] = PrivateAttr(())

    def __init__(self, /, **values: Unpack[SettingsKeys]) -> None:
        root = shape_of(type(self))
        tree = as_layer(dict(values), Source("code"), root).table
        if tree.get("import"):
            raise ConfigError("import: settings built in code read no files.", fix="Use MCPSettings.load().")
        self._validate(tree, Resolver(root, Variables({}, {}, None)))

    @classmethod
    def load(
        cls,
        *paths: str | PathLike[str],
        profile: str | None = None,
        env_prefix: str | None = DEFAULT_PREFIX,
        **overrides: Any,
    ) -> Self:
        """Read the settings from files and the environment. No command runs and no server is contacted.

        Args:
            paths: Config files, merged in order. With none, `DI_MCP_CONFIG` or the usual places.
            profile: Adds `mcp.<profile>.yaml`. The default is `DI_MCP_PROFILE`.
            env_prefix: Starts the names of the overriding variables. None reads no overrides.
            overrides: Top-level keys, merged over everything else.

        Raises:
            ConfigError: With every problem that was found, or if there is no config.
        """
        if env_prefix is not None and not env_prefix.strip("_"):
            raise ConfigError("env_prefix is blank.", fix="Pass a prefix, or None to read no overrides.")
        prefix = env_prefix and env_prefix.upper().removesuffix("_") + "_"
        files = tuple(map(Path, paths))
        request = LoadRequest(files, profile, prefix, overrides, Path.cwd(), client_repair.get())
        return cls._load(request)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources that `load` asks; the first wins. Override it to add your own.

        The config files follow them, also if an override leaves them out.

        Args:
            settings_cls: The class that is being loaded.
            init_settings: The keyword arguments of `load`.
            env_settings: The variables of the process.
            dotenv_settings: The .env files.
            file_secret_settings: The secrets folder.
        """
        sources = (init_settings, env_settings, dotenv_settings, file_secret_settings)
        ours = next((source for source in sources if isinstance(source, StandardSource)), None)
        return (*sources, ConfigFilesSource(settings_cls, ours.environment)) if ours else sources

    def reloaded(self) -> Self:
        """Load again with the same arguments. Settings that were built in code return themselves."""
        return self if self._request is None else self._load(self._request)

    @property
    def source_files(self) -> tuple[Path, ...]:
        """Every file that was read, or would be if it appeared: absolute, with symlinks kept."""
        return self._source_files

    def __provenance__(self) -> tuple[dict[KeyPath, Origin], str | None]:
        """Return each key's origin, and the prefix of the overriding variables."""
        return self._origins, self._request.prefix if self._request else None

    @classmethod
    def _load(cls, request: LoadRequest) -> Self:
        root, environment = shape_of(cls), Environment(request)
        tree, problems = merge_layers(Collector(cls, environment).collect(), root, environment)
        settings: Self = cls.__new__(cls)  # A subclass's `__init__` is for settings that are built in code.
        settings._validate(tree, Resolver(root, environment.variables, problems, request.repair))
        settings._request, settings._source_files = request, environment.files()
        return settings

    def _validate(self, tree: Table, resolver: Resolver) -> None:
        try:
            BaseModel.__init__(self, **resolver.resolve(tree))
        except ValidationError as error:
            resolver.add_problems(problems_in(error, type(self)))
        if resolver.problems:
            raise config_error(resolver.problems)  # out here, so that no cause holds the input
        self._origins = resolver.origins
