"""The lock file at run time."""

import logging

from mcp_types import Tool

from di_mcp.config import LockSettings
from di_mcp.errors import ConfigError, LockError, list_names
from di_mcp.tools.lock.file import Pins, entry_for, read_pins, same_definition

logger = logging.getLogger("di_mcp.tools")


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
            fix="Review them with `di-mcp lock --check`, and accept them with `di-mcp lock`.",
        )
        logger.warning("%s", error)
        return error if self.enforced else None


def load_guard(settings: LockSettings) -> LockGuard | None:
    try:
        return LockGuard(read_pins(settings.path), enforced=settings.mode == "enforce")
    except ConfigError as error:
        if settings.mode == "enforce":
            raise
        logger.warning("%s", error)
        return None
