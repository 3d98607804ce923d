"""Another host's file and its servers, while they are translated into our keys."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from di_mcp.config.problems import Hints, InvalidError, logger
from di_mcp.config.sources.dialects.known_hosts import Host
from di_mcp.config.sources.filesystem import exists
from di_mcp.config.sources.formats import read_documents
from di_mcp.config.sources.interpolation import Variables
from di_mcp.config.text import as_names
from di_mcp.config.tree import Origin, Source, Table
from di_mcp.redaction import printable


class HostFile:
    """Another host's config file, with access to its variables and to the files beside it.

    Attributes:
        document: Its first document. Only Spring's files have more.
        clients: Its servers in our keys, as far as they are translated.
        consulted: The other files that were read or looked for.
    """

    def __init__(
        self, host: Host, path: Path, documents: list[Table], source: Source, variables: Variables
    ) -> None:
        self.host = host
        self.path = path
        self.documents = documents
        self.document = documents[0]
        self.origin = Origin(source)
        self.clients = Table()
        self.consulted: list[Path] = []
        self._variables = variables
        self._hints = Hints()

    def read_other(self, path: Path) -> list[Table]:
        """Return the documents of a further settings file of the host, and none if it is absent."""
        self.consulted.append(path)
        try:
            documents = read_documents(path, self.origin.source) if exists(path) and path.is_file() else []
        except InvalidError as error:
            where = Origin(self.origin.source, error.line, file=path)
            raise InvalidError(f"it is refined by {where}: {error}", fix=error.fix) from None
        # Its keys keep this file's source, so that they rank with it and our own keys refine them.
        _name_file(documents, path)
        return documents

    def give_default(self, key: str, value: Any, origin: Origin) -> None:
        """Set a key of each client that lacks it."""
        for client in self.clients.values():
            if key not in client:
                client.put(key, value, origin)

    def unknown_key(self, key: str, known: Iterable[str]) -> str:
        """Return the warning for a key that is ignored."""
        hint = self._hints.did_you_mean(key, known)
        name = re.sub(r"(?s)([:=]).+", r"\1...", key)  # a whole header may have been typed as a key
        return f"{name} is not a key that di-mcp reads, and is ignored.{hint}"

    def expand(self, value: Any) -> str:
        return self._variables.expand(str(value), self.origin)

    def try_expand(self, value: Any) -> str:
        """Expand a text if that works. If not, the error comes later, and only for an enabled client."""
        try:
            return self.expand(value)
        except InvalidError:
            return str(value)

    def names(self, value: Any) -> list[Any]:
        """Return a list of names, which may be written as one text."""
        with suppress(InvalidError):  # it is reported later, if the client is enabled
            value = as_names(self.expand(value)) if isinstance(value, str) else value
        return as_list(value)


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, None as an empty list, and any other value as a list of one."""
    return value if isinstance(value, list) else [] if value is None else [value]


def tables_in(value: Any) -> list[Table]:
    return [item for item in as_list(value) if isinstance(item, Table)]


def warn(origin: Origin, message: str) -> None:
    logger.warning("%s", printable(f"{origin}: {message}"))


def _name_file(value: Any, path: Path) -> None:
    for table in tables_in(value):
        for key, item in table.items():
            table.origins[key] = table.origins[key]._replace(file=path)
            _name_file(item, path)


class ServerEntry:
    """One server in another host's file, and the client that is made from it.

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
