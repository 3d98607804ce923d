"""The lock file at run time."""

import logging

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.operations.listing import Listing
from di_mcp.config import LockSettings
from di_mcp.errors import ConfigError, LockError, list_names
from di_mcp.tools.lock.file import LockFile, Pins, as_tool, entry_for, read_lock, same_definition

logger = logging.getLogger("di_mcp.tools")

HOW_TO_EXEMPT = "If a tool changes at each start, list it in the client's `tools.unpinned`."


class LockGuard:
    def __init__(self, pins: Pins, *, enforced: bool) -> None:
        self.enforced = enforced
        self._pins = pins

    def objection(self, client: str, tool: Tool) -> str | None:
        entry = self._pins.get(client, {}).get(tool.name)
        if entry is None:
            return f"{tool.name} is new"
        return None if same_definition(entry, entry_for(tool, "")) else f"{tool.name} has changed"

    def report(self, client: str, objections: list[str]) -> LockError | None:
        """Log the objections, and return them as an error if tools are withheld for them."""
        error = LockError(
            f"tools differ from the lock file{' and are withheld' if self.enforced else ''}: "
            f"{list_names(objections)}.",
            client=client,
            fix="Review them with `di-mcp lock --check`, and accept them with `di-mcp lock`. "
            f"{HOW_TO_EXEMPT}",
        )
        logger.warning("%s", error)
        return error if self.enforced else None


def load_lock(settings: LockSettings) -> LockFile | None:
    try:
        return read_lock(settings.path)
    except ConfigError as error:
        if settings.mode == "enforce":
            raise
        # With no mode, the file only saves lazy clients a start, which is not worth a command's warning.
        logger.warning("%s", error, extra={"is_reported": True} if settings.mode == "off" else None)
        return None


def pinned_listing(lock: LockFile, client: str) -> Listing | None:
    """Return a lazy client's tools. If an entry is masked, the server has to be asked."""
    entries = lock.pins.get(client)
    if entries is None or any("digest" in entry for entry in entries.values()):
        return None
    info = ConnectionInfo(client, instructions=lock.instructions.get(client))
    return Listing(info, [as_tool(name, entry) for name, entry in entries.items()])
