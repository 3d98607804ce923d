"""Requests to a token endpoint, with the client's authentication and DPoP."""

import asyncio
import base64
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from di_mcp.auth.bearer import HEADER_SAFE, read_credential
from di_mcp.auth.oauth import jose
from di_mcp.auth.oauth.record import Authority, TokenRecord
from di_mcp.auth.oauth.refusals import grant_refusal
from di_mcp.auth.oauth.urls import bare_url, is_same_origin
from di_mcp.auth.oauth.web import Form, OAuthWeb, Reply
from di_mcp.config import OAuthSettings
from di_mcp.redaction import excerpt

_CLIENT_ASSERTION = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"
IN_HEADER, IN_FORM = "client_secret_basic", "client_secret_post"
# The form fields and the headers that say who the client is.
_Proof = tuple[Form, dict[str, str]]


class TokenEndpoint:
    """Redeems grants and revokes tokens at an authorization server, as one client."""

    def __init__(self, web: OAuthWeb, oauth: OAuthSettings) -> None:
        self._web = web
        self._oauth = oauth
        self._nonces: dict[str, str] = {}

    def client_id(self, record: TokenRecord) -> str | None:
        if record.registration is not None:
            return record.registration.client_id
        return self._oauth.client_id or self._oauth.client_metadata_url

    def check_recipient(self, authority: Authority, address: str) -> None:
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

    async def redeem(self, record: TokenRecord, grant: Form) -> TokenRecord:
        """Send `grant`, and return `record` with the tokens that came back."""
        # Workers take the later of two records, and the clock of the one that wrote this may be ahead.
        asked_at, obtained_at = time.time(), max(time.time(), record.obtained_at + 0.001)
        address = record.authority.token_endpoint
        reply, method = await send_with_fallback(
            partial(self._request_tokens, record, grant),
            _secret_method(record),
            has_secret=bool(self._secret(record)),
        )
        token = self.access_token_from(reply, address, grant["grant_type"])
        kind = str(reply.document.get("token_type")).lower()
        refresh_token = reply.document.get("refresh_token")
        if not (isinstance(refresh_token, str) and refresh_token.isprintable()):
            refresh_token = None
        lifetime = _seconds(reply.document.get("expires_in"))
        tokens = {
            "access_token": token,
            "token_type": "DPoP" if kind == "dpop" and record.dpop_key else "Bearer",
            "refresh_token": refresh_token or record.refresh_token,
            "obtained_at": obtained_at,
            "expires_at": lifetime and asked_at + lifetime,
            "auth_method": record.auth_method if method == _secret_method(record) else method,
        }
        return record.model_copy(update=tokens)

    async def revoke(self, record: TokenRecord, address: str) -> None:
        """Revoke the refresh token and the access token, since a server need not end one with the other."""
        refusals, has_secret = [], bool(self._secret(record))
        for kind, token in (("refresh_token", record.refresh_token), ("access_token", record.access_token)):
            if token:
                send = partial(
                    self._post_as_client, record, address, {"token": token, "token_type_hint": kind}
                )
                reply, _ = await send_with_fallback(send, _secret_method(record), has_secret=has_secret)
                if not (reply.is_success or reply.error == "unsupported_token_type"):
                    refusals.append(reply.summary)
        if refusals:
            raise self._web.error(f"{bare_url(address)} answered {refusals[0]}")

    def access_token_from(self, reply: Reply, address: str, grant_type: str) -> str:
        if not reply.is_success or "error" in reply.document:
            reason = f"{bare_url(address)} refused the {grant_type.rpartition(':')[2]} grant: {reply.summary}"
            raise grant_refusal(self._web.client, reason, reply)
        token = reply.document.get("access_token")
        if not (isinstance(token, str) and HEADER_SAFE.fullmatch(token)):
            raise self._web.outage(f"the reply of {bare_url(address)} holds no usable access token.")
        return token

    async def _post_as_client(self, record: TokenRecord, address: str, fields: Form, method: str) -> Reply:
        form, headers = await self._client_proof(record, address, method)
        return await self._web.post(address, headers, data=fields | form)

    async def _request_tokens(self, record: TokenRecord, grant: Form, method: str) -> Reply:
        reply = await self._request_tokens_once(record, grant, method)
        return (
            await self._request_tokens_once(record, grant, method)
            if reply.error == "use_dpop_nonce"
            else reply
        )

    async def _request_tokens_once(self, record: TokenRecord, grant: Form, method: str) -> Reply:
        address = record.authority.token_endpoint
        form, headers = await self._client_proof(record, address, method)
        if record.dpop_key:
            headers["dpop"] = jose.DPoPKey(record.dpop_key).proof("POST", address, self._nonces.get(address))
        extra = extra_parameters(self._oauth.token_parameters, self._oauth, record.authority)
        reply = await self._web.post(address, headers, data=extra | grant | form)
        if nonce := reply.headers.get("dpop-nonce"):
            self._nonces = {address: nonce}
        return reply

    async def _client_proof(self, record: TokenRecord, address: str, method: str) -> _Proof:
        self.check_recipient(record.authority, address)
        client_id = self.client_id(record)
        if client_id is not None and record.registration is None and self._oauth.proves_by_jwt:
            signed = await self._client_assertion(client_id, record.authority.issuer)
            fields = {"client_assertion_type": _CLIENT_ASSERTION, "client_assertion": signed}
            return {"client_id": client_id, **fields}, {}
        return secret_proof(client_id, self._secret(record), method)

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
            self._web.hide(
                pem := await read_credential(path, key="auth.oauth.private_key_file", client=client)
            )
        return await asyncio.to_thread(jose.client_assertion, client, oauth, pem, client_id, audience)


def extra_parameters(configured: Mapping[str, SecretStr], oauth: OAuthSettings, authority: Authority) -> Form:
    """Return the configured parameters of a login or a token request, and `resource` (RFC 8707)."""
    # Entra ID takes the API from the scopes, and refuses a `resource`.
    is_left_out = oauth.resource is False or (oauth.resource is None and oauth.grant == "on_behalf_of")
    resource = {} if is_left_out else {"resource": oauth.resource or authority.resource}
    return {name: value.get_secret_value() for name, value in configured.items()} | resource


def _secret_method(record: TokenRecord) -> str:
    registered = record.registration.token_endpoint_auth_method if record.registration else None
    return record.auth_method or registered or _usual_method(record.authority)


def _seconds(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < math.inf:
            return float(value)
    return None


def _usual_method(authority: Authority) -> str:
    methods = authority.token_endpoint_auth_methods_supported
    return IN_FORM if IN_FORM in methods and IN_HEADER not in methods else IN_HEADER


def secret_proof(client_id: str | None, secret: str | None, method: str) -> _Proof:
    if client_id is None:
        return {}, {}
    if not secret or method == "none":
        return {"client_id": client_id}, {}
    if method == IN_FORM:
        return {"client_id": client_id, "client_secret": secret}, {}
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"  # RFC 6749 encodes both first.
    return {}, {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


async def send_with_fallback(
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
