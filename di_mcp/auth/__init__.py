"""Credentials for remote servers, as `httpx.Auth` objects. httpx is imported when one is built."""

from typing import TYPE_CHECKING, Any

from di_mcp.addresses import AddressGuard
from di_mcp.auth.access import AuthCaller, TokenStorage
from di_mcp.auth.oauth.unsaved import UnsavedTokens
from di_mcp.config import ClientSettings
from di_mcp.extras import import_object

if TYPE_CHECKING:
    import httpx


def build_auth(
    client: str,
    settings: ClientSettings,
    *,
    http: "httpx.AsyncClient",
    guard: AddressGuard,
    storage: TokenStorage,
    unsaved: UnsavedTokens,
    exchanges: dict[Any, Any],
    caller: AuthCaller,
) -> "httpx.Auth | None":
    """Return what signs a client's requests. OAuth makes its own requests on `http`.

    Args:
        exchanges: Where the client's connections share the tokens for which users' tokens were traded.
    """
    auth = settings.auth
    if auth is None:
        return None
    import httpx

    from di_mcp.auth import bearer

    if auth.bearer is not None:
        return bearer.FixedBearer(auth.bearer.get_secret_value())
    if auth.basic is not None:
        return httpx.BasicAuth(auth.basic.username, auth.basic.password.get_secret_value())
    if auth.token_file is not None:
        return bearer.from_file(client, auth.token_file)
    if auth.oauth is not None:
        from di_mcp.auth.oauth.exchange import ExchangedTokens
        from di_mcp.auth.oauth.refresher import LoginSigner
        from di_mcp.auth.oauth.stored_login import StoredLogin
        from di_mcp.auth.oauth.web import OAuthWeb

        web = OAuthWeb(client, settings, http, guard)
        if auth.oauth.user_token_keys:
            return ExchangedTokens(web, caller, exchanges)
        stored = StoredLogin(client, settings, caller.login, storage, unsaved)
        return LoginSigner(web, stored, caller.on_login_ended)
    from di_mcp.auth.provider import from_provider

    provider = import_object(auth.provider, key="auth.provider", client=client)
    return from_provider(client, provider, caller.values, has_per=bool(settings.per))


async def close_auth(auth: "httpx.Auth | None") -> None:
    """Finish or end any token renewal. Call it before the HTTP client closes, or a refresh may be lost."""
    from di_mcp.auth.bearer import RenewingAuth

    if isinstance(auth, RenewingAuth):
        await auth.aclose()
