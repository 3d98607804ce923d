"""The lock file, and its check at run time. It is sorted JSON with a version; docs/lock.md describes it."""

import hashlib
import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.operations.listing import Listing
from di_mcp.client.results import wire_form
from di_mcp.config import LockSettings
from di_mcp.errors import ConfigError, LockError, NewerLockError, list_names
from di_mcp.files import write_atomically
from di_mcp.redaction import Secrets, redact_data, visible_json

logger = logging.getLogger("di_mcp.tools")

FORMAT_VERSION = 1
PINNED = ("title", "description", "input_schema", "output_schema", "annotations")

Entry = dict[str, Any]
# Client name, then the tool's original name.
Pins = dict[str, dict[str, Entry]]
HOW_TO_EXEMPT = "If a tool changes at each start, list it in the client's `tools.unpinned`."


class LockFile(NamedTuple):
    """`instructions` has each server's, for a lazy client to give. They are not compared."""

    pins: Pins
    instructions: dict[str, str]


def _definition_of(tool: Tool) -> Entry:
    annotations = tool.annotations and wire_form(tool.annotations)
    values = (tool.title, tool.description, tool.input_schema, tool.output_schema, annotations or None)
    return {key: value for key, value in zip(PINNED, values, strict=True) if value is not None}


def entry_for(tool: Tool, exposed_name: str, own: Iterable[Secrets] = ()) -> Entry:
    definition = _definition_of(tool)
    masked = redact_data(definition, own)
    entry = {"name": exposed_name, **masked}
    if masked != definition:
        # Another deployment knows other secrets and masks other words, yet must recognise the tool.
        entry["digest"] = _digest(definition)
    return entry


def same_definition(old: Entry, new: Entry) -> bool:
    """Compare two entries, whatever secrets were known when each was made."""
    return not _digests(old).isdisjoint(_digests(new))


def is_same(old: Any, new: Any, key: str = "") -> bool:
    return _digest(old, key) == _digest(new, key)


def as_tool(original_name: str, entry: Entry) -> Tool:
    return Tool.model_validate({**entry, "name": original_name})


def read_lock(path: Path) -> LockFile:
    fix = "Restore it from version control, or write it again with `di-mcp lock`."
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(
            f"The lock file {path} does not exist.", fix="Write it with `di-mcp lock`."
        ) from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"The lock file {path} cannot be read: {error}", fix=fix) from None
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise NewerLockError(f"The lock file {path} has the newer format {version}.", fix="Upgrade di-mcp.")
    try:
        if version != FORMAT_VERSION:
            raise ValueError
        pins: Pins = {client: section["tools"] for client, section in document["clients"].items()}
        for name, entry in (item for tools in pins.values() for item in tools.items()):
            as_tool(entry["name"] + name, entry)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ConfigError(f"{path} is not a lock file of di-mcp, or is damaged.", fix=fix) from None
    given = {client: section.get("instructions") for client, section in document["clients"].items()}
    return LockFile(pins, {client: text for client, text in given.items() if isinstance(text, str)})


def write_lock(path: Path, lock: LockFile) -> None:
    sections: dict[str, dict[str, Any]] = {client: {"tools": tools} for client, tools in lock.pins.items()}
    for client, instructions in lock.instructions.items():
        sections[client]["instructions"] = instructions
    document = {"version": FORMAT_VERSION, "clients": sections}
    # Descriptions instruct a model, so nothing may hide in one.
    text = visible_json(document, sort_keys=True)
    try:
        write_atomically(path, text + "\n")
    except OSError as error:
        raise ConfigError(
            f"The lock file {path} cannot be written: {error.strerror}.", fix="Correct `lock.path`."
        ) from None


def _digests(entry: Entry) -> set[str]:
    shown = _digest({key: entry[key] for key in PINNED if key in entry})
    return {shown, entry.get("digest", shown)}


def _digest(value: Any, key: str = "") -> str:
    return hashlib.sha256(json.dumps(_canonical(value, key), sort_keys=True).encode()).hexdigest()


def _canonical(value: Any, key: str = "") -> Any:
    """Some servers build `required` and `enum` from sets, whose order changes with each start."""
    if isinstance(value, dict):
        return {name: _canonical(item, name) for name, item in value.items()}
    if isinstance(value, list):
        items = [_canonical(item) for item in value]
        return sorted(items, key=repr) if key in ("required", "enum", "type") else items
    return value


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
