"""The JWTs that we sign: client assertions (RFC 7523) and DPoP proofs (RFC 9449)."""

import base64
import hashlib
import secrets
import time
from contextlib import suppress
from typing import Any

from di_mcp.auth.oauth.web import bare_url
from di_mcp.config import OAuthSettings
from di_mcp.errors import ConfigError
from di_mcp.extras import needs_extra

with needs_extra("oauth", "OAuth"):
    from joserfc import jwt
    from joserfc.errors import JoseError
    from joserfc.jwk import ECKey, OKPKey, RSAKey

_ASSERTION_LIFETIME = 300
_BY_CURVE = {"P-256": "ES256", "P-384": "ES384", "P-521": "ES512", "secp256k1": "ES256K"}


class DPoPKey:
    """The key that signs DPoP proofs: a stored private JWK, or a new one."""

    def __init__(self, jwk: dict[str, Any] | None = None) -> None:
        self._key = ECKey.import_key(jwk) if jwk else ECKey.generate_key("P-256")
        self._header = {"typ": "dpop+jwt", "alg": "ES256", "jwk": self._key.as_dict(private=False)}

    @property
    def private_jwk(self) -> dict[str, Any]:
        return dict(self._key.as_dict(private=True))

    @property
    def thumbprint(self) -> str:
        return self._key.thumbprint()

    def proof(self, method: str, url: str, nonce: str | None, access_token: str | None = None) -> str:
        claims = {
            "jti": secrets.token_urlsafe(16),
            "htm": method,
            "htu": bare_url(url),
            "iat": int(time.time()),
        }
        if nonce:
            claims["nonce"] = nonce
        if access_token:
            claims["ath"] = digest(access_token)
        return jwt.encode(self._header, claims, self._key)


def check_dpop_key(jwk: dict[str, Any]) -> dict[str, Any]:
    """Return a stored JWK, or raise `ValueError` if it cannot sign."""
    with suppress(JoseError, ValueError, TypeError, KeyError):
        if ECKey.import_key(jwk).is_private:
            return jwk
    raise ValueError("not a private EC key")


def client_assertion(client: str, oauth: OAuthSettings, pem: str, client_id: str, audience: str) -> str:
    """Sign the JWT that stands in for a secret. Loading an RSA key is slow, so keep this off the loop."""
    key = _import_key(client, pem)
    algorithm = oauth.signing_algorithm or _usual_algorithm(key)
    header = {"alg": algorithm} | ({"kid": oauth.key_id} if oauth.key_id else {})
    now = int(time.time())
    claims = {
        "iss": client_id,
        "sub": client_id,
        "aud": audience,
        "iat": now,
        "exp": now + _ASSERTION_LIFETIME,
        "jti": secrets.token_urlsafe(16),
    }
    try:
        return jwt.encode(header, claims, key, algorithms=[algorithm])
    except (JoseError, ValueError):
        raise ConfigError(
            f"the OAuth private key cannot sign with {algorithm}.",
            client=client,
            fix="Correct `auth.oauth.signing_algorithm`, or remove it.",
        ) from None


def digest(text: str) -> str:
    """SHA-256 in unpadded base64url, as PKCE and DPoP write it."""
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


def _import_key(client: str, pem: str) -> ECKey | RSAKey | OKPKey:
    for kind in (ECKey, RSAKey, OKPKey):
        try:
            key = kind.import_key(pem)
        except (JoseError, ValueError, TypeError):
            continue
        if key.is_private:
            return key
    raise ConfigError(
        "the OAuth private key cannot be loaded.",
        client=client,
        fix="Give an RSA, EC or Ed25519 private key as PEM, with no password.",
    )


def _usual_algorithm(key: ECKey | RSAKey | OKPKey) -> str:
    return "RS256" if isinstance(key, RSAKey) else _BY_CURVE.get(key.curve_name, key.curve_name)
