"""What a token store holds. These fields are format 1 of the token file: add, but never change."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from di_mcp.auth.oauth.jose import check_dpop_key

LOGIN_LIFETIME = 600.0
OFFLINE_ACCESS = "offline_access"
_RENEW_AHEAD = 60.0
_LAST_SECONDS = 5.0
# When the MCP server has refused this many new tokens in a row, only a new login can help.
_MAX_REFUSALS = 2

# A server's odd value for something that we can do without must not cost the login.
_Text = Annotated[str | None, BeforeValidator(lambda value: value if isinstance(value, str) else None)]
_Time = Annotated[float | None, BeforeValidator(lambda value: value if type(value) in (int, float) else None)]


def _only_offline_access(scopes: tuple[str, ...]) -> tuple[str, ...]:
    """Drop the scopes that nothing reads. A provider may list hundreds, and each login has a copy."""
    return (OFFLINE_ACCESS,) if OFFLINE_ACCESS in scopes else ()


class _Stored(BaseModel):
    """An immutable record whose `repr` and validation errors show no values, since they may be secrets."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def but(self, **fields: object) -> Self:
        """Return a copy in which these fields differ."""
        return self.model_copy(update=fields)


class Authority(_Stored):
    """An authorization server's metadata (RFC 8414), and the resource that we ask it about."""

    issuer: str
    resource: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: _Text = None
    cloud_instance_name: _Text = None  # Only Entra ID has this.
    scopes_supported: Annotated[tuple[str, ...], AfterValidator(_only_offline_access)] = ()
    token_endpoint_auth_methods_supported: tuple[str, ...] = ()
    code_challenge_methods_supported: tuple[str, ...] = ()
    client_id_metadata_document_supported: bool = False
    authorization_response_iss_parameter_supported: bool = False


class Registration(_Stored):
    """A client that we registered ourselves (RFC 7591). Configured credentials are never stored.

    Attributes:
        scope: What the server lets it ask for, if the server said so.
        asked_scopes: The scopes that we tried to register.
    """

    client_id: str
    client_secret: str | None = None
    token_endpoint_auth_method: str | None = None
    redirect_uri: str
    client_secret_expires_at: _Time = None
    scope: _Text = None
    asked_scopes: tuple[str, ...] = ()

    def is_usable_for(self, redirect_uri: str, scopes: Iterable[str]) -> bool:
        """Tell whether a login can use this registration, or should register again."""
        is_ending = 0 < (self.client_secret_expires_at or 0) < time.time() + LOGIN_LIFETIME
        has_scopes = self.scope is None or self.was_registered_for(scopes)
        return redirect_uri == self.redirect_uri and has_scopes and not is_ending

    def was_registered_for(self, scopes: Iterable[str]) -> bool:
        return set(scopes) <= {*(self.scope or "").split(), *self.asked_scopes}

    def rules_out(self, scope: str) -> bool:
        return self.scope is not None and scope not in self.scope.split()


class Refusals(_Stored):
    """Counts the new tokens of one login that the MCP server has refused since it last accepted one.

    Attributes:
        obtained_at: When the latest of them was obtained.
        of_call: The latest was refused for a tool call, which a server may guard more than other requests.
    """

    count: int
    obtained_at: float
    of_call: bool


class TokenRecord(_Stored):
    """One login's tokens, and what is needed to renew them.

    Times are seconds since the epoch, so that they mean the same to every process.

    Attributes:
        scopes: The scopes that were asked for.
        dpop_key: The private JWK that the tokens are bound to.
        expires_at: Without it, the token is used until it is refused.
        dropped_client_id: A client of ours that the token endpoint no longer knew.
        auth_method: How the token endpoint took the client's secret, after it refused the usual way.
    """

    authority: Authority
    registration: Registration | None = None
    scopes: tuple[str, ...] = ()
    dpop_key: Annotated[dict[str, Any], AfterValidator(check_dpop_key)] | None = None
    access_token: str = Field(default="", pattern=r"^[!-~]*$")
    token_type: str = "Bearer"
    refresh_token: str | None = None
    obtained_at: float = 0.0
    expires_at: float | None = None
    dropped_client_id: str | None = None
    auth_method: str | None = None
    refusals: Refusals | None = None

    @property
    def seconds_left(self) -> float:
        return float("inf") if self.expires_at is None else self.expires_at - time.time()

    @property
    def is_due(self) -> bool:
        """Whether the token is in its last minute, or the last half of a short life."""
        if self.expires_at is None:
            return False
        lifetime = max(0.0, self.expires_at - self.obtained_at)
        return self.seconds_left <= min(_RENEW_AHEAD, lifetime / 2)

    @property
    def is_running_out(self) -> bool:
        """Whether a request should wait for a new token, and not race this one's end."""
        return self.is_due and self.seconds_left < _LAST_SECONDS

    @property
    def is_ended(self) -> bool:
        return self.expires_at == 0

    @property
    def is_given_up(self) -> bool:
        """Whether the MCP server refuses the token, and a refresh would not help. It may yet recover."""
        refusals = self.refusals
        if refusals is None or refusals.obtained_at != self.obtained_at:
            return False
        return refusals.count >= _MAX_REFUSALS or self.refresh_token is None

    @property
    def is_logged_in(self) -> bool:
        return not self.is_given_up and (self.refresh_token is not None or self.seconds_left > 0)

    @property
    def secrets(self) -> list[str]:
        client_secret = self.registration.client_secret if self.registration else None
        values = (self.access_token, self.refresh_token, client_secret, (self.dpop_key or {}).get("d"))
        return [value for value in values if isinstance(value, str)]

    def refused(self, *, of_call: bool) -> Self:
        """Return the record with a note that the MCP server has refused its access token."""
        earlier = self.refusals
        if earlier is not None and earlier.obtained_at == self.obtained_at:
            return self
        count = earlier.count + 1 if earlier else 1
        return self.but(refusals=Refusals(count=count, obtained_at=self.obtained_at, of_call=of_call))

    def ended(self, *, is_client_unknown: bool) -> Self:
        """Return what is left after a refresh was refused for good. The next login starts from it."""
        dropped = self.registration.client_id if self.registration and is_client_unknown else None
        return self.but(refresh_token=None, expires_at=0.0, dropped_client_id=dropped)


class PendingLogin(_Stored):
    """A login that waits for its callback, with all that is needed to redeem the code.

    Attributes:
        plan: The record that the login will fill with tokens.
        tenant: The tenant of the call that began it.
        claims: Digests of the codes that are being redeemed.
    """

    plan: TokenRecord
    state: str
    verifier: str
    redirect_uri: str
    expires_at: float
    tenant: str | None = None
    claims: tuple[str, ...] = ()


class PendingLogins(_Stored):
    """The unfinished logins of one user or tenant, and the store key that their tokens will have."""

    logins: tuple[PendingLogin, ...]
    owner_key: str | None = None


class LoginDeadlines(_Stored):
    """When each `PendingLogins` entry of a client expires, by store key, the earliest first."""

    by_key: dict[str, float]


class SharedRegistration(_Stored):
    """The client under which all users log in.

    Attributes:
        unanswered: When the first few logins began, since one last came back.
    """

    issuer: str
    registration: Registration
    unanswered: tuple[float, ...] = ()


class LoginCard(_Stored):
    """A login's record in the index: whose it is, and how to revoke it once its client is not configured.

    Attributes:
        origin: The MCP server's origin.
        tenant: The owner of the client, or None for the operator.
        tenant_digest: The digest of the login's tenant, whoever owns the client.
        digests: The digests of the login's other context values.
        issuer: The `auth.oauth.issuer` at the time of the login.
        client_id: The configured client id at the time of the login.
    """

    client: str
    origin: str
    tenant: str | None = None
    tenant_digest: str
    digests: dict[str, str]
    issuer: str | None = None
    client_id: str | None = None


class KeyList(_Stored):
    """Store keys of logins, and the names of the pages that hold more of them."""

    keys: tuple[str, ...] = ()
    pages: tuple[str, ...] = ()


class StoredChallenge(_Stored):
    """What a server asked for when it refused a user's calls, kept for that user's next login.

    The ping with which a login begins may not be asked for the same.
    """

    resource_metadata: str | None = None
    scopes: tuple[str, ...] = ()
    missing_scopes: tuple[str, ...] = ()
