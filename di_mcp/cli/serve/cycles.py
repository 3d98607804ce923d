"""Finds out that `di-mcp serve` is among its own servers, however the config reaches it.

Both ends of a connection tell their version, and that passes through any launcher, script or bridge.
As a server, our version ends in a digest of which config is served. As a client, it ends in a mark for this
process, and one for each `di-mcp serve` that led to it. So a second process for a config starts no third.
"""

import hashlib
import json
import re
import secrets
import socket
from pathlib import Path

from di_mcp.client import ConnectionInfo
from di_mcp.config import MCPSettings
from di_mcp.errors import ConfigError
from di_mcp.version import __version__

_MARK = re.compile(r"serve-(\w{8})-(\w{16})")


class CycleDetector:
    def __init__(self, settings: MCPSettings) -> None:
        files = {str(path.resolve()) for path in settings.source_files if _is_config(path)}
        self._config = _digest(json.dumps([socket.gethostname(), sorted(files or settings.clients)]))
        self._client_version = settings.client_info.version
        # Servers see the mark. With a salt, they cannot follow a user from one run to the next by it.
        salt = secrets.token_hex(4)
        # This process's mark is the first, and its hosts' follow.
        self._marks = [(salt, _digest(salt + self._config))]

    @property
    def server_version(self) -> str:
        return f"{__version__}+{self._config}"

    @property
    def client_version(self) -> str:
        return f"{self._client_version}+" + ".".join(f"serve-{salt}-{mark}" for salt, mark in self._marks)

    @property
    def is_repeated(self) -> bool:
        """Whether a process that led to this one serves the same config."""
        return _has_mark_of(self._marks[1:], self._config)

    def note_host(self, version: str) -> None:
        self._marks += _MARK.findall(version)

    def refusal(self, info: ConnectionInfo) -> ConfigError | None:
        """Return the error for a connection that leads back. A tenant's server cannot cause one."""
        theirs = info.server_info.version.rpartition("+")[2] if info.server_info else ""
        if info.tenant is not None or not _has_mark_of(self._marks, theirs):
            return None
        return ConfigError(
            "it leads back to `di-mcp serve`, so the config would serve itself.",
            client=info.name,
            fix=f"Remove it, or set `clients.{info.name}.enabled: false` if it comes from an imported file.",
        )


def _has_mark_of(marks: list[tuple[str, str]], config: str) -> bool:
    return any(_digest(salt + config) == mark for salt, mark in marks)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_config(path: Path) -> bool:
    """A .env file comes with the current folder, which may differ for the same config."""
    return path.name != ".env" and path.is_file()
