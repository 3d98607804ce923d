"""Logs one caller in to and out of one client's server. What needs the `oauth` extra is imported on use."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from di_mcp.addresses import AddressGuard
from di_mcp.auth.access import digests_of, guard_for
from di_mcp.client.caller import Selection, named_callers
from di_mcp.config import is_loopback, oauth_of
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import OUTCOME_UNKNOWN, ConfigError, ConnectError, OutcomeUnknownError
from di_mcp.logs import about
from di_mcp.redaction import SecretScope
from di_mcp.runtime import in_empty_context
from di_mcp.tools.sources import ServerSource

if TYPE_CHECKING:
    import httpx

    from di_mcp.auth.oauth.discovery import Challenge
    from di_mcp.auth.oauth.login import Login
    from di_mcp.auth.oauth.login_entries import LoginEntries
    from di_mcp.auth.oauth.record import TokenRecord

T = TypeVar("T")

_PING = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'


class Account:
    """One caller's login to one client. It is made for each operation, and works on the client's I/O loop.

    Args:
        close: Closes some callers' connections, in every worker.
    """

    def __init__(
        self, server: ServerSource, context: CallContext, close: Callable[[Selection], None]
    ) -> None:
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
        self.client = server.name
        self._spec = spec = server.pool.spec
        self.owner = server.pool.callers.login_of(context)
        self._selection = Selection(digests_of(self.owner.values), [self.client], "close")
        self._server = server
        self._oauth = oauth
        self._context = context
        self._tenant = named_callers({}, context, spec.tenant_key).get(spec.tenant_key)
        self._close_connections = partial(close, self._selection)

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
        """End the login, and return whether there was one."""
        from di_mcp.logins.erasure import log_out

        return await self._on_loop(partial(log_out, self._entries(), self._spec, self._close_connections))

    async def is_logged_in(self) -> bool:
        return await self._on_loop(self._read_login)

    async def log_in_here(self, scopes: Sequence[str], show: Callable[[str], object]) -> "TokenRecord":
        """Log in through a browser on this machine, and wait for it. `show` takes the person to a URL."""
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

    def _entries(self) -> "LoginEntries":
        from di_mcp.auth.oauth.login_entries import LoginEntries

        return LoginEntries(self.client, self._spec.settings, self._spec.token_storage, self.owner)

    async def _read_login(self) -> bool:
        from di_mcp.auth.oauth.stored_tokens import StoredTokens

        record = await StoredTokens(self._entries(), self._spec.shared.unsaved_tokens).read()
        if record is None or not record.is_logged_in:
            # It may have ended in another worker, and the next lookup must agree with this answer.
            self._server.pool.apply(self._selection._replace(action="relist"))
            return False
        return True

    async def _run(self, work: Callable[["Login"], Awaitable[T]]) -> T:
        return await self._on_loop(partial(self._with_login, work))

    async def _on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        # A scope of its own, so that the user's secrets change nobody else's text, and end with this call.
        server, context = self._server, self._context
        with (
            AmbientContext(context),
            SecretScope(server.pool.secrets).entered(),
            about(server.subject_in(context)),
        ):
            return await server.client.runtime.run_on_loop(work)

    async def _with_login(
        self, work: Callable[["Login"], Awaitable[T]], listening_at: str | None = None
    ) -> T:
        from di_mcp.auth.oauth.grants import Grants
        from di_mcp.auth.oauth.login import Login
        from di_mcp.auth.oauth.stored_tokens import StoredTokens

        spec, entries = self._spec, self._entries()
        guard = guard_for(spec.settings, spec.tenant.allow if spec.tenant else None)
        async with aclosing(in_empty_context(spec.http_client_factory, spec.settings)) as http:
            grants = Grants(self.client, spec.settings, http, guard, entries, listening_at)
            tokens = StoredTokens(entries, spec.shared.unsaved_tokens)
            fetch = partial(self._fetch_challenge, http, guard)
            return await work(Login(self.client, grants, entries, tokens, fetch, self._close_connections))

    async def _fetch_challenge(self, http: "httpx.AsyncClient", guard: AddressGuard) -> "Challenge":
        """Ping the MCP server with the client's headers but no token, and return what it asks for."""
        from di_mcp.auth.oauth.discovery import challenge_of
        from di_mcp.auth.oauth.web import REQUEST_TIMEOUT
        from di_mcp.transports.http.endpoint import Endpoint, masked_url

        callers, context, settings = self._server.pool.callers, self._context, self._spec.settings
        credentials = callers.credentials_in(context) if callers.is_named_by(context) else None
        fixed = tuple(
            (name, each.render({})) for name, each in settings.headers.items() if not each.context_keys
        )
        endpoint = Endpoint(
            self.client,
            http,
            url=settings.url or "",
            headers=lambda: credentials.headers if credentials else fixed,
            auth=None,
            guard=guard,
            connect_timeout=lambda: REQUEST_TIMEOUT,
            budget=self._spec.budget.get(),
        )
        headers = {"accept": "application/json, text/event-stream"}
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                if settings.transport == "sse":
                    response = await endpoint.send("GET", headers)
                else:
                    response = await endpoint.send(
                        "POST", headers | {"content-type": "application/json"}, _PING
                    )
                await response.aclose()
                return challenge_of(response.headers.get("www-authenticate", ""))
        except OutcomeUnknownError as error:  # It was only a ping.
            reason = error.reason.replace(OUTCOME_UNKNOWN, "").strip()
        except TimeoutError:
            reason = f"{masked_url(endpoint.url)} gave no answer within {REQUEST_TIMEOUT:g} s."
        raise ConnectError(reason, client=self.client, fix="Check `url`, and that the server is running.")
