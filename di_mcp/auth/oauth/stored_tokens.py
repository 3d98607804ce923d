"""Reads and saves one login's tokens, preferring newer ones that could not be saved yet."""

import logging
from contextlib import AbstractAsyncContextManager

from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.record import TokenRecord
from di_mcp.auth.oauth.unsaved import Unsaved, UnsavedTokens
from di_mcp.auth.oauth.urls import is_same_issuer
from di_mcp.errors import StoreDownError, TokenStoreError

logger = logging.getLogger("di_mcp.auth")


class StoredTokens:
    """One login's tokens. Only one task at a time may use it.

    Call `read` outside the store's lock, and `load` and `save` inside it.

    Args:
        key: Where the tokens are, if that is known not to be the owner's own key.
    """

    def __init__(self, entries: LoginEntries, unsaved: UnsavedTokens, key: str | None = None) -> None:
        self._entries = entries
        self._unsaved = unsaved
        self._entry = entries.tokens(key)
        self._was_stored = self._is_indexed = False
        self._has_wider_login: bool | None = None

    @property
    def key(self) -> str:
        return self._entry.key

    @property
    def unsaved(self) -> TokenRecord | None:
        waiting = self._unsaved.get(self._entries.own_key)
        return waiting.record if waiting else None

    def locked(self) -> AbstractAsyncContextManager[None]:
        return self._entry.locked()

    async def read(self) -> TokenRecord | None:
        """Return the tokens, wherever they are stored, and see to it that `logins.forget` finds them."""
        if self._entries.issuer is not None:
            former = None if await self._entries.tokens().exists() else await self.key_without_issuer()
            self._entry = self._entries.tokens(former)
        record = await self.load()
        if record is None:
            self._is_indexed = False
        elif not self._is_indexed:
            try:
                await self._entries.add_to_index(self.key)
                self._is_indexed = True
            except TokenStoreError as error:
                logger.warning("`logins.forget` may not find this login yet. %s", error)
        return record

    async def load(self) -> TokenRecord | None:
        own_key = self._entries.own_key
        before = self._unsaved.get(own_key)  # It may be saved while the store is being read.
        try:
            stored = await self._entry.load()
        except StoreDownError:
            if self._entries.owner.is_everyone:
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
        self._entry.checked(record)  # What can never be saved would stay in memory for good.
        waiting = self._unsaved.get(self._entries.own_key)
        was_stored = not is_new_login and (waiting.was_stored if waiting else self._was_stored)
        self._unsaved.add(self._entries.own_key, Unsaved(record, was_stored, self.lock_and_save))

    async def save(self) -> TokenRecord | None:
        """Save unsaved tokens, unless the store shows newer ones or a logout. Return the current tokens."""
        # Read first: a lock may have lapsed while the server answered, and a logout come in between.
        record = await self.load()
        if record is not None and record is self.unsaved:
            await self._entry.save(record)
            self._unsaved.discard(self._entries.own_key, record)
            self._was_stored = True
        return record

    async def lock_and_save(self) -> None:
        """Take the store's lock and save any unsaved tokens. Any task may call this."""
        if self.unsaved is not None:
            own = StoredTokens(self._entries, self._unsaved, self.key)
            async with own.locked():
                await own.save()

    async def why_login_is_unused(self) -> tuple[str, str] | None:
        """If the store has a login that this caller cannot use, return the reason and the fix."""
        if self._entry.lacks_key:
            return (
                "The stored login is encrypted with a key that is not in `token_keys`.",
                "To use that one, add its key.",
            )
        if (wider := self._entries.owner.wider) is None:
            return None
        if self._has_wider_login is None:
            self._has_wider_login = any([await each.exists() for each in self._entries.wider_tokens()])
        if not self._has_wider_login:
            return None
        return (
            "The store has a login for the same user id, but that may be another caller's.",
            f"If it is this caller's too, set `{wider[1]}`.",
        )

    async def key_without_issuer(self) -> str | None:
        """Return the key of a login that was made with the same issuer, before the settings named it."""
        key, issuer = self._entries.key_without_issuer, self._entries.issuer
        record = await self._entries.tokens(key).load() if issuer else None
        return key if record and issuer and is_same_issuer(record.authority.issuer, issuer) else None
