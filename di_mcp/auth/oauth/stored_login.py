"""One login in its token store: which store, under which keys, and the tokens that wait to be saved."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx
from pydantic import SecretStr

from di_mcp.auth.access import TokenOwner, TokenStorage, digests_of
from di_mcp.auth.oauth.login_index import SHARED, LoginIndex
from di_mcp.auth.oauth.record import (
    LoginCard,
    LoginDeadlines,
    PendingLogins,
    SharedRegistration,
    StoredChallenge,
    TokenRecord,
)
from di_mcp.auth.oauth.store_entry import Cipher, StoreAccess, StoreEntry, store_key
from di_mcp.auth.oauth.unsaved import Unsaved, UnsavedTokens
from di_mcp.auth.oauth.web import is_same_issuer, origin_of
from di_mcp.auth.stores import FileTokenStore, MemoryTokenStore, TokenStore
from di_mcp.config import ClientSettings, OAuthSettings, oauth_of
from di_mcp.config.models.masking import is_secret_name
from di_mcp.errors import ConfigError, StoreDownError, TokenStoreError, UnreadableEntryError
from di_mcp.extras import import_object

logger = logging.getLogger("di_mcp.auth")


class KeyEntries:
    """The store entries that are derived from one key: tokens, unfinished logins, and what they need.

    Only the key of a whole client has a `registration` and `deadlines`, which all its users share.
    """

    def __init__(self, access: StoreAccess, key: str) -> None:
        self.access = access
        self.key = key
        self.tokens = StoreEntry(access, key, TokenRecord)
        self.challenge = StoreEntry(access, store_key(key, "refusal"), StoredChallenge)
        self.pending = StoreEntry(access, store_key(key, "pending"), PendingLogins)
        self.registration = StoreEntry(access, store_key(key, "registration"), SharedRegistration)
        self.deadlines = StoreEntry(access, store_key(key, "deadlines"), LoginDeadlines)

    async def delete_login(self) -> tuple[bool, TokenRecord | None]:
        """Delete the unfinished logins and then the tokens, so that no callback brings them back.

        Return whether there were tokens, and those if they could be read.
        """
        await _delete(self.pending)
        tokens, record = self.tokens, None
        async with tokens.locked():  # It waits for a refresh, and so gets the tokens that count.
            if had_tokens := await tokens.exists():
                with suppress(UnreadableEntryError):
                    record = await tokens.load()
                await tokens.delete()
        return had_tokens, record

    async def delete_shared(self) -> None:
        await _delete(self.registration)
        await _delete(self.deadlines)

    async def delete_shared_if_damaged(self) -> None:
        try:
            await self.registration.load()
            await self.deadlines.load()
        except UnreadableEntryError:
            await self.delete_shared()

    async def delete_if_unused(self) -> None:
        """Delete what is left once there are no tokens and no unfinished logins."""
        if not (await self.tokens.exists() or await self.pending.exists()):
            await _delete(self.challenge)
            if not (await self.registration.exists() or await self.deadlines.exists()):
                await LoginIndex(self.access).remove(self.key)


class StoredLogin:
    """One owner's login to one client. Its tokens are the stored ones, or newer ones that are not saved yet.

    Only one task at a time may use the tokens. Call `read` outside their lock, and `load` and `save` inside.

    Attributes:
        own: The entries of this user or tenant.
        shared: The entries that all the client's users share.
        tokens: Where `read` found the tokens, and otherwise among `own`.
    """

    def __init__(
        self,
        client: str,
        settings: ClientSettings,
        owner: TokenOwner,
        storage: TokenStorage,
        unsaved: UnsavedTokens,
    ) -> None:
        oauth = oauth_of(settings)
        assert oauth is not None
        self.client = client
        self.oauth = oauth
        self.owner = owner
        self._url = settings.url or ""
        logout = f"Run `di-mcp logout {client}`" if owner.is_everyone else f"Call `logins.logout({client!r})`"
        store, repair = choose_store(client, oauth, storage.redis_url), f"{logout}, and log in again."
        self._access = StoreAccess(client, store, Cipher(storage.keys), owner.tenant, repair)
        self.own = self._entries_of(owner.user, oauth.issuer)
        self.shared = self._entries_of(None, oauth.issuer)
        self.tokens = self.own.tokens
        self._unsaved = unsaved
        self._was_stored = self._is_indexed = False
        self._has_wider_login: bool | None = None

    @property
    def unsaved(self) -> TokenRecord | None:
        waiting = self._unsaved.get(self.own.key)
        return waiting.record if waiting else None

    async def read(self) -> TokenRecord | None:
        """Return the tokens, wherever they are stored, and see to it that `logins.forget` finds them."""
        if self.oauth.issuer is not None:
            former = None if await self.own.tokens.exists() else await self._before_issuer()
            self.tokens = (former or self.own).tokens
        record = await self.load()
        if record is None:
            self._is_indexed = False
        elif not self._is_indexed:
            try:
                # It is stored already, so a full share must not hide it from `logins.forget`.
                await self.add_to_index(self.tokens.key, is_counted=False)
                self._is_indexed = True
            except TokenStoreError as error:
                logger.warning("`logins.forget` may not find this login yet. %s", error)
        return record

    async def load(self) -> TokenRecord | None:
        own_key = self.own.key
        before = self._unsaved.get(own_key)  # It may be saved while the store is being read.
        try:
            stored = await self.tokens.load()
        except StoreDownError:
            if self.owner.is_everyone:
                # The store may come back empty, and the whole service needs this login.
                self._was_stored = False
                if before is not None:
                    self._unsaved.add(own_key, before._replace(was_stored=False))
            raise
        if waiting := self._unsaved.get(own_key) or before:
            is_logged_out = stored is None and waiting.was_stored
            if not (is_logged_out or (stored and stored.obtained_at > waiting.record.obtained_at)):
                self._was_stored = waiting.was_stored
                return waiting.record
            self._unsaved.discard(own_key, waiting.record)
        self._was_stored = stored is not None
        return stored

    def put(self, record: TokenRecord, *, is_new_login: bool = False) -> None:
        """Make these the current tokens. If `save` fails, saving goes on in the background."""
        entry = self.tokens.checked(record)  # What can never be saved would stay in memory for good.
        waiting = self._unsaved.get(self.own.key)
        was_stored = not is_new_login and (waiting.was_stored if waiting else self._was_stored)
        self._unsaved.add(self.own.key, Unsaved(record, entry, was_stored, self.lock_and_save))

    async def save(self) -> TokenRecord | None:
        """Save unsaved tokens, unless the store shows newer ones or a logout. Return the current tokens."""
        # Read first: a lock may have lapsed while the server answered, and a logout come in between.
        record = await self.load()
        if (waiting := self._unsaved.get(self.own.key)) and waiting.record is record:
            await self.tokens.write(waiting.entry)
            self._unsaved.discard(self.own.key, waiting.record)
            self._was_stored = True
        return record

    async def lock_and_save(self) -> None:
        """Take the store's lock and save any unsaved tokens. Any task may call this."""
        if self.unsaved is not None:
            apart = copy.copy(self)  # The task that has the tokens must go by what it has read itself.
            async with apart.tokens.locked():
                await apart.save()

    async def why_unused(self) -> tuple[str, str] | None:
        """If the store has a login that this caller cannot use, return the reason and the fix."""
        if self.tokens.lacks_key:
            reason = "The stored login is encrypted with a key that is not in `token_keys`."
            return reason, "To use that one, add its key."
        if self.owner.wider is None:
            return None
        user, setting = self.owner.wider
        if self._has_wider_login is None:
            wider = [self._entries_of(user, issuer) for issuer in {self.oauth.issuer, None}]
            self._has_wider_login = any([await each.tokens.exists() for each in wider])
        reason = "The store has a login for the same user id, but that may be another caller's."
        return (reason, f"If it is this caller's too, set `{setting}`.") if self._has_wider_login else None

    async def places(self) -> list[KeyEntries]:
        """Return the entries of each key under which this login may be."""
        with suppress(UnreadableEntryError):
            if former := await self._before_issuer():
                return [self.own, former]
        return [self.own]

    async def add_to_index(self, key: str, *, is_counted: bool = True) -> None:
        """List a user's or a tenant's login in the index, so that `logins.forget` finds it.

        Args:
            is_counted: It counts against the tenant's share of the store, and fails if that is full.
        """
        if (owner := self.owner).is_everyone:
            return
        index = LoginIndex(self._access if is_counted else replace(self._access, tenant=None))
        digests = digests_of(owner.values)
        card = LoginCard(
            client=self.client,
            origin=origin_of(httpx.URL(self._url)),
            tenant=owner.tenant,
            tenant_digest=digests.pop(owner.tenant_key, SHARED),
            digests=digests,
            issuer=self.oauth.issuer,
            client_id=self.oauth.client_id or self.oauth.client_metadata_url,
        )
        if await index.has(key, card):
            return
        if owner.tenant is not None and owner.user is not None:
            await index.add(self.shared.key, card.but(digests={}))
        await index.add(key, card)

    async def _before_issuer(self) -> KeyEntries | None:
        """Return the entries of a login that was made with the same issuer, before the settings named it."""
        if (issuer := self.oauth.issuer) is None:
            return None
        former = self._entries_of(self.owner.user, None)
        record = await former.tokens.load()
        return former if record and is_same_issuer(record.authority.issuer, issuer) else None

    def _entries_of(self, user: str | None, issuer: str | None) -> KeyEntries:
        """Digest all that decides whose token it is, and for what. Stored tokens depend on this recipe."""
        oauth, tenant = self.oauth, self.owner.tenant
        provider = oauth.identity_provider
        parts: list[object] = [
            self.client,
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
        return KeyEntries(self._access, store_key(*parts))


async def _delete(entry: StoreEntry[Any]) -> None:
    if await entry.exists():  # A store's lock may be slow, and most of these entries are not there.
        async with entry.locked():
            await entry.delete()


def choose_store(client: str | None, oauth: OAuthSettings, redis_url: str | None) -> TokenStore:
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
