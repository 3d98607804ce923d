"""Finds a caller's accounts among the operator's clients and the tenant's."""

from collections.abc import Mapping

from di_mcp.config import oauth_of
from di_mcp.context import CallContext
from di_mcp.errors import ConfigError, MCPError, UnknownNameError, did_you_mean, list_names
from di_mcp.logins.account import Account
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.sources.server import ServerSource
from di_mcp.tools.tenants.clients import LOOKUP_FAILURE, NO_CLIENTS


class Accounts:
    """Follows reloads and tenants' edits, as its provider does."""

    def __init__(self, provider: ProviderHandle) -> None:
        self._provider = provider

    async def all(self, context: CallContext) -> list[Account]:
        """Return those that are a user's or the tenant's own."""
        servers, _ = await self._servers(context)
        return [self._account(server, context) for server in servers.values() if _has_own_logins(server)]

    async def named(self, client: str, context: CallContext) -> Account:
        servers, failures = await self._servers(context, client)
        if client in servers:
            return self._account(servers[client], context)
        if failure := failures.get(client) or failures.get(LOOKUP_FAILURE):
            raise failure.copy()
        raise UnknownNameError(
            f"There is no client {client!r}.{did_you_mean(str(client), servers)}",
            fix=f"Use one of: {list_names(servers)}.",
        )

    async def finish(self, callback_url: str, context: CallContext) -> str:
        from di_mcp.auth.oauth.consent import answer_in
        from di_mcp.auth.oauth.login import client_named_in
        from di_mcp.auth.oauth.pending import unknown_login

        answer = answer_in(callback_url)
        client = client_named_in(answer)
        servers, failures = await self._servers(context, client)
        if client not in servers and LOOKUP_FAILURE in failures:
            raise failures[LOOKUP_FAILURE].copy()
        if client not in servers or not _has_own_logins(servers[client]):
            raise unknown_login(None)
        await self._account(servers[client], context).finish(answer)
        return client

    async def _servers(
        self, context: CallContext, wanted: str | None = None
    ) -> tuple[dict[str, ServerSource], Mapping[str, MCPError]]:
        """The application is not asked for the tenant's if the operator has the `wanted` one."""
        index, theirs = self._provider.index(), NO_CLIENTS
        servers = {each.name: each for each in index.own.all if isinstance(each, ServerSource)}
        if index.tenants is not None and wanted not in servers:
            theirs = await index.tenants.load(context)
        servers |= {each.name: each for each in theirs.sources.all if isinstance(each, ServerSource)}
        return servers, theirs.failures

    def _account(self, server: ServerSource, context: CallContext) -> Account:
        oauth = oauth_of(server.settings)
        if oauth is None:
            raise ConfigError(
                "it does not use OAuth.", client=server.name, fix="Give it a `url` and `auth: oauth`."
            )
        tenants = self._provider.index().tenants
        return Account(server, oauth, context, tenants.key if tenants else None, self._provider.release)


def _has_own_logins(server: ServerSource) -> bool:
    oauth = oauth_of(server.settings)
    return oauth is not None and (server.is_tenants or oauth.per is not None)
