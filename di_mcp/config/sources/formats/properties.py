"""Java's .properties, as Spring reads it. The keys stay flat, and the last of two equal ones wins."""

import re

import javaproperties

from di_mcp.config.problems import InvalidError, logger
from di_mcp.config.sources.formats import windows_paths
from di_mcp.config.tree import Origin, Source, Table

# Lines that end in an unescaped backslash, and the line after them. A comment is never continued.
_CONTINUED_LINES = re.compile(r"(?m)^(?![ \t\f]*(?:[#!]|\\\n))(?:(?:[^\\\n]|\\.)*+\\\n)++.*")
_DRIVE = re.compile(r"(?<=[=, ])[A-Za-z]:\\[^,\n]*[^,\n\\]")
_NEXT_DOCUMENT = {"#---", "!---"}


def parse_properties(text: str, source: Source) -> list[Table]:
    text = _CONTINUED_LINES.sub(_join_lines, _DRIVE.sub(_keep_backslashes, text))
    documents, line = [Table()], 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                _put(documents[-1], element.key, element.value, Origin(source, line))
            elif element.source.rstrip() in _NEXT_DOCUMENT:
                documents.append(Table())
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError:
        pass
    else:
        return documents
    # Out here, because the library's error quotes the value.
    raise InvalidError("has a \\u without four hex digits.", fix="Double each backslash.", line=line)


def _put(document: Table, key: str, text: str, origin: Origin) -> None:
    if "\u00a0" in key:
        raise InvalidError("a key holds a no-break space.", line=origin.line)
    value = text.strip(" \t\u00a0")
    if ".mcp." in key and re.fullmatch(r"""(["'])[^"']*\1""", value):
        logger.warning("%s: the quotes round this value are part of it in a .properties file.", origin)
    document.put(key, value, origin)


def _join_lines(found: re.Match[str]) -> str:
    """Join continued lines, which takes the library quadratic time. Blank lines keep the line numbers."""
    return re.sub(r"\\\n[ \t\f]*", "", found[0]) + "\n" * found[0].count("\n")


def _keep_backslashes(found: re.Match[str]) -> str:
    return windows_paths.with_backslashes_doubled(found[0]) if windows_paths.is_path(found[0]) else found[0]
