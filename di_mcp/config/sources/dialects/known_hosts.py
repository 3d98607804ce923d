"""The other hosts: how each writes variables, where it keeps its servers, and how to recognize its file."""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from di_mcp.config.sources.interpolation import DEFAULT_GROUP
from di_mcp.config.text import children, strings_in
from di_mcp.config.tree import Origin, Table

# A syntax finds a host's variables. Its group `host_only` finds those that only the host has a value for.


def _syntax(expanded: str, *host_only: str) -> re.Pattern[str]:
    return re.compile(f"{expanded}|(?P<host_only>{'|'.join(host_only)})")


_EDITOR_NAMES = r"workspaceFolder|workspaceFolderBasename|workspaceRoot|userHome|pathSeparator|/"
# A plain ${NAME} is not the editor's: it stays for the child, which may expand it itself.
_EDITOR = rf"\$\{{(?:(?P<kind>env|input):|(?=(?:{_EDITOR_NAMES})\}}))(?P<name>[^{{}}]+)\}}"
_NAMED = r"\$\{(?:(?P<kind>env|input):(?!-))?(?P<name>[A-Za-z_]\w*|/|(?<=:)[\w.-]+)"
_SHELL = rf"{_NAMED}(?::-{DEFAULT_GROUP})?\}}"
_GEMINI_END = rf"(?(brace)(?::-{DEFAULT_GROUP})?\}})"

_EDITOR_STATE = r"\$\{(?:command|config|workspaceFolder|workspaceFolderBasename):[^{}]+\}"
_OPEN_FILE = (
    r"\$\{(?:file(?:WorkspaceFolder|Basename|Extname|Dirname)?|fileBasenameNoExtension|fileDirnameBasename"
    r"|relativeFile|relativeFileDirname|lineNumber|columnNumber|selectedText|cwd|execPath|defaultBuildTask)\}"
)
_PLUGIN_OPTION = r"\$\{user_config\.[\w.-]+\}"
_PASTED = (
    r"\$\{\{\s*(?:secrets|inputs|env|vars)\.[\w.-]+\s*\}\}|\{\{LIBRECHAT_\w+\}\}|\$?\{(?:env|file):[^{}]+\}"
)

_EDITOR_SYNTAX = _syntax(_EDITOR, _EDITOR_STATE)
_VS_CODE_SYNTAX = _syntax(_EDITOR, _EDITOR_STATE, _OPEN_FILE)
_CLAUDE_SYNTAX = _syntax(_SHELL, _PLUGIN_OPTION)
_LIBRECHAT_SYNTAX = _syntax(_SHELL, r"\{\{\s*[\w-]+\s*\}\}")
_UNKNOWN_HOST_SYNTAX = _syntax(_SHELL, _EDITOR_STATE, _PLUGIN_OPTION, _PASTED)
_AGENTS_SYNTAX = re.compile(rf"{_NAMED}(?::-?{DEFAULT_GROUP})?\}}")
GEMINI_SYNTAX = re.compile(rf"\$(?P<brace>\{{)?(?P<name>[A-Za-z_]\w*|(?<=\{{)/){_GEMINI_END}")
GEMINI_WINDOWS_SYNTAX = re.compile(
    rf"(?:\$(?P<brace>\{{)?|(?P<percent>%))(?P<name>[A-Za-z_]\w*)(?(percent)%|{_GEMINI_END})"
)
_OPENCODE_SYNTAX = re.compile(r"\{(?P<kind>env|file):(?P<name>[^{}]+)\}")
_CONTINUE_SYNTAX = re.compile(r"\$\{\{\s*(?:secrets|env|(?P<kind>input)s)\.(?P<name>[\w.-]+)\s*\}\}")
_LITELLM_SYNTAX = re.compile(r"\Aos\.environ/(?P<name>\w+)\Z")
_SPRING_SYNTAX = re.compile(rf"\$\{{(?P<name>[\w.-]+)(?::{DEFAULT_GROUP})?\}}")


class Host(NamedTuple):
    """How one host's file differs from the others'.

    Attributes:
        root: The keys that lead to its servers.
        syntax: Its variables; None if its text is literal.
        timeout_unit: The unit of a bare `timeout`; None if it has to be guessed.
        paths: Text in a file's path that identifies the host.
        keys: Keys of a server that identify the host.
        skips_unset: Whether an unset variable costs only its server.
    """

    name: str
    root: tuple[str, ...]
    syntax: re.Pattern[str] | None
    timeout_unit: Literal["s", "ms"] | None = None
    paths: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    skips_unset: bool = False


_COMMON = ("mcpServers",)
_UNDER_MCP = ("mcp", "servers")
CONTINUE = Host("Continue", _COMMON, _CONTINUE_SYNTAX, "ms")
OPENCODE = Host("OpenCode", ("mcp",), _OPENCODE_SYNTAX, "ms")
OPENCODE_2 = OPENCODE._replace(root=_UNDER_MCP, skips_unset=True)
AGENTS = Host(
    "mcp-agent or fast-agent", _UNDER_MCP, _AGENTS_SYNTAX, keys=("allowed_tools", "target"), skips_unset=True
)
SPRING = Host("Spring AI", ("spring",), _SPRING_SYNTAX, "ms")
GOOSE = Host("Goose", ("extensions",), _CLAUDE_SYNTAX, "s")
_VS_CODE = Host("VS Code", ("servers",), _VS_CODE_SYNTAX)
_UNNAMED = Host("mcpServers", _COMMON, _UNKNOWN_HOST_SYNTAX)
_SHARING_A_ROOT = (
    Host("Claude Code", _COMMON, _CLAUDE_SYNTAX, "ms", ("/.mcp.json", "/.claude.json"), ("headersHelper",)),
    Host(
        "Gemini CLI",
        _COMMON,
        GEMINI_SYNTAX,
        "ms",
        ("/.gemini/",),
        ("httpUrl", "trust", "includeTools", "excludeTools"),
    ),
    Host("Claude Desktop", _COMMON, None, None, ("claude_desktop_config",)),
    Host("Cursor", _COMMON, _EDITOR_SYNTAX, None, ("/.cursor/",)),
    Host("Windsurf", _COMMON, _EDITOR_SYNTAX, None, ("/.codeium/", "/.windsurf/"), ("serverUrl",)),
    Host("Cline", _COMMON, _EDITOR_SYNTAX, "s", ("cline_mcp_settings",), ("autoApprove", "transportType")),
    Host(
        "Roo", _COMMON, _EDITOR_SYNTAX, "s", ("/.roo/", "/mcp_settings.json"), ("alwaysAllow", "watchPaths")
    ),
    Host(
        "LibreChat",
        _COMMON,
        _LIBRECHAT_SYNTAX,
        "ms",
        ("/librechat.y", "/librechat.example.y"),
        ("customUserVars", "initTimeout", "chatMenu", "serverInstructions"),
    ),
)
_WITH_OWN_ROOT = (
    _VS_CODE,
    _VS_CODE._replace(root=("settings", *_UNDER_MCP)),
    Host("Codex or LiteLLM", ("mcp_servers",), _LITELLM_SYNTAX, "s"),
    Host("Zed", ("context_servers",), None),
)
# Servers may lie under a key with such a name.
_HOLDS_SERVERS = re.compile(r".*mcp.*|(context_)?servers|extensions", re.IGNORECASE)
_SERVERS_KEYS = {"command", "cmd", "url", "uri", "serverUrl", "httpUrl", "target", "transport"}

# Where hosts keep a project's servers.
PROJECT_FILES = (
    ".mcp.json",
    ".claude/mcp.json",
    ".vscode/mcp.json",
    ".cursor/mcp.json",
    ".roo/mcp.json",
    ".gemini/settings.json",
    ".codex/config.toml",
    ".zed/settings.json",
    "opencode.json",
    "opencode.jsonc",
    ".continue/mcpServers/*",
    "claude_desktop_config.json",
    "cline_mcp_settings.json",
    "mcp_agent.config.yaml",
    "fastagent.config.yaml",
    "fast-agent.yaml",
    "librechat.yaml",
    "src/main/resources/application.y*ml",
    "src/main/resources/application.properties",
)
# A hidden folder in a project is a host's, and some hosts have another inside it.
_HOST_FOLDERS = re.compile(
    r"/(\.[\w-]+(/(settings|mcp|mcpServers|windsurf|copilot|amazonq))?|\.config/(opencode|zed|goose)"
    r"|src/main/resources)$"
)
_USERS_SETTINGS = (".config", "Library/Application Support", "AppData/Roaming")
_YAML = {".yaml", ".yml"}


def recognize(documents: list[Table], path: Path) -> Host | None:
    """Return the host whose servers a file declares, or None if it declares no other host's."""
    if len(documents) != 1:
        return SPRING if any(map(_is_springs, documents)) else None
    [document] = documents
    if isinstance(document.get("mcpServers"), list):
        return CONTINUE
    if "mcpServers" in document or path.name == ".claude.json":
        return _by_path_or_keys(document.table("mcpServers"), path)
    if _is_bare_map(document, path):
        return _by_path_or_keys(document, path)._replace(root=())
    if _is_springs(document):
        return SPRING
    if "servers" not in document and (host := _under_mcp(document, path)):
        return host
    for host in _WITH_OWN_ROOT:
        if host.root[-1] in document.table(*host.root[:-1]):
            return host
    if keys_of(document.table("extensions")) & {"cmd", "uri"}:
        return GOOSE
    mcp = document.table("mcp")  # other hosts keep only settings there
    is_opencodes = not mcp or keys_of(mcp) & {"type", "command", "url", "enabled", "disabled"}
    return OPENCODE if "mcp" in document and is_opencodes else None


def stray_servers(table: Table, read: Container[int], *path: str) -> Iterator[tuple[str, Origin]]:
    """Yield each key that is a server or holds some. `read` has the ids of the tables to pass over."""
    for key, value in table.items():
        if id(value) in read:
            continue
        here = (*path, key)
        entries = [each for each in children(value) if isinstance(each, Table) and id(each) not in read]
        holds_some = any(map(_HOLDS_SERVERS.fullmatch, here)) and any(
            _SERVERS_KEYS & entry.keys() for entry in entries
        )
        if holds_some or (
            (not path or _HOLDS_SERVERS.fullmatch(key)) and _is_surely_a_server(table.table(key))
        ):
            yield ".".join(here), table.origins[key]
        else:
            for inner in [value] if isinstance(value, Table) else entries:
                yield from stray_servers(inner, read, *here)


def is_registry_entry(document: Table) -> bool:
    """Tell whether this is a server.json, alone or as a registry's API gives it."""
    listed = document.get("servers")
    entry = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], Table) else document
    entry = entry.table("server") or entry
    return "name" in entry and any(isinstance(entry.get(key), list) for key in ("packages", "remotes"))


def is_hosts_settings(document: Table, path: Path) -> bool:
    """Tell whether a file without servers is another host's settings, and not our own with a mistake."""
    if _HOST_FOLDERS.search(path.parent.as_posix()) or path.name.startswith(("settings.", "opencode.")):
        return True
    tables = [document.table(key) for key in document]
    names_a_server = _is_server(document) or any(
        _is_server(table) or keys_of(table) & {"command", "url", "preset"} for table in tables
    )
    return not (path.name.startswith("mcp.") or names_a_server)


def workspace_of(path: Path, current: Path) -> Path:
    """Return the project that a host's file belongs to. A user's own file belongs to the current one."""
    home, folder = Path.home(), Path(_HOST_FOLDERS.sub("/", path.parent.as_posix()))
    if path.name == ".mcp.json" and path.parent.parent in (home, home / ".config"):
        return current if path.parent.name == ".claude" else path.parent  # a project, although it is hidden
    is_users = folder == home or any(folder.is_relative_to(home / each) for each in _USERS_SETTINGS)
    return current if is_users else folder


def _is_springs(document: Table) -> bool:
    return any(key.lower().partition(".")[0] == "spring" for key in document)


def _is_server(entry: Table) -> bool:
    return any(isinstance(entry.get(key), str) for key in ("command", "url"))


def _is_surely_a_server(entry: Table) -> bool:
    """Claude Code's `statusLine` has a command too, and a plugin's `author` a URL."""
    if any(isinstance(entry.get(key), str | list) for key in ("command", "serverUrl", "httpUrl")):
        return entry.get("type") != "command"
    return "url" in entry and entry.get("type") != "git" and not entry.keys() & {"name", "email"}


def _is_bare_map(document: Table, path: Path) -> bool:
    # Only plugins' JSON is a bare map. In YAML or TOML it is our own file with `clients:` forgotten.
    if path.suffix.lower() in {*_YAML, ".toml"}:
        return False
    return all(
        _is_server(entry) and entry.get("type") != "command" for entry in map(document.table, document)
    )


def keys_of(servers: Table) -> set[str]:
    """Return each key that any of the servers has."""
    return {key for name in servers for key in servers.table(name)}


def _by_path_or_keys(servers: Table, path: Path) -> Host:
    for host in _SHARING_A_ROOT:
        if any(part in path.as_posix() for part in host.paths):
            return host
    keys = keys_of(servers)
    host = next((host for host in _SHARING_A_ROOT if keys.intersection(host.keys)), _UNNAMED)
    # People paste entries between hosts, so a key alone does not rule out a plain ${NAME}.
    return host._replace(syntax=_UNKNOWN_HOST_SYNTAX) if host.syntax is _EDITOR_SYNTAX else host


def _under_mcp(document: Table, path: Path) -> Host | None:
    """Tell apart the hosts that keep their servers under `mcp.servers`."""
    mcp = document.table("mcp")
    servers = mcp.table("servers")
    if "targets" in mcp and path.suffix.lower() in _YAML:
        return AGENTS
    if "servers" not in mcp or isinstance(servers.get("type"), str):  # OpenCode's server of that name
        return None
    entries = [servers.table(name) for name in servers]
    if (
        path.name.startswith("opencode.")
        or "timeout" in mcp
        or any(isinstance(document.get(key), list) for key in ("permissions", "policies"))
        or any(entry.get("type") in ("local", "remote") for entry in entries)
        or any(isinstance(entry.get("command"), list) for entry in entries)
        or any(re.search(r"(?<!\$)\{(env|file):", text) for text in strings_in(servers))
    ):
        return OPENCODE_2
    if path.suffix.lower() in _YAML or keys_of(servers).intersection(AGENTS.keys):
        return AGENTS
    return _VS_CODE._replace(root=_UNDER_MCP)
