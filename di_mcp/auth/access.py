"""Whose credentials a connection uses, where its tokens are kept, and which addresses it may reach."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from di_mcp.addresses import AddressGuard
from di_mcp.config import ClientSettings, oauth_of


@dataclass(frozen=True)
class TokenStorage:
    """The top-level settings that say where tokens are kept, and how."""

    redis_url: str | None = field(default=None, repr=False)
    keys: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class TokenOwner:
    """The user or tenant that an OAuth login belongs to.

    Attributes:
        tenant: The owner of the client, or None for the operator.
        user: The user's part of the store key, or None if all the client's users share the login.
        tenant_key: The context key of the tenant.
        values: The context values that select the login. The tenant's value is "" if there is no tenant.
        wider: The `user` of a login that more callers would share, and the setting that would select it.
    """

    tenant: str | None
    user: str | None
    tenant_key: str
    values: Mapping[str, str] = field(repr=False)
    wider: tuple[str, str] | None = None

    @property
    def is_everyone(self) -> bool:
        """Whether all callers share the login, since it has neither a tenant nor a user."""
        return self.tenant is None and self.user is None


class AuthCaller(Protocol):
    """What credentials need to know of the caller of a connection."""

    @property
    def values(self) -> Mapping[str, object]: ...

    @property
    def login(self) -> TokenOwner: ...

    @property
    def on_login_ended(self) -> Callable[[], None]: ...

    def call_values(self) -> Mapping[str, str]: ...


class SignedRequest(NamedTuple):
    """A request that OAuth let pass, and whose result may yet ask for a login.

    Attributes:
        renew: Takes the text of a challenge, and returns whether it got new tokens.
    """

    had_token: bool
    renew: Callable[[str], Awaitable[bool]]


# Whoever sets this to an empty list finds the next request in it.
signed_requests: ContextVar[list[SignedRequest] | None] = ContextVar("di_mcp_signed_requests", default=None)


def digests_of(values: Mapping[str, str]) -> dict[str, str]:
    """Return context values in the form in which they are stored or sent to other workers."""
    return {key: hashlib.sha256(text.encode()).hexdigest() for key, text in values.items()}


def guard_for(settings: ClientSettings, tenants_allow: Sequence[str] | None) -> AddressGuard:
    """Return the check of the addresses that a client may reach.

    `tenants_allow` is `tenants.allow` for a tenant's client. It is None for an operator's client, whose
    configured hosts are trusted.
    """
    if tenants_allow is not None:
        return AddressGuard(tenants_allow)
    return AddressGuard(oauth_hosts(settings), trusted_server=urlsplit(settings.url or "").hostname)


def oauth_hosts(settings: ClientSettings) -> set[str]:
    """Return the hosts that the client's `auth.oauth` settings name."""
    oauth = oauth_of(settings)
    if oauth is None:
        return set()
    urls = [oauth.issuer, oauth.authorization_endpoint, oauth.token_endpoint]
    urls += [oauth.identity_provider.token_endpoint] if oauth.identity_provider else []
    return {urlsplit(url).hostname or "" for url in urls if url}
