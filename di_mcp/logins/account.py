"""One caller's account at one client's server. What needs the `oauth` extra is imported on use."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from di_mcp.auth.access import guard_for
from di_mcp.client.caller import context_text
from di_mcp.config import OAuthSettings, is_loopback
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import ConfigError
from di_mcp.redaction import SecretScope
from di_mcp.runtime import in_empty_context
from di_mcp.tools.sources.server import ServerSource

if TYPE_CHECKING:
    from di_mcp.auth.oauth.entries import Entries
    from di_mcp.auth.oauth.login import Login
    from di_mcp.auth.oauth.record import TokenRecord

T = TypeVar("T")


class Account:
    """It serves one call, whose work it does on the client's I/O loop.

    Args:
        tenant_key: The context key of the tenant, if the container has tenants.
        release: Closes the connections of the callers with some values to one client, in every worker.
    """

    def __init__(
        self,
        server: ServerSource,
        oauth: OAuthSettings,
        context: CallContext,
        tenant_key: str | None,
        release: Callable[[CallContext, str], None],
    ) -> None:
        self.client = server.name
        self._server = server
        self._spec = spec = server.pool.spec
        self._oauth = oauth
        self._context = context
        tenant = context.get(tenant_key) if tenant_key else None
        self._tenant = None if tenant in (None, "") else context_text(tenant_key or "", tenant, self.client)
        values = {key: context_text(key, context.get(key), self.client) for key in spec.login_keys}
        self.owner = spec.token_owner(values)
        if spec.tenant is not None:
            values[spec.tenant.key] = spec.tenant.text
        self._release = partial(release, values, self.client)

    async def begin(self) -> str:
        if self._oauth.redirect_uri is None:
            key = "auth.oauth" if self._spec.tenant is None else "tenants.oauth"
            raise ConfigError(
                "a login has no address to come back to.",
                client=self.client,
                fix=f"Set `{key}.redirect_uri` to the route that calls `logins.finish`.",
            )
        return await self._run(lambda login: login.begin(self._tenant))

    async def finish(self, answer: dict[str, str]) -> None:
        await self._run(lambda login: login.finish(answer, self._tenant))

    async def log_out(self) -> bool:
        """Return whether there was a login."""
        return await self._run(lambda login: login.log_out())

    async def is_logged_in(self) -> bool:
        record = await self._on_loop(self._entries().tokens().load)
        return record is not None and (record.refresh_token is not None or record.seconds_left > 0)

    async def log_in_here(self, scopes: Sequence[str], show: Callable[[str], object]) -> "TokenRecord":
        """Have a browser on this machine come back to this process. `show` takes the person to a URL."""
        import httpx

        from di_mcp.auth.oauth.browser import listening
        from di_mcp.auth.oauth.consent import load_authorize

        oauth, redirect_uri = self._oauth, self._oauth.redirect_uri
        if oauth.grant != "authorization_code":
            raise ConfigError(
                f"the grant {oauth.grant} needs no login.",
                client=self.client,
                fix="Try it with `di-mcp check`.",
            )
        if authorize := load_authorize(self.client, oauth):
            return await self._run(lambda login: login.log_in(authorize, scopes))
        registers_itself = not (oauth.client_id or oauth.client_metadata_url)
        returns_to_web_app = not (self.owner.is_everyone or is_loopback(httpx.URL(redirect_uri or "").host))
        if registers_itself and returns_to_web_app:
            redirect_uri = None  # A free port takes its place.

        async def with_browser() -> "TokenRecord":
            async with listening(self.client, redirect_uri, show) as listener:
                return await self._with_login(
                    lambda login: login.log_in(listener.authorize, scopes), listener.redirect_uri
                )

        return await self._on_loop(with_browser)

    async def _run(self, work: Callable[["Login"], Awaitable[T]]) -> T:
        return await self._on_loop(partial(self._with_login, work))

    async def _on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        # A scope of its own, so that the user's secrets change nobody else's text, and end with this call.
        with AmbientContext(self._context), SecretScope(self._server.pool.secrets).entered():
            return await self._server.client.runtime.run_on_loop(work)

    async def _with_login(
        self, work: Callable[["Login"], Awaitable[T]], listening_at: str | None = None
    ) -> T:
        from di_mcp.auth.oauth.grants import Grants
        from di_mcp.auth.oauth.login import Login
        from di_mcp.auth.oauth.registrar import Registrar, registrar_for
        from di_mcp.auth.oauth.web import OAuthWeb
        from di_mcp.logins.challenge import fetch_challenge

        spec, oauth, entries = self._spec, self._oauth, self._entries()
        guard = guard_for(spec.settings, spec.tenant.allow if spec.tenant else None)
        http = in_empty_context(spec.http_client_factory, spec.settings)
        try:
            web = OAuthWeb(self.client, spec.settings, http, guard)
            if listening_at in (None, oauth.redirect_uri):
                grants = Grants(web, oauth, registrar_for(web, entries))
            else:  # A registration for this port must not replace the one that all users share.
                grants = Grants(web, oauth.model_copy(update={"redirect_uri": listening_at}), Registrar(web))
            fetch = partial(fetch_challenge, self._server.pool, self._context, http, guard)
            return await work(Login(web, grants, entries, fetch, self._release))
        finally:
            await http.aclose()

    def _entries(self) -> "Entries":
        from di_mcp.auth.oauth.entries import Entries

        spec = self._spec
        return Entries(self.client, spec.settings.url or "", self._oauth, spec.token_storage, self.owner)
