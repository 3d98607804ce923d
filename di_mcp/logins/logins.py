"""The objects behind the providers `logins` and `sync_logins`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from di_mcp.auth.access import digests_of
from di_mcp.client.caller import Selection, named_callers
from di_mcp.config import oauth_of, user_token_keys
from di_mcp.context import CallContext, current_context
from di_mcp.errors import ConfigError, MCPError, UnknownNameError, UsageError, did_you_mean, list_names
from di_mcp.runtime import blocking
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.sources import ServerSource
from di_mcp.tools.tenants import LOOKUP_FAILURE, NO_CLIENTS

if TYPE_CHECKING:
    from di_mcp.logins.account import Account
    from di_mcp.logins.erasure import Deployed, Erasure


class Logins:
    """Connects users' accounts: to the clients with `auth.oauth.per`, and to the tenant's OAuth clients.

    The container hands it out. The context says who the user and the tenant are, and `context=` adds
    to the `tool_context`.
    """

    def __init__(self, *, _provider: ProviderHandle, _deployment: Callable[[], "Deployed"]) -> None:
        self._provider = _provider
        self._deployment = _deployment

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def begin(self, client: str, *, context: CallContext | None = None) -> str:
        """Return the address to send the user to. It asks for any scope that the user's calls have lacked.

        Args:
            client: The name of one of the operator's clients, or of the tenant's.
            context: Values that add to the `tool_context`, and name the user and the tenant.

        Raises:
            ConfigError: There is no such client, its users have no logins, or it has no `redirect_uri`.
            ContextError: The context does not name the user.
            ConnectError: The MCP server cannot be reached.
            AuthError: Its authorization server cannot be found or used.
            TokenStoreError: The token store cannot be used.
        """
        account = await account_at(self._provider, client, current_context(context))
        return await _require_user_login(account).begin()

    async def finish(self, callback_url: str, *, context: CallContext | None = None) -> str:
        """Redeem the code, in any worker, and return the client's name.

        Args:
            callback_url: The address that the browser came back to. Only its query is read.
            context: Must name the user, and the tenant, who began.

        Raises:
            AuthError: The user declined, or the callback is forged, another user's, used already or older
                than 10 minutes. Existing logins are unchanged.
            ContextError: The context does not name the user.
            TokenStoreError: The token store cannot be used.
        """
        from di_mcp.auth.oauth.consent import callback_query
        from di_mcp.auth.oauth.pending_logins import client_in_state, unknown_login

        answer, context = callback_query(str(callback_url)), current_context(context)
        client = client_in_state(answer)
        servers, failures = await _servers(self._provider, context, client)
        if client not in servers and LOOKUP_FAILURE in failures:
            raise failures[LOOKUP_FAILURE].copy()
        if client not in servers or not _has_own_logins(servers[client]):
            raise unknown_login(None)
        await _account(self._provider, servers[client], context).finish(answer)
        return client

    async def status(self, *, context: CallContext | None = None) -> dict[str, bool]:
        """Tell, for each client that this user can log in to, whether they have. No server is asked.

        Args:
            context: Values that add to the `tool_context`, and name the user and the tenant.

        Raises:
            ContextError: The context does not name the user.
            TokenStoreError: The token store cannot be used.
        """
        context = current_context(context)
        servers, _ = await _servers(self._provider, context)
        return {
            name: await _account(self._provider, server, context).is_logged_in()
            for name, server in servers.items()
            if _has_own_logins(server)
        }

    async def logout(self, client: str, *, context: CallContext | None = None) -> bool:
        """Delete the user's tokens, close their connections in every worker, and revoke the tokens.

        That includes tokens from before an edit of the client, and it works for a client that was removed.
        A server that fails to revoke them is logged as a warning.

        Args:
            client: The client's name.
            context: Values that add to the `tool_context`, and name the user and the tenant.

        Returns:
            Whether the user had a login.

        Raises:
            ConfigError: There is no such client and no login to one, or its users have no logins.
            ContextError: The context does not name the user.
            TokenStoreError: The token store cannot be used.
        """
        context, erasure = current_context(context), self._erasure()
        runtime = self._deployment().factory.runtime
        try:
            account = _require_user_login(await account_at(self._provider, client, context))
        except ConfigError:
            if await runtime.run_on_loop(erasure.log_out_earlier, client, context):
                return True
            raise
        had_login = await account.log_out()
        return await runtime.run_on_loop(erasure.log_out_earlier, client, context) or had_login

    async def forget(self, /, **values: Any) -> int:
        """Revoke and delete every login with these context values, such as `tenant_id="acme"`.

        Unfinished logins, exchanged tokens and kept results go too, and the connections close in every
        worker. It stays within the tenant that the values or the `tool_context` name. With no tenant in
        either, it covers all.

        Args:
            **values: At least one context value.

        Returns:
            How many logins went.

        Raises:
            UsageError: No value was given.
            ContextError: A value is empty, or is not text, a number or a UUID.
            TokenStoreError: A store cannot be used. Calling again goes on where this stopped.
        """
        if not values:
            raise UsageError("forget() needs to know whose.", fix="Give a key, such as forget(user_id=...).")
        deployment, erasure = self._deployment(), self._erasure()
        tenant_key = deployment.settings.tenants.key
        texts = named_callers(values, current_context(), tenant_key)
        context = {tenant_key: current_context().get(tenant_key), **values}
        servers, _ = await _servers(self._provider, context)
        specs = [server.pool.spec for server in servers.values() if _has_own_logins(server)]
        if exchanging := [name for name, server in servers.items() if user_token_keys(server.settings)]:
            self._provider.apply(Selection(digests_of(texts), exchanging, "close"))
        if deployment.tools.kept is not None:
            await deployment.tools.kept.forget(texts)
        return await deployment.factory.runtime.run_on_loop(erasure.forget, texts, specs, context)

    def _erasure(self) -> "Erasure":
        from di_mcp.logins.erasure import Erasure

        return Erasure(self._deployment(), self._provider.apply)


class SyncLogins:
    """The blocking twin of `Logins`, with the same methods.

    Args:
        logins: The async object to delegate to.
    """

    def __init__(self, logins: Logins) -> None:
        self.aio = logins

    begin = blocking(Logins.begin)
    finish = blocking(Logins.finish)
    status = blocking(Logins.status)
    logout = blocking(Logins.logout)
    forget = blocking(Logins.forget)


async def account_at(provider: ProviderHandle, client: str, context: CallContext) -> "Account":
    """Return the caller's account at one of the operator's clients, or of the tenant's."""
    servers, failures = await _servers(provider, context, client)
    if client in servers:
        return _account(provider, servers[client], context)
    if failure := failures.get(client) or failures.get(LOOKUP_FAILURE):
        raise failure.copy()
    raise UnknownNameError(
        f"There is no client {client!r}.{did_you_mean(str(client), servers)}",
        fix=f"Use one of: {list_names(servers)}.",
    )


def _account(provider: ProviderHandle, server: ServerSource, context: CallContext) -> "Account":
    if (oauth := oauth_of(server.settings)) is None:
        raise ConfigError(
            "it does not use OAuth.", client=server.name, fix="Give it a `url` and `auth: oauth`."
        )
    if oauth.user_token_keys:
        raise ConfigError(
            "it exchanges each user's token, and so has no logins.",
            client=server.name,
            fix=f"Give each call the context value {oauth.user_token_keys[0]!r}.",
        )
    from di_mcp.logins.account import Account

    return Account(server, context, provider.apply)


async def _servers(
    provider: ProviderHandle, context: CallContext, wanted: str | None = None
) -> tuple[dict[str, ServerSource], Mapping[str, MCPError]]:
    """Return the operator's and the tenant's servers by name, and the failures of the tenant's.

    `tenant_clients` is not called if `wanted` names one of the operator's.
    """
    index, of_tenant = provider.index(), NO_CLIENTS
    servers = {each.name: each for each in index.own.all if isinstance(each, ServerSource)}
    if index.tenants is not None and wanted not in servers:
        of_tenant = await index.tenants.load(context)
    servers |= {each.name: each for each in of_tenant.sources.all if isinstance(each, ServerSource)}
    return servers, of_tenant.failures


def _has_own_logins(server: ServerSource) -> bool:
    oauth = oauth_of(server.settings)
    return bool(oauth and not oauth.user_token_keys and (server.belongs_to_tenant or oauth.per))


def _require_user_login(account: "Account") -> "Account":
    if account.owner.is_everyone:
        raise ConfigError(
            "its users have no logins of their own.",
            client=account.client,
            fix="Set `auth.oauth.per`. A login for all users is made and ended on the command line.",
        )
    return account
