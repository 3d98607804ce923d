"""The part of a login that involves a person: the authorization code with PKCE."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx

from di_mcp.auth.oauth import jose
from di_mcp.auth.oauth.record import LOGIN_LIFETIME, OFFLINE_ACCESS, Authority, PendingLogin, TokenRecord
from di_mcp.auth.oauth.refusals import login_refusal
from di_mcp.auth.oauth.web import Form, OAuthWeb
from di_mcp.config import OAuthSettings
from di_mcp.errors import AuthError, ConfigError
from di_mcp.extras import import_object
from di_mcp.redaction import excerpt
from di_mcp.runtime import call_user, call_user_off_loop

_LOGIN_TIMEOUT = 300.0
_LONGEST_CALLBACK_URL = 65_536

# Takes the authorization URL, and returns the URL that the browser was sent back to. Sync or async.
Authorize = Callable[[str], Any]
# The query of the URL that the browser was sent back to.
CallbackQuery = dict[str, str]


def load_authorize(client: str, oauth: OAuthSettings) -> Authorize | None:
    authorize: Authorize | None = import_object(oauth.authorize, key="auth.oauth.authorize", client=client)
    if authorize is not None and not callable(authorize):
        raise ConfigError("auth.oauth.authorize is not callable.", client=client, fix="Name a function.")
    return authorize


def check_can_log_in(web: OAuthWeb, authority: Authority) -> None:
    if authority.authorization_endpoint is None:
        raise web.error(
            f"{authority.issuer} offers no login.",
            "Set `auth.oauth.grant` to a service grant, or set `auth.oauth.authorization_endpoint`.",
        )
    if not authority.code_challenge_methods_supported:
        raise web.error(
            f"{authority.issuer} does not say that it offers PKCE, which MCP requires.",
            "If it takes S256 all the same, set `auth.oauth.issuer` to it.",
        )
    if "S256" not in authority.code_challenge_methods_supported:
        raise web.error(f"{authority.issuer} does not offer PKCE with S256, which MCP requires.")


async def prepare(
    web: OAuthWeb, record: TokenRecord, client_id: str, redirect_uri: str, state_prefix: str, further: Form
) -> tuple[str, PendingLogin]:
    """Return the address to send the person to, and what to keep until they are back."""
    authority, verifier = record.authority, secrets.token_urlsafe(48)
    state = state_prefix + secrets.token_urlsafe(24)
    query = further | {
        "response_type": "code",
        "client_id": client_id,
        "redirect_uri": redirect_uri,
        "state": state,
        "code_challenge": jose.digest(verifier),
        "code_challenge_method": "S256",
    }
    if record.scopes:
        query["scope"] = " ".join(record.scopes)
    # OpenID Connect ignores `offline_access` without this. Entra ID would ask for an administrator with it.
    if OFFLINE_ACCESS in record.scopes and not authority.cloud_instance_name:
        query.setdefault("prompt", "consent")
    if record.dpop_key:
        query["dpop_jkt"] = jose.DPoPKey(record.dpop_key).thumbprint
    try:
        url = (await web.checked(authority.authorization_endpoint or "")).copy_merge_params(query)
    except (httpx.InvalidURL, UnicodeError):
        raise web.error("the client id or the scopes that the server gave do not fit into a URL.") from None
    expires_at = time.time() + LOGIN_LIFETIME
    return str(url), PendingLogin(
        plan=record, state=state, verifier=verifier, redirect_uri=redirect_uri, expires_at=expires_at
    )


def callback_query(url: str) -> CallbackQuery:
    """Return the callback URL's query. An unreadable URL gives none, and is later refused for its `state`."""
    try:
        query = urlsplit(url).query if len(url.encode()) <= _LONGEST_CALLBACK_URL else ""
        return dict(parse_qsl(query, keep_blank_values=True))
    except ValueError:
        return {}


async def visit(web: OAuthWeb, authorize: Authorize, url: str) -> CallbackQuery:
    """Have `authorize` take the person to `url`, and return the query that the browser came back with."""
    deadline = asyncio.timeout(_LOGIN_TIMEOUT)
    try:
        async with deadline:
            # It waits for a person, so a sync one must not hold up the caller's loop.
            callback_url = await call_user(call_user_off_loop, authorize, url)
        return callback_query(str(callback_url))
    except AuthError:
        raise
    except Exception as error:
        problem = f"`auth.oauth.authorize` failed with {type(error).__name__}: {excerpt(str(error))}"
    if deadline.expired():
        problem = f"the login was not finished within {_LOGIN_TIMEOUT:g} s."
    raise web.error(problem, "Log in again.")


def code_from(web: OAuthWeb, answer: CallbackQuery, login: PendingLogin) -> str:
    """Return the authorization code in a callback, after checking its `state` and its issuer."""
    authority = login.plan.authority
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
    if "error" in answer or not answer.get("code"):
        words = ": ".join(answer[key] for key in ("error", "error_description") if key in answer)
        reason = f"the login was refused: {excerpt(words) or 'no code came back'}"
        raise login_refusal(web.client, reason, answer.get("error"), answer.get("error_description", ""))
    return answer["code"]
