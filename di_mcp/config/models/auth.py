"""The settings of a client's credentials: bearer tokens, HTTP Basic and OAuth."""

import base64
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, WithJsonSchema

from di_mcp.config.models.fields import (
    ON_OR_OFF,
    ContextKey,
    ContextKeys,
    Header,
    HttpUrl,
    Importable,
    Name,
    Secret,
    Text,
    Texts,
    Variable,
)
from di_mcp.config.models.masking import is_secret_name, mask_url, url_secrets
from di_mcp.config.models.settings_base import Settings, setting
from di_mcp.config.problems import InvalidError
from di_mcp.config.text import is_off, is_on

_Grant = Literal["authorization_code", "client_credentials", "jwt_bearer", "token_exchange", "on_behalf_of"]

_CLIENT_IDS = ("client_id", "client_metadata_url")
_JWT_PROOFS = ("private_key", "private_key_file", "client_assertion_file")
_CLIENT_PROOFS = ("client_secret", *_JWT_PROOFS)
_ASSERTIONS = ("assertion", "assertion_file")
_EXCLUSIVE_KEYS = (_CLIENT_PROOFS, _ASSERTIONS, ("token_store", "token_store_file"))
# For each grant, the groups of keys of which it needs one.
_NEEDS: dict[_Grant, list[tuple[str, ...]]] = {
    "authorization_code": [],
    "client_credentials": [_CLIENT_IDS],
    "jwt_bearer": [_ASSERTIONS],
    "token_exchange": [_CLIENT_IDS, _ASSERTIONS],
    "on_behalf_of": [_CLIENT_IDS, _ASSERTIONS, ("scopes",)],
}
_ONLY_FOR = {
    **dict.fromkeys(_ASSERTIONS, ("jwt_bearer", "token_exchange", "on_behalf_of")),
    "identity_provider": ("token_exchange",),
    "authorization_endpoint": ("authorization_code",),
    "login_parameters": ("authorization_code",),
}
SETTABLE_ENDPOINTS = ("authorization_endpoint", "token_endpoint")
_ADDRESS = re.compile(r"\w+://[\w.:/-]+|([\w-]+\.)+[a-z]+")
# The parameters that the protocol depends on, each with the key that sets it, if there is one.
_OUR_PARAMETERS = {
    **{key: key for key in ("assertion", "client_id", "client_secret", "redirect_uri", "resource")},
    **dict.fromkeys(["client_assertion", "client_assertion_type"], "private_key"),
    **dict.fromkeys(["code", "code_challenge", "code_challenge_method", "code_verifier", "refresh_token"]),
    **dict.fromkeys(["request", "request_uri", "response_mode", "response_type", "state"]),
    "dpop_jkt": "dpop",
    "grant_type": "grant",
    "scope": "scopes",
}


def _as_resource(value: Any) -> str | Literal[False] | None:
    if is_off(value):
        return False
    if value is None or is_on(value):
        return None
    if not (isinstance(value, str) and re.fullmatch(r"\S+", value) and value.isprintable()):
        raise InvalidError("must be the resource's identifier, such as api://billing, or false.")
    return value


_Resource = Annotated[
    str | Literal[False] | None,
    PlainValidator(_as_resource),
    WithJsonSchema({"type": ["string", "boolean"]}),
]


class BasicAuthSettings(Settings):
    """HTTP Basic credentials."""

    username: Text = Field(description="The user's name.")
    password: Secret = Field(description="The user's password.")

    def _secret_values(self, own: dict[str, Any]) -> Iterator[str]:
        yield from super()._secret_values(own)
        pair = f"{self.username}:{self.password.get_secret_value()}"
        yield base64.b64encode(pair.encode(errors="replace")).decode()


class IdentityProviderSettings(Settings):
    """The company's identity provider, at which `token_exchange` trades an ID token."""

    token_endpoint: HttpUrl = Field(description="The identity provider's token endpoint.")
    client_id: Text | None = setting("This application's id there.")
    client_secret: Secret | None = setting("This application's secret there.")


class OAuthSettings(Settings):
    """OAuth 2.1. `true` stands for all the defaults."""

    grant: _Grant = setting("How tokens are obtained.", default="authorization_code")
    issuer: HttpUrl | None = setting("The only authorization server to deal with.")
    authorization_endpoint: HttpUrl | None = setting("Where a login begins, for a server with no metadata.")
    token_endpoint: HttpUrl | None = setting("Where tokens are obtained, for a server with no metadata.")
    client_id: Text | None = setting("The id of a client registered beforehand.")
    client_secret: Secret | None = setting("That client's secret.")
    private_key: Secret | None = setting("A PEM key, in place of a secret.")
    private_key_file: Path | None = setting("A file that holds that key.")
    key_id: Text | None = setting("The `kid` under which the key is registered.")
    signing_algorithm: Text | None = setting("Unset means the key's usual one.")
    client_assertion_file: Path | None = setting("A file with a platform's JWT, in place of a secret.")
    assertion: Variable | None = setting("The token to trade. `${context:key}` is filled with each user's.")
    assertion_file: Path | None = setting("A file that holds that token.")
    identity_provider: IdentityProviderSettings | None = setting(
        "Where `token_exchange` first trades an ID token."
    )
    client_metadata_url: HttpUrl | None = setting(
        "The address of this application's client ID metadata document."
    )
    scopes: Texts = setting("The scopes to ask for. Unset means the server's choice.", default=())
    resource: _Resource = setting("Another value for the `resource` parameter, or `false` for none.")
    login_parameters: dict[Name, Secret] = setting(
        "Further fields for the login's address, such as `access_type`.", default={}
    )
    token_parameters: dict[Name, Secret] = setting(
        "Further fields for token requests, such as `audience`.", default={}
    )
    per: ContextKey | None = setting("The context key of the user, if each has their own tokens.")
    shared_across: ContextKeys = setting(
        "Context keys that do not divide a user's login, such as `conversation_id`.", default=()
    )
    redirect_uri: HttpUrl | None = setting("Where the browser returns after a login.")
    authorize: Importable = setting("A callable in place of the browser: authorization URL to redirect URL.")
    dpop: bool = setting("Bind tokens to a key, and prove it with each request.", default=False)
    token_store: Importable = setting("A TokenStore of your own.")
    token_store_file: Path | None = setting("The file that keeps the tokens.")

    @property
    def has_credentials(self) -> bool:
        """Whether the settings hold a secret, a key or an assertion for the authorization server."""
        in_parameters = any(map(is_secret_name, self.token_parameters))
        return in_parameters or bool(self._given(_CLIENT_PROOFS + _ASSERTIONS))

    @property
    def has_proof(self) -> bool:
        """Whether the client has a secret, a key or a JWT with which to say who it is."""
        return bool(self._given(_CLIENT_PROOFS))

    @property
    def proves_by_jwt(self) -> bool:
        """Whether that is a JWT, the platform's or one that the key signs."""
        return bool(self._given(_JWT_PROOFS))

    @property
    def user_token_keys(self) -> tuple[str, ...]:
        """The context keys in `assertion`. With any, the client acts for its users, who need no login."""
        return self.assertion.context_keys if self.assertion else ()

    def _after_validation(self) -> None:
        for exclusive in _EXCLUSIVE_KEYS:
            if len(given := self._given(exclusive)) > 1:
                raise InvalidError(f"has both {given[0]} and {given[1]}.", fix="Keep one of them.")
        for choices in _NEEDS[self.grant]:
            if not self._given(choices):
                raise InvalidError(f"{self.grant} needs {' or '.join(choices)}.", key="grant")
        for key, grants in _ONLY_FOR.items():
            if self.grant not in grants and self._given([key]):
                raise InvalidError(
                    f"has no effect with the grant {self.grant}.", key=key, fix=f"Set grant: {grants[0]}."
                )
        if (proofs := self._given(_CLIENT_PROOFS)) and not self._given(_CLIENT_IDS):
            raise InvalidError("needs a client_id.", key=proofs[0])
        if self.client_metadata_url and not re.match(r"https://[^/]+/.", self.client_metadata_url):
            raise InvalidError("must be an https URL with a path.", key="client_metadata_url")
        check_shared_across(self.per, self.shared_across)
        self._check_users()
        self._check_endpoints()
        self._check_parameters()

    def _check_users(self) -> None:
        if self.per and self.grant != "authorization_code" and not self.user_token_keys:
            raise InvalidError(
                f"has no effect with the grant {self.grant}, unless assertion is each user's token.",
                key="per",
                fix="Use grant: token_exchange with assertion: ${context:token}, or remove per.",
            )
        if self.user_token_keys and not self.per:
            raise InvalidError(
                "is each user's token, and so needs per.",
                key="assertion",
                fix="Set per to the context key of the user, such as user_id.",
            )
        if self.user_token_keys and not (self.issuer or self.token_endpoint or self.identity_provider):
            raise InvalidError(
                "needs issuer or token_endpoint, or the server could have users' tokens sent to itself.",
                key="assertion",
            )

    def _check_endpoints(self) -> None:
        """Require both endpoints or an issuer, or the server could have a login's code sent to itself."""
        given = self._given(SETTABLE_ENDPOINTS)
        if self.grant == "authorization_code" and self.issuer is None and len(given) == 1:
            (other,) = set(SETTABLE_ENDPOINTS) - set(given)
            raise InvalidError(f"needs {other} or issuer.", key=given[0])

    def _check_parameters(self) -> None:
        for key in ("login_parameters", "token_parameters"):
            for name in getattr(self, key):
                if (plain := name.strip().lower()) in _OUR_PARAMETERS:
                    ours = _OUR_PARAMETERS[plain]
                    fix = f"Set auth.oauth.{ours} instead." if ours else "Remove it."
                    raise InvalidError(
                        f"cannot set {plain}, which the protocol depends on.", key=key, fix=fix
                    )

    def _secret_values(self, own: dict[str, Any]) -> Iterator[str]:
        parameters = [*self.login_parameters.items(), *self.token_parameters.items()]
        # An audience is often the server's own address, which errors have to show.
        plain = (value.get_secret_value() for name, value in parameters if not is_secret_name(name))
        addresses = set(filter(_ADDRESS.fullmatch, plain))
        yield from (each for each in super()._secret_values(own) if each not in addresses)
        for key in self._given(SETTABLE_ENDPOINTS):
            yield from url_secrets(getattr(self, key))

    def _masked(self, field: str) -> Any:
        shown = super()._masked(field)
        return mask_url(shown) if shown and field in SETTABLE_ENDPOINTS else shown

    def _given(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if getattr(self, key) not in (None, {}, ())]


def check_shared_across(per: str | None, shared_across: tuple[str, ...]) -> None:
    if shared_across and per is None:
        raise InvalidError(
            "has no effect without per, since all callers share the one login.",
            key="shared_across",
            fix="Set per to the context key of the user.",
        )
    if per in shared_across:
        raise InvalidError(
            f"holds {per}, so all users would act with one user's account.",
            key="shared_across",
            fix="Remove it. For one login that all share, remove per too.",
        )


class AuthSettings(Settings):
    """Exactly one way to authenticate. The word `oauth` stands for `{oauth: true}`."""

    bearer: Header | None = setting("A token, sent as `Authorization: Bearer`.")
    basic: BasicAuthSettings | None = setting("A user's name and password.")
    token_file: Path | None = setting("A file that holds a bearer token.")
    provider: Importable = setting("A callable that returns a token, or an httpx.Auth.")
    oauth: Annotated[OAuthSettings | None, ON_OR_OFF] = setting("OAuth 2.1; `true` takes the defaults.")

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        return {"oauth": True} if isinstance(data, str) and data.lower() == "oauth" else data

    def _after_validation(self) -> None:
        ways = type(self).model_fields
        chosen = [way for way in ways if getattr(self, way) is not None]
        if len(chosen) != 1:
            found = " and ".join(chosen) or "none"
            raise InvalidError(f"takes exactly one of {', '.join(ways)}, and has {found}.")
        if self.bearer is not None and not self.bearer.get_secret_value().strip():
            raise InvalidError("is blank.", key="bearer", fix="Give it a token, or remove auth.")
