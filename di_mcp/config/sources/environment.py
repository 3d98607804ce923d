"""Finds what a load reads: the config files, the .env files, the secrets folder and the variables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from di_mcp.config.problems import InvalidError, Problem, fatal_at
from di_mcp.config.sources.filesystem import absolute, exists, read_text
from di_mcp.config.sources.formats import read_documents
from di_mcp.config.sources.formats.dotenv import Assignment, read_dotenv
from di_mcp.config.sources.interpolation import Variables
from di_mcp.config.tree import Source, Table
from di_mcp.errors import ConfigError, list_names

# Gets a client's values, the key that names its server, and the problems met in resolving them.
# It may change the values, and returns the problems that remain.
ClientRepair = Callable[[dict[str, Any], str, list[Problem]], list[Problem]]
# A context variable, so that it can be set around a load that other code makes.
client_repair: ContextVar[ClientRepair | None] = ContextVar("di_mcp_client_repair", default=None)
_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
PYPROJECT = "pyproject.toml"


class LoadRequest(NamedTuple):
    """The arguments of `MCPSettings.load`, kept for a reload with the current folder and `client_repair`."""

    paths: tuple[Path, ...]
    profile: str | None
    prefix: str | None
    overrides: Mapping[str, Any]
    folder: Path
    repair: ClientRepair | None


class Environment:
    """The files and variables that one load uses. A .env file can name the config file and fill `${...}`.

    Attributes:
        dotenv: The assignments of each .env file, the weakest file first.
        secrets: The files of the secrets folder, by their names in upper case.
    """

    def __init__(self, request: LoadRequest) -> None:
        self.request = request
        self.folder = request.folder
        self.prefix = request.prefix
        self.process = dict(os.environ)
        self.dotenv: dict[Path, list[Assignment]] = {}
        self._configs_read: list[Path] = []
        self._tried: list[Path] = []
        self._add_dotenv(self.folder)
        self.config_paths = self._find_configs()
        self.secrets = self._list_secrets()
        self.variables = Variables(self._values(), self.secrets, self.prefix)

    def control(self, name: str) -> str:
        """Return a variable that steers loading, such as PROFILE. An empty one counts as unset."""
        values = {key.upper(): value for key, value in self._values().items()}
        return values.get(self.prefix + name, "").strip() if self.prefix else ""

    def read_config(self, path: Path, source: Source, *, is_optional: bool = False) -> list[Table]:
        """Return the documents of a config file, and none if it is optional and absent."""
        self._configs_read.append(path)
        return [] if is_optional and not (exists(path) and path.is_file()) else read_documents(path, source)

    def files(self) -> tuple[Path, ...]:
        """Return every file that was read or looked for so far."""
        of_variables = [*reversed(self.dotenv), *self.secrets.values(), *self.variables.files]
        return tuple(dict.fromkeys([*self._configs_read, *self._tried, *of_variables]))

    def nothing_found(self) -> ConfigError:
        variable = f", or set {self.prefix}CONFIG to its path" if self.prefix else ""
        return ConfigError(
            f"No config found. Looked for mcp.yaml, mcp.yml, mcp.toml and mcp.json in {self.folder} and "
            f"{self.folder / 'config'}, and for [tool.di-mcp] in {self.folder / PYPROJECT}.",
            fix=f"Run `di-mcp init` to write one{variable}.",
        )

    def _values(self) -> dict[str, str]:
        from_files = {entry.name: entry.value for entries in self.dotenv.values() for entry in entries}
        return from_files | self.process

    def _add_dotenv(self, folder: Path) -> None:
        if (path := folder / ".env") in self.dotenv:
            return
        is_file = os.path.isfile(path)  # noqa: PTH113 - it may be a virtual environment, or in a closed folder
        with fatal_at(path):
            assignments = list(read_dotenv(path, strict_prefix=self.prefix)) if is_file else []
        self.dotenv = {path: assignments, **self.dotenv}

    def _list_secrets(self) -> dict[str, Path]:
        if not (name := self.control("SECRETS_DIR")):
            return {}
        with fatal_at(f"{self.prefix}SECRETS_DIR"):
            folder = absolute(name, self.folder)
            try:
                paths = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
            except OSError as error:
                cause = f"cannot list {folder}: {error.strerror}."
                raise InvalidError(cause, fix="Mount it, or unset this.") from None
        return {path.name.upper(): path for path in paths}

    def _find_configs(self) -> list[Path]:
        names = self.request.paths or self.control("CONFIG").split(os.pathsep)
        with fatal_at("the config file"):
            paths = [absolute(name, self.folder) for name in names if name]
        paths = paths or self._find(self.folder / "mcp") or self._find(self.folder / "config" / "mcp")
        paths = paths or self._find_pyproject()
        if paths:
            self._add_dotenv(paths[0].parent)
        if profile := self.request.profile or self.control("PROFILE"):
            paths += self._find_profile(profile, paths)
        return paths

    def _find_pyproject(self) -> list[Path]:
        self._tried.append(path := self.folder / PYPROJECT)
        with suppress(InvalidError):
            if re.search(r"""(?m)^[\s\[]*tool\s*\.\s*["']?di-mcp\b""", read_text(path)):
                return [path]
        return []

    def _find_profile(self, profile: str, configs: Sequence[Path]) -> list[Path]:
        """Return the profile's file beside each config file that has one: mcp.prod.yaml for mcp.yaml."""
        if not re.fullmatch(r"[\w.-]+", profile):
            raise ConfigError(f"{profile!r} is not a profile's name.", fix="Use letters, digits, - and _.")
        stems = [path.with_name("mcp" if path.name == PYPROJECT else path.stem) for path in configs]
        stems = stems or [self.folder / "mcp", self.folder / "config" / "mcp"]
        if found := [path for stem in stems for path in self._find(Path(f"{stem}.{profile}"))]:
            return found
        files = (path for stem in stems for path in stem.parent.glob(f"{stem.name}.*.*"))
        known = sorted({path.suffixes[-2][1:] for path in files if path.suffix in _SUFFIXES} - {"schema"})
        suffix = configs[0].suffix if configs else ".yaml"
        raise ConfigError(
            f"The profile {profile!r} has no file. Profiles here: {list_names(known)}.",
            fix=f"Create {stems[0]}.{profile}{suffix}, or choose another profile.",
        )

    def _find(self, stem: Path) -> list[Path]:
        """Return the one file that has this name and any of our suffixes, or none."""
        candidates = [Path(f"{stem}{suffix}") for suffix in _SUFFIXES]
        self._tried += candidates
        with fatal_at(candidates[0]):
            found = [path for path in candidates if exists(path) and path.is_file()]
        if len(found) > 1:
            raise ConfigError(
                f"{stem.parent} holds both {found[0].name} and {found[1].name}.",
                fix="Keep one, or name the one to use with --config or DI_MCP_CONFIG.",
            )
        return found
