"""How a client proves who it is."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from di_mcp.config.base import Settings
from di_mcp.config.fields import HeaderValue, Importable, Secret, Text, Texts
from di_mcp.config.problems import InvalidError


class BasicAuthSettings(Settings):
    """HTTP Basic credentials."""

    username: Text = Field(description="The user's name.")
    password: Secret = Field(description="The user's password.")

    def _secret_values(self, own: dict[str, Any]) -> Iterator[str]:
        yield from super()._secret_values(own)
        pair = f"{self.username}:{self.password.get_secret_value()}"
        yield base64.b64encode(pair.encode(errors="replace")).decode()


class OAuthSettings(Settings):
    """OAuth 2.1. `true` stands for all the defaults."""

    grant: Literal["authorization_code", "client_credentials", "jwt_bearer", "token_exchange"] = Field(
        default="authorization_code", description="How tokens are obtained."
    )
    client_id: Text | None = Field(default=None, description="The id of a client registered beforehand.")
    client_secret: Secret | None = Field(default=None, description="That client's secret.")
    scopes: Texts = Field(default=(), description="The scopes to ask for.")
    redirect_uri: Text | None = Field(default=None, description="Where the browser returns after a login.")

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        return {} if _is_word(data, "true", "yes", "on") else data


class AuthSettings(Settings):
    """Exactly one way to authenticate. The word `oauth` stands for `{oauth: true}`."""

    bearer: HeaderValue | None = Field(default=None, description="A token, sent as `Authorization: Bearer`.")
    basic: BasicAuthSettings | None = Field(default=None, description="A user's name and password.")
    token_file: Path | None = Field(default=None, description="A file that holds a bearer token.")
    provider: Importable = Field(
        default=None, description="A callable that returns a token, or an httpx.Auth."
    )
    oauth: OAuthSettings | None = Field(default=None, description="OAuth 2.1; `true` takes the defaults.")

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if _is_word(data, "oauth"):
            return {"oauth": True}
        if isinstance(data, dict) and _is_word(data.get("oauth"), "false", "no", "off"):
            return {**data, "oauth": None}
        return data

    def _finish(self) -> None:
        ways = type(self).model_fields
        chosen = [way for way in ways if getattr(self, way) is not None]
        if len(chosen) != 1:
            found = " and ".join(chosen) or "none"
            raise InvalidError(f"takes exactly one of {', '.join(ways)}, and has {found}.")
        if self.bearer is not None and not self.bearer.get_secret_value().strip():
            raise InvalidError("is blank.", key="bearer", fix="Give it a token, or remove auth.")


def _is_word(value: Any, *words: str) -> bool:
    return isinstance(value, str | bool) and str(value).lower() in words
