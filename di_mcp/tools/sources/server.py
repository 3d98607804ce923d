"""A client as a source of tools."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from mcp_types import Tool

from di_mcp.client import MCPClient
from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.handle import ClientHandle
from di_mcp.client.operations.tools import Listing
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import ClientClosedError, ContextError
from di_mcp.redaction import SecretScope
from di_mcp.runtime import Job
from di_mcp.tools.policies.names import NamePrefixGenerator, start_of_names
from di_mcp.tools.sources.base import Run
from di_mcp.tools.sources.resources import call_resource_tool, resource_tools


class ServerSource:
    """The client as it was when the index was built."""

    def __init__(self, client: ClientHandle, pinned: Listing | None = None) -> None:
        self._entry = entry = client.entry
        self.client = client
        self.name = client.name
        self.call = client.call_tool
        self.pool = entry.pool
        self.settings = entry.options.settings
        self.pinned = pinned if self.settings.lazy else None
        self.is_tenants = entry.pool.spec.tenant is not None
        self._was_removed = client.is_removed
        self.is_required = self.settings.required and not self._was_removed
        self._lacks_caller: ContextError | None = None

    @property
    def is_outdated(self) -> bool:
        return self.client.entry is not self._entry or self.client.is_removed != self._was_removed

    def added_tools(self) -> Sequence[tuple[Tool, Run]]:
        if not self.settings.tools.resources:
            return ()
        run = partial(call_resource_tool, MCPClient(_handle=self.client))
        return [(tool, run) for tool in resource_tools(self.name)]

    def may_expose(self, name: str, generator: NamePrefixGenerator) -> bool:
        start = start_of_names(self.name, self.settings, generator)
        return name.startswith(start) or name in self.settings.tools.rename.values()

    def cached(self, context: CallContext) -> Listing | None:
        try:
            connection = self.pool.find(context)
            listing = connection.tools.fresh(context) if connection else None
            if listing is None:
                self._check_open()
                if self.pinned and not (connection and connection.server.session):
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
        try:
            self._check_open()
            connection = self.pool.peek(context)
            return connection.tools.last(context) if connection else Fetched(None, None)
        except ClientClosedError as error:
            return Fetched(None, error)
        except ContextError:  # It is a failure only if the last lookup was like this.
            return Fetched(None, self._lacks_caller)

    def fetch(
        self, context: CallContext, on_done: Callable[[Job[Fetched]], object], *, wait_for_retry: bool
    ) -> Job[Fetched]:
        async def fetch() -> Fetched:
            self._check_open()
            connection = self.client.connection()
            with connection.in_use():
                return await connection.tools.for_lookup(wait_for_retry=wait_for_retry)

        with AmbientContext(context):
            return self.client.runtime.submit(fetch, on_done=on_done)

    @contextmanager
    def masking(self, context: CallContext) -> Iterator[object]:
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
        if not self.is_tenants:
            self.client.events.tools_changed.send(self.name)
        for connection in self.pool.connections if self.is_tenants else ():
            connection.tools.invalidate()

    def _check_open(self) -> None:
        if self.client.open_entry().pool is not self.pool:
            raise ClientClosedError("the connection was replaced by a reload.", client=self.name)
