"""Dynamic client registration (RFC 7591), and the one registration that all of a client's users share."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import httpx
from pydantic import ValidationError

from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.record import (
    LOGIN_LIFETIME,
    OFFLINE_ACCESS,
    Authority,
    Registration,
    SharedRegistration,
    TokenRecord,
)
from di_mcp.auth.oauth.token_endpoint import IN_FORM, IN_HEADER
from di_mcp.auth.oauth.urls import is_same_issuer
from di_mcp.auth.oauth.web import OAuthWeb, Reply
from di_mcp.config import is_loopback
from di_mcp.errors import TokenStoreError

# A server that has dropped a client says so only in the browser. We see logins that never come back.
_MAX_UNANSWERED = 3


class Registrar:
    """Registers a client for each login, and keeps the registration only with that login."""

    def __init__(self, web: OAuthWeb) -> None:
        self._web = web

    async def registration_for(self, plan: TokenRecord, redirect_uri: str) -> Registration:
        if plan.registration is not None and plan.registration.is_usable_for(redirect_uri, plan.scopes):
            return plan.registration
        return await _register(self._web, plan.authority, redirect_uri, plan.scopes)

    async def note_outcome(self, registration: Registration, *, is_known: bool) -> None:
        """Record whether the token endpoint knew the client when a login came back."""

    async def note_scope_refused(self, registration: Registration) -> None:
        """Record that a login was refused a scope that the client had not registered."""


class SharingRegistrar(Registrar):
    """Keeps one registration in the store for all of a client's users.

    Each login has a copy of it, and so goes on working when the shared one is replaced.
    """

    def __init__(self, web: OAuthWeb, entries: LoginEntries) -> None:
        super().__init__(web)
        self._entries = entries

    async def registration_for(self, plan: TokenRecord, redirect_uri: str) -> Registration:
        entry, issuer, scopes = self._entries.shared.registration(), plan.authority.issuer, plan.scopes
        async with entry.locked():  # Workers that race wait here for the first one's answer.
            shared = await entry.load()
            if shared is not None and (
                not is_same_issuer(shared.issuer, issuer) or _seems_dropped(shared, plan)
            ):
                shared = None
            if shared is None or not shared.registration.is_usable_for(redirect_uri, scopes):
                earlier = shared.registration.asked_scopes if shared else ()
                wanted = tuple(dict.fromkeys([*earlier, *scopes]))
                registration = await _register(self._web, plan.authority, redirect_uri, wanted)
                shared = SharedRegistration(issuer=issuer, registration=registration)
            if len(shared.unanswered) < _MAX_UNANSWERED:
                await entry.save(shared.model_copy(update={"unanswered": (*shared.unanswered, time.time())}))
        return shared.registration

    async def note_outcome(self, registration: Registration, *, is_known: bool) -> None:
        await self._change(
            registration, lambda shared: shared.model_copy(update={"unanswered": ()}) if is_known else None
        )

    async def note_scope_refused(self, registration: Registration) -> None:
        limited = registration.model_copy(update={"scope": " ".join(registration.asked_scopes)})
        await self._change(registration, lambda shared: shared.model_copy(update={"registration": limited}))

    async def _change(
        self, registration: Registration, function: Callable[[SharedRegistration], SharedRegistration | None]
    ) -> None:
        def changed(shared: SharedRegistration | None) -> SharedRegistration | None:
            if shared is None or shared.registration.client_id != registration.client_id:
                return shared
            return function(shared)

        with suppress(TokenStoreError):  # At worst it registers again, which must not cost a login.
            await self._entries.shared.registration().change(changed)


def _seems_dropped(shared: SharedRegistration, plan: TokenRecord) -> bool:
    begun = shared.unanswered
    is_silent = len(begun) >= _MAX_UNANSWERED and time.time() > begun[0] + LOGIN_LIFETIME
    return is_silent or shared.registration.client_id == plan.dropped_client_id


async def _register(
    web: OAuthWeb, authority: Authority, redirect_uri: str, scopes: Sequence[str]
) -> Registration:
    # Some servers grant scopes that they will not register.
    needed = tuple(each for each in scopes if each != OFFLINE_ACCESS)
    for wanted in dict.fromkeys([tuple(scopes), needed, ()]):
        reply = await _post_registration(web, authority, redirect_uri, wanted)
        if reply.status not in (400, 403, 422):
            break
    if not reply.is_success:
        raise web.error(
            f"{authority.issuer} refused to register a client for {redirect_uri}: {reply.summary}",
            "Set `auth.oauth.redirect_uri` to one that it accepts, or set `auth.oauth.client_id`.",
        )
    try:
        return Registration.model_validate(
            reply.document | {"redirect_uri": redirect_uri, "asked_scopes": scopes}
        )
    except ValidationError:
        raise web.error(f"{authority.issuer} answered the registration without a usable client id.") from None


async def _post_registration(
    web: OAuthWeb, authority: Authority, redirect_uri: str, scopes: Sequence[str]
) -> Reply:
    if authority.registration_endpoint is None:
        raise web.error(
            f"{authority.issuer} does not let clients register themselves.",
            "Register one with its operator, and set `auth.oauth.client_id`.",
        )
    wanted = {
        "client_name": f"di-mcp ({web.client})",
        "application_type": "native" if is_loopback(httpx.URL(redirect_uri).host) else "web",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": _method_to_register(authority),
    }
    if scopes:
        wanted["scope"] = " ".join(scopes)
    return await web.post(authority.registration_endpoint, {}, json=wanted)


def _method_to_register(authority: Authority) -> str:
    methods = authority.token_endpoint_auth_methods_supported
    if "none" in methods or not methods:
        return "none"
    # Some servers that offer both look for the client's id only in the form.
    return IN_FORM if IN_FORM in methods else IN_HEADER
