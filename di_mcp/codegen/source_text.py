"""Escapes a server's text for Python source. All of it passes through here or `identifiers.py`."""

import json
import re
import textwrap
import unicodedata
from typing import Any

_INDENT = "    "
# Not `str.isprintable`: what it says of a new emoji depends on the version of Python.
_INVISIBLE = frozenset({"Cc", "Cf", "Co", "Cs", "Zl", "Zp", "Zs"})


def literal(text: str) -> str:
    """Return a string literal on one line."""
    return '"' + _spell_out(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def docstring(text: str) -> list[str]:
    """Return the lines of a docstring. They must be indented, or mypy would obey a `# mypy:` line."""
    lines = [_docstring_line(line) for line in text.replace("\r\n", "\n").strip().split("\n")]
    if len(lines) == 1:
        return [f'"""{lines[0]}"""']
    return [f'"""{lines[0]}', *lines[1:], '"""']


def describe(schema: dict[str, Any]) -> str:
    """Return a schema's description and its default, as prose."""
    description = schema.get("description")
    parts = [tidy(description)] if isinstance(description, str) else []
    if schema.get("default") is not None:
        parts.append(f"(default: {json.dumps(schema['default'], sort_keys=True, ensure_ascii=False)})")
    return " ".join(parts).strip()


def tidy(text: str) -> str:
    """Remove the indentation that a description kept from its author's source code."""
    first, _, rest = text.replace("\r\n", "\n").strip().partition("\n")
    return f"{first}\n{textwrap.dedent(rest)}".strip()


def indented(lines: list[str]) -> list[str]:
    return [line and _INDENT + line for line in lines]


def is_encodable(text: str) -> bool:
    """Say whether the text is free of lone surrogates, which pydantic and mypy cannot store."""
    return not re.search("[\ud800-\udfff]", text)


def _docstring_line(line: str) -> str:
    shown = _spell_out(line.expandtabs(4).rstrip())
    shown = re.sub(r"^( *)>>>", r"\1> > >", shown)  # doctest would run it.
    return re.sub(r'"(?="|$)', r'\\"', shown.replace("\\", "\\\\"))


def _spell_out(text: str) -> str:
    return "".join(
        char.encode("unicode_escape").decode() if unicodedata.category(char) in _INVISIBLE else char
        for char in text
    )
