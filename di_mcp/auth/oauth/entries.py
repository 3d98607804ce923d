"""Which store a login is kept in, and under which keys."""

import hashlib
import json
from collections.abc import Mapping

from pydantic import SecretStr

from di_mcp.auth.access import TokenOwner, TokenStorage
from di_mcp.auth.oauth.cipher import Cipher
from di_mcp.auth.oauth.record import (
    LoginDeadlines,
    PendingLogins,
    SharedRegistration,
    StoredChallenge,
    TokenRecord,
)
from di_mcp.auth.oauth.store_entry import StoreAccess, StoreEntry
from di_mcp.auth.stores import FileTokenStore, MemoryTokenStore, TokenStore
from di_mcp.config import OAuthSettings
from di_mcp.config.models.masking import is_secret_name
from di_mcp.errors import ConfigError
from di_mcp.extras import import_object

# A stranger's authorization server decides how long its tokens and metadata are.
_LARGEST_FOR_TENANTS = 2**17


class Entries:
    """The entries of one owner's login to one client. Each call gives an object for one task."""

    def __init__(
        self, client: str, url: str, oauth: OAuthSettings, storage: TokenStorage, owner: TokenOwner
    ) -> None:
        self.owner = owner
        logout = f"Run `di-mcp logout {client}`" if owner.is_everyone else f"Call `logins.logout({client!r})`"
        self._access = StoreAccess(
            client,
            _choose_store(client, oauth, storage.redis_url),
            Cipher(storage.keys),
            largest=None if owner.tenant is None else _LARGEST_FOR_TENANTS,
            repair=f"{logout}, and log in again.",
        )
        self._own_key = _key_for(client, url, oauth, owner)
        self._clients_key = _key_for(client, url, oauth, TokenOwner(owner.tenant))

    def tokens(self) -> StoreEntry[TokenRecord]:
        return StoreEntry(self._access, self._own_key, TokenRecord)

    def challenge(self) -> StoreEntry[StoredChallenge]:
        return StoreEntry(self._access, _digest([self._own_key, "refusal"]), StoredChallenge)

    def pending(self, key: str | None = None) -> StoreEntry[PendingLogins]:
        """With a key from `deadlines`, it is another user's."""
        return StoreEntry(self._access, key or _digest([self._own_key, "pending"]), PendingLogins)

    def deadlines(self) -> StoreEntry[LoginDeadlines]:
        """All the client's users share this, and `registration`."""
        access = self._access._replace(largest=None)  # It holds nothing that a server sent.
        return StoreEntry(access, _digest([self._clients_key, "deadlines"]), LoginDeadlines)

    def registration(self) -> StoreEntry[SharedRegistration]:
        return StoreEntry(self._access, _digest([self._clients_key, "registration"]), SharedRegistration)


def _choose_store(client: str, oauth: OAuthSettings, redis_url: str | None) -> TokenStore:
    if oauth.token_store is not None:
        store = import_object(oauth.token_store, key="auth.oauth.token_store", client=client)
        if isinstance(store, type) or not isinstance(store, TokenStore):
            raise ConfigError(
                "auth.oauth.token_store is not a TokenStore.",
                client=client,
                fix="Name an object, not a class, with the methods load, save, delete and lock.",
            )
        return store
    if oauth.token_store_file is not None:
        return FileTokenStore(oauth.token_store_file)
    if redis_url:
        from di_mcp.auth.redis_store import RedisTokenStore

        return RedisTokenStore(redis_url)
    return FileTokenStore() if oauth.grant == "authorization_code" else MemoryTokenStore()


def _key_for(client: str, url: str, oauth: OAuthSettings, owner: TokenOwner) -> str:
    """Digest all that decides whose token it is, and for what. Stored tokens depend on this recipe."""
    provider = oauth.identity_provider
    parts: list[object] = [
        client,
        url,
        oauth.grant,
        oauth.issuer,
        oauth.client_id or oauth.client_metadata_url,
        sorted(oauth.scopes),
        oauth.dpop,
        oauth.assertion.get_secret_value() if oauth.assertion else str(oauth.assertion_file or ""),
        provider.token_endpoint if provider else None,
    ]
    if not owner.is_everyone:
        parts.append([owner.tenant, owner.user])
    further = {
        "resource": oauth.resource,
        "authorization_endpoint": oauth.authorization_endpoint,
        "token_endpoint": oauth.token_endpoint,
        "login_parameters": _without_secrets(oauth.login_parameters),
        "token_parameters": _without_secrets(oauth.token_parameters),
    }
    if given := {key: value for key, value in further.items() if value not in (None, [])}:
        parts.append(given)
    return _digest(parts)


def _without_secrets(parameters: Mapping[str, SecretStr]) -> list[tuple[str, str]]:
    """A new secret must not cost a login."""
    return sorted(
        (name, value.get_secret_value()) for name, value in parameters.items() if not is_secret_name(name)
    )


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
