"""The first config file of a project."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from di_mcp.config.problems import InvalidError
from di_mcp.config.report.schema import schema_text
from di_mcp.config.sources.dialects.known_hosts import PROJECT_FILES, SPRING, recognize
from di_mcp.config.sources.dialects.spring import client_section
from di_mcp.config.sources.environment import PYPROJECT
from di_mcp.config.sources.formats import read_documents
from di_mcp.config.tree import Source
from di_mcp.errors import ConfigError

_SCHEMA_NAME = "mcp.schema.json"

_YAML = """\
# yaml-language-server: $schema={schema}
{imports}clients:
  # A small server that comes with di-mcp. Try `di-mcp tools`, then put your own in its place.
  demo:
    command: di-mcp
    args: [demo-server]

  # files:
  #   preset: filesystem
  #   path: ./data

  # remote:
  #   url: https://mcp.example.com/mcp
  #   headers:
  #     Authorization: Bearer ${{REMOTE_TOKEN}}
"""
_TOML = """\
#:schema ./{schema}
{imports}
# A small server that comes with di-mcp. Try `di-mcp tools`, then put your own in its place.
[clients.demo]
command = "di-mcp"
args = ["demo-server"]
"""


def write_starter(target: Path, imports: Sequence[Path] = (), *, overwrite: bool = False) -> list[Path]:
    """Write a working config, in the format that its name asks for, and the schema beside it.

    Returns:
        The files written. A schema that is there already stays, unless `overwrite` is set.
    """
    if target.name == PYPROJECT:
        raise ConfigError(f"{target} is not ours to write.", fix="Name a file such as mcp.toml.")
    if not overwrite and os.path.lexists(target):
        raise ConfigError(f"{target} exists already.", fix="Edit it, or pass --force to replace it.")
    files = {target: _starter_text(target, imports)}
    if overwrite or not os.path.lexists(target.with_name(_SCHEMA_NAME)):
        files[target.with_name(_SCHEMA_NAME)] = schema_text()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}.") from None
    return list(files)


def _starter_text(target: Path, imports: Sequence[Path]) -> str:
    names = [Path(os.path.relpath(path, target.parent)).as_posix() for path in imports]
    listed = json.dumps(names, ensure_ascii=False)
    if target.suffix == ".toml":
        return _TOML.format(schema=_SCHEMA_NAME, imports=f"import = {listed}\n" if names else "")
    if target.suffix in {".json", ".jsonc"}:
        clients = {"demo": {"command": "di-mcp", "args": ["demo-server"]}}
        return (
            json.dumps({"$schema": f"./{_SCHEMA_NAME}", "import": names, "clients": clients}, indent=2) + "\n"
        )
    return _YAML.format(schema=_SCHEMA_NAME, imports=f"import: {listed}\n\n" if names else "")


def other_hosts_files(folder: Path) -> list[Path]:
    """Return the files in a project in which other hosts declare servers."""
    return [
        path for pattern in PROJECT_FILES for path in sorted(folder.glob(pattern)) if _declares_servers(path)
    ]


def _declares_servers(path: Path) -> bool:
    try:
        documents = read_documents(path, Source(str(path)))
        host = recognize(documents, path)
        return bool(client_section(documents) if host is SPRING else host)
    except InvalidError:
        return False
