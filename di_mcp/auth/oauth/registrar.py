"""Dynamic client registration (RFC 7591), and the one registration that all of a client's users share."""

import time
from collections.abc import Callable
from contextlib import suppress

import httpx
from pydantic import ValidationError

from di_mcp.auth.oauth.grants import IN_FORM, IN_HEADER
from di_mcp.auth.oauth.record import (
    LOGIN_LIFETIME,
    OFFLINE_ACCESS,
    Authority,
    Registration,
    SharedRegistration,
    TokenRecord,
)
from di_mcp.auth.oauth.stored_login import KeyEntries
from di_mcp.auth.oauth.web import OAuthWeb, is_same_issuer
from di_mcp.config import is_loopback
from di_mcp.errors import TokenStoreError

# A server that has dropped a client says so only in the browser. We see logins that never come back.
_MAX_UNANSWERED = 3


class Registrar:
    """Registers a client for a login. Each login has a copy, and so works on when the shared one is replaced.

    Args:
        shared: Where one registration is kept for all the client's users, or None if each login has its own.
    """

    def __init__(self, web: OAuthWeb, redirect_uri: str, shared: KeyEntries | None) -> None:
        self._web = web
        self._redirect_uri = redirect_uri
        self._shared = shared

    async def registration_for(self, plan: TokenRecord) -> Registration:
        issuer, scopes = plan.authority.issuer, plan.scopes
        if self._shared is None:
            if plan.registration is not None and plan.registration.is_usable_for(self._redirect_uri, scopes):
                return plan.registration
            return await self._register(plan.authority, scopes)
        entry = self._shared.registration
        async with entry.locked():  # Workers that race wait here for the first one's answer.
            shared = await entry.load()
            if shared and (not is_same_issuer(shared.issuer, issuer) or _seems_dropped(shared, plan)):
                shared = None
            if shared is None or not shared.registration.is_usable_for(self._redirect_uri, scopes):
                earlier = shared.registration.asked_scopes if shared else ()
                registration = await self._register(plan.authority, tuple(dict.fromkeys([*earlier, *scopes])))
                shared = SharedRegistration(issuer=issuer, registration=registration)
            if len(shared.unanswered) < _MAX_UNANSWERED:
                await entry.save(shared.but(unanswered=(*shared.unanswered, time.time())))
        return shared.registration

    async def note_outcome(self, registration: Registration | None, *, is_known: bool) -> None:
        """Record whether the token endpoint knew the client when a login came back."""
        await self._change(registration, lambda shared: shared.but(unanswered=()) if is_known else None)

    async def note_scope_refused(self, registration: Registration) -> None:
        """Record that a login was refused a scope that the client had not registered."""
        limited = registration.but(scope=" ".join(registration.asked_scopes))
        await self._change(registration, lambda shared: shared.but(registration=limited))

    async def _change(
        self, used: Registration | None, function: Callable[[SharedRegistration], SharedRegistration | None]
    ) -> None:
        """Change the shared registration, if it is the one that was used."""
        if used is not None and self._shared is not None:
            with suppress(TokenStoreError):  # At worst it registers again, which must not cost a login.
                await self._shared.registration.change(
                    lambda old: function(old) if old and old.registration.client_id == used.client_id else old
                )

    async def _register(self, authority: Authority, scopes: tuple[str, ...]) -> Registration:
        web, issuer, redirect_uri = self._web, authority.issuer, self._redirect_uri
        if authority.registration_endpoint is None:
            raise web.error(
                f"{issuer} does not let clients register themselves.",
                "Register one with its operator, and set `auth.oauth.client_id`.",
            )
        client = {
            "client_name": f"di-mcp ({web.client})",
            "application_type": "native" if is_loopback(httpx.URL(redirect_uri).host) else "web",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": _method_to_register(authority),
        }
        # Some servers grant scopes that they will not register.
        needed = tuple(each for each in scopes if each != OFFLINE_ACCESS)
        for wanted in dict.fromkeys([scopes, needed, ()]):
            scope = {"scope": " ".join(wanted)} if wanted else {}
            reply = await web.post(authority.registration_endpoint, {}, json=client | scope)
            if reply.status not in (400, 403, 422):
                break
        if not reply.is_success:
            raise web.error(
                f"{issuer} refused to register a client for {redirect_uri}: {reply.summary}",
                "Set `auth.oauth.redirect_uri` to one that it accepts, or set `auth.oauth.client_id`.",
            )
        ours = {"redirect_uri": redirect_uri, "asked_scopes": scopes}
        try:
            return Registration.model_validate(reply.document | ours)
        except ValidationError:
            raise web.error(f"{issuer} answered the registration without a usable client id.") from None


def _seems_dropped(shared: SharedRegistration, plan: TokenRecord) -> bool:
    begun = shared.unanswered
    is_silent = len(begun) >= _MAX_UNANSWERED and time.time() > begun[0] + LOGIN_LIFETIME
    return is_silent or shared.registration.client_id == plan.dropped_client_id


def _method_to_register(authority: Authority) -> str:
    methods = authority.token_endpoint_auth_methods_supported
    if "none" in methods or not methods:
        return "none"
    # Some servers that offer both look for the client's id only in the form.
    return IN_FORM if IN_FORM in methods else IN_HEADER
