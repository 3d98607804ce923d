"""Finds a server's program and builds its environment."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from di_mcp.errors import ConnectError

# What programs need to find themselves, their files and the system's certificates. No credentials.
_INHERITED = (
    *("HOME", "LANG", "LC_ALL", "LC_CTYPE", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER"),
    *("NODE_EXTRA_CA_CERTS", "SSL_CERT_DIR", "SSL_CERT_FILE"),
)
_INHERITED_ON_WINDOWS = (
    *("APPDATA", "COMSPEC", "HOMEDRIVE", "HOMEPATH", "LOCALAPPDATA", "PATHEXT", "PROCESSOR_ARCHITECTURE"),
    *("PROGRAMFILES", "SYSTEMDRIVE", "SYSTEMROOT", "TEMP", "TMP", "USERNAME", "USERPROFILE"),
)
_HOW_TO_INSTALL = {
    "npx": "Install Node.js (https://nodejs.org), which brings npx.",
    "node": "Install Node.js (https://nodejs.org).",
    "uvx": "Install uv (pip install uv), which brings uvx.",
    "uv": "Install uv (pip install uv).",
}
_SPECIAL_TO_CMD_EXE = frozenset('&|<>^%!"\r\n')


@dataclass(frozen=True)
class Launch:
    """The command line, environment and folder with which a server's process starts."""

    argv: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path | None


def child_environment(own: Mapping[str, str]) -> dict[str, str]:
    """Return the few variables that a server inherits, overlaid with its own."""
    names = _INHERITED + _INHERITED_ON_WINDOWS if sys.platform == "win32" else _INHERITED
    return {name: os.environ[name] for name in names if name in os.environ} | dict(own)


def find_program(command: str, env: Mapping[str, str], cwd: Path | None) -> str | None:
    """Look the command up as a shell would in `cwd`, with the child's own PATH."""
    if "/" not in command and os.sep not in command:
        return shutil.which(command, path=env.get("PATH", os.defpath))
    path = str((cwd or Path()).absolute() / Path(command).expanduser())
    # Before Python 3.12, `which` adds no `.exe` to a command that has a folder.
    endings = [*env.get("PATHEXT", "").split(";"), ""]
    return next(filter(None, (shutil.which(path + ending) for ending in endings)), None)


def plan_launch(client: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> Launch:
    """Find the program, or raise a ConnectError that says why it cannot be started."""
    name, *args = command
    if cwd is not None and not cwd.is_dir():
        raise ConnectError(
            f"the folder {cwd} does not exist.", client=client, fix="Create it, or correct `cwd`."
        )
    program = find_program(name, env, cwd)
    if program is None:
        has_folder = "/" in name or os.sep in name
        where = f"from {cwd or Path.cwd()}" if has_folder else f"on PATH ({env.get('PATH', os.defpath)})"
        raise ConnectError(
            f"the program {name!r} was not found {where}, or is not executable.",
            client=client,
            fix=_HOW_TO_INSTALL.get(name, "Install it, or give its full path as `command`."),
        )
    # Windows runs a batch file through cmd.exe, which would read these characters as commands.
    if program.lower().endswith((".bat", ".cmd")) and any(
        _SPECIAL_TO_CMD_EXE.intersection(arg) for arg in args
    ):
        raise ConnectError(
            f"{name!r} is a batch file, and an argument holds a character that cmd.exe would interpret.",
            client=client,
            fix="Pass that value through `env`, or start the real program instead of the batch file.",
        )
    return Launch([program, *args], env, cwd)
