"""Other hosts' timeouts, whose unit depends on the host and on the key."""

import re
from functools import partial
from typing import Any

from di_mcp.config.sources.dialects.server_entry import ServerEntry
from di_mcp.config.tree import Computed, Origin

CATALOG_NOT_APPLIED = "is not applied: lists of tools have the same limit as calls."
# Cline's `timeout` is in seconds and Gemini CLI's in milliseconds, and their entries get pasted elsewhere.
_SHORTEST_IN_MILLISECONDS = 1000


def read_timeout(entry: ServerEntry, value: Any, origin: Origin) -> None:
    unit = entry.file.host.timeout_unit
    if unit is None and re.fullmatch(r"\d+(\.\d+)?", str(value)):
        unit = "ms" if float(value) >= _SHORTEST_IN_MILLISECONDS else "s"
        entry.warn(origin, f"timeout has no certain unit, and is read as {value}{unit}.")
    entry.set("timeout", with_unit(value, unit or "s"), origin)


def read_startup_timeout(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if "startup_timeout" not in entry.client:
        entry.set("startup_timeout", with_unit(value, "ms"), origin)


def with_unit(value: Any, unit: str) -> Computed:
    """Give a duration `unit`, if it turns out to be a bare number."""
    return Computed(partial(_add_unit, unit), (str(value),))


def _add_unit(unit: str, text: str) -> str:
    if found := re.fullmatch(r"PT([\d.]+[HMS])", text, re.IGNORECASE):  # ISO 8601, as Spring allows
        return found[1]
    return text + unit if text[-1:].isdigit() else text
