"""Asks sources for their tools, and applies the rules to each listing once."""

import logging
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import NamedTuple

from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.operations.tools import Listing
from di_mcp.context import CallContext
from di_mcp.errors import ClientClosedError, ContextError, MCPError
from di_mcp.redaction import excerpt
from di_mcp.runtime import Channel, Job, in_empty_context
from di_mcp.tools.callback import FindOriginal
from di_mcp.tools.exposed_tool import ExposedTool
from di_mcp.tools.exposure import ExposedTools, ExposureRules, expose, refused_to
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.sources.base import ToolSource

logger = logging.getLogger("di_mcp.tools")
NO_TOOLS = ExposedTools()


class Found(NamedTuple):
    """What one caller gets of one source."""

    source: ToolSource
    exposed: ExposedTools
    failure: MCPError | None

    def usable(self) -> ExposedTools:
        if self.failure and self.source.is_required:
            raise self.failure.copy()
        return self.exposed


class Discovery:
    """Serves one index.

    Args:
        restart_if_outdated: Called when a source is closed. It raises if a reload or a shutdown is the cause.
    """

    def __init__(
        self,
        rules: ExposureRules,
        pipeline: Pipeline,
        find: FindOriginal[ExposedTool],
        restart_if_outdated: Callable[[ToolSource], None],
    ) -> None:
        self._rules = rules
        self._pipeline = pipeline
        self._find = find
        self._restart_if_outdated = restart_if_outdated
        self._exposed: weakref.WeakKeyDictionary[Listing, tuple[ToolSource, ExposedTools]] = (
            weakref.WeakKeyDictionary()
        )

    def cached(self, source: ToolSource, context: CallContext) -> ExposedTools | None:
        """Return a fresh listing's tools, before `caller_filter`."""
        try:
            listing = source.cached(context)
        except (ClientClosedError, ContextError):  # `discover` deals with these.
            return None
        return self._expose(source, listing) if listing else None

    def found(self, source: ToolSource, fetched: Fetched, context: CallContext) -> Found:
        exposed = self._expose(source, fetched.listing) if fetched.listing else NO_TOOLS
        if self._rules.caller_filter is not None:
            exposed = exposed.without(
                refused_to(context, exposed.tools, self._rules.caller_filter), "caller_filter"
            )
        return Found(source, exposed, fetched.failure)

    async def discover(
        self,
        sources: Sequence[ToolSource],
        context: CallContext,
        *,
        wait_for_retry: bool = False,
        live: bool = False,
    ) -> AsyncGenerator[Found, None]:
        """Ask all the sources at once, and yield their tools as they arrive. `live` wakes lazy ones."""
        done: Channel[Job[Fetched]] = Channel(len(sources))
        ready: list[tuple[ToolSource, Fetched]] = []
        jobs: dict[Job[Fetched], ToolSource] = {}
        try:
            for source in sources:
                try:
                    if (listing := source.cached(context)) is not None and not (
                        live and listing is source.pinned
                    ):
                        ready.append((source, Fetched(listing, None)))
                    else:
                        jobs[source.fetch(context, done.put, wait_for_retry=wait_for_retry)] = source
                except (ClientClosedError, ContextError) as error:
                    ready.append((source, self._refused(source, error)))
            for source, fetched in ready:
                yield self.found(source, fetched, context)
            while jobs:
                source = jobs.pop(job := await anext(done))
                try:
                    fetched = job.result()
                except ClientClosedError as error:
                    fetched = self._refused(source, error)
                yield self.found(source, fetched, context)
        finally:
            for job in jobs:
                job.cancel()

    def _refused(self, source: ToolSource, error: MCPError) -> Fetched:
        if isinstance(error, ContextError):
            logger.warning("Listing tools failed. %s", error, extra={"is_reported": True})
        else:
            self._restart_if_outdated(source)
        return Fetched(None, error)

    def _expose(self, source: ToolSource, listing: Listing) -> ExposedTools:
        known = self._exposed.get(listing)
        if known is None or known[0] is not source:
            # The result serves every caller, so a filter must not see the context of whichever came first.
            known = self._exposed[listing] = source, in_empty_context(self._apply_rules, source, listing)
        return known[1]

    def _apply_rules(self, source: ToolSource, listing: Listing) -> ExposedTools:
        try:
            return expose(source, listing, self._rules, self._pipeline, self._find)
        except Exception as error:
            if not source.is_tenants:
                raise
            # A stranger's tools may clash, or trip a policy. That costs only their client.
            reason = (
                error.reason
                if isinstance(error, MCPError)
                else f"a policy failed with {excerpt(repr(error))}"
            )
            return ExposedTools(withheld=MCPError(f"its tools are withheld: {reason}", client=source.name))
