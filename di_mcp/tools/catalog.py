"""Finds a provider's tools among its sources."""

import functools
import logging
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.context import CallContext
from di_mcp.errors import (
    ClientClosedError,
    ContextError,
    MCPError,
)
from di_mcp.runtime import Channel, Job, in_empty_context
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.missing import no_such_original, no_such_tool
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.policies.names import may_be_prefixed_name, prefixed_name
from di_mcp.tools.snapshot import Snapshot
from di_mcp.tools.sources.base import Fetched, Listing, Source
from di_mcp.tools.view import Rules, View, build_view, check_unique

logger = logging.getLogger("di_mcp.tools")
_NO_TOOLS = View()


class Found(NamedTuple):
    source: Source
    view: View
    failure: MCPError | None


class Catalog:
    """Fixed sources under fixed rules. A reload gives the provider a new one.

    Args:
        on_use: Runs before each lookup, and raises if the owner is closed.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        rules: Rules,
        pipeline: Pipeline,
        new_callback: Callable[[Source, ConnectionInfo, Tool, str], ToolCallback],
        on_use: Callable[[], None],
    ) -> None:
        self.sources = sources
        self.pipeline = pipeline
        self._rules = rules
        self._new_callback = new_callback
        self._on_use = on_use
        self._views: weakref.WeakKeyDictionary[Listing, View] = weakref.WeakKeyDictionary()
        self._by_name: dict[str, list[Source]] = {}  # A client may be called "local" too.
        for source in sources:
            self._by_name.setdefault(source.name, []).append(source)
        self._snapshot = Snapshot([])
        self._candidates = functools.lru_cache(maxsize=16_384)(self._find_candidates)

    async def snapshot(self, context: CallContext) -> Snapshot:
        """Return every source's tools, in their order, or raise the failure of a required one."""
        views = self._cached_views(context)
        if views is None:
            async with aclosing(self.discover(self.sources, context)) as arrivals:
                arrived = {found.source: usable(found) async for found in arrivals}
            views = [arrived[source] for source in self.sources]
        snapshot = self._snapshot
        if views != snapshot.views:
            snapshot = self._snapshot = Snapshot(views)
        return snapshot

    async def discover(
        self, sources: Sequence[Source], context: CallContext, *, patient: bool = False
    ) -> AsyncGenerator[Found, None]:
        """Ask all the sources at once, and yield each one's tools as they arrive."""
        self._on_use()
        done: Channel[Job[Fetched]] = Channel(len(sources))
        ready: list[Found] = []
        jobs: dict[Job[Fetched], Source] = {}
        try:
            for source in sources:
                try:
                    if (listing := source.cached(context)) is not None:
                        ready.append(Found(source, self._view(source, listing), None))
                    else:
                        jobs[source.fetch(context, done.put, patient=patient)] = source
                except (ClientClosedError, ContextError) as error:
                    if isinstance(error, ContextError):
                        logger.warning("Listing tools failed. %s", error, extra={"is_reported": True})
                    ready.append(Found(source, _NO_TOOLS, error))
            for found in ready:
                yield found
            while jobs:
                job = await anext(done)
                yield self._found(jobs.pop(job), job)
        finally:
            for job in jobs:
                job.cancel()

    def find_cached(self, name: str, context: CallContext) -> ToolCallback | None:
        """The fast path of a call: one source can have the name, and its listing is fresh."""
        self._on_use()
        sources = self._candidates(name)
        if len(sources) == 1 and (listing := sources[0].cached(context)) is not None:
            return self._view(sources[0], listing).by_name.get(name)
        return None

    async def find(self, name: str, context: CallContext) -> ToolCallback:
        """Return the tool of that exposed name. Only the servers that can have it are asked."""
        sources = self._candidates(name) or self.sources
        results = [found async for found in self.discover(sources, context, patient=len(sources) == 1)]
        matches = [found.view.by_name[name] for found in results if name in found.view.by_name]
        check_unique(matches)
        if matches:
            return matches[0]
        for source, _, failure in results:
            if failure and (_is_required(source) or self._candidates(name) == (source,)):
                raise failure.copy()
        failed = [found.source.name for found in results if found.failure]
        client = sources[0].name if len(sources) == 1 else None
        raise no_such_tool(client, name, [found.view for found in results], failed)

    async def find_original(self, client: str, original_name: str, context: CallContext) -> ToolCallback:
        """Return the tool that one client knows by that name, whatever it is exposed as."""
        self._on_use()
        sources = self._by_name.get(client, [])
        if len(sources) == 1 and (listing := sources[0].cached(context)) is not None:
            results = [Found(sources[0], self._view(sources[0], listing), None)]
        else:
            results = [found async for found in self.discover(sources, context, patient=True)]
        for _, view, failure in results:
            if original_name in view.by_original_name:
                return view.by_original_name[original_name]
            if failure:
                raise failure.copy()
        raise no_such_original(client, original_name, [found.view for found in results])

    def failures(self, context: CallContext) -> dict[str, MCPError]:
        found = {
            source.name: source.failure(context) or self._withheld(source, context) for source in self.sources
        }
        return {name: failure for name, failure in found.items() if failure is not None}

    def _withheld(self, source: Source, context: CallContext) -> MCPError | None:
        listing = source.last_listing(context) if self._rules.lock else None
        return self._view(source, listing).withheld if listing else None

    def _found(self, source: Source, job: Job[Fetched]) -> Found:
        try:
            listing, failure = job.result()
        except ClientClosedError as error:
            self._on_use()
            return Found(source, _NO_TOOLS, error)
        return Found(source, self._view(source, listing) if listing else _NO_TOOLS, failure)

    def _view(self, source: Source, listing: Listing) -> View:
        view = self._views.get(listing)
        if view is None:
            # The result serves every caller, so a filter must not see the context of whichever came first.
            view = in_empty_context(build_view, source, listing, self._rules, self._new_callback)
            view = self._views.setdefault(listing, view)
        return view

    def _cached_views(self, context: CallContext) -> list[View] | None:
        self._on_use()
        views = []
        try:
            for source in self.sources:
                listing = source.cached(context)
                if listing is None:
                    return None
                views.append(self._view(source, listing))
        except (ClientClosedError, ContextError):
            return None
        return views

    def _find_candidates(self, name: str) -> tuple[Source, ...]:
        return tuple(source for source in self.sources if self._may_expose(source, name))

    def _may_expose(self, source: Source, name: str) -> bool:
        settings = source.settings
        if settings is None:
            listing = source.cached({})
            return listing is not None and name in self._view(source, listing).by_name
        if self._rules.name_prefix_generator is not prefixed_name or name in settings.tools.rename.values():
            return True
        return may_be_prefixed_name(name, source.name, settings)


def usable(found: Found) -> View:
    if found.failure and _is_required(found.source):
        raise found.failure.copy()
    return found.view


def _is_required(source: Source) -> bool:
    return source.settings is not None and source.settings.required
