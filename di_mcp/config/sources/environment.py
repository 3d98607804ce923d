"""Finds what a load reads: the config files, the .env files, the secrets folder and the variables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from di_mcp.config.problems import InvalidError, Problem, config_error
from di_mcp.config.sources.filesystem import absolute, exists, read_text
from di_mcp.config.sources.formats.dotenv import Assignment, read_dotenv
from di_mcp.config.sources.interpolation import Variables
from di_mcp.config.tree import Origin, Source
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
        files: The files that were read or looked for on the way.
    """

    def __init__(self, request: LoadRequest) -> None:
        self.request = request
        self.folder = request.folder
        self.prefix = request.prefix
        self.process = dict(os.environ)
        self.dotenv: dict[Path, list[Assignment]] = {}
        self.files: list[Path] = []
        self._add_dotenv(self.folder)
        self.config_paths = self._find_configs()
        self.secrets = self._list_secrets()
        self.files += [*reversed(self.dotenv), *self.secrets.values()]
        self.variables = Variables(self._values(), self.secrets, self.prefix)

    def _add_dotenv(self, folder: Path) -> None:
        path = folder / ".env"
        if path in self.dotenv:
            return
        is_file = os.path.isfile(path)  # noqa: PTH113 - it may be a virtual environment, or in a closed folder
        try:
            assignments = list(read_dotenv(path, strict_prefix=self.prefix)) if is_file else []
        except InvalidError as error:
            raise config_error([error.at(Origin(Source(str(path)), error.line))]) from None
        self.dotenv = {path: assignments, **self.dotenv}

    def _find_configs(self) -> list[Path]:
        names = self.request.paths or self.control("CONFIG").split(os.pathsep)
        paths = [self._absolute(name, "the config file") for name in names if name]
        if not paths and (found := _find_config(self.folder, self.files)):
            paths = [found]
        if paths:
            self._add_dotenv(paths[0].parent)
        if profile := self.request.profile or self.control("PROFILE"):
            paths += _find_profile(profile, paths, self.folder, self.files)
        return paths

    def _list_secrets(self) -> dict[str, Path]:
        if not (name := self.control("SECRETS_DIR")):
            return {}
        folder = self._absolute(name, f"{self.prefix}SECRETS_DIR")
        try:
            paths = sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
        except OSError as error:
            cause = f"cannot list {folder}: {error.strerror}."
            problem = Problem(cause, where=f"{self.prefix}SECRETS_DIR", fix="Mount it, or unset this.")
            raise config_error([problem]) from None
        return {path.name.upper(): path for path in paths}

    def _absolute(self, name: str | Path, where: str) -> Path:
        try:
            return absolute(name, self.folder)
        except InvalidError as error:
            raise config_error([error.at(where)]) from None

    def control(self, name: str) -> str:
        """Return a variable that steers loading, such as PROFILE. An empty one counts as unset."""
        values = {key.upper(): value for key, value in self._values().items()}
        return values.get(self.prefix + name, "").strip() if self.prefix else ""

    def _values(self) -> dict[str, str]:
        from_files = {entry.name: entry.value for entries in self.dotenv.values() for entry in entries}
        return from_files | self.process


def _find_config(folder: Path, looked_at: list[Path]) -> Path | None:
    """Return the project's config file, noting each place tried in `looked_at`."""
    if found := _find(folder / "mcp", looked_at) or _find(folder / "config" / "mcp", looked_at):
        return found
    looked_at.append(folder / PYPROJECT)
    try:
        text = read_text(folder / PYPROJECT)
    except InvalidError:
        return None
    return folder / PYPROJECT if re.search(r"""(?m)^[\s\[]*tool\s*\.\s*["']?di-mcp\b""", text) else None


def _find_profile(profile: str, configs: Sequence[Path], folder: Path, looked_at: list[Path]) -> list[Path]:
    """Return the profile's file beside each config file that has one: mcp.prod.yaml for mcp.yaml."""
    if not re.fullmatch(r"[\w.-]+", profile):
        raise ConfigError(f"{profile!r} is not a profile's name.", fix="Use letters, digits, - and _.")
    stems = [path.with_name("mcp" if path.name == PYPROJECT else path.stem) for path in configs]
    stems = stems or [folder / "mcp", folder / "config" / "mcp"]
    found = [path for stem in stems if (path := _find(Path(f"{stem}.{profile}"), looked_at))]
    if not found:
        files = (path for stem in stems for path in stem.parent.glob(f"{stem.name}.*.*"))
        known = sorted({path.suffixes[-2][1:] for path in files if path.suffix in _SUFFIXES} - {"schema"})
        suffix = configs[0].suffix if configs else ".yaml"
        raise ConfigError(
            f"The profile {profile!r} has no file. Profiles here: {list_names(known)}.",
            fix=f"Create {stems[0]}.{profile}{suffix}, or choose another profile.",
        )
    return found


def nothing_found(folder: Path, prefix: str | None) -> ConfigError:
    variable = f", or set {prefix}CONFIG to its path" if prefix else ""
    return ConfigError(
        f"No config found. Looked for mcp.yaml, mcp.yml, mcp.toml and mcp.json in {folder} and "
        f"{folder / 'config'}, and for [tool.di-mcp] in {folder / PYPROJECT}.",
        fix=f"Run `di-mcp init` to write one{variable}.",
    )


def _find(stem: Path, looked_at: list[Path]) -> Path | None:
    candidates = [Path(f"{stem}{suffix}") for suffix in _SUFFIXES]
    looked_at += candidates
    try:
        found = [path for path in candidates if exists(path) and path.is_file()]
    except InvalidError as error:
        raise config_error([error.at(candidates[0])]) from None
    if len(found) > 1:
        raise ConfigError(
            f"{stem.parent} holds both {found[0].name} and {found[1].name}.",
            fix="Keep one, or name the one to use with --config or DI_MCP_CONFIG.",
        )
    return found[0] if found else None
