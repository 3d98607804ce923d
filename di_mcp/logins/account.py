"""Logs one caller in to and out of one client's server. It needs the `oauth` extra, so import it on use."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import httpx

from di_mcp.auth.access import digests_of
from di_mcp.auth.oauth.browser import Show, listening
from di_mcp.auth.oauth.consent import Authorize, CallbackQuery, Consent, load_authorize
from di_mcp.auth.oauth.discovery import Challenge, challenge_of
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.pending_logins import PendingLoginStore, state_prefix, unknown_login
from di_mcp.auth.oauth.record import StoredChallenge, TokenRecord
from di_mcp.auth.oauth.web import OAuthWeb, web_of
from di_mcp.client.caller import Selection, named_callers
from di_mcp.config import is_loopback
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import OUTCOME_UNKNOWN, ConfigError, ConnectError, OutcomeUnknownError, TokenStoreError
from di_mcp.logins.erasure import end_login, stored_login
from di_mcp.logs import about
from di_mcp.redaction import SecretScope
from di_mcp.tools.sources import ServerSource
from di_mcp.transports.http.endpoint import Endpoint, masked_url

Params = ParamSpec("Params")
T = TypeVar("T")

_PING = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
_ACCEPT, _JSON = {"accept": "application/json, text/event-stream"}, {"content-type": "application/json"}


def _on_loop(
    method: Callable[Concatenate["Account", Params], Awaitable[T]],
) -> Callable[Concatenate["Account", Params], Coroutine[Any, Any, T]]:
    """Have the method run on the client's I/O loop, for the account's caller."""

    async def run(self: "Account", /, *args: Params.args, **kwargs: Params.kwargs) -> T:
        server, context = self._server, self._context
        # A scope of its own, so that the user's secrets change nobody else's text, and end with this call.
        secrets = SecretScope(server.pool.secrets)
        with AmbientContext(context), secrets.entered(), about(server.subject_in(context)):
            return await server.client.runtime.run_on_loop(partial(method, self, *args, **kwargs))

    return run


class Account:
    """One caller's login to one client that has logins. It is made for each operation.

    Args:
        close: Closes some callers' connections, in every worker.
    """

    def __init__(
        self, server: ServerSource, context: CallContext, close: Callable[[Selection], None]
    ) -> None:
        self.client = server.name
        self.owner = server.pool.callers.login_of(context)
        self._server = server
        self._context = context
        self._spec = spec = server.pool.spec
        self._tenant = named_callers({}, context, spec.tenant_key).get(spec.tenant_key)
        self._selection = Selection(digests_of(self.owner.values), [self.client], "close")
        self._close_connections = partial(close, self._selection)
        self._stored = stored_login(spec, self.owner)
        self._pending = PendingLoginStore(self._stored)

    @_on_loop
    async def begin(self) -> str:
        """Return the address to send the person to."""
        if self._stored.oauth.redirect_uri is None:
            key = "auth.oauth" if self._spec.tenant is None else "tenants.oauth"
            raise ConfigError(
                "a login has no address to come back to.",
                client=self.client,
                fix=f"Set `{key}.redirect_uri` to the route that calls `logins.finish`.",
            )
        async with web_of(self._spec) as web:
            consent, plan = Consent(web, self._stored), await self._plan(web, ())
            # There is no second attempt here, so nothing is added to the configured scopes.
            url, login = await consent.begin(plan, state_prefix(self.client), may_add=not web.oauth.scopes)
        await self._pending.add(login.but(tenant=self._tenant))
        return url

    @_on_loop
    async def finish(self, answer: CallbackQuery) -> None:
        """Redeem the code that the browser came back with, and store the tokens."""
        login = await self._pending.find(answer.get("state", ""))
        if self._tenant is not None and login.tenant not in (None, self._tenant):
            raise unknown_login(self.client)
        async with web_of(self._spec) as web:
            consent = Consent(web, self._stored)
            code = await consent.code_from(answer, login)
            await self._stored.read()  # If it cannot be replaced, the code stays unspent.
            async with self._pending.redeeming(login.state, code):
                record = await consent.finish(login, code)
            await self._keep(record)

    async def log_in_here(self, scopes: Sequence[str], show: Show) -> TokenRecord:
        """Log in through a browser on this machine, and wait for it. `show` takes the person to a URL."""
        if (oauth := self._stored.oauth).grant != "authorization_code":
            reason = f"the grant {oauth.grant} needs no login."
            raise ConfigError(reason, client=self.client, fix="Try it with `di-mcp check`.")
        return await self._log_in(load_authorize(self.client, oauth), scopes, show)

    @_on_loop
    async def log_out(self) -> bool:
        """End the login under the client's present settings, and return whether there was one."""
        unsaved, close = self._spec.shared.unsaved_tokens, self._close_connections
        places = await self._stored.places()
        ended = [await end_login(each, unsaved, lambda _: self._spec, close) for each in places]
        if not self.owner.is_everyone:  # If what all users share is damaged, nobody can log in.
            await self._stored.shared.delete_shared_if_damaged()
        return any(ended)

    @_on_loop
    async def is_logged_in(self) -> bool:
        record = await self._stored.read()
        if record is None or not record.is_logged_in:
            # It may have ended in another worker, and the next lookup must agree with this answer.
            self._server.pool.apply(self._selection._replace(action="relist"))
            return False
        return True

    @_on_loop
    async def _log_in(self, authorize: Authorize | None, scopes: Sequence[str], show: Show) -> TokenRecord:
        async with AsyncExitStack() as stack:
            redirect_uri = None
            if authorize is None:
                place = self._place_to_listen()
                listener = await stack.enter_async_context(listening(self.client, place, show))
                authorize, redirect_uri = listener.authorize, listener.redirect_uri
            web = await stack.enter_async_context(web_of(self._spec))
            plan = await self._plan(web, scopes)
            record = await Consent(web, self._stored, redirect_uri).log_in(plan, authorize)
            await self._keep(record)
        return record

    def _place_to_listen(self) -> str | None:
        """Return the `redirect_uri`, or None if that is a web application's and a free port will do."""
        oauth, redirect_uri = self._stored.oauth, self._stored.oauth.redirect_uri
        registers_itself = not (oauth.client_id or oauth.client_metadata_url)
        returns_to_web_app = not (self.owner.is_everyone or is_loopback(httpx.URL(redirect_uri or "").host))
        return None if registers_itself and returns_to_web_app else redirect_uri

    async def _plan(self, web: OAuthWeb, more_scopes: Sequence[str]) -> TokenRecord:
        await self._stored.read()
        # A store that cannot be used should fail before the person does the work.
        async with self._stored.tokens.locked():
            earlier = await self._stored.load()
        stored = await self._stored.own.challenge.load() or StoredChallenge()
        asked = await self._fetch_challenge(web)
        challenge = Challenge(
            asked.error, asked.scopes or stored.scopes, asked.resource_metadata or stored.resource_metadata
        )
        plan = await Grants(web).plan(challenge, earlier)
        scopes = tuple(dict.fromkeys([*plan.scopes, *stored.missing_scopes, *more_scopes]))
        # Not with the old registration: a client that the server has dropped shows only in the browser.
        return plan.but(scopes=scopes, registration=None)

    async def _keep(self, record: TokenRecord) -> None:
        key = self._stored.tokens.key
        await self._stored.add_to_index(key)
        await self._stored.tokens.change(lambda _: record)
        if not self.owner.is_everyone:
            self._close_connections()  # It may be another account, with other tools.
            with suppress(TokenStoreError):  # The login has worked.
                # Again, since `logins.forget` may have come in between.
                await self._stored.add_to_index(key)
                await self._stored.own.challenge.change(
                    lambda old: old if old and set(old.missing_scopes) - set(record.scopes) else None
                )

    async def _fetch_challenge(self, web: OAuthWeb) -> Challenge:
        """Ping the MCP server with the client's headers but no token, and return what it asks for."""
        callers, context, settings = self._server.pool.callers, self._context, self._spec.settings
        credentials = callers.credentials_in(context) if callers.is_named_by(context) else None
        fixed = tuple(
            (name, each.render({})) for name, each in settings.headers.items() if not each.context_keys
        )
        endpoint = Endpoint(
            self.client,
            web.http,
            url=settings.url or "",
            headers=lambda: credentials.headers if credentials else fixed,
            auth=None,
            guard=web.guard,
            connect_timeout=lambda: web.timeout,
            budget=self._spec.budget.get(),
        )
        try:
            async with asyncio.timeout(web.timeout):
                if settings.transport == "sse":
                    response = await endpoint.send("GET", _ACCEPT)
                else:
                    response = await endpoint.send("POST", _ACCEPT | _JSON, _PING)
                await response.aclose()
                return challenge_of(response.headers.get("www-authenticate", ""))
        except OutcomeUnknownError as error:  # It was only a ping.
            reason = error.reason.replace(OUTCOME_UNKNOWN, "").strip()
        except TimeoutError:
            reason = f"{masked_url(endpoint.url)} gave no answer within {web.timeout:g} s."
        raise ConnectError(reason, client=self.client, fix="Check `url`, and that the server is running.")
