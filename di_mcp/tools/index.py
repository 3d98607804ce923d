"""Finds a provider's tools among its sources."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from di_mcp.context import CallContext
from di_mcp.errors import MCPError
from di_mcp.tools.discovery import Discovery, Found
from di_mcp.tools.exposed_tool import ExposedTool
from di_mcp.tools.exposure import ExposedTools, ExposureRules, check_unique, refused_to
from di_mcp.tools.missing import no_such_original, no_such_tool
from di_mcp.tools.search.ranking import Ranking
from di_mcp.tools.sources.base import SourceGroup, ToolSource
from di_mcp.tools.tenants.clashes import without_taken_names
from di_mcp.tools.tenants.clients import NO_CLIENTS, TenantClients
from di_mcp.tools.tenants.directory import TenantDirectory
from di_mcp.tools.tool_list import ToolList


class ToolIndex:
    """The operator's sources under fixed rules, followed by the tenant's. A reload brings another."""

    def __init__(
        self,
        sources: Sequence[ToolSource],
        rules: ExposureRules,
        discovery: Discovery,
        tenants: TenantDirectory | None,
        ranking: Ranking,
    ) -> None:
        self.own = SourceGroup(sources, rules.name_prefix_generator, names_kept=16_384)
        self.tenants = tenants
        self.ranking = ranking
        self.search = rules.toolset.search if rules.toolset else None
        self._rules = rules
        self._discovery = discovery
        self._joined: tuple[list[ExposedTools], ToolList] = [], ToolList()

    def cached_tools(self, context: CallContext) -> ToolList | None:
        """The fast path of a lookup: every listing is fresh, and nothing depends on the caller."""
        if self._rules.caller_filter is not None or (self.tenants and self.tenants.key in context):
            return None
        parts = []
        for source in self.own.all:
            if (exposed := self._discovery.cached(source, context)) is None:
                return None
            parts.append(exposed)
        return self._join(parts)

    def cached_tool(self, name: str, client: str | None, context: CallContext) -> ExposedTool | None:
        """The fast path of a call: one source can have the tool, and its listing is fresh.

        Here and below, `name` is the exposed name, or with a `client` the original one.
        """
        # The first half saves most calls a step.
        sources = self.own.candidates(name, client) or self.candidates(name, client, context)
        exposed = self._discovery.cached(sources[0], context) if len(sources) == 1 else None
        if exposed is None:
            return None
        tool = (exposed.by_name if client is None else exposed.by_original_name).get(name)
        caller_filter = self._rules.caller_filter
        if tool is None or caller_filter is None or not refused_to(context, [tool], caller_filter):
            return tool
        return None

    def candidates(self, name: str, client: str | None, context: CallContext) -> Sequence[ToolSource]:
        """Return the sources that can have the tool, as far as that is known without waiting."""
        sources = self.own.candidates(name, client)
        if not sources and self.tenants and (theirs := self.tenants.fresh(context)):
            return theirs.sources.candidates(name, client)
        return sources

    def at_hand(self, name: str, client: str | None, context: CallContext) -> ExposedTool | None:
        """Return the tool as it was last listed, if a call may rely on that. An enforced lock forbids it."""
        sources = self.candidates(name, client, context)
        if self._rules.lock and self._rules.lock.enforced:
            sources = [source for source in sources if self._discovery.cached(source, context)]
        listed = [self._discovery.found(source, source.last(context), context).exposed for source in sources]
        tables = [each.by_name if client is None else each.by_original_name for each in listed]
        matches = [tools[name] for tools in tables if name in tools]
        return matches[0] if len(matches) == 1 else None

    async def tools(self, context: CallContext) -> ToolList:
        """Return every source's tools, in their order, or raise the failure of a required one."""
        sources = await self.sources(context)
        async with aclosing(self.discover(sources, context)) as arrivals:
            arrived = {found.source: found.usable() async for found in arrivals}
        return self._join([arrived[source] for source in sources])

    async def sources(self, context: CallContext) -> Sequence[ToolSource]:
        return [*self.own.all, *(await self._tenants_clients(context)).sources.all]

    async def discover(
        self, sources: Sequence[ToolSource], context: CallContext, *, live: bool = False
    ) -> AsyncGenerator[Found, None]:
        """Yield the operator's tools as they arrive. A tenant's follow, once the free names are known."""
        arrived = {}
        async with aclosing(self._discovery.discover(sources, context, live=live)) as arrivals:
            async for found in arrivals:
                arrived[found.source] = found
                if not found.source.is_tenants:
                    yield found
        for found in self._settled([arrived[source] for source in sources]):
            if found.source.is_tenants:
                yield found

    async def find(self, name: str, context: CallContext) -> ExposedTool:
        """Return the tool of that exposed name. Only the servers that can have it are asked."""
        results = await self._ask(self.own.candidates(name, None), context)
        theirs = NO_CLIENTS
        if not any(name in found.exposed.by_name for found in results):
            theirs = await self._tenants_clients(context)
            results += await self._ask(theirs.sources.candidates(name, None), context)
        is_candidate = bool(results)
        # With no candidate all are asked, so that the error can suggest a name.
        results = self._settled(results or await self._ask([*self.own.all, *theirs.sources.all], context))
        matches = [found.exposed.by_name[name] for found in results if name in found.exposed.by_name]
        check_unique(tool.callback for tool in matches)
        if matches:
            return matches[0]
        for source, _, failure in results:
            if failure and (source.is_required or (is_candidate and len(results) == 1)):
                raise failure.copy()
        failed = [*(found.source.name for found in results if found.failure), *theirs.failures]
        client = results[0].source.name if len(results) == 1 else None
        raise no_such_tool(client, name, [found.exposed for found in results], failed)

    async def find_original(self, original_name: str, client: str, context: CallContext) -> ExposedTool:
        """Return the tool that one client knows by that name, whatever it is exposed as."""
        sources = self.own.candidates(original_name, client)
        if not sources:
            theirs = await self._tenants_clients(context)
            sources = theirs.sources.candidates(original_name, client)
            if client in theirs.failures:
                raise theirs.failures[client].copy()
        results = await self._ask(sources, context)
        for _, exposed, failure in results:
            if original_name in exposed.by_original_name:
                return exposed.by_original_name[original_name]
            if failure:
                raise failure.copy()
        raise no_such_original(client, original_name, [found.exposed for found in results])

    def failures(self, context: CallContext) -> dict[str, MCPError]:
        theirs = self.tenants.last(context) if self.tenants else NO_CLIENTS
        results = []
        for source in (*self.own.all, *theirs.sources.all):
            last = source.last(context)
            can_withhold = self._rules.lock or theirs.sources.all
            results.append(
                self._discovery.found(source, last if can_withhold else last._replace(listing=None), context)
            )
        found = {each.source.name: each.failure or each.exposed.withheld for each in self._settled(results)}
        return {
            **theirs.failures,
            **{name: failure for name, failure in found.items() if failure is not None},
        }

    async def _tenants_clients(self, context: CallContext) -> TenantClients:
        return await self.tenants.load(context) if self.tenants else NO_CLIENTS

    async def _ask(self, sources: Sequence[ToolSource], context: CallContext) -> list[Found]:
        arrivals = self._discovery.discover(sources, context, wait_for_retry=len(sources) == 1)
        arrived = {found.source: found async for found in arrivals}
        return [arrived[source] for source in sources]

    def _settled(self, results: list[Found]) -> list[Found]:
        if not (results and results[-1].source.is_tenants):
            return results
        return list(without_taken_names(results, self._rules.name_prefix_generator))

    def _join(self, parts: list[ExposedTools]) -> ToolList:
        joined, callbacks = self._joined
        if parts != joined:
            callbacks = ToolList(callback for part in parts for callback in part.callbacks)
            if len(parts) > 1:  # Each part has checked itself.
                check_unique(callbacks)
            self._joined = parts, callbacks
        return callbacks
