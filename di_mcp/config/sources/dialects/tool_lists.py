"""Tells which of other hosts' keys hide tools, and adds globs to a client's lists under `tools`."""

import re
from fnmatch import fnmatchcase
from typing import Any, Literal

from di_mcp.config.text import Unquoted, is_off, is_on
from di_mcp.config.tree import Origin, Table

# Keys of an entry, in lower case and without _ and -.
_ALLOW_LIST = re.compile(r"(included?|enabled|allow(ed)?)tools|tools?(allow|white)list|tools\.include")
_DENY_LIST = re.compile(
    r"(excluded?|disabled|disallowed|deny|denied|blocked|hidden)tools|tools?(deny|block|black)list|tools\.exclude"
)
_FILTER_WORDS = re.compile(
    r"(?<!always)(?<!auto)allow|den[yi]|block|black|white|clude|abled|filter|hid|restrict"
)
_SWITCHES_ON = re.compile(r"enabled|(?<!dis)allow|include")


def add(client: Table, key: Literal["exclude", "approval"], globs: list[Any], origin: Origin) -> None:
    tools = client.open("tools", origin=origin)
    tools.put(key, tools.get(key, []), origin)
    tools[key] += globs


def keep_only(client: Table, globs: list[Any], origin: Origin) -> None:
    """Narrow the client's allow list. Of two lists, a tool has to be on both."""
    tools = client.open("tools", origin=origin)
    if (earlier := tools.get("include")) is not None:
        globs = list(dict.fromkeys([*_covered(earlier, globs), *_covered(globs, earlier)]))
    tools.put("include", globs, origin)


def covers(wide: str, narrow: str) -> bool:
    """Tell whether `wide` is sure to match every name that `narrow` matches."""
    return wide == narrow or (fnmatchcase(narrow, wide) and not ("*" in narrow and "?" in wide))


def _covered(globs: list[Any], others: list[Any]) -> list[str]:
    exact = set(map(str, others))
    wide = [other for other in exact if "*" in other or "?" in other]
    return [glob for glob in map(str, globs) if glob in exact or any(covers(other, glob) for other in wide)]


def is_allow_list(key: str) -> bool:
    return _ALLOW_LIST.fullmatch(_plain(key)) is not None


def is_deny_list(key: str) -> bool:
    return _DENY_LIST.fullmatch(_plain(key)) is not None


def may_hide_tools(key: str, value: Any) -> bool:
    """Tell whether a key that we do not read is named like a filter of tools, and is in force."""
    name = _plain(key)
    if "tool" not in name or "autoapprove" in name or not _FILTER_WORDS.search(name):
        return False
    if is_on(value) or is_off(value):  # `toolsEnabled: true` and `hideTools: false` hide nothing
        return is_off(value) == bool(_SWITCHES_ON.search(name))
    return bool(value)


def are_names(value: Any) -> bool:
    is_text = isinstance(value, str) and not isinstance(value, Unquoted)
    return is_text or (isinstance(value, list) and all(isinstance(name, str | int) for name in value))


def _plain(key: str) -> str:
    return re.sub(r"[-_]", "", key).lower()
