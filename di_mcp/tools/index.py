"""Fetches each source's tools, caches them with the filters and names applied, and finds a call's tool."""

import logging
import math
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from di_mcp.client.connection.tool_cache import Fetched, listing_wait
from di_mcp.client.operations.listing import Listing
from di_mcp.context import CallContext
from di_mcp.errors import (
    ClientClosedError,
    ContextError,
    DuplicateToolNameError,
    MCPError,
    RequestTimeoutError,
    ToolNotFoundError,
    before_sending,
    did_you_mean,
    list_names,
)
from di_mcp.logs import about
from di_mcp.redaction import excerpt
from di_mcp.runtime import Channel, Deadline, Job, OverdueError, Runtime, in_empty_context, within
from di_mcp.runtime.deadlines import SHORTEST_STEP
from di_mcp.runtime.pacing import Steps
from di_mcp.tools.exposure import ExposedTool, ExposedTools, ExposureRules, check_unique, expose, refused_to
from di_mcp.tools.policies import NamePrefixGenerator, start_of_names
from di_mcp.tools.sources import ServerSource, SourceGroup, ToolSource
from di_mcp.tools.tenants import NO_CLIENTS, TenantClients, TenantDirectory

logger = logging.getLogger("di_mcp.tools")

T = TypeVar("T")
NO_TOOLS = ExposedTools()


class OutdatedError(Exception):
    """A reload has replaced a source during a lookup, which has to start again on the next index."""


class Listed(NamedTuple):
    """One source's tools, and the failure that kept them from being refreshed, if any."""

    source: ToolSource
    exposed: ExposedTools
    failure: MCPError | None

    def usable(self) -> ExposedTools:
        """Return the tools, or raise the failure of a `required` source."""
        if self.failure and self.source.is_required:
            raise self.failure.copy()
        return self.exposed


class Wanted(NamedTuple):
    """The tool that a caller asks for: by its exposed name, or with a `client` by its original one."""

    name: str
    client: str | None


class ToolIndex:
    """The operator's sources under fixed rules, followed by the caller's tenant's. A reload brings another.

    Args:
        runtime: The container's, if there is one.
    """

    def __init__(
        self,
        sources: Sequence[ToolSource],
        rules: ExposureRules,
        tenants: TenantDirectory | None,
        tenant_key: str,
        runtime: Runtime | None,
    ) -> None:
        self.own = SourceGroup(sources, rules.name_prefix_generator, names_kept=16_384)
        self.tenants = tenants
        self.tenant_key = tenant_key
        self.search = rules.toolset.search if rules.toolset else None
        self._rules = rules
        self._runtime = runtime
        self._exposed: weakref.WeakKeyDictionary[Listing, Listed] = weakref.WeakKeyDictionary()

    async def sources(self, context: CallContext) -> Sequence[ToolSource]:
        theirs = await self.tenants.load(context) if self.tenants else NO_CLIENTS
        return [*self.own.all, *theirs.sources.all] if theirs.sources.all else self.own.all

    async def tools(self, context: CallContext, deadline: Deadline | None) -> list[ExposedTools]:
        """Return this caller's tools of each source, in order, or raise the failure of a required one."""
        sources = await self.sources(context)
        if (results := self._all_cached(sources, context)) is not None:
            return [self.for_caller(each, context).exposed for each in self._without_name_clashes(results)]
        async with aclosing(self.discover(sources, context, deadline)) as arrivals:
            arrived = {each.source: self.for_caller(each, context).usable() async for each in arrivals}
        return [arrived[source] for source in sources]

    async def find(
        self, wanted: Wanted, context: CallContext, deadline: Deadline, *, live: bool
    ) -> ExposedTool:
        """Return a call's tool. Only the servers that can have it are asked, if their lists are stale.

        Args:
            live: A `lazy` client's list from the lock file will not do.
        """
        results = await self._tools_for_call(
            self.own.candidates(*wanted), wanted, context, deadline, live=live
        )
        theirs, matches = NO_CLIENTS, self._matches(results, wanted, context)
        if not matches and self.tenants and not (results and wanted.client):
            theirs = self.tenants.fresh(context) or await self.within_deadline(
                partial(self.tenants.load, context), wanted.name, (), deadline
            )
            more = await self._tools_for_call(
                theirs.sources.candidates(*wanted), wanted, context, deadline, live=live
            )
            results = self._without_name_clashes(results + more)
            matches = self._matches(results, wanted, context)
        if matches:
            return matches[0]
        if wanted.client and wanted.client in theirs.failures:
            raise theirs.failures[wanted.client].copy()
        is_only_candidate = len(results) == 1 or wanted.client is not None
        if not results and wanted.client is None:  # All are asked, so that the error can suggest a name.
            everyone = [*self.own.all, *theirs.sources.all]
            results = self._without_name_clashes(
                await self._tools_for_call(everyone, wanted, context, deadline, live=False)
            )
        for source, _, failure in results:
            if failure and (source.is_required or is_only_candidate):
                raise failure.copy()
        raise _not_found(wanted, [self.for_caller(each, context) for each in results], list(theirs.failures))

    async def discover(
        self,
        sources: Sequence[ToolSource],
        context: CallContext,
        deadline: Deadline | None = None,
        *,
        needed: Sequence[ToolSource] | None = None,
        live: bool = False,
    ) -> AsyncGenerator[Listed, None]:
        """Ask all the stale sources at once, and yield each one's tools, before `caller_filter`.

        The operator's come as they arrive. A tenant's follow, once the free names are known.

        Args:
            needed: The sources that a call cannot do without. The deadline pauses while one of them connects,
                and a single one is waited for even if it has been hanging.
            live: Ask the `lazy` clients' servers too.
        """
        done: Channel[Job[Fetched]] = Channel(len(sources))
        jobs: dict[Job[Fetched], ToolSource] = {}
        arrived: dict[ToolSource, Listed] = {}
        wait_for_retry, steps = needed is not None and len(sources) == 1, Steps()
        try:
            for source in sources:
                await steps.next()
                try:
                    listing = source.cached(context)
                    if isinstance(source, ServerSource) and (
                        not listing or (live and listing is source.pinned)
                    ):
                        paused = deadline if needed is None or source in needed else None
                        jobs[source.fetch(context, done.put, paused, wait_for_retry=wait_for_retry)] = source
                    else:
                        arrived[source] = self._with_rules(source, Fetched(listing, None))
                except (ClientClosedError, ContextError) as error:
                    arrived[source] = self._refused(source, error, context)
            for listed in list(arrived.values()):
                if not listed.source.belongs_to_tenant:
                    yield listed
            while jobs:
                source = jobs.pop(job := await anext(done))
                await steps.next()
                try:
                    arrived[source] = self._with_rules(source, job.result())
                except ClientClosedError as error:
                    arrived[source] = self._refused(source, error, context)
                if not source.belongs_to_tenant:
                    yield arrived[source]
        finally:
            for job in jobs:
                job.cancel()
        for listed in self._without_name_clashes([arrived[source] for source in sources]):
            if listed.source.belongs_to_tenant:
                yield listed

    def for_caller(self, listed: Listed, context: CallContext) -> Listed:
        """Hide the tools that `caller_filter` refuses to this caller."""
        if self._rules.caller_filter is None:
            return listed
        refused = refused_to(context, listed.exposed.tools, self._rules.caller_filter)
        return listed._replace(exposed=listed.exposed.without(refused, "caller_filter"))

    def last_of_tenant(self, context: CallContext) -> TenantClients:
        """Return the clients of the caller's tenant as they were last looked up. Nobody is asked."""
        return self.tenants.last(context) if self.tenants else NO_CLIENTS

    def last_known(self, wanted: Wanted, context: CallContext) -> ExposedTool | None:
        """Return the tool as it was last listed, even if it is hidden."""
        for source, exposed, _ in self._last_listed(context):
            for tool in (*exposed.tools, *(each.tool for each in exposed.hidden)):
                if wanted in ((tool.name, None), (tool.original_name, source.name)):
                    return tool
        return None

    def failures(self, context: CallContext) -> dict[str, MCPError]:
        theirs = self.last_of_tenant(context)
        if self._rules.lock or theirs.sources.all:  # Only these can withhold tools.
            found = {
                each.source.name: each.failure or each.exposed.withheld for each in self._last_listed(context)
            }
        else:
            found = {source.name: source.last(context).failure for source in self.own.all}
        return {
            **theirs.failures,
            **{name: failure for name, failure in found.items() if failure is not None},
        }

    async def within_deadline(
        self, lookup: Callable[[], Awaitable[T]], name: str, sources: Sequence[ToolSource], deadline: Deadline
    ) -> T:
        """Await the lookup for a call of that name, within its deadline or else the sources' `timeout`."""
        client = sources[0].name if len(sources) == 1 else None
        deadline.start(f"the call of {name!r}", client, _longest_timeout(sources))
        deadline.allow_grace()
        try:
            return await within(deadline, lookup())
        except OverdueError:
            error = RequestTimeoutError(
                f"{deadline.what} timed out after {deadline.timeout:g} s, "
                "while the tools were still being listed. It was not sent.",
                client=client,
                fix="If listing needs longer, raise `timeout` in the config or for this call.",
            )
            raise before_sending(error) from None
        finally:
            deadline.stop()

    async def _tools_for_call(
        self,
        sources: Sequence[ToolSource],
        wanted: Wanted,
        context: CallContext,
        deadline: Deadline,
        *,
        live: bool,
    ) -> list[Listed]:
        """Return the sources' tools for a call. If an old list has its tool, a new one gets only a moment."""
        if not live and (fresh := self._all_cached(sources, context)) is not None:
            return fresh

        async def ask(needed: Sequence[ToolSource]) -> list[Listed]:
            arrivals = self.discover(sources, context, deadline, needed=needed, live=live)
            arrived = {each.source: each async for each in arrivals}
            return [arrived[source] for source in sources]

        is_locked = self._rules.lock is not None and self._rules.lock.enforced
        old = [
            self._with_rules(source, source.last(context))
            for source in sources
            if not is_locked or self._all_cached([source], context)  # The lock must judge the newest list.
        ]
        holders = [each.source for each in old if self._matches([each], wanted, context)]
        if live or len(holders) != 1:
            return await self.within_deadline(partial(ask, sources), wanted.name, sources, deadline)
        deadline.start(wanted.name, holders[0].name, _longest_timeout(holders))
        seconds = listing_wait(deadline.timeout)
        if any(isinstance(each, ServerSource) and each.is_slower_than(seconds, context) for each in sources):
            return old
        deadline.shorten_to(max(seconds, SHORTEST_STEP))
        try:
            return await within(deadline, ask(holders))
        except OverdueError:
            return old
        finally:
            deadline.stop()

    def _last_listed(self, context: CallContext) -> list[Listed]:
        """Return what each of the caller's sources last gave, without asking any."""
        theirs = self.last_of_tenant(context)
        sources = (*self.own.all, *theirs.sources.all)
        return self._without_name_clashes(
            [self._with_rules(source, source.last(context)) for source in sources]
        )

    def _all_cached(self, sources: Sequence[ToolSource], context: CallContext) -> list[Listed] | None:
        """Return the sources' tools if every listing is fresh."""
        results = []
        for source in sources:
            try:
                if (listing := source.cached(context)) is None:
                    return None
            except (ClientClosedError, ContextError):  # `discover` reports these.
                return None
            if len(sources) > 1 and listing not in self._exposed:  # `discover` applies the rules in steps.
                return None
            results.append(self._exposed_from(source, listing))
        return results

    def _matches(self, results: list[Listed], wanted: Wanted, context: CallContext) -> list[ExposedTool]:
        matches = [tool for each in results if (tool := each.exposed.get(*wanted))]
        if self._rules.caller_filter is not None:
            refused = refused_to(context, matches, self._rules.caller_filter)
            matches = [tool for tool in matches if tool not in refused]
        if len(matches) > 1 and wanted.client is None:
            check_unique(matches)
        return matches

    def _without_name_clashes(self, results: list[Listed]) -> list[Listed]:
        if len(results) < 2 or not results[-1].source.belongs_to_tenant:
            return results
        return list(_without_taken_names(results, self._rules.name_prefix_generator))

    def _refused(self, source: ToolSource, error: MCPError, context: CallContext) -> Listed:
        if isinstance(error, ContextError):
            with about(source.subject_in(context)):
                logger.warning("Listing tools failed. %s", error, extra={"is_reported": True})
        else:
            if self._runtime is not None:
                self._runtime.ensure_open()
            if source.is_outdated:
                raise OutdatedError
        return Listed(source, NO_TOOLS, error)

    def _with_rules(self, source: ToolSource, fetched: Fetched) -> Listed:
        exposed = self._exposed_from(source, fetched.listing).exposed if fetched.listing else NO_TOOLS
        return Listed(source, exposed, fetched.failure)

    def _exposed_from(self, source: ToolSource, listing: Listing) -> Listed:
        known = self._exposed.get(listing)
        if known is None or known.source is not source:
            # The result serves every caller, so a filter must not see the context of whichever came first.
            exposed = in_empty_context(self._apply_rules, source, listing)
            known = self._exposed[listing] = Listed(source, exposed, None)
        return known

    def _apply_rules(self, source: ToolSource, listing: Listing) -> ExposedTools:
        try:
            with about(source.subject_in({})):
                return expose(source, listing, self._rules)
        except Exception as error:
            if not source.belongs_to_tenant:
                raise
            # A stranger's tools may clash, or trip a policy. That costs only their client.
            reason = (
                error.reason
                if isinstance(error, MCPError)
                else f"a policy failed with {excerpt(repr(error))}"
            )
            return ExposedTools(withheld=MCPError(f"its tools are withheld: {reason}", client=source.name))


def _longest_timeout(sources: Sequence[ToolSource]) -> float:
    return max((each.settings.timeout for each in sources if each.settings), default=math.inf)


def _not_found(wanted: Wanted, results: list[Listed], unusable_clients: list[str]) -> ToolNotFoundError:
    name, client = wanted
    tools = [tool for each in results for tool in each.exposed.tools]
    names = [tool.name if client is None else tool.original_name for tool in tools]
    prefixed = [tool.name for tool in tools if tool.original_name == name]
    suggestion = f" Did you mean {prefixed[0]!r}?" if prefixed else did_you_mean(name, names)
    choices = f"Use one of: {list_names(names)}." if names else ""
    hints = suggestion
    if failed := [*(each.source.name for each in results if each.failure), *unusable_clients]:
        hints += f" The tools of {list_names(failed)} could not be listed."
    for_model = f"There is no tool {name!r}.{hints} {choices}".strip()
    if any(tool.is_pinned for tool in tools):
        hints += " A lazy client's list comes from the lock file, which `di-mcp lock` renews."
    fix: str | None = choices or "Run `di-mcp check` to see why there are none."
    hidden = (each for listed in results for each in listed.exposed.hidden)
    if same := [each for each in hidden if name == (each.tool.original_name if client else each.tool.name)]:
        reason, client, fix = (
            f"the tool {name!r} is hidden by {same[0].rule}.",
            same[0].tool.client_name,
            None,
        )
    elif client is None:
        client = results[0].source.name if len(results) == 1 else None
        reason = f"{'there' if client else 'There'} is no tool {name!r}.{hints}"
    elif results:
        reason = f"the server does not offer the tool {name!r}.{hints}"
    else:
        reason = f"the provider has no such client, so it does not offer the tool {name!r}."
        fix = "Check that the client is enabled, and in the toolset if you use one."
    error = ToolNotFoundError(reason, client=client, fix=fix)
    error.text_for_model = for_model
    return error


def _without_taken_names(results: Iterable[Listed], generator: NamePrefixGenerator) -> Iterator[Listed]:
    """Withhold each tenant's tool whose name belongs to an earlier source. The operator's come first.

    A hidden tool keeps its name too, and a client that could not be listed keeps its whole prefix.
    """
    taken: set[str] = set()
    unlisted_prefixes: tuple[str, ...] = ()
    for listed in results:
        source, exposed, _ = listed
        if source.belongs_to_tenant:
            clashing = {
                tool
                for name, tool in exposed.by_name.items()
                if name in taken or name.startswith(unlisted_prefixes)
            }
            if clashing:
                error = DuplicateToolNameError(
                    f"its tools {list_names(sorted(tool.name for tool in clashing))} are withheld, "
                    "since their names belong to another client.",
                    client=source.name,
                    fix="Give this client another name.",
                )
                exposed = replace(
                    exposed.without(clashing, "another client's tool of that name"), withheld=error
                )
        else:
            taken.update(tool.name for tool, _ in exposed.hidden)
            if (
                exposed is NO_TOOLS
                and source.settings
                and (start := start_of_names(source.name, source.settings, generator))
            ):
                unlisted_prefixes += (start,)
        taken.update(exposed.by_name)
        yield listed._replace(exposed=exposed)
