"""Keeps a server's arguments from cmd.exe, which runs Windows' batch files and reads commands in them.

No quoting is safe, since a batch file may have its arguments read any number of times.
"""

import re
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from di_mcp.config.models.command_line import split_command
from di_mcp.config.problems import InvalidError
from di_mcp.errors import ConnectError

# Brackets and separators count only in a word that has no space, and so gets no quotes.
_SPECIAL = re.compile(r'[&|<>^%!"\r\n\x1a]|^\S*[()]\S*$')
_SPLIT_PATH = re.compile(r"\S*[,;=]\S*")
# cmd.exe takes 8,191 characters, and the batch file adds some of its own.
_LONGEST_LINE = 7_000
# How many batch files in a row are followed.
_LONGEST_CHAIN = 4

_SWITCH = re.compile(r"/[a-z](:\w+)?", re.IGNORECASE)
_OPERATOR = re.compile(r"^(&&?|\|\|?|\d?[<>].*)$|\^[&|<>^]")

_DOES_NOTHING = re.compile(r"(?i)|echo off|setlocal|rem( .*)?|::.*")
_OWN_FOLDER = re.compile(r"(?i)%~dp0|%dp0%")
# The last lines of npx.cmd and npm.cmd, and of the batch files that npm writes for packages.
_NPM = re.compile(r'"%NODE_EXE%" "%(NP[MX])_CLI_JS%" %\*')
_NPM_PACKAGE = re.compile(r'.*"%_prog%"( .* %\*)')
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')


def without_cmd(client: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> list[str]:
    """Take off the `cmd /c` that other hosts need before a batch file."""
    words = list(command)
    while _is_cmd(words[0]):
        words = list(dropwhile(_SWITCH.fullmatch, words[1:]))
        if len(words) == 1:
            with suppress(InvalidError):  # It is then not found.
                words = split_command(words[0], cwd)
        line = " ".join(words).upper()
        if not line or any(map(_OPERATOR.search, words)) or any(f"%{name.upper()}%" in line for name in env):
            raise ConnectError(
                "`cmd` is given a shell's command, and no server is started through a shell.",
                client=client,
                fix="Make the server's program the `command`. Use `cwd` for cd, `env` for set, "
                "and ${NAME} for %NAME%, or put the lines in a batch file.",
            )
    return words


def with_arguments_intact(client: str, argv: list[str], find: Callable[[str], str | None]) -> list[str]:
    """Return the command line, or where cmd.exe would change it, that of the program in the batch file."""
    script = argv[0]
    for _ in range(_LONGEST_CHAIN):
        if not _is_at_risk(argv):
            return argv
        name, *own = _started_by(Path(argv[0])) or [""]
        # npx goes on through cmd.exe. It quotes all else, but a line break ends its command.
        if not (program := name and find(name)) or _is_cmd(program) or re.search("[\r\n]", "".join(argv)):
            break
        argv = [program, *own, *argv[1:]]
    raise ConnectError(
        f"{script} is a batch file, and cmd.exe would change its path or its arguments: they are too long, "
        'or hold a line break or one of & | < > ^ % ! " ( ).',
        client=client,
        fix="Make the program that the batch file starts, such as node or python, the `command`, "
        "and put its script first in `args`.",
    )


def _is_cmd(program: str) -> bool:
    return Path(program).name.lower() in ("cmd", "cmd.exe")


def _is_at_risk(argv: list[str]) -> bool:
    return argv[0].lower().endswith((".bat", ".cmd")) and bool(
        any(map(_SPECIAL.search, argv))
        or _SPLIT_PATH.fullmatch(argv[0])
        or len(subprocess.list2cmdline(argv)) > _LONGEST_LINE
    )


def _started_by(script: Path) -> list[str]:
    """Return what the batch file runs, if it is npm's or only passes its arguments on. Else return []."""
    text = script.read_text("oem", "replace")
    lines = [line.strip().lstrip("@") for line in text.splitlines()]
    *before, line = [line for line in lines if not _DOES_NOTHING.fullmatch(line)] or [""]
    node = "%~dp0node.exe" if script.with_name("node.exe").exists() else "node"
    if found := _NPM.fullmatch(line):
        line = rf"{node} %~dp0node_modules\npm\bin\{found[1].lower()}-cli.js %*"
    elif (found := _NPM_PACKAGE.fullmatch(line)) and '"_prog=node"' in text and "@SET " not in text:
        line = node + found[1]
    elif before:
        return []
    *words, last = [word.replace('"', "") for word in _WORD.findall(line)] or [""]
    if last != "%*" or re.search(r'[&|<>^%]|\\"|""', _OWN_FOLDER.sub("x", line.removesuffix("%*"))):
        return []
    return [_OWN_FOLDER.sub(lambda _: f"{script.parent}\\", word) for word in words]
