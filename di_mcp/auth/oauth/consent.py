"""The grant that involves a person: the authorization code with PKCE."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx

from di_mcp.auth.oauth import jose
from di_mcp.auth.oauth.grants import Grants, extra_parameters
from di_mcp.auth.oauth.record import LOGIN_LIFETIME, OFFLINE_ACCESS, Authority, PendingLogin, TokenRecord
from di_mcp.auth.oauth.refusals import is_about_scope, is_client_unknown, login_refusal
from di_mcp.auth.oauth.registrar import Registrar
from di_mcp.auth.oauth.stored_login import StoredLogin
from di_mcp.auth.oauth.web import OAuthWeb
from di_mcp.config import OAuthSettings
from di_mcp.errors import AuthError, ConfigError, GrantRefusedError
from di_mcp.extras import import_object
from di_mcp.redaction import excerpt
from di_mcp.runtime import call_user, call_user_off_loop

# For an `authorize` callable, which takes the code from the redirect and so needs no listener.
_DEFAULT_REDIRECT_URI = "http://127.0.0.1:8765/callback"
_LOGIN_TIMEOUT = 300.0
_LONGEST_CALLBACK_URL = 65_536

# Takes the authorization URL, and returns the URL that the browser was sent back to. Sync or async.
Authorize = Callable[[str], Any]
# The query of the URL that the browser was sent back to.
CallbackQuery = dict[str, str]


class Consent:
    """Has a person log in to one client's server. Each login starts from a plan of `Grants`.

    Args:
        redirect_uri: In place of the configured one. A registration for it is never shared.
    """

    def __init__(self, web: OAuthWeb, stored: StoredLogin, redirect_uri: str | None = None) -> None:
        self._web = web
        self._oauth = web.oauth
        self._grants = Grants(web)
        self._redirect_uri = redirect_uri or web.oauth.redirect_uri or _DEFAULT_REDIRECT_URI
        is_shared = not stored.owner.is_everyone and redirect_uri in (None, web.oauth.redirect_uri)
        self._registrar = Registrar(web, self._redirect_uri, stored.shared if is_shared else None)

    async def log_in(self, plan: TokenRecord, authorize: Authorize) -> TokenRecord:
        """Log a person in through `authorize`. If scopes are refused and a change may help, ask once more."""
        url, login = await self.begin(plan, "", may_add=True)
        try:
            return await self._visit(url, login, authorize)
        except GrantRefusedError as refusal:
            must_register = _exceeds_registration(login.plan)
            added_offline_access = login.plan.scopes != plan.scopes
            if not (is_about_scope(refusal) and (must_register or added_offline_access)):
                raise
        plan = plan.but(registration=None if must_register else login.plan.registration)
        url, login = await self.begin(plan, "", may_add=False)
        return await self._visit(url, login, authorize)

    async def begin(self, plan: TokenRecord, state_prefix: str, *, may_add: bool) -> tuple[str, PendingLogin]:
        """Return the address to send the person to, and what to keep until they are back.

        Args:
            may_add: Ask for `offline_access` too, if the server offers that.
        """
        authority, oauth, scopes = plan.authority, self._oauth, plan.scopes
        self._check_can_log_in(authority)
        can_add = OFFLINE_ACCESS in authority.scopes_supported and OFFLINE_ACCESS not in scopes
        # Asked for alone, it would take the place of the server's default scopes.
        if may_add and can_add and scopes:
            plan = plan.but(scopes=(*scopes, OFFLINE_ACCESS))
        has_document = oauth.client_metadata_url and authority.client_id_metadata_document_supported
        if not (oauth.client_id or has_document):
            registration = await self._registrar.registration_for(plan)
            plan = plan.but(registration=registration, dropped_client_id=None)
            if registration.rules_out(OFFLINE_ACCESS):
                plan = plan.but(scopes=scopes)
        login = PendingLogin(
            plan=plan,
            state=state_prefix + secrets.token_urlsafe(24),
            verifier=secrets.token_urlsafe(48),
            redirect_uri=self._redirect_uri,
            expires_at=time.time() + LOGIN_LIFETIME,
        )
        return await self._address_of(login), login

    async def code_from(self, answer: CallbackQuery, login: PendingLogin) -> str:
        """Return the authorization code in a callback, after checking its `state` and its issuer."""
        web, plan, authority = self._web, login.plan, login.plan.authority
        web.hide(answer.get("code"))
        if answer.get("state") != login.state:
            raise web.error("the login's answer has the wrong `state`, so it was not used.", "Log in again.")
        # Before any error is read: one from another issuer must not be shown (RFC 9207).
        implied = None if authority.authorization_response_iss_parameter_supported else authority.issuer
        if answer.get("iss", implied) != authority.issuer:
            raise web.error(
                f"the login's answer lacks {authority.issuer} as its `iss`, so it was not used.",
                "If you set the endpoints, set `auth.oauth.issuer` too. If not, tell the server's operator.",
            )
        if "error" not in answer and answer.get("code"):
            return answer["code"]
        words = ": ".join(answer[key] for key in ("error", "error_description") if key in answer)
        reason = f"the login was refused: {excerpt(words) or 'no code came back'}"
        refusal = login_refusal(web.client, reason, answer.get("error"), answer.get("error_description", ""))
        if is_about_scope(refusal) and plan.registration and _exceeds_registration(plan):
            await self._registrar.note_scope_refused(plan.registration)
        raise refusal

    async def finish(self, login: PendingLogin, code: str) -> TokenRecord:
        """Redeem a login's authorization code for tokens."""
        proof = {"code": code, "code_verifier": login.verifier, "redirect_uri": login.redirect_uri}
        self._web.hide(*login.plan.secrets)
        try:
            record = await self._grants.redeem(login.plan, {"grant_type": "authorization_code", **proof})
        except GrantRefusedError as refusal:
            if is_client_unknown(refusal):
                await self._registrar.note_outcome(login.plan.registration, is_known=False)
            raise
        await self._registrar.note_outcome(login.plan.registration, is_known=True)
        return record

    def _check_can_log_in(self, authority: Authority) -> None:
        if authority.authorization_endpoint is None:
            raise self._web.error(
                f"{authority.issuer} offers no login.",
                "Set `auth.oauth.grant` to a service grant, or set `auth.oauth.authorization_endpoint`.",
            )
        if not authority.code_challenge_methods_supported:
            raise self._web.error(
                f"{authority.issuer} does not say that it offers PKCE, which MCP requires.",
                "If it takes S256 all the same, set `auth.oauth.issuer` to it.",
            )
        if "S256" not in authority.code_challenge_methods_supported:
            raise self._web.error(f"{authority.issuer} does not offer PKCE with S256, which MCP requires.")

    async def _address_of(self, login: PendingLogin) -> str:
        plan, authority = login.plan, login.plan.authority
        query = extra_parameters(self._oauth.login_parameters, self._oauth, authority) | {
            "response_type": "code",
            "client_id": self._grants.client_id(plan) or "",
            "redirect_uri": login.redirect_uri,
            "state": login.state,
            "code_challenge": jose.digest(login.verifier),
            "code_challenge_method": "S256",
        }
        if plan.scopes:
            query["scope"] = " ".join(plan.scopes)
        # OpenID Connect ignores `offline_access` without this. Entra ID would ask for an administrator.
        if OFFLINE_ACCESS in plan.scopes and not authority.cloud_instance_name:
            query.setdefault("prompt", "consent")
        if plan.dpop_key:
            query["dpop_jkt"] = jose.DPoPKey(plan.dpop_key).thumbprint
        try:
            endpoint = await self._web.checked(authority.authorization_endpoint or "")
            return str(endpoint.copy_merge_params(query))
        except (httpx.InvalidURL, UnicodeError):
            reason = "the client id or the scopes that the server gave do not fit into a URL."
            raise self._web.error(reason) from None

    async def _visit(self, url: str, login: PendingLogin, authorize: Authorize) -> TokenRecord:
        """Have `authorize` take the person to `url`, and finish the login with what comes back."""
        deadline = asyncio.timeout(_LOGIN_TIMEOUT)
        try:
            async with deadline:
                # It waits for a person, so a sync one must not hold up the caller's loop.
                answer = callback_query(str(await call_user(call_user_off_loop, authorize, url)))
        except AuthError:
            raise
        except Exception as error:
            problem = f"`auth.oauth.authorize` failed with {type(error).__name__}: {excerpt(str(error))}"
        else:
            return await self.finish(login, await self.code_from(answer, login))
        if deadline.expired():
            problem = f"the login was not finished within {_LOGIN_TIMEOUT:g} s."
        raise self._web.error(problem, "Log in again.")


def load_authorize(client: str, oauth: OAuthSettings) -> Authorize | None:
    authorize: Authorize | None = import_object(oauth.authorize, key="auth.oauth.authorize", client=client)
    if authorize is not None and not callable(authorize):
        raise ConfigError("auth.oauth.authorize is not callable.", client=client, fix="Name a function.")
    return authorize


def callback_query(url: str) -> CallbackQuery:
    """Return the callback URL's query. An unreadable URL gives none, and is later refused for its `state`."""
    try:
        query = urlsplit(url).query if len(url.encode()) <= _LONGEST_CALLBACK_URL else ""
        return dict(parse_qsl(query, keep_blank_values=True))
    except ValueError:
        return {}


def _exceeds_registration(plan: TokenRecord) -> bool:
    return plan.registration is not None and not plan.registration.was_registered_for(plan.scopes)
