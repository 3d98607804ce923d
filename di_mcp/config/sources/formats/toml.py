"""TOML. tomllib gives no positions, so a scan of headers and assignments finds each key's line."""

import datetime
import re
import tomllib
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.text import Unquoted
from di_mcp.config.tree import Expansion, Origin, Source, Table, TooDeepError, check_depth

_PART = re.compile(r""""[^"\n]*+"|'[^'\n]*+'|[\w-]++""")
_KEY = re.compile(rf"\s*+(?P<header>\[+)?\s*+(?P<key>(?:(?:{_PART.pattern})\s*+\.?\s*+)++)(?(header)\]|=)")
_AT_LINE = re.compile(r"at line (\d+), ")
_Lines = dict[tuple[str, ...], int]


def parse_toml(text: str, source: Source) -> Any:
    lines = _key_lines(text)
    try:
        return _with_origins(tomllib.loads(text, parse_float=_as_typed), (), Origin(source), lines)
    except RecursionError:
        failure: InvalidError = TooDeepError()
    except InvalidError:
        raise
    except ValueError as error:
        message = str(error).replace("Cannot overwrite a value", "A key is given twice")
        found = _AT_LINE.search(message)
        failure = InvalidError(
            f"TOML syntax error: {_AT_LINE.sub('', message)}.",
            fix="Quote text, in 'single quotes' if it holds a backslash.",
            line=int(found[1]) if found else 0,
        )
    raise failure  # out here, because tomllib's error holds the whole file


def _as_typed(number: str) -> str:
    digits = number.replace("_", "").removeprefix("+")
    return Unquoted(digits) if digits[-1].isdigit() else digits  # inf and nan are not JSON


def _key_lines(text: str) -> _Lines:
    lines: _Lines = {}
    section: tuple[str, ...] = ()
    keys = Expansion("its keys make", "Split it.")  # tomllib needs a kilobyte for each part of a dotted key
    for number, line in enumerate(text.split("\n"), 1):
        if found := _KEY.match(line):
            path = tuple(part.strip("\"'") for part in _PART.findall(found["key"]))
            if found["header"]:
                section = path
            else:
                path = section + path
            check_depth(len(path), line=number)
            known = len(lines)
            for length in range(len(path)):
                lines.setdefault(path[: length + 1], number)
            keys.add(len(lines) - known, line=number)
    return lines


def _with_origins(value: Any, path: tuple[str, ...], parent: Origin, lines: _Lines) -> Any:
    check_depth(len(path), line=parent.line)
    if isinstance(value, list):
        return [_with_origins(item, (*path, ""), parent, lines) for item in value]
    if not isinstance(value, dict):
        return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value
    table = Table()
    for key, item in value.items():
        origin = Origin(parent.source, lines.get((*path, key), parent.line))
        table.add(key, _with_origins(item, (*path, key), origin, lines), origin)
    return table
