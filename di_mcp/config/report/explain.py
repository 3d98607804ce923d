"""Lists each value in force with its source, and the variable that would override it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from di_mcp.config.key_shapes import Shape, shape_of
from di_mcp.config.problems import KeyPath
from di_mcp.config.settings import MCPSettings
from di_mcp.config.sources.env_overrides import variable_for


class Explanation(NamedTuple):
    """One value, masked. `source` is a file and line, a variable, a source's name, "code" or "default"."""

    path: KeyPath
    value: Any
    source: str
    variable: str | None


def explain(settings: MCPSettings) -> Iterator[Explanation]:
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
