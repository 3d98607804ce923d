"""Expands `${...}` in the text of config files, once."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from di_mcp.config.problems import Hints, InvalidError
from di_mcp.config.sources.filesystem import absolute, exists, read_text
from di_mcp.config.text import Expanded, misplaced_context
from di_mcp.config.tree import Expansion, Origin, Source, check_depth

DEFAULT_PREFIX = "DI_MCP_"

# A syntax is a pattern with the group `name`, and perhaps `kind`, `default`, `escaped` and `host_only`.
DEFAULT_GROUP = r"(?P<default>(?:[^{}]|\{[^{}]*\})*+)"
OWN_SYNTAX = re.compile(
    r"\$(?P<escaped>\$\{)"
    rf"|\$\{{(?:(?P<kind>env|file|input|context):(?!-))?(?P<name>(?:(?!:-)[^{{}}])*+)(?::-{DEFAULT_GROUP})?\}}"
)
_HOSTS_NAME = re.compile(r"(\$?\{(?!workspaceFolder)\w+:[\w./~-]*+)[^}]+\}")
# How other programs write a variable. A warning gives only the form, since the text may be a password.
_OTHER_SYNTAXES = {
    "os.environ/NAME": r"\bos\.(environ[/\[.]|getenv\()",
    "env.NAME": r"(^|\s)(process\.)?env([.:(]|://)[A-Z_][A-Z0-9_]+\)?$",
    "{{NAME}}": r"\{\{\s*([A-Za-z_][\w.]*\s*\}\}|\.?[Ee]nv(_var)?\b)",
    "${NAME}": r"\$\{[A-Za-z_][^{}]*\}",
    "{env:NAME}": r"\{(env|file):[^{}]+\}",
    "$NAME": r"(?<![\w$])\$(env:)?[A-Z_][A-Z0-9_]+\b|(^|\s)\$[a-z]+_\w+$",
    "$(...)": r"(^|[\s=])\$\([A-Za-z_]",
    "%NAME%": r"%[A-Z_][A-Z0-9_]{2,}%(?![0-9A-F]{2})",
    "COPILOT_MCP_NAME": r"^COPILOT_MCP_\w+$",
}
_SYNTAX_FIX = "Write ${NAME} or ${NAME:-default}. For a literal ${, write $${."


class Variables:
    """Expands `${...}` from variables, the secrets folder and files.

    Attributes:
        files: Every file that a value was read from, or looked for in.
    """

    def __init__(self, values: Mapping[str, str], secrets: Mapping[str, Path], prefix: str | None) -> None:
        self._values = values
        self._secrets = secrets
        self._prefix = prefix or DEFAULT_PREFIX
        self._expansion = Expansion("the variables expand to", "Use fewer or shorter variables.")
        self._texts: dict[Path, str] = {}
        self._hints = Hints()
        self._depth = 0
        self.files: list[Path] = []

    def expand(self, text: str, origin: Origin, *, takes_context: bool = False) -> str:
        syntax = origin.syntax or origin.source.syntax
        if syntax is None or isinstance(text, Expanded) or not syntax.search(text):
            return text
        parts, substituted, end = [list[str]()], dict[str, str](), 0
        for found in syntax.finditer(text):
            parts[-1].append(text[end : found.start()])
            end = found.end()
            groups = found.groupdict()
            if groups.get("kind") != "context":
                value = groups.get("escaped") or self._value(found, origin, substituted)
                self._expansion.add(1, len(value))
                parts[-1].append(value)
            elif not takes_context:
                raise misplaced_context()
            elif not groups["name"] or groups["default"] is not None:
                raise InvalidError("${context:key} takes a key and no default.")
            else:
                parts += [[groups["name"]], []]
        parts[-1].append(text[end:])
        return Expanded.of(*map("".join, parts), substituted=substituted)

    def _value(self, found: re.Match[str], origin: Origin, substituted: dict[str, str]) -> str:
        groups, source = found.groupdict(), origin.source
        if groups.get("host_only"):
            return self._host_only_value(found[0], substituted)
        kind, name, default = groups.get("kind"), groups["name"] or "", groups.get("default")
        if kind is None and name in source.constants:
            return source.constants[name]
        if kind == "file":
            label, value = self._file(name, source, is_optional=default is not None)
        elif kind == "input":
            label, value = self._input(name)
            default = source.constants.get(f"input:{name}", default)
        elif kind in {None, "env"} and re.fullmatch(r"\w[\w.-]*", name):
            label, value = self._variable(name, source)
            default = source.properties.get(name, default)
        else:
            raise InvalidError("holds a ${...} that di-mcp cannot expand.", fix=_SYNTAX_FIX)
        if value or (value is not None and default is None):
            from_file = kind != "input" and label not in self._values
            substituted[value] = "secret" if from_file or f"password:{name}" in source.constants else label
            return value
        if default is None:
            if kind is None and name in origin.in_env and is_host_file(source):  # as mcp-remote expects
                return found[0]
            raise self._unset_error(label, origin)
        fallback = self._expand_inner(default, origin)
        substituted.update(getattr(fallback, "substituted", {}))
        if name in source.properties:
            substituted[fallback] = name
        return fallback

    def _expand_inner(self, text: str, origin: Origin) -> str:
        check_depth(self._depth + 1, "holds variables that refer to one another without end, or are")
        self._depth += 1
        try:
            return self.expand(text, origin)
        finally:
            self._depth -= 1

    def _host_only_value(self, reference: str, substituted: dict[str, str]) -> str:
        reference = _HOSTS_NAME.sub(r"\1...}", reference)  # a default or arguments may hold a secret
        label, value = self._input("_".join(re.findall(r"\w+", reference)))
        if value is None:
            cause = f"holds {reference}, which only its host has a value for."
            fix = f"Set {label}, or give this key a value in your own file."
            raise InvalidError(cause, fix=fix, skips_client=True)
        substituted[value] = label
        return value

    def _file(self, name: str, source: Source, *, is_optional: bool) -> tuple[str, str | None]:
        path = absolute(name, Path(source.label).parent if source.is_file else source.folder)
        self.files.append(path)
        try:
            return str(path), self._read(path) if not is_optional or exists(path) else None
        except InvalidError as error:
            raise InvalidError(str(error), fix=error.fix, skips_client=source.skips_unset) from None

    def _input(self, name: str) -> tuple[str, str | None]:
        suffix = "INPUT_" + re.sub(r"\W", "_", name).upper()
        variable = self._prefix + suffix
        return variable, self._lookup(variable) or self._lookup(DEFAULT_PREFIX + suffix)

    def _variable(self, name: str, source: Source) -> tuple[str, str | None]:
        if sys.platform == "win32" and name not in self._values and name.upper() in self._values:
            name = name.upper()  # Python has `Path` and `ProgramFiles` in capitals.
        value = self._lookup(name)
        if value is None and source.properties:  # Spring finds my.api-key in MY_APIKEY and MY_API_KEY
            for dash in ("", "_"):
                if (other := name.replace(".", "_").replace("-", dash).upper()) in self._values:
                    return other, self._values[other]
        return name, value

    def _unset_error(self, label: str, origin: Origin) -> InvalidError:
        cause = f"the variable {label} is not set.{self._hints.did_you_mean(label, self._values)}"
        fix = f"Set {label} in the environment or in .env, or disable the client."
        if label in origin.in_env:
            fix += f" If the program fills it in from `env`, write $${{{label}}}."
        return InvalidError(cause, fix=fix, skips_client=origin.source.skips_unset)

    def _lookup(self, name: str) -> str | None:
        if name in self._values:
            return self._values[name]
        path = self._secrets.get(name.upper())
        return self._read(path) if path else None

    def _read(self, path: Path) -> str:
        if path not in self._texts:
            self._texts[path] = read_secret(path)
        return self._texts[path]


def unfilled_variable(texts: Iterable[str], origin: Origin) -> str | None:
    """Return the form of a variable that stays in one of a file's texts, since its syntax is another."""
    syntax = origin.syntax or origin.source.syntax
    for text in texts if origin.source.is_file else ():
        rest = syntax.sub("_", text) if syntax else text
        for form, pattern in _OTHER_SYNTAXES.items():
            if re.search(pattern, rest) and origin.in_env.isdisjoint(re.findall(r"\w+", rest)):
                return form
    return None


def is_host_file(source: Source) -> bool:
    """Tell whether the source is the config file of another MCP host, such as VS Code."""
    return source.is_file and source.syntax is not OWN_SYNTAX


def read_secret(path: Path) -> str:
    """Return a secret file's text, without the line break that editors add."""
    try:
        return read_text(path).strip()
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}", fix=error.fix) from None
