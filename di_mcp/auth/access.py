"""What a client's credentials depend on, beside its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    """Whose login it is. Both are None for a client of the operator's that all callers share."""

    tenant: str | None = None
    user: str | None = None

    @property
    def is_everyone(self) -> bool:
        return self.tenant is None and self.user is None


def guard_for(settings: ClientSettings, tenants_allow: Sequence[str] | None) -> AddressGuard:
    """Return the guard of a tenant's client, or with None of an operator's, whose settings are trusted."""
    if tenants_allow is not None:
        return AddressGuard(tenants_allow)
    return AddressGuard(oauth_hosts(settings), trusted_server=urlsplit(settings.url or "").hostname)


def oauth_hosts(settings: ClientSettings) -> set[str]:
    oauth = oauth_of(settings)
    if oauth is None:
        return set()
    provider = oauth.identity_provider
    urls = (
        oauth.issuer,
        oauth.authorization_endpoint,
        oauth.token_endpoint,
        provider.token_endpoint if provider else None,
    )
    return {urlsplit(url).hostname or "" for url in urls if url}
