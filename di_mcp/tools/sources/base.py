"""What a provider needs of a source of tools."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from mcp_types import Tool

from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.operations.tools import Listing
from di_mcp.client.progress import ProgressCallback
from di_mcp.config import ClientSettings
from di_mcp.context import CallContext
from di_mcp.runtime import Job
from di_mcp.tool_result import ToolResult
from di_mcp.tools.policies.names import NamePrefixGenerator

# Takes a tool's original name, its arguments, `_meta`, the timeout and the progress callback.
Run = Callable[
    [str, dict[str, Any], Mapping[str, Any] | None, float | None, ProgressCallback | None],
    Awaitable[ToolResult],
]


class ToolSource(Protocol):
    """A client, or the local tools. `settings` is None for those."""

    name: str
    is_required: bool

    @property
    def settings(self) -> ClientSettings | None: ...

    @property
    def is_tenants(self) -> bool: ...

    @property
    def is_outdated(self) -> bool:
        """Whether a reload, or its tenant, has replaced its settings."""

    @property
    def pinned(self) -> Listing | None:
        """What the lock file has for a `lazy` client."""

    def added_tools(self) -> Sequence[tuple[Tool, Run]]:
        """Return the tools that we offer beside those of its listing."""

    def may_expose(self, name: str, generator: NamePrefixGenerator) -> bool:
        """Tell, without asking a server, whether one of its tools can have that exposed name."""

    def cached(self, context: CallContext) -> Listing | None:
        """Return the listing if it is fresh. No I/O, and no other thread."""

    def last(self, context: CallContext) -> Fetched:
        """Likewise, however old it is."""

    def fetch(
        self, context: CallContext, on_done: Callable[[Job[Fetched]], object], *, wait_for_retry: bool
    ) -> Job[Fetched]:
        """Refresh the listing. With `wait_for_retry`, wait even for a server that has been hanging."""

    @property
    def call(self) -> Run:
        """Runs a tool for the caller that the ambient context names."""

    def masking(self, context: CallContext) -> AbstractContextManager[object]:
        """Mask, within the block, the secrets that it may quote to this caller."""


class SourceGroup:
    """The operator's sources, or one tenant's.

    Attributes:
        candidates: Gives those that can have a tool, by its exposed name or by its client and original name.
    """

    def __init__(
        self, sources: Sequence[ToolSource], generator: NamePrefixGenerator, names_kept: int
    ) -> None:
        by_name: dict[str, list[ToolSource]] = {}  # A client may be called "local" too.
        for source in sources:
            by_name.setdefault(source.name, []).append(source)

        def candidates(name: str, client: str | None) -> Sequence[ToolSource]:
            if client is None:
                return [source for source in sources if source.may_expose(name, generator)]
            return by_name.get(client, ())

        self.all = sources
        self.by_name = by_name
        self.candidates = functools.lru_cache(names_kept)(candidates)
