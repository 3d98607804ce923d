"""What the command line writes about the settings: their origins, their JSON Schema and a first file."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic.json_schema import GenerateJsonSchema

from di_mcp.config.key_shapes import Shape, shape_of
from di_mcp.config.problems import InvalidError, KeyPath
from di_mcp.config.settings import MCPSettings
from di_mcp.config.sources.dialects.known_hosts import PROJECT_FILES, SPRING, recognize
from di_mcp.config.sources.dialects.spring import client_section
from di_mcp.config.sources.env_overrides import variable_for
from di_mcp.config.sources.environment import PYPROJECT
from di_mcp.config.sources.formats import read_documents
from di_mcp.config.tree import Source
from di_mcp.errors import ConfigError

_VARIABLE = {"type": "string", "pattern": r"\$\{.+\}"}
_SHORTHAND = {"auth": {"const": "oauth"}, "oauth": {"type": "boolean"}, "search": {"type": "boolean"}}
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


class Explanation(NamedTuple):
    """One value, masked. `source` is a file and line, a variable, a source's name, "code" or "default"."""

    path: KeyPath
    value: Any
    source: str
    variable: str | None


def explain(settings: MCPSettings) -> Iterator[Explanation]:
    """Yield each value in force with its source, and the variable that would override it."""
    root = shape_of(type(settings))
    origins, prefix = settings.__provenance__()
    for path, value in _leaves(settings.model_dump(mode="json"), (), root):
        origin = origins.get(path)
        if origin is None and path[2:] == ("headers", "Authorization"):  # a per-caller auth.bearer
            origin = origins.get((*path[:2], "auth", "bearer"))
        variable = variable_for(path, prefix, root) if prefix else None
        yield Explanation(path, value, str(origin or "default"), variable)


def _leaves(value: Any, path: KeyPath, shape: Shape) -> Iterator[tuple[KeyPath, Any]]:
    if value and shape.kind in {"model", "map"}:
        for key, item in value.items():
            yield from _leaves(item, (*path, key), shape.child(key))
    else:
        yield path, value


def schema_text() -> str:
    """Return the JSON Schema of a config file, for editors, as the text of a file."""
    schema = MCPSettings.model_json_schema()
    models = schema["$defs"]
    for model in (schema, *models.values()):
        model["description"] = model["description"].partition("\n")[0]
        model["properties"] = {key: _as_written(key, field) for key, field in model["properties"].items()}
        model.pop("required", None)  # another layer may give it
    clients = schema["properties"]["clients"]["anyOf"][0]
    clients["additionalProperties"] = {"anyOf": [clients["additionalProperties"], {"type": "null"}]}
    schema["patternProperties"] = {r"^(\$schema$|x-)": {}}
    schema |= {"title": "di-mcp", "description": "The settings of di-mcp."}
    return json.dumps({"$schema": GenerateJsonSchema.schema_dialect, **schema}, indent=2) + "\n"


def _as_written(key: str, field: dict[str, Any]) -> dict[str, Any]:
    """Allow what a file may hold and a model does not: null, a variable, and shorthand."""
    notes: dict[str, Any] = {name: field.pop(name) for name in ("description", "default") if name in field}
    field.pop("title", None)
    choices = [choice for choice in field.get("anyOf", [field]) if choice != {"type": "null"}]
    first = choices[0]
    if first.get("type") in ("boolean", "integer") or "enum" in first:
        choices.append(_VARIABLE)
    if first.get("type") == "array" and key != "args":
        choices.append(first["items"])
    if key in _SHORTHAND:
        choices.append(_SHORTHAND[key])
    return {**notes, "anyOf": [*choices, {"type": "null"}]}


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
