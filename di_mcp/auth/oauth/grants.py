"""Gets tokens by each grant: a person's login, a refresh, a service's credentials or a user's token."""

import httpx

from di_mcp.addresses import AddressGuard
from di_mcp.auth.bearer import read_credential
from di_mcp.auth.oauth import consent, jose
from di_mcp.auth.oauth.discovery import Challenge, Discovery
from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.record import OFFLINE_ACCESS, Authority, PendingLogin, TokenRecord
from di_mcp.auth.oauth.refusals import exchange_error, is_about_scope, is_client_unknown
from di_mcp.auth.oauth.registrar import Registrar, SharingRegistrar
from di_mcp.auth.oauth.token_endpoint import (
    IN_HEADER,
    TokenEndpoint,
    extra_parameters,
    secret_proof,
    send_with_fallback,
)
from di_mcp.auth.oauth.urls import is_same_issuer
from di_mcp.auth.oauth.web import Form, OAuthWeb, Reply
from di_mcp.config import ClientSettings, oauth_of
from di_mcp.config.models.auth import IdentityProviderSettings
from di_mcp.errors import AuthError, GrantRefusedError

# For an `authorize` callable, which takes the code from the redirect and so needs no listener.
_DEFAULT_REDIRECT_URI = "http://127.0.0.1:8765/callback"
_LONGEST_SCOPES = 8192
_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
_TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"


class Grants:
    """Gets and revokes one client's tokens.

    `plan` returns a record that says which server to ask for which scopes. Each grant takes such a record,
    and returns it with new tokens.

    Args:
        entries: Where the login is stored. If given, a client's users share one registration.
        redirect_uri: In place of the configured one. A registration for it is never shared.
    """

    def __init__(
        self,
        client: str,
        settings: ClientSettings,
        http: httpx.AsyncClient,
        guard: AddressGuard,
        entries: LoginEntries | None = None,
        redirect_uri: str | None = None,
    ) -> None:
        oauth = oauth_of(settings)
        assert oauth is not None
        self._web = web = OAuthWeb(client, settings, http, guard)
        self._oauth = oauth
        self._redirect_uri = redirect_uri or oauth.redirect_uri or _DEFAULT_REDIRECT_URI
        self._endpoint = TokenEndpoint(web, oauth)
        self._registrar = Registrar(web)
        if entries and not entries.owner.is_everyone and redirect_uri in (None, oauth.redirect_uri):
            self._registrar = SharingRegistrar(web, entries)

    async def plan(
        self, challenge: Challenge, earlier: TokenRecord | None, *, to_refresh: bool = False
    ) -> TokenRecord:
        """Return a record without tokens, for what the server asks now."""
        discovery = Discovery(self._web, self._oauth)
        authority, offered = await discovery.authority(challenge, earlier.authority if earlier else None)
        if earlier is not None and not is_same_issuer(earlier.authority.issuer, authority.issuer):
            self._check_may_move(earlier.authority, authority)
            earlier = None
        self._endpoint.check_recipient(authority, authority.token_endpoint)
        if earlier is not None and to_refresh and discovery.is_incomplete:
            authority = earlier.authority  # Another endpoint would refuse the token, and so end the login.
        if earlier is not None:
            scopes = earlier.scopes
        else:
            scopes = self._oauth.scopes or challenge.scopes or tuple(offered)
        if challenge.wants_more_scope or not self._oauth.scopes:
            scopes = (*scopes, *challenge.scopes)
        scopes = tuple(dict.fromkeys(scopes))
        if len(" ".join(scopes)) > _LONGEST_SCOPES:
            raise self._web.error(
                f"the server asks for scopes of over {_LONGEST_SCOPES} characters in all.",
                "Set `auth.oauth.scopes` to those that you need.",
            )
        return TokenRecord(
            authority=authority,
            registration=earlier.registration if earlier else None,
            dropped_client_id=earlier.dropped_client_id if earlier else None,
            auth_method=earlier.auth_method if earlier and not earlier.registration else None,
            scopes=scopes,
            dpop_key=jose.DPoPKey().private_jwk if self._oauth.dpop else None,
        )

    async def refresh(self, record: TokenRecord) -> TokenRecord:
        grant = {"grant_type": "refresh_token", "refresh_token": record.refresh_token or ""}
        return await self._endpoint.redeem(record, grant)

    async def for_service(self, record: TokenRecord) -> TokenRecord:
        assertion = self._oauth.assertion.get_secret_value().strip() if self._oauth.assertion else ""
        if path := self._oauth.assertion_file:
            assertion = await read_credential(path, key="auth.oauth.assertion_file", client=self._web.client)
        return await self._endpoint.redeem(record, await self._form_for(record, assertion))

    async def for_user(
        self, user_token: str, challenge: Challenge | None, earlier: TokenRecord | None
    ) -> TokenRecord:
        """Trade a user's token. With no challenge, the server and scopes are those of `earlier`, if any."""
        is_about_user = True
        try:
            plan = (
                earlier if earlier and not challenge else await self.plan(challenge or Challenge(), earlier)
            )
            form = await self._form_for(plan, user_token)
            is_about_user = self._oauth.identity_provider is None  # Otherwise that has accepted the token.
            record = await self._endpoint.redeem(plan, form)
            if record.access_token == user_token:
                raise self._web.outage("it gave back the user's own token, which is not sent to the server.")
        except AuthError as error:
            raise exchange_error(error, is_about_user=is_about_user) from None
        return record

    async def for_person(self, record: TokenRecord, authorize: consent.Authorize) -> TokenRecord:
        """Log a person in through `authorize`. If scopes are refused and a change may help, ask once more."""
        url, login = await self._begin(record, "", wants_offline_access=True)
        try:
            return await self._visit(url, login, authorize)
        except GrantRefusedError as refusal:
            must_register = _exceeds_registration(login.plan)
            added_offline_access = login.plan.scopes != record.scopes
            if not (is_about_scope(refusal) and (must_register or added_offline_access)):
                raise
        registration = None if must_register else login.plan.registration
        record = record.model_copy(update={"registration": registration})
        url, login = await self._begin(record, "", wants_offline_access=False)
        return await self._visit(url, login, authorize)

    async def begin(self, record: TokenRecord, state_prefix: str) -> tuple[str, PendingLogin]:
        """Start a login that `finish` completes. Return the URL for the person, and what to keep."""
        # There is no second attempt here, so nothing is added to the configured scopes.
        return await self._begin(record, state_prefix, wants_offline_access=not self._oauth.scopes)

    async def code_from(self, answer: consent.CallbackQuery, login: PendingLogin) -> str:
        try:
            return consent.code_from(self._web, answer, login)
        except GrantRefusedError as refusal:
            if is_about_scope(refusal) and login.plan.registration and _exceeds_registration(login.plan):
                await self._registrar.note_scope_refused(login.plan.registration)
            raise

    async def finish(self, login: PendingLogin, code: str) -> TokenRecord:
        """Redeem a login's authorization code for tokens."""
        registration = login.plan.registration
        grant = {
            "grant_type": "authorization_code",
            "code": code,
            "code_verifier": login.verifier,
            "redirect_uri": login.redirect_uri,
        }
        self._web.hide(*login.plan.secrets)
        try:
            record = await self._endpoint.redeem(login.plan, grant)
        except GrantRefusedError as refusal:
            if registration is not None and is_client_unknown(refusal):
                await self._registrar.note_outcome(registration, is_known=False)
            raise
        if registration is not None:
            await self._registrar.note_outcome(registration, is_known=True)
        return record

    async def revoke(self, record: TokenRecord) -> None:
        """Have the server end the tokens, if it offers that (RFC 7009)."""
        self._web.hide(*record.secrets)
        if address := await Discovery(self._web, self._oauth).revocation_endpoint(record.authority):
            await self._endpoint.revoke(record, address)

    async def _form_for(self, record: TokenRecord, assertion: str) -> Form:
        """Return the fields of a grant that needs no browser."""
        oauth, scope = self._oauth, {"scope": " ".join(record.scopes)} if record.scopes else {}
        if oauth.grant == "client_credentials":
            return {"grant_type": "client_credentials", **scope}
        if provider := oauth.identity_provider:
            id_jag = await self._id_jag(provider, record.authority, assertion, scope)
            return {"grant_type": _JWT_BEARER, "assertion": id_jag, **scope}
        if oauth.grant == "token_exchange":
            given = extra_parameters(oauth.token_parameters, oauth, record.authority)
            kind = given.get("subject_token_type", f"{_TOKEN_TYPE}access_token")
            return {
                "grant_type": _TOKEN_EXCHANGE,
                "subject_token": assertion,
                "subject_token_type": kind,
                **scope,
            }
        use = {"requested_token_use": "on_behalf_of"} if oauth.grant == "on_behalf_of" else {}
        return {"grant_type": _JWT_BEARER, "assertion": assertion, **use, **scope}

    async def _id_jag(
        self, provider: IdentityProviderSettings, authority: Authority, id_token: str, scope: Form
    ) -> str:
        """Trade an ID token, at the identity provider, for a grant that the authorization server takes."""
        form = {
            "grant_type": _TOKEN_EXCHANGE,
            "requested_token_type": f"{_TOKEN_TYPE}id-jag",
            "subject_token": id_token,
            "subject_token_type": f"{_TOKEN_TYPE}id_token",
            "audience": authority.issuer,
            **extra_parameters({}, self._oauth, authority),
            **scope,
        }
        secret = provider.client_secret.get_secret_value() if provider.client_secret else None

        async def send(method: str) -> Reply:
            fields, headers = secret_proof(provider.client_id or None, secret, method)
            return await self._web.post(provider.token_endpoint, headers, data=form | fields)

        reply, _ = await send_with_fallback(send, IN_HEADER, has_secret=bool(secret))
        return self._endpoint.access_token_from(reply, provider.token_endpoint, _TOKEN_EXCHANGE)

    async def _begin(
        self, record: TokenRecord, state_prefix: str, *, wants_offline_access: bool
    ) -> tuple[str, PendingLogin]:
        authority, oauth, scopes = record.authority, self._oauth, record.scopes
        consent.check_can_log_in(self._web, authority)
        redirect_uri = self._redirect_uri
        can_add = OFFLINE_ACCESS in authority.scopes_supported and OFFLINE_ACCESS not in scopes
        # Asked for alone, it would take the place of the server's default scopes.
        if wants_offline_access and can_add and scopes:
            record = record.model_copy(update={"scopes": (*scopes, OFFLINE_ACCESS)})
        has_document = oauth.client_metadata_url and authority.client_id_metadata_document_supported
        if not (oauth.client_id or has_document):
            registration = await self._registrar.registration_for(record, redirect_uri)
            record = record.model_copy(update={"registration": registration, "dropped_client_id": None})
            if registration.rules_out(OFFLINE_ACCESS):
                record = record.model_copy(update={"scopes": scopes})
        client_id = self._endpoint.client_id(record) or ""
        further = extra_parameters(oauth.login_parameters, oauth, authority)
        return await consent.prepare(self._web, record, client_id, redirect_uri, state_prefix, further)

    async def _visit(self, url: str, login: PendingLogin, authorize: consent.Authorize) -> TokenRecord:
        answer = await consent.visit(self._web, authorize, url)
        return await self.finish(login, await self.code_from(answer, login))

    def _check_may_move(self, old: Authority, new: Authority) -> None:
        """Raise if configured credentials would go to another authorization server than before."""
        if self._oauth.client_id or self._oauth.grant != "authorization_code":
            raise self._web.error(
                f"the server now names the authorization server {new.issuer}, "
                f"but the configured credentials were used with {old.issuer}.",
                "If you trust the new one, make it `auth.oauth.issuer`, with credentials that it issued.",
            )


def _exceeds_registration(plan: TokenRecord) -> bool:
    return plan.registration is not None and not plan.registration.was_registered_for(plan.scopes)
