"""Gets and revokes tokens at an authorization server, with the client's authentication and DPoP."""

import asyncio
import base64
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from di_mcp.auth.bearer import HEADER_SAFE, read_credential
from di_mcp.auth.oauth import jose
from di_mcp.auth.oauth.discovery import Challenge, Discovery
from di_mcp.auth.oauth.record import Authority, TokenRecord
from di_mcp.auth.oauth.refusals import exchange_error, grant_refusal
from di_mcp.auth.oauth.web import Form, OAuthWeb, Reply, bare_url, is_same_issuer, is_same_origin
from di_mcp.config import OAuthSettings
from di_mcp.config.models.auth import IdentityProviderSettings
from di_mcp.errors import AuthError
from di_mcp.redaction import excerpt

IN_HEADER, IN_FORM = "client_secret_basic", "client_secret_post"
_CLIENT_ASSERTION = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"
_TOKEN_EXCHANGE = "urn:ietf:params:oauth:grant-type:token-exchange"
_TOKEN_TYPE = "urn:ietf:params:oauth:token-type:"
_LONGEST_SCOPES = 8192
# The form fields and the headers that say who the client is.
_Proof = tuple[Form, dict[str, str]]


class Grants:
    """Gets and revokes one client's tokens.

    `plan` returns a record that says which server to ask for which scopes. Each grant takes such a record,
    and returns it with new tokens.
    """

    def __init__(self, web: OAuthWeb) -> None:
        self._web = web
        self._oauth = web.oauth
        self._nonces: dict[str, str] = {}

    async def plan(
        self, challenge: Challenge, earlier: TokenRecord | None, *, to_refresh: bool = False
    ) -> TokenRecord:
        """Return a record without tokens, for what the server asks now."""
        discovery = Discovery(self._web)
        authority, offered = await discovery.authority(challenge, earlier.authority if earlier else None)
        if earlier is not None and not is_same_issuer(earlier.authority.issuer, authority.issuer):
            self._check_may_move(earlier.authority, authority)
            earlier = None
        self._check_recipient(authority, authority.token_endpoint)
        if earlier is not None and to_refresh and discovery.is_incomplete:
            authority = earlier.authority  # Another endpoint would refuse the token, and so end the login.
        scopes = earlier.scopes if earlier else (self._oauth.scopes or challenge.scopes or tuple(offered))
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
        return await self.redeem(record, grant)

    async def for_service(self, record: TokenRecord) -> TokenRecord:
        assertion = self._oauth.assertion.get_secret_value().strip() if self._oauth.assertion else ""
        if path := self._oauth.assertion_file:
            assertion = await read_credential(path, key="auth.oauth.assertion_file", client=self._web.client)
        return await self.redeem(record, await self._form_for(record, assertion))

    async def for_user(
        self, user_token: str, challenge: Challenge | None, earlier: TokenRecord | None
    ) -> TokenRecord:
        """Trade a user's token. With no challenge, the server and scopes are those of `earlier`, if any."""
        is_about_user, plan = True, earlier
        try:
            if challenge or plan is None:
                plan = await self.plan(challenge or Challenge(), earlier)
            form = await self._form_for(plan, user_token)
            is_about_user = self._oauth.identity_provider is None  # Otherwise that has accepted the token.
            record = await self.redeem(plan, form)
            if record.access_token == user_token:
                raise self._web.outage("it gave back the user's own token, which is not sent to the server.")
        except AuthError as error:
            raise exchange_error(error, is_about_user=is_about_user) from None
        return record

    async def redeem(self, record: TokenRecord, grant: Form) -> TokenRecord:
        """Send `grant`, and return `record` with the tokens that came back."""
        # Workers take the later of two records, and the clock of the one that wrote this may be ahead.
        asked_at, obtained_at = time.time(), max(time.time(), record.obtained_at + 0.001)
        address = record.authority.token_endpoint
        form = extra_parameters(self._oauth.token_parameters, self._oauth, record.authority) | grant
        reply, method = await self._post_as_client(record, address, form, record.dpop_key)
        token = self._access_token_from(reply, address, grant["grant_type"])
        kind = str(reply.document.get("token_type")).lower()
        refresh_token = reply.document.get("refresh_token")
        if not (isinstance(refresh_token, str) and refresh_token.isprintable()):
            refresh_token = None
        lifetime = _seconds(reply.document.get("expires_in"))
        return record.but(
            access_token=token,
            token_type="DPoP" if kind == "dpop" and record.dpop_key else "Bearer",
            refresh_token=refresh_token or record.refresh_token,
            obtained_at=obtained_at,
            expires_at=lifetime and asked_at + lifetime,
            auth_method=record.auth_method if method == _secret_method(record) else method,
        )

    async def revoke(self, record: TokenRecord) -> None:
        """Have the server end each token, if it offers that (RFC 7009). One may outlive the other."""
        self._web.hide(*record.secrets)
        if not (address := await Discovery(self._web).revocation_endpoint(record.authority)):
            return
        refusals = []
        for kind, token in (("refresh_token", record.refresh_token), ("access_token", record.access_token)):
            if token:
                reply, _ = await self._post_as_client(
                    record, address, {"token": token, "token_type_hint": kind}
                )
                if not (reply.is_success or reply.error == "unsupported_token_type"):
                    refusals.append(reply.summary)
        if refusals:
            raise self._web.error(f"{bare_url(address)} answered {refusals[0]}")

    def client_id(self, record: TokenRecord) -> str | None:
        if record.registration is not None:
            return record.registration.client_id
        return self._oauth.client_id or self._oauth.client_metadata_url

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
            subject = {"subject_token": assertion, "subject_token_type": kind}
            return {"grant_type": _TOKEN_EXCHANGE, **subject, **scope}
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
            fields, headers = _secret_proof(provider.client_id or None, secret, method)
            return await self._web.post(provider.token_endpoint, headers, data=form | fields)

        reply, _ = await _send_with_fallback(send, IN_HEADER, has_secret=bool(secret))
        return self._access_token_from(reply, provider.token_endpoint, _TOKEN_EXCHANGE)

    async def _post_as_client(
        self, record: TokenRecord, address: str, form: Form, dpop_key: dict[str, Any] | None = None
    ) -> tuple[Reply, str]:
        """Return the reply, and the method by which the client's secret went."""
        self._check_recipient(record.authority, address)

        async def send(method: str) -> Reply:
            for _ in range(2):  # The first reply may name a nonce for the proof.
                fields, headers = await self._client_proof(record, method)
                if dpop_key:
                    headers["dpop"] = jose.DPoPKey(dpop_key).proof("POST", address, self._nonces.get(address))
                reply = await self._web.post(address, headers, data=form | fields)
                if nonce := reply.headers.get("dpop-nonce"):
                    self._nonces = {address: nonce}
                if reply.error != "use_dpop_nonce":
                    break
            return reply

        return await _send_with_fallback(send, _secret_method(record), has_secret=bool(self._secret(record)))

    async def _client_proof(self, record: TokenRecord, method: str) -> _Proof:
        client_id = self.client_id(record)
        if client_id is not None and record.registration is None and self._oauth.proves_by_jwt:
            signed = await self._client_assertion(client_id, record.authority.issuer)
            fields = {"client_assertion_type": _CLIENT_ASSERTION, "client_assertion": signed}
            return {"client_id": client_id, **fields}, {}
        return _secret_proof(client_id, self._secret(record), method)

    def _secret(self, record: TokenRecord) -> str | None:
        if record.registration is not None:
            return record.registration.client_secret
        return self._oauth.client_secret.get_secret_value() if self._oauth.client_secret else None

    async def _client_assertion(self, client_id: str, audience: str) -> str:
        oauth, client = self._oauth, self._web.client
        if path := oauth.client_assertion_file:
            return await read_credential(path, key="auth.oauth.client_assertion_file", client=client)
        pem = oauth.private_key.get_secret_value() if oauth.private_key else ""
        if path := oauth.private_key_file:
            pem = await read_credential(path, key="auth.oauth.private_key_file", client=client)
            self._web.hide(pem)
        return await asyncio.to_thread(jose.client_assertion, client, oauth, pem, client_id, audience)

    def _access_token_from(self, reply: Reply, address: str, grant_type: str) -> str:
        if not reply.is_success or "error" in reply.document:
            reason = f"{bare_url(address)} refused the {grant_type.rpartition(':')[2]} grant: {reply.summary}"
            raise grant_refusal(self._web.client, reason, reply)
        token = reply.document.get("access_token")
        if not (isinstance(token, str) and HEADER_SAFE.fullmatch(token)):
            raise self._web.outage(f"the reply of {bare_url(address)} holds no usable access token.")
        return token

    def _check_recipient(self, authority: Authority, address: str) -> None:
        """Raise if configured credentials would go to a place that only the MCP server names."""
        oauth, server = self._oauth, str(self._web.server)
        if oauth.issuer or oauth.token_endpoint or not oauth.has_credentials:
            return
        # The issuer counts too, since a signed assertion is good wherever it is the audience.
        if not (is_same_origin(address, server) and is_same_origin(authority.issuer, server)):
            raise self._web.error(
                f"the server names the authorization server {excerpt(authority.issuer)}, and the configured "
                "credentials go to another origin only if `auth.oauth.issuer` names it. They were not sent.",
                f"If that is where they are from, set `auth.oauth.issuer` to {excerpt(authority.issuer)}",
            )

    def _check_may_move(self, old: Authority, new: Authority) -> None:
        """Raise if configured credentials would go to another authorization server than before."""
        if self._oauth.client_id or self._oauth.grant != "authorization_code":
            raise self._web.error(
                f"the server now names the authorization server {new.issuer}, "
                f"but the configured credentials were used with {old.issuer}.",
                "If you trust the new one, make it `auth.oauth.issuer`, with credentials that it issued.",
            )


def extra_parameters(configured: Mapping[str, SecretStr], oauth: OAuthSettings, authority: Authority) -> Form:
    """Return the configured parameters of a login or a token request, and `resource` (RFC 8707)."""
    # Entra ID takes the API from the scopes, and refuses a `resource`.
    is_left_out = oauth.resource is False or (oauth.resource is None and oauth.grant == "on_behalf_of")
    resource = {} if is_left_out else {"resource": oauth.resource or authority.resource}
    return {name: value.get_secret_value() for name, value in configured.items()} | resource


def _secret_method(record: TokenRecord) -> str:
    registered = record.registration.token_endpoint_auth_method if record.registration else None
    offered = record.authority.token_endpoint_auth_methods_supported
    usual = IN_FORM if IN_FORM in offered and IN_HEADER not in offered else IN_HEADER
    return record.auth_method or registered or usual


def _seconds(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < math.inf:
            return float(value)
    return None


def _secret_proof(client_id: str | None, secret: str | None, method: str) -> _Proof:
    if client_id is None:
        return {}, {}
    if not secret or method == "none":
        return {"client_id": client_id}, {}
    if method == IN_FORM:
        return {"client_id": client_id, "client_secret": secret}, {}
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"  # RFC 6749 encodes both first.
    return {}, {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


async def _send_with_fallback(
    send: Callable[[str], Awaitable[Reply]], method: str, *, has_secret: bool
) -> tuple[Reply, str]:
    """Send the client's secret by `method`, and once by the other method if the client is refused.

    Metadata often lists both the header and the form where a client may use only one. Return the reply that
    counts, and the method that got it.
    """
    first = await send(method)
    if not (has_secret and _refuses_client(first)):
        return first, method
    other = IN_HEADER if method == IN_FORM else IN_FORM
    second = await send(other)
    if _refuses_client(second) or second.error == "invalid_request":
        return first, method
    return second, other


def _refuses_client(reply: Reply) -> bool:
    if reply.is_outage or reply.error == "invalid_grant":
        return False
    lacks_field = reply.error == "invalid_request" and "client" in reply.description.lower()
    return reply.error == "invalid_client" or reply.status == 401 or lacks_field
