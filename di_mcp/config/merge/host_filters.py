"""Keeps another host's tool filters and ours from undoing one another unnoticed, since lists replace."""

from typing import Any

from di_mcp.config.merge.values import ValueResolver
from di_mcp.config.problems import logger
from di_mcp.config.sources.formats.names import names_in
from di_mcp.config.sources.variables import is_foreign
from di_mcp.config.tree import Table

_RESTRICTING_LISTS = ("exclude", "approval")  # the longer, the stricter


def warn_of_lifted_filters(tree: Table, layer: Table) -> None:
    """Name each list of another host that `layer` is about to replace with a looser one."""
    for name in layer.table("clients"):
        old, new = tree.table("clients", name, "tools"), layer.table("clients", name, "tools")
        for key in ("include", *_RESTRICTING_LISTS):
            if key in new and _is_from_host(old, key) and _is_looser(key, new[key], old[key]):
                _warn(name, key, new, old)


def keep_default_filters(
    name: str, client: dict[str, Any], tools: Table, defaults: Table, resolver: ValueResolver
) -> None:
    """Keep our lists in force for a client to which another host gave lists of its own.

    `client` is resolved, and is changed. `tools` and `defaults` are its own `tools` and those of `defaults`.
    """
    allowed = defaults.get("include")
    if (
        allowed is not None
        and _is_from_host(tools, "include")
        and _is_looser("include", tools["include"], allowed)
    ):
        _warn(name, "include", tools, defaults)
    for key in _RESTRICTING_LISTS:
        if client.get("tools") and defaults.get(key) and _is_from_host(tools, key):
            ours = resolver.resolve(defaults[key], ("defaults", "tools", key), defaults.origins[key])
            client["tools"][key] += names_in(ours)


def _is_from_host(tools: Table, key: str) -> bool:
    return tools.get(key) is not None and is_foreign(tools.origins[key].source)


def _is_looser(key: str, new: Any, old: Any) -> bool:
    now, before = set(map(str, names_in(new))), set(map(str, names_in(old)))
    if key == "include":
        return "*" not in before and (new is None or not now <= before)
    # A respelling such as a[_./: ]b follows from a_b, so nobody has to repeat it.
    return "*" not in now and any("[" not in glob for glob in before - now)


def _warn(name: str, key: str, new: Table, old: Table) -> None:
    risk = "let tools run unasked" if key == "approval" else "expose tools that it hid"
    logger.warning(
        "%s: client %r: tools.%s replaces the list from %s, and so may %s.",
        *(new.origins[key], name, key, old.origins[key], risk),
    )
