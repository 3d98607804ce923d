"""Finds the config files when none is named, and the files of a profile."""

import re
from collections.abc import Sequence
from pathlib import Path

from di_mcp.config.problems import InvalidError, config_error
from di_mcp.config.sources.formats.encoding import read_text
from di_mcp.config.sources.paths import exists
from di_mcp.errors import ConfigError, list_names

_SUFFIXES = (".yaml", ".yml", ".toml", ".json")
PYPROJECT = "pyproject.toml"


def find_config(folder: Path, looked_at: list[Path]) -> Path | None:
    """Return the project's config file, noting each place tried in `looked_at`."""
    if found := _find(folder / "mcp", looked_at) or _find(folder / "config" / "mcp", looked_at):
        return found
    looked_at.append(folder / PYPROJECT)
    try:
        text = read_text(folder / PYPROJECT)
    except InvalidError:
        return None
    return folder / PYPROJECT if re.search(r"""(?m)^[\s\[]*tool\s*\.\s*["']?di-mcp\b""", text) else None


def find_profile(profile: str, configs: Sequence[Path], folder: Path, looked_at: list[Path]) -> list[Path]:
    """Return the profile's file beside each config file that has one: mcp.prod.yaml for mcp.yaml."""
    if not re.fullmatch(r"[\w.-]+", profile):
        raise ConfigError(f"{profile!r} is not a profile's name.", fix="Use letters, digits, - and _.")
    stems = [path.with_name("mcp" if path.name == PYPROJECT else path.stem) for path in configs]
    stems = stems or [folder / "mcp", folder / "config" / "mcp"]
    found = [path for stem in stems if (path := _find(Path(f"{stem}.{profile}"), looked_at))]
    if not found:
        others = (
            path
            for stem in stems
            for path in stem.parent.glob(f"{stem.name}.*.*")
            if path.suffix in _SUFFIXES
        )
        known = sorted({path.suffixes[-2][1:] for path in others} - {"schema"})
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
    found = [path for path in candidates if _is_file(path)]
    if len(found) > 1:
        raise ConfigError(
            f"{stem.parent} holds both {found[0].name} and {found[1].name}.",
            fix="Keep one, or name the one to use with --config or DI_MCP_CONFIG.",
        )
    return found[0] if found else None


def _is_file(path: Path) -> bool:
    try:
        return exists(path) and path.is_file()
    except InvalidError as error:
        raise config_error([error.at(path)]) from None
