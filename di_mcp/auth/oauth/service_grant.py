"""The grants that need no person: client credentials, a JWT (RFC 7523), and token exchange."""

from di_mcp.auth.flow import read_credential
from di_mcp.auth.oauth import client_secret, parameters
from di_mcp.auth.oauth.parameters import Form
from di_mcp.auth.oauth.record import Authority, TokenRecord
from di_mcp.auth.oauth.token_endpoint import TokenEndpoint
from di_mcp.auth.oauth.web import OAuthWeb, Reply
from di_mcp.config import OAuthSettings

_JWT_BEARER = "urn:ietf:params:oauth:grant-type:jwt-bearer"


class ServiceGrant:
    def __init__(self, web: OAuthWeb, oauth: OAuthSettings, endpoint: TokenEndpoint) -> None:
        self._web = web
        self._oauth = oauth
        self._endpoint = endpoint

    async def form_for(self, record: TokenRecord) -> Form:
        """Return the fields that the token endpoint redeems."""
        scope = {"scope": " ".join(record.scopes)} if record.scopes else {}
        if self._oauth.grant == "client_credentials":
            return {"grant_type": "client_credentials", **scope}
        if self._oauth.grant == "jwt_bearer":
            return {"grant_type": _JWT_BEARER, "assertion": await self._assertion(), **scope}
        return {"grant_type": _JWT_BEARER, "assertion": await self._exchange(record.authority, scope)}

    async def _exchange(self, authority: Authority, scope: Form) -> str:
        """Trade the user's ID token for a grant that the authorization server takes (ID-JAG, RFC 8693)."""
        provider = self._oauth.identity_provider
        assert provider is not None
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token": await self._assertion(),
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "audience": authority.issuer,
            **parameters.for_resource(self._oauth, authority),
            **scope,
        }
        secret = provider.client_secret.get_secret_value() if provider.client_secret else None

        async def send(method: str) -> Reply:
            fields, headers = client_secret.proof(provider.client_id or None, secret, method)
            return await self._endpoint.post(provider.token_endpoint, form | fields, headers)

        reply, _ = await client_secret.send_with_fallback(
            send, client_secret.IN_HEADER, has_secret=bool(secret)
        )
        return self._endpoint.token_in(reply, provider.token_endpoint, form["grant_type"])

    async def _assertion(self) -> str:
        if path := self._oauth.assertion_file:
            return await read_credential(path, key="auth.oauth.assertion_file", client=self._web.client)
        return self._oauth.assertion.get_secret_value().strip() if self._oauth.assertion else ""
