"""Turns other hosts' keys that hide tools, or ask before a call, into a client's lists under `tools`."""

import re
from fnmatch import fnmatchcase
from typing import Any, Literal

from di_mcp.config.sources.dialects import known_hosts
from di_mcp.config.sources.dialects.host_file import ServerEntry
from di_mcp.config.text import Unquoted, is_off, is_on, map_strings
from di_mcp.config.tree import Origin, Table, Unsupported

# Keys of an entry, in lower case and without _ and -.
_ALLOW_LIST = re.compile(r"(included?|enabled|allow(ed)?)tools|tools?(allow|white)list|tools\.include")
_DENY_LIST = re.compile(
    r"(excluded?|disabled|disallowed|deny|denied|blocked|hidden)tools|tools?(deny|block|black)list|tools\.exclude"
)
_FILTER_WORDS = re.compile(
    r"(?<!always)(?<!auto)allow|den[yi]|block|black|white|clude|abled|filter|hid|restrict"
)
_SWITCHES_ON = re.compile(r"enabled|(?<!dis)allow|include")
# Codex's modes that need no person: `auto` is its default, and `approve` means approved beforehand.
_UNASKED_MODES = ("auto", "approve")


def add(client: Table, key: Literal["exclude", "approval"], globs: list[Any], origin: Origin) -> None:
    tools = client.open("tools", origin)
    tools.put(key, tools.get(key, []), origin)
    tools[key] += globs


def keep_only(client: Table, globs: list[Any], origin: Origin) -> None:
    """Narrow the client's allow list. Of two lists, a tool has to be on both."""
    tools = client.open("tools", origin)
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


def is_filter(key: str, value: Any) -> bool:
    is_list = _are_names(value) and (_ALLOW_LIST.fullmatch(_plain(key)) or is_deny_list(key))
    return bool(is_list) or may_hide_tools(key, value)


def read_filter(entry: ServerEntry, key: str, value: Any, origin: Origin) -> None:
    """Apply a list of tools. For any other filter skip the server, since ignoring it could expose tools."""
    if _are_names(value) and _ALLOW_LIST.fullmatch(_plain(key)):
        read_allow_list(entry, value, origin)
    elif _are_names(value) and is_deny_list(key):
        add(entry.client, "exclude", entry.file.names(value), origin)
    else:
        entry.client.put(key, Unsupported("may be meant to hide tools", skips_client=True), origin)


def read_allow_list(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if value or entry.file.host is not known_hosts.GOOSE:  # Goose writes an empty list for all tools
        # Gemini CLI lets a name be followed by its arguments.
        names = map_strings(entry.file.names(value), lambda name: name.partition("(")[0])
        keep_only(entry.client, names, origin)


def read_tools(entry: ServerEntry, value: Any, origin: Origin) -> None:
    """Read Copilot's allow list, or a mapping with lists or with a switch for each tool."""
    is_copilots = entry.given.get("type") == "local" or entry.file.path.name == "mcp-config.json"
    if isinstance(value, Table):
        for name, setting in value.items():
            _read_tool_setting(entry, name, setting, value.origins[name])
    elif is_copilots and _are_names(value):
        read_allow_list(entry, value, origin)
    # Copilot reads other hosts' files too. But people also describe a server with this key.
    elif entry.file.host.name != "Cursor" and _looks_like_tools(value):
        read_allow_list(entry, value, origin)
        if "*" not in value:
            entry.warn(origin, "tools is read as the only tools to expose. If it is not, remove it.")
    else:
        entry.warn(origin, "tools is not supported, and hides no tool. Set `tools.include` in your own file.")


def read_approval_mode(entry: ServerEntry, mode: Any, origin: Origin, glob: str = "*") -> None:
    if mode not in _UNASKED_MODES:
        add(entry.client, "approval", [glob], origin)
    elif entry.given.get("default_tools_approval_mode", "auto") not in _UNASKED_MODES:
        entry.warn(origin, f"{glob!r} still needs approval, since '*' does.")


def _read_tool_setting(entry: ServerEntry, name: str, setting: Any, origin: Origin) -> None:
    key = f"tools.{name}"
    if is_off(setting.get("enabled") if isinstance(setting, Table) else setting):
        add(entry.client, "exclude", [name], origin)
    elif name in ("include", "exclude") and isinstance(setting, list | str) and is_filter(key, setting):
        read_filter(entry, key, setting, origin)
    elif isinstance(setting, Table) and "approval_mode" in setting:
        read_approval_mode(entry, setting["approval_mode"], origin, glob=name)
    else:
        entry.warn(origin, f"{key} is not applied. Set `tools` in your own file.")


def _are_names(value: Any) -> bool:
    is_text = isinstance(value, str) and not isinstance(value, Unquoted)
    return is_text or (isinstance(value, list) and all(isinstance(name, str | int) for name in value))


def _looks_like_tools(value: Any) -> bool:
    names = value if isinstance(value, list) else []
    return bool(names) and all(isinstance(name, str) and " " not in name for name in names)


def _plain(key: str) -> str:
    return re.sub(r"[-_]", "", key).lower()
