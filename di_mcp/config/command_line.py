"""Splits a `command` that holds its arguments."""

import os
import re
import shlex
from pathlib import Path

from di_mcp.config.problems import InvalidError

_WINDOWS_PROGRAM = re.compile(r"([A-Za-z]:[\\/].*?\.(?:exe|cmd|bat|com))(?:\s+(.*))?", re.IGNORECASE)


def split_command(command: str, folder: str | Path | None) -> list[str]:
    """Return the program and its arguments. The path of a program stays whole, spaces and all."""
    command = command.strip()
    if len(command.split()) < 2 or os.access(Path(folder or "", command), os.F_OK):
        return [command]
    if found := _WINDOWS_PROGRAM.fullmatch(command):
        return [found[1], *_words(found[2] or "")]
    return _words(command)


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = lexer.escape = ""  # a backslash belongs to a Windows path
    try:
        return list(lexer)
    except ValueError:
        raise InvalidError(
            "has a quote that is never closed.", key="command", fix="Put the arguments in args."
        ) from None
