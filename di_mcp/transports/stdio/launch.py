"""Finds a server's program and builds its environment."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from di_mcp.errors import ConnectError
from di_mcp.transports.stdio import batch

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
_ENDINGS_ON_WINDOWS = (".com", ".exe", ".bat", ".cmd")
_DEFAULT_PATH = "" if sys.platform == "win32" else os.defpath


@dataclass(frozen=True)
class Launch:
    """The command line, environment and folder with which a server's process starts."""

    argv: Sequence[str] = field(repr=False)
    env: Mapping[str, str] = field(repr=False)
    cwd: Path | None


def child_environment(own: Mapping[str, str]) -> dict[str, str]:
    """Return the few variables that a server inherits, overlaid with its own."""
    names = _INHERITED + _INHERITED_ON_WINDOWS if sys.platform == "win32" else _INHERITED
    env = {name: os.environ[name] for name in names if name in os.environ} | dict(own)
    if sys.platform == "win32":
        # Without this, a batch file such as npx.cmd would take `node` from the current folder.
        env = {"NoDefaultCurrentDirectoryInExePath": "1"} | env
        # Names have no case here, so `Path` replaces `PATH`.
        spelling = {name.upper(): name for name in (*env, *names)}
        env = {spelling[name.upper()]: value for name, value in env.items()}
    return env


def find_program(command: str, env: Mapping[str, str], cwd: Path | None) -> str | None:
    """Look a name up on the child's own PATH, and a path in `cwd`.

    `shutil.which` will not do: on Windows it looks in the current folder first.
    """
    folders, endings = env.get("PATH", _DEFAULT_PATH).split(os.pathsep), [""]
    if sys.platform == "win32":
        folders = [folder.strip('"') for folder in folders]
        endings = [""] if command.lower().endswith(_ENDINGS_ON_WINDOWS) else [*_ENDINGS_ON_WINDOWS]
    if _has_folder(command):
        places = [Path(command).expanduser()]
    else:
        places = [Path(folder, command) for folder in folders if folder]
    paths = (f"{Path(cwd or '', place).absolute()}{ending}" for place in places for ending in endings)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)  # noqa: PTH113


def plan_launch(client: str, command: Sequence[str], env: Mapping[str, str], cwd: Path | None) -> Launch:
    """Find the program, or raise a ConnectError that says why it cannot be started."""
    if cwd is not None and not cwd.is_dir():
        raise ConnectError(
            f"the folder {cwd} does not exist.", client=client, fix="Create it, or correct `cwd`."
        )
    if sys.platform == "win32":
        command = batch.without_cmd(client, command, env, cwd)
    name, *args = command
    program = find_program(name, env, cwd)
    if program is None:
        path = env.get("PATH", _DEFAULT_PATH)
        where = f"from {cwd or Path.cwd()}" if _has_folder(name) else f"on PATH ({path})"
        raise ConnectError(
            f"the program {name!r} was not found {where}, or is not executable.",
            client=client,
            fix=_HOW_TO_INSTALL.get(name, "Install it, or give its full path as `command`."),
        )
    argv = [program, *args]
    if sys.platform == "win32":
        argv = batch.with_arguments_intact(client, argv, lambda name: find_program(name, env, cwd))
    return Launch(argv, env, cwd)


def _has_folder(command: str) -> bool:
    return "/" in command or os.sep in command
