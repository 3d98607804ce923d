"""Splits a `command` that holds its arguments."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from di_mcp.config.problems import InvalidError
from di_mcp.config.text import Expanded, substitutions_in

# Cursor takes a whole line as `command`, and on Windows that starts with an unquoted C:\Program Files.
_WINDOWS_PROGRAM = re.compile(r"([A-Za-z]:[\\/].*?\.(?:exe|cmd|bat|com))(?:\s+(.*))?", re.IGNORECASE)
# Unlike in a shell, a backslash is no escape: it belongs to a Windows path.
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')""")
_WORD = re.compile(rf"""(?:[^ \t\r\n"']+|{_QUOTED.pattern})++""")


def split_command(command: str, folder: str | Path | None) -> list[str]:
    """Return the program and its arguments.

    The path of a program stays whole, spaces and all. So does a variable's value, quotes and all,
    unless the command starts with it.
    """
    inserted, line = substitutions_in(command), command.strip()
    if "\0" in line:
        raise InvalidError("holds a NUL character.", key="command")
    if len(line.split()) < 2 or os.path.exists(Path(folder or "", line)):  # noqa: PTH110 - it never raises
        words = [line]
    else:
        words = _split_around(command.lstrip(), inserted)
    if not isinstance(command, Expanded):
        return words
    return [
        Expanded.of(word, substituted={value: name for value, name in inserted.items() if value in word})
        for word in words
    ]


def _split_around(command: str, inserted: Iterable[str]) -> list[str]:
    fragile = (value for value in inserted if re.search(r"[\s\"']", value))
    values = sorted((value for value in fragile if not command.startswith(value.strip())), key=len)
    if not values:
        return _split(command)
    # Each value hides behind its number between NULs, which no command can hold.
    pattern = "|".join(map(re.escape, reversed(values)))
    hidden = re.sub(pattern, lambda found: f"\0{values.index(found[0])}\0", command)
    return [re.sub(r"\0(\d+)\0", lambda found: values[int(found[1])], word) for word in _split(hidden)]


def _split(command: str) -> list[str]:
    if found := _WINDOWS_PROGRAM.fullmatch(command):
        return [found[1], *_words(found[2] or "")]
    return _words(command)


def _words(text: str) -> list[str]:
    if re.search("[\"']", _QUOTED.sub("", text)):
        raise InvalidError(
            "has a quote that is never closed.", key="command", fix="Put the arguments in args."
        )
    return [_QUOTED.sub(lambda quoted: quoted[0][1:-1], word[0]) for word in _WORD.finditer(text)]
