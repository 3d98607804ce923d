"""Adds up the tool filters of one client."""

from fnmatch import fnmatchcase
from typing import Any

from di_mcp.config.tree import Origin, Table


def hide(client: Table, globs: list[Any], origin: Origin) -> None:
    _add(client, "exclude", globs, origin)


def require_approval(client: Table, globs: list[Any], origin: Origin) -> None:
    _add(client, "approval", globs, origin)


def keep_only(client: Table, globs: list[Any], origin: Origin) -> None:
    """Narrow the client's allow list. Of two lists, a tool has to be on both."""
    tools = client.open("tools", origin)
    if (earlier := tools.get("include")) is not None:
        globs = list(dict.fromkeys([*_covered(earlier, globs), *_covered(globs, earlier)]))
    tools.put("include", globs, origin)


def covers(wide: str, narrow: str) -> bool:
    """Tell whether `wide` is sure to match every name that `narrow` matches."""
    return wide == narrow or (fnmatchcase(narrow, wide) and not ("*" in narrow and "?" in wide))


def _add(client: Table, key: str, globs: list[Any], origin: Origin) -> None:
    tools = client.open("tools", origin)
    tools.put(key, tools.get(key, []), origin)
    tools[key] += globs


def _covered(globs: list[Any], others: list[Any]) -> list[str]:
    exact = set(map(str, others))
    wide = [other for other in exact if "*" in other or "?" in other]
    return [glob for glob in map(str, globs) if glob in exact or any(covers(other, glob) for other in wide)]
