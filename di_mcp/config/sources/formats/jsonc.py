"""JSON with comments and trailing commas. They are blanked in place, so that positions stay true."""

import json
import re
from collections.abc import Iterator
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.formats import windows_paths
from di_mcp.config.text import Unquoted
from di_mcp.config.tree import Origin, Source, Table, check_depth

# An unclosed string or comment runs to the end, so that it is scanned only once.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TOKEN = re.compile(rf"{_STRING}(?P<key>\s*:)?|(?P<open>[\[{{])|(?P<close>[\]}}])|(?P<comma>,(?=\s*[\]}}]))")


def parse_jsonc(text: str, source: Source) -> Any:
    text, key_lines = _scan(_clean(text))
    if not text.strip():
        return None
    try:
        # Objects arrive as tuples of pairs, which keep duplicates and differ from arrays.
        value = json.loads(text, object_pairs_hook=tuple, parse_float=Unquoted, parse_int=Unquoted)
    except json.JSONDecodeError as error:
        cause, line = f"{error.msg.removesuffix(' at')} (column {error.colno})", error.lineno
    else:
        return _with_origins(value, (Origin(source, line) for line in key_lines))
    fix = "Double each backslash." if "escape" in cause else "Look for a missing comma, quote or bracket."
    raise InvalidError(f"JSON syntax error: {cause}.", fix=fix, line=line)


def _clean(text: str) -> str:
    """Blank the comments, and escape the paths that were pasted from Windows Explorer."""
    previous = ""

    def visit(found: re.Match[str]) -> str:
        nonlocal previous
        token = found[0]
        if not token.startswith('"'):
            return re.sub(r"[^\n]", " ", token)
        is_path, previous = windows_paths.is_path(token[1:-1], key=previous), token
        return windows_paths.with_backslashes_doubled(token) if is_path else token

    return _STRING_OR_COMMENT.sub(visit, text)


def _scan(text: str) -> tuple[str, list[int]]:
    """Blank trailing commas, check the depth, and find the line of each key in order."""
    key_lines: list[int] = []
    depth, line, counted = 0, 1, 0

    def visit(found: re.Match[str]) -> str:
        nonlocal depth, line, counted
        line += text.count("\n", counted, found.start())
        counted = found.start()
        if found["open"]:
            depth += 1
            check_depth(depth, line=line)
        elif found["close"]:
            depth -= 1
        elif found["key"]:
            key_lines.append(line)
        return " " if found["comma"] else found[0]

    return _TOKEN.sub(visit, text), key_lines


def _with_origins(value: Any, origins: Iterator[Origin]) -> Any:
    if isinstance(value, list):
        return [_with_origins(item, origins) for item in value]
    if not isinstance(value, tuple):
        return value
    table = Table()
    for key, item in value:
        origin = next(origins)
        table.add(key, _with_origins(item, origins), origin)
    return table
