"""How other hosts write variables. The group `hosts_own` finds those that only the host has a value for."""

import re

from di_mcp.config.sources.variables import DEFAULT_GROUP


def _syntax(expanded: str, *hosts_own: str) -> re.Pattern[str]:
    return re.compile(f"{expanded}|(?P<hosts_own>{'|'.join(hosts_own)})")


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

EDITOR = _syntax(_EDITOR, _EDITOR_STATE)
VS_CODE = _syntax(_EDITOR, _EDITOR_STATE, _OPEN_FILE)
CLAUDE = _syntax(_SHELL, _PLUGIN_OPTION)
LIBRECHAT = _syntax(_SHELL, r"\{\{\s*[\w-]+\s*\}\}")
UNKNOWN_HOST = _syntax(_SHELL, _EDITOR_STATE, _PLUGIN_OPTION, _PASTED)
AGENTS = re.compile(rf"{_NAMED}(?::-?{DEFAULT_GROUP})?\}}")
GEMINI = re.compile(rf"\$(?P<brace>\{{)?(?P<name>[A-Za-z_]\w*|(?<=\{{)/){_GEMINI_END}")
GEMINI_ON_WINDOWS = re.compile(
    rf"(?:\$(?P<brace>\{{)?|(?P<percent>%))(?P<name>[A-Za-z_]\w*)(?(percent)%|{_GEMINI_END})"
)
OPENCODE = re.compile(r"\{(?P<kind>env|file):(?P<name>[^{}]+)\}")
CONTINUE = re.compile(r"\$\{\{\s*(?:secrets|env|(?P<kind>input)s)\.(?P<name>[\w.-]+)\s*\}\}")
SPRING = re.compile(rf"\$\{{(?P<name>[\w.-]+)(?::{DEFAULT_GROUP})?\}}")
