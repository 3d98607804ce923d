"""Tells what an authorization server's refusal means."""

# This module reads and writes the private attributes of the errors that it explains.
# ruff: noqa: SLF001

import re
from typing import Literal

from di_mcp.auth.oauth.web import Reply
from di_mcp.errors import AuthError, ExchangeError, GrantRefusedError

# These say "not now", whatever the status that they come with.
_TRANSIENT = {
    "temporarily_unavailable",
    "service_unavailable",
    "server_error",
    "internal_error",
    "slow_down",
    "too_many_requests",
    "ratelimited",
    "use_dpop_nonce",
}
_ABOUT_CLIENT = re.compile(r"client|secret|credential|grant_type")
_ABOUT_GRANT = re.compile(r"grant|refresh|token\b.*invalid|invalid.token|revoked|expired|_required")
_ABOUT_USER = re.compile(r"invalid_grant|access_denied|(invalid|expired)_token|\w+_required")
_ABOUT_REQUEST = re.compile(r"client|audience|resource|scope|_type|parameter")
_LONGEST_CLAIMS = 8192
_FIXES: dict[str | None, str] = {
    "invalid_scope": "Set `auth.oauth.scopes` to those that this client may ask for.",
    "invalid_target": "Set `auth.oauth.resource` to the value that it expects, or to false.",
}


def login_refusal(client: str, reason: str, code: str | None, description: str) -> GrantRefusedError:
    refusal = GrantRefusedError(reason, client=client, fix=_FIXES.get(code, "Log in again."))
    refusal.code, refusal._is_about_scope = code, _names_scope(code, description)
    return refusal


def grant_refusal(client: str, reason: str, reply: Reply) -> GrantRefusedError:
    fix = _FIXES.get(reply.error, "Check the credentials and scopes in `auth.oauth`.")
    if _is_transient(reply):
        fix = "Try again later."
    refusal = GrantRefusedError(reason, status=reply.status, client=client, fix=fix)
    refusal.code, refusal._is_definite = reply.error, _is_final(reply)
    refusal._is_about_scope = refusal._is_definite and _names_scope(reply.error, reply.description)
    refusal._is_outage, refusal._is_about_user = _is_transient(reply), _names_user(reply)
    claims = reply.document.get("claims")
    refusal._claims = claims if isinstance(claims, str) and len(claims) <= _LONGEST_CLAIMS else None
    return refusal


def exchange_error(cause: AuthError, *, is_about_user: bool) -> ExchangeError:
    """Return the error of a failed exchange. `is_about_user` says that the request held the user's token."""
    refusal = cause if isinstance(cause, GrantRefusedError) else GrantRefusedError("")
    fault: Literal["user_token", "settings", "provider"]
    if cause._is_outage:
        fault, blame, fix = "provider", "the identity provider failed", cause.fix
    elif is_about_user and refusal._is_about_user:
        fault, blame = "user_token", "the user's token was refused"
        fix = "Get the user a new token for your own API, or have them sign in again."
        fix += " Pass the error's `claims` to that sign-in." if refusal._claims else ""
    else:
        fault, blame, fix = "settings", "the settings in `auth.oauth` do not work", cause.fix
    error = ExchangeError(
        f"cannot act for this user, since {blame}: {cause.reason}", client=cause.client, fix=fix
    )
    error.fault, error.code, error.claims = fault, refusal.code, refusal._claims
    return error


def is_about_scope(refusal: GrantRefusedError) -> bool:
    """Tell whether a request for other scopes may be granted."""
    return refusal._is_about_scope


def is_client_unknown(refusal: GrantRefusedError) -> bool:
    # Some servers answer a failed authentication with the second.
    return refusal.code == "invalid_client" or (refusal.code, refusal.status) == ("unauthorized_client", 401)


def ends_login(refusal: GrantRefusedError, *, doubts_address: bool, doubts_client: bool) -> bool:
    """Tell whether a refused refresh shows that the login is over.

    Args:
        doubts_address: The token endpoint may have moved.
        doubts_client: This worker's credentials may be what is wrong, while the others still need the login.
    """
    may_have_moved = refusal.status in (404, 405, 410) and refusal.code != "invalid_grant"
    if not refusal._is_definite or (doubts_address and may_have_moved):
        return False
    code, words = (refusal.code or "").lower(), refusal.reason.partition(" grant: ")[2].lower()
    blames_grant = not _ABOUT_CLIENT.search(code) and _ABOUT_GRANT.search(words) is not None
    return blames_grant or not doubts_client


def _names_scope(code: str | None, description: str) -> bool:
    words = description.lower()
    return code == "invalid_scope" or "offline" in words or (code == "invalid_request" and "scope" in words)


def _names_user(reply: Reply) -> bool:
    if reply.error == "invalid_request":  # RFC 8693 has it for a bad token, and OAuth for a bad request.
        words = reply.description.lower()
        return "expired" in words or not _ABOUT_REQUEST.search(words)
    return _ABOUT_USER.fullmatch(reply.error or "") is not None


def _is_transient(reply: Reply) -> bool:
    if (reply.status, reply.error) == (500, "invalid_grant"):  # A server that lets its own refusal escape.
        return False
    return reply.is_outage or reply.error in _TRANSIENT


def _is_final(reply: Reply) -> bool:
    is_refusal = "error" in reply.document or reply.status in (400, 401, 403, 422)
    return is_refusal and not (_is_transient(reply) or _is_from_gateway(reply))


def _is_from_gateway(reply: Reply) -> bool:
    """Whether the request never reached the token endpoint."""
    if reply.status == 403:  # A firewall answers with a web page.
        return "html" in reply.headers.get("content-type", "")
    if reply.status == 404:  # A router says "Not Found", where OAuth has a code.
        return not re.fullmatch(r"[a-z_]+", reply.error or "")
    return reply.status in (405, 407)
