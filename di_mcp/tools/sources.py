"""Where tools come from: a client, through its cache, or the application's own functions."""

import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.handle import ClientHandle
from di_mcp.client.operations.listing import Listing
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import ClientClosedError, ContextError, DuplicateToolNameError, RequestTimeoutError
from di_mcp.logs import Subject
from di_mcp.redaction import SecretScope
from di_mcp.runtime import Deadline, Job, OverdueError, call_user, within
from di_mcp.tool_result import ToolResult
from di_mcp.tools.local_tool import LOCAL, LocalTool
from di_mcp.tools.policies import NamePrefixGenerator, start_of_names, unprefixed_name
from di_mcp.tools.resource_tools import resource_tools

_LOCAL_TIMEOUT = 60.0


class ServerSource:
    """One client's tools, under the settings that it had when the provider's index was built.

    Attributes:
        pinned: What the lock file has for a `lazy` client.
    """

    def __init__(self, client: ClientHandle, pinned: Listing | None = None) -> None:
        self._entry = entry = client.entry
        self.client = client
        self.name = client.name
        self.pool = entry.pool
        self.settings = entry.options.settings
        self.pinned = pinned if self.settings.lazy else None
        self.belongs_to_tenant = entry.pool.spec.tenant is not None
        self._was_removed = client.is_removed
        self.is_required = self.settings.required and not self._was_removed
        self._lacks_caller: ContextError | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether a reload, or its tenant, has replaced its settings."""
        return self.client.entry is not self._entry or self.client.is_removed != self._was_removed

    def subject_in(self, context: CallContext) -> Subject:
        return self.pool.callers.subject_in(context)

    def added_tools(self) -> Sequence[Tool]:
        """Return the tools that di-mcp offers beside the server's own."""
        return resource_tools(self.name) if self.settings.tools.resources else ()

    def may_expose(self, name: str, generator: NamePrefixGenerator) -> bool:
        """Tell, without asking the server, whether one of its tools can have that exposed name."""
        start = start_of_names(self.name, self.settings, generator)
        return name.startswith(start) or name in self.settings.tools.rename.values()

    def cached(self, context: CallContext) -> Listing | None:
        """Return the listing if it is fresh. This does no I/O."""
        try:
            connection = self.pool.find(context)
            listing = connection.tools.fresh(context) if connection else None
            if listing is None:
                self._check_open()
                if self.pinned and not (connection and connection.reconnector.session):
                    return self.pinned
                self.pool.callers.values_in(context)
        except ContextError as error:
            self._check_open()
            if self.pinned:
                return self.pinned
            self._lacks_caller = error.copy()
            raise
        self._lacks_caller = None
        return listing

    def last(self, context: CallContext) -> Fetched:
        """Return the last listing, however old it is."""
        try:
            self._check_open()
            connection = self.pool.peek(context)
            return connection.tools.last(context) if connection else Fetched(None, None)
        except ClientClosedError as error:
            return Fetched(None, error)
        except ContextError:  # It is a failure only if the last lookup was like this.
            return Fetched(None, self._lacks_caller)

    def is_slower_than(self, seconds: float, context: CallContext) -> bool:
        """Tell whether the server has been listing its tools for that long."""
        with suppress(ContextError):
            if connection := self.pool.peek(context):
                return connection.tools.is_slower_than(seconds)
        return False

    def fetch(
        self,
        context: CallContext,
        on_done: Callable[[Job[Fetched]], object],
        deadline: Deadline | None,
        *,
        wait_for_retry: bool,
    ) -> Job[Fetched]:
        """Refresh the listing on the I/O loop. The deadline pauses while the server connects."""

        def on_loop() -> Awaitable[Fetched]:
            self._check_open()
            return self.client.connection().fetch_tools(pause, wait_for_retry=wait_for_retry)

        pause = self.pool.pause_until_connected(deadline, context) if deadline else None
        with AmbientContext(context):
            return self.client.runtime.submit(on_loop, on_done=on_done)

    @contextmanager
    def masking(self, context: CallContext) -> Iterator[object]:
        """Mask, within the block, the secrets that the server may quote to this caller."""
        credentials, scope = None, SecretScope(self.pool.secrets)
        with suppress(ContextError):
            if connection := self.pool.peek(context):
                scope = SecretScope(connection.caller.secrets)
            with scope.entered():
                credentials = self.pool.callers.credentials_in(context)
        with scope.entered():
            yield credentials

    def invalidate(self) -> None:
        """A tenant's client shares its name with other tenants', which have not changed."""
        if not self.belongs_to_tenant:
            self.client.events.tools_changed.send(self.name)
        for connection in self.pool.connections if self.belongs_to_tenant else ():
            connection.tools.invalidate()

    def _check_open(self) -> None:
        if self.client.open_entry().pool is not self.pool:
            raise ClientClosedError("the connection was replaced by a reload.", client=self.name)


class LocalSource:
    """The application's own functions. Their listing never changes."""

    name = LOCAL
    settings = pinned = None
    is_required = belongs_to_tenant = is_outdated = False

    def __init__(self, functions: Iterable[Callable[..., Any] | LocalTool], secrets: SecretScope) -> None:
        self._secrets = secrets
        self._tools: dict[str, LocalTool] = {}
        for function in functions:
            local = function if isinstance(function, LocalTool) else LocalTool(function)
            if self._tools.setdefault(local.tool.name, local) is not local:
                raise DuplicateToolNameError(
                    f"Two local tools are named {local.tool.name!r}.",
                    fix="Rename one with LocalTool(function, name=...).",
                )
        self._listing = Listing(ConnectionInfo(LOCAL), [local.tool for local in self._tools.values()])

    def cached(self, context: CallContext) -> Listing:
        return self._listing

    def last(self, context: CallContext) -> Fetched:
        return Fetched(self._listing, None)

    def subject_in(self, context: CallContext) -> Subject:
        return Subject(LOCAL)

    def added_tools(self) -> tuple[()]:
        return ()

    def may_expose(self, name: str, generator: NamePrefixGenerator) -> bool:
        return any(unprefixed_name(self._listing.info, tool) == name for tool in self._listing.tools)

    def masking(self, context: CallContext) -> AbstractContextManager[object]:
        return self._secrets.entered()

    async def call(self, name: str, arguments: dict[str, Any], deadline: Deadline) -> ToolResult:
        deadline.start(f"the call of {name!r}", LOCAL, _LOCAL_TIMEOUT)
        try:
            with self._secrets.entered():
                result: ToolResult = await within(deadline, call_user(self._tools[name].run, arguments))
        except OverdueError:
            raise RequestTimeoutError(
                f"{deadline.what} timed out after {deadline.timeout:g} s. A sync function runs on.",
                client=LOCAL,
                fix="If it needs longer, pass `timeout`.",
            ) from None
        return result


ToolSource = ServerSource | LocalSource


def local_sources(
    functions: Iterable[Callable[..., Any] | LocalTool], secrets: SecretScope
) -> list[LocalSource]:
    listed = list(functions)
    return [LocalSource(listed, secrets)] if listed else []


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
