"""Merges the layers of all sources into one tree, with variables not yet expanded."""

from collections.abc import Sequence

from di_mcp.config.merge.host_filters import warn_of_lifted_filters
from di_mcp.config.models.sections import LOCK_NAME
from di_mcp.config.problems import Problem, logger
from di_mcp.config.shapes import Shape
from di_mcp.config.sources.discovery import nothing_found
from di_mcp.config.sources.environment import Environment
from di_mcp.config.sources.overrides import Override, OverrideReader
from di_mcp.config.tree import Layer, Origin, Source, Table, merge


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
