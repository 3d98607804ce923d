"""One server of another host's file, while it is translated."""

from typing import Any

from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.tree import Origin, Table


class ServerEntry:
    """One server.

    Attributes:
        given: Its keys as the host wrote them.
        client: The same in our keys, as far as they are translated.
    """

    def __init__(self, name: str, given: Table, file: HostFile) -> None:
        self._name = name
        self.given = given
        self.file = file
        self.client = Table()

    def set(self, path: str, value: Any, origin: Origin) -> None:
        """Set a key of the client. A dot in `path` leads into a nested table."""
        *parents, key = path.split(".")
        table = self.client
        for parent in parents:
            table = table.open(parent, origin)
        table.put(key, value, origin)

    def warn(self, origin: Origin, message: str) -> None:
        warn(origin, f"client {self._name!r}: {message}")
