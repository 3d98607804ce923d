"""The objects behind the providers `connections` and `sync_connections`."""

import time
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Self

from di_mcp.client.caller import context_text
from di_mcp.config import MCPSettings, TenantClientSettings
from di_mcp.config.tenant_client import read_definition
from di_mcp.connections.status import ConnectionStatus, Finding
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import AuthError, ConfigError, DuplicateToolNameError, MCPError
from di_mcp.runtime import Runtime, blocking
from di_mcp.tools.exposure import ToolDefinition, check_unique
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Listed, OutdatedError
from di_mcp.tools.sources import ServerSource, ToolSource


class Connections:
    """Reports on a caller's servers, and tries a tenant's server before it is saved.

    The container hands it out. The context says who is calling, and `context=` adds to the `tool_context`.
    """

    def __init__(
        self, *, _provider: ProviderHandle, _settings: Callable[[], MCPSettings], _runtime: Runtime
    ) -> None:
        self._provider = _provider
        self._settings = _settings
        self._runtime = _runtime

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def status(
        self, *, context: CallContext | None = None, hidden: bool = False
    ) -> dict[str, ConnectionStatus]:
        """Return each of this caller's clients by name, the tenant's too. No client's failure is raised.

        It asks no more of a server than a lookup would.

        Args:
            context: Adds to the `tool_context`.
            hidden: Add the tools that a rule hides.
        """
        findings = await survey(self._provider, self._settings(), current_context(context))
        return {each.name: each.status(hidden=hidden) for each in findings if not each.is_local}

    async def test(
        self,
        definition: TenantClientSettings | Mapping[str, Any],
        *,
        context: CallContext | None = None,
        name: str = "server",
    ) -> ConnectionStatus:
        """Try a tenant's server under all the tenant's rules. Nothing is stored, registered or left open.

        Any fault of the definition or of the server is in the result, as are the tools that a rule hides.
        Another client is asked for its tools only if their names could clash.

        Args:
            definition: As `tenant_clients` would give it.
            context: Adds to the `tool_context`, and must name the tenant.
            name: The name that it is to have, which may be taken.

        Raises:
            ConfigError: The container has no `tenant_clients`.
            ContextError: The context names no tenant.
        """
        context = current_context(context)
        if (tenants := self._provider.index().tenants) is None:
            raise ConfigError("Tenants have no servers of their own.", fix="Set `tenant_clients`.")
        context_text(tenants.key, tenant := context.get(tenants.key))
        try:
            own = read_definition(name, definition).model_copy(update={"enabled": True})
            source = await self._runtime.run_on_loop(tenants.unsaved_source, name, own, tenant)
            if own.auth and own.auth.oauth:
                # That one would use a stored login, or register. The server's refusal tells enough.
                own = own.model_copy(update={"auth": None})
                source = await self._runtime.run_on_loop(tenants.unsaved_source, name, own, tenant)
        except ConfigError as error:
            return Finding(name, is_tenants_own=True, failure=error).status(hidden=True)
        try:
            return (await self._try(source, context)).status(hidden=True)
        finally:
            self._runtime.call_if_running(source.pool.close_now)
            await self._runtime.run_on_loop(source.pool.wait_until_closed)

    async def _try(self, source: ServerSource, context: CallContext) -> Finding:
        finding = _finding(await self._listed_beside_others(source, context), self._settings())
        if isinstance(failure := finding.failure, AuthError) and not (
            failure.offers_oauth or finding.has_key
        ):
            with AmbientContext(context):
                failure.offers_oauth = await self._runtime.run_on_loop(_publishes_oauth_metadata, source)
        return finding

    async def _listed_beside_others(self, source: ServerSource, context: CallContext) -> Listed:
        """List a new source after the caller's others, of which only those that may clash are asked."""
        while True:
            index = self._provider.index()
            (listed,) = [each async for each in index.discover([source], context)]
            theirs = index.last_of_tenant(context)
            rivals = {
                rival: None
                for group in (index.own, theirs.sources)
                for name in listed.exposed.by_name
                for rival in group.candidates(name, None)
                if rival.name != source.name
            }
            with suppress(OutdatedError):
                if rivals:
                    *_, listed = [each async for each in index.discover([*rivals, source], context)]
                return index.for_caller(listed, context)


class SyncConnections:
    """The blocking twin of `Connections`, with the same methods.

    Args:
        connections: The async object to delegate to.
    """

    def __init__(self, connections: Connections) -> None:
        self.aio = connections

    status = blocking(Connections.status)
    test = blocking(Connections.test)


async def survey(
    provider: ProviderHandle,
    settings: MCPSettings,
    context: CallContext,
    *,
    live: bool = False,
    only: str | None = None,
) -> list[Finding]:
    """Look up a caller's tools, and return what each client gave: the operator's, then the tenant's.

    Args:
        live: Ask the `lazy` clients' servers too.
        only: The name of the one client to ask and report.
    """
    started = time.perf_counter()
    async with aclosing(provider.stream(context, live=live, only=only)) as arrivals:
        found = [_finding(each, settings, time.perf_counter() - started) async for each in arrivals]
    theirs = provider.index().last_of_tenant(context)
    found += [
        Finding(name, is_tenants_own=False) for name, own in settings.clients.items() if not own.enabled
    ]
    found += [Finding(name, is_tenants_own=True, failure=error) for name, error in theirs.failures.items()]
    found += [Finding(name, is_tenants_own=True) for name in theirs.disabled]
    places = {name: place for place, name in enumerate(settings.clients)}
    found.sort(key=lambda each: len(places) if each.is_local else places.get(each.name, len(places) + 1))
    return _with_clashes([each for each in found if only in (None, each.name)])


def _with_clashes(findings: list[Finding]) -> list[Finding]:
    seen: dict[str, ToolDefinition] = {}
    # Local tools come first, so that a clash counts against the client.
    for place, finding in sorted(enumerate(findings), key=lambda each: not each[1].is_local):
        try:
            check_unique(finding.exposed.tools, seen)
        except DuplicateToolNameError as error:
            findings[place] = finding._replace(clash=error)
    return findings


def _finding(listed: Listed, settings: MCPSettings, seconds: float = 0.0) -> Finding:
    source, exposed, failure = listed
    has_key = _has_key(source, settings)
    return Finding(source.name, source.belongs_to_tenant, source, exposed, failure, None, seconds, has_key)


def _has_key(source: ToolSource, settings: MCPSettings) -> bool:
    """Tell whether the client sends credentials that no person's login gives."""
    if (own := source.settings) is None:
        return False
    if own.auth is not None:
        return own.auth.oauth is None or own.auth.oauth.grant != "authorization_code"
    # What the operator sends to every tenant's server is no key to one of them.
    names = own.headers.keys() - (settings.tenants.defaults.headers if source.belongs_to_tenant else ())
    return any(name.lower() == "authorization" or "key" in name.lower() for name in names)


async def _publishes_oauth_metadata(source: ServerSource) -> bool:
    """Some servers that take OAuth do not say so when they refuse a request."""
    from di_mcp.auth.oauth.web import issuer_places, origin_of, resource_places, web_of

    async with web_of(source.pool.spec) as web:
        with suppress(MCPError):
            for place in [*resource_places(web.server), issuer_places(origin_of(web.server))[0]]:
                reply = await web.get(place)
                if reply.is_success and reply.document.keys() & {"authorization_servers", "token_endpoint"}:
                    return True
    return False
