"""Validates and bounds a tenant's definition of a server, which is untrusted input."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Unpack

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from di_mcp.config.keys import TenantClientKeys
from di_mcp.config.models.client import ClientSettings, Revision
from di_mcp.config.models.fields import HeaderName, HttpUrl
from di_mcp.config.models.tenants import TenantsSettings
from di_mcp.config.problems import InvalidError, config_error, problems_in
from di_mcp.config.text import Expanded, map_strings
from di_mcp.errors import ConfigError

# The operator's `tenants.defaults` may replace these.
_SMALLER_BOUNDS = {"max_message_size": 4 * 2**20, "max_concurrency": 100}
_MAX_WILDCARDS = 50
_MAX_NAME_LENGTH = 64
# A tenant may not set these, since they control the request or the protocol.
_RESERVED_HEADER = re.compile(r"connection|expect|host|te|transfer-encoding|upgrade|(content|mcp|proxy)-.*")


def _check_not_reserved(name: str) -> str:
    if _RESERVED_HEADER.fullmatch(name.lower()):
        raise InvalidError("is a header that only di-mcp may set.")
    return name


def _check_wildcards(patterns: list[str]) -> list[str]:
    if sum(pattern.count(char) for pattern in patterns for char in "*?[") > _MAX_WILDCARDS:
        raise InvalidError(f"has more than {_MAX_WILDCARDS} wildcards.", fix="Name the tools in full.")
    return patterns


_Short = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00-\x1f]*$")]
_Value = Annotated[str, Field(max_length=8192, pattern=r"^[\t -~]*$")]
_Url = Annotated[HttpUrl, Field(max_length=2048)]
_HeaderName = Annotated[HeaderName, Field(max_length=256), AfterValidator(_check_not_reserved)]
_Globs = Annotated[list[_Short], Field(max_length=1000), AfterValidator(_check_wildcards)]


class _Definition(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


class TenantBasicAuth(_Definition):
    username: _Short
    password: _Short = Field(repr=False)


class TenantOAuth(_Definition):
    client_id: _Short | None = None
    client_secret: _Value | None = Field(default=None, repr=False)
    issuer: _Url | None = None
    scopes: Annotated[list[_Short], Field(max_length=100)] = []


class TenantAuth(_Definition):
    """Exactly one kind. `{"oauth": {}}` asks for OAuth with its defaults."""

    bearer: _Value | None = Field(default=None, repr=False)
    basic: TenantBasicAuth | None = None
    oauth: TenantOAuth | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_shorthand(cls, data: Any) -> Any:
        return {"oauth": {}} if data in ("oauth", {"oauth": True}) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.bearer or None, self.basic, self.oauth].count(None) != 2:
            raise InvalidError("takes exactly one of bearer, basic and oauth.")
        if self.oauth and self.oauth.client_secret and not self.oauth.client_id:
            raise InvalidError("has a client_secret, and needs a client_id.", key="oauth")
        return self


class TenantTools(_Definition):
    include: _Globs | None = None
    exclude: _Globs = []
    read_only: bool = False
    approval: _Globs = []


class TenantClientSettings(_Definition):
    """One of a tenant's servers. It can serve as a request body. Each key means what it does in the config.

    Nothing in it is expanded. Its repr hides the credentials, but `model_dump` has them, for your database.
    """

    model_config = ConfigDict(defer_build=False)  # FastAPI warns about a body's model that is not built yet.

    url: _Url = Field(repr=False)
    transport: Literal["http", "sse"] | None = None
    protocol: Revision | None = None
    enabled: bool = True
    headers: dict[_HeaderName, _Value] = Field(default={}, max_length=32, repr=False)
    auth: TenantAuth | None = None
    tools: TenantTools = TenantTools()

    if TYPE_CHECKING:  # The signature that type checkers derive would refuse a dict for a section.

        def __init__(self, **keys: Unpack[TenantClientKeys]) -> None: ...


def read_definition(name: object, given: object) -> TenantClientSettings:
    """Return what `tenant_clients` gave for one client, or raise a ConfigError that quotes none of it."""
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise ConfigError(
            f"its name is blank, longer than {_MAX_NAME_LENGTH} characters, or not plain text.",
            client=repr(name)[:_MAX_NAME_LENGTH],
            fix="Give it another.",
        )
    try:
        return TenantClientSettings.model_validate(given)
    except ValidationError as error:
        problem = config_error(list(problems_in(error, TenantClientSettings)))
    raise ConfigError(problem.reason, client=name, fix=problem.fix or "Correct the tenant's definition.")


def tenant_client_settings(name: str, own: TenantClientSettings, tenants: TenantsSettings) -> ClientSettings:
    """Join a tenant's keys with the operator's. The operator's rules on tools are applied on top, later."""
    defaults = tenants.defaults
    # All their text is marked as final, so that no `${...}` in it is expanded.
    theirs = map_strings(own.model_dump(exclude_none=True), Expanded.of)
    reserved = {header.lower() for header in defaults.headers}
    headers = {key: value for key, value in theirs.pop("headers").items() if key.lower() not in reserved}
    keys = _SMALLER_BOUNDS | defaults.__given_keys__()
    keys["headers"] = headers | defaults.headers
    # A tenant only adds to these.
    approval = [*map(Expanded.of, defaults.tools.approval), *theirs["tools"]["approval"]]
    keys["tools"] = defaults.tools.__given_keys__() | theirs.pop("tools") | {"approval": approval}
    if own.auth and own.auth.oauth:
        theirs["auth"]["oauth"] |= tenants.oauth.__given_keys__()
    try:
        return ClientSettings(**keys | theirs)
    except ConfigError as error:
        raise ConfigError(error.reason, client=name, fix=error.fix) from None
