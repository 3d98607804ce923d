"""Which store a login is kept in, and under which keys."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import httpx
from pydantic import SecretStr

from di_mcp.auth.access import TokenOwner, TokenStorage, digests_of
from di_mcp.auth.oauth.cipher import Cipher
from di_mcp.auth.oauth.login_index import SHARED, LoginIndex
from di_mcp.auth.oauth.record import (
    LoginCard,
    LoginDeadlines,
    PendingLogins,
    SharedRegistration,
    StoredChallenge,
    TokenRecord,
)
from di_mcp.auth.oauth.store_entry import StoreAccess, StoreEntry, store_key
from di_mcp.auth.oauth.urls import origin_of
from di_mcp.auth.stores import FileTokenStore, MemoryTokenStore, TokenStore
from di_mcp.config import ClientSettings, OAuthSettings, oauth_of
from di_mcp.config.models.masking import is_secret_name
from di_mcp.errors import ConfigError, UnreadableEntryError
from di_mcp.extras import import_object


class DeletedLogin(NamedTuple):
    """What a deletion found. `record` is None if there were no tokens, or if they could not be read."""

    had_tokens: bool
    record: TokenRecord | None


class KeyEntries:
    """The store entries that are derived from one key: tokens, unfinished logins, and what they need.

    Each call returns a new `StoreEntry`, since only one task at a time may use one.
    """

    def __init__(self, access: StoreAccess, key: str) -> None:
        self._access = access
        self._key = key

    def tokens(self) -> StoreEntry[TokenRecord]:
        return StoreEntry(self._access, self._key, TokenRecord)

    def challenge(self) -> StoreEntry[StoredChallenge]:
        return StoreEntry(self._access, store_key(self._key, "refusal"), StoredChallenge)

    def pending(self) -> StoreEntry[PendingLogins]:
        return StoreEntry(self._access, store_key(self._key, "pending"), PendingLogins)

    def registration(self) -> StoreEntry[SharedRegistration]:
        """The registration that a client's users share. Like `deadlines`, it is under the client's key."""
        return StoreEntry(self._access, store_key(self._key, "registration"), SharedRegistration)

    def deadlines(self) -> StoreEntry[LoginDeadlines]:
        access = self._access._replace(tenant=None)  # It holds nothing that a server sent.
        return StoreEntry(access, store_key(self._key, "deadlines"), LoginDeadlines)

    async def delete_login(self) -> DeletedLogin:
        """Delete the unfinished logins and then the tokens, so that no callback brings them back."""
        await _delete(self.pending())
        tokens, record = self.tokens(), None
        async with tokens.locked():  # It waits for a refresh, and so gets the tokens that count.
            if had_tokens := await tokens.exists():
                with suppress(UnreadableEntryError):
                    record = await tokens.load()
                await tokens.delete()
        return DeletedLogin(had_tokens, record)

    async def delete_shared(self) -> None:
        await _delete(self.registration())
        await _delete(self.deadlines())

    async def delete_if_unused(self) -> None:
        """Delete what is left once there are no tokens and no unfinished logins."""
        if not (await self.tokens().exists() or await self.pending().exists()):
            await _delete(self.challenge())
            if not (await self.registration().exists() or await self.deadlines().exists()):
                await LoginIndex(self._access).remove(self._key)


class LoginEntries:
    """The store and the keys of one user's or tenant's login to one client.

    Attributes:
        own: The entries of this user or tenant.
        shared: The entries that all the client's users share.
        key_without_issuer: What `own_key` was before the settings named the `issuer`.
    """

    def __init__(
        self, client: str, settings: ClientSettings, storage: TokenStorage, owner: TokenOwner
    ) -> None:
        oauth = oauth_of(settings)
        assert oauth is not None
        logout = f"Run `di-mcp logout {client}`" if owner.is_everyone else f"Call `logins.logout({client!r})`"
        self.access = access_to_store(client, oauth, storage)._replace(
            tenant=owner.tenant,
            repair=f"{logout}, and log in again.",
        )
        self.owner = owner
        self.issuer = oauth.issuer
        self._client = client
        self._url = settings.url or ""
        self._oauth = oauth
        self.own_key = self._key_for(owner.user, oauth.issuer)
        self.key_without_issuer = self._key_for(owner.user, None)
        self._shared_key = self._key_for(None, oauth.issuer)
        self.own = KeyEntries(self.access, self.own_key)
        self.shared = KeyEntries(self.access, self._shared_key)

    def tokens(self, key: str | None = None) -> StoreEntry[TokenRecord]:
        return KeyEntries(self.access, key or self.own_key).tokens()

    def wider_tokens(self) -> list[StoreEntry[TokenRecord]]:
        """Return where this user's tokens would be if more callers shared the login."""
        wider = self.owner.wider
        return [self.tokens(self._key_for(wider[0], each)) for each in {self.issuer, None}] if wider else []

    async def add_to_index(self, key: str) -> None:
        """List a user's or a tenant's login in the index, so that `logins.forget` finds it."""
        owner, index = self.owner, LoginIndex(self.access)
        if owner.is_everyone:
            return
        digests = digests_of(owner.values)
        card = LoginCard(
            client=self._client,
            origin=origin_of(httpx.URL(self._url)),
            tenant=owner.tenant,
            tenant_digest=digests.pop(owner.tenant_key, SHARED),
            digests=digests,
            issuer=self.issuer,
            client_id=self._oauth.client_id or self._oauth.client_metadata_url,
        )
        if await index.has(key, card):
            return
        if owner.tenant is not None and owner.user is not None:
            await index.add(self._shared_key, card.model_copy(update={"digests": {}}))
        await index.add(key, card)

    def _key_for(self, user: str | None, issuer: str | None) -> str:
        """Digest all that decides whose token it is, and for what. Stored tokens depend on this recipe."""
        oauth, tenant = self._oauth, self.owner.tenant
        provider = oauth.identity_provider
        parts: list[object] = [
            self._client,
            self._url,
            oauth.grant,
            issuer,
            oauth.client_id or oauth.client_metadata_url,
            sorted(oauth.scopes),
            oauth.dpop,
            oauth.assertion.get_secret_value() if oauth.assertion else str(oauth.assertion_file or ""),
            provider.token_endpoint if provider else None,
        ]
        if (tenant, user) != (None, None):
            parts.append([tenant, user])
        further = {
            "resource": oauth.resource,
            "authorization_endpoint": oauth.authorization_endpoint,
            "token_endpoint": oauth.token_endpoint,
            "login_parameters": _without_secrets(oauth.login_parameters),
            "token_parameters": _without_secrets(oauth.token_parameters),
        }
        if given := {key: value for key, value in further.items() if value not in (None, [])}:
            parts.append(given)
        return store_key(*parts)


def access_to_store(client: str | None, oauth: OAuthSettings, storage: TokenStorage) -> StoreAccess:
    store = _choose_store(client, oauth, storage.redis_url)
    return StoreAccess(client, store, Cipher(storage.keys), tenant=None, repair="Delete it from the store.")


async def _delete(entry: StoreEntry[Any]) -> None:
    if await entry.exists():  # A store's lock may be slow, and most of these entries are not there.
        async with entry.locked():
            await entry.delete()


def _choose_store(client: str | None, oauth: OAuthSettings, redis_url: str | None) -> TokenStore:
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


def _without_secrets(parameters: Mapping[str, SecretStr]) -> list[tuple[str, str]]:
    """Return the parameters that are part of a store key. Rotating a secret must not lose the login."""
    return sorted(
        (name, value.get_secret_value()) for name, value in parameters.items() if not is_secret_name(name)
    )
