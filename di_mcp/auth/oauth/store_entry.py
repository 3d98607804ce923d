"""One entry of a token store: encrypted, bounded, and used from a loop that must not block."""

import asyncio
import base64
import hashlib
import json
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from di_mcp.auth.oauth.record import KeyList, LoginDeadlines
from di_mcp.auth.stores import LOCK_TIMEOUT, TokenStore, share_label
from di_mcp.errors import MCPError, TokenStoreError, UnreadableEntryError
from di_mcp.extras import needs_extra
from di_mcp.redaction import excerpt
from di_mcp.runtime.workers import DaemonExecutor

with needs_extra("oauth", "OAuth"):
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

T = TypeVar("T")
Record = TypeVar("Record", bound=BaseModel)

# For a user's store that hangs. Ours give up sooner.
_STORE_TIMEOUT = LOCK_TIMEOUT + 5
# A stranger's authorization server decides how long its tokens and metadata are.
_LARGEST_OF_TENANT = 2**17
# These hold nothing from a server, and grow with the number of users.
_OF_ANY_SIZE = (KeyList, LoginDeadlines)
_FIELD = "encrypted_v1"
_SALT_SIZE, _NONCE_SIZE = 16, 12
# For each task that is inside a store's lock, the thread that holds it.
_lock_holders: dict[object, DaemonExecutor] = {}


class Cipher:
    """Encrypts with the first of `token_keys`, and decrypts with any. With no keys, entries stay plain.

    An entry's store key is authenticated with it, so that one user's entry does not open as another's.
    It is AES-256-GCM, and stored entries depend on the recipe.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    @cached_property
    def key_ids(self) -> list[str]:
        """An id for each key that does not reveal it, in the keys' order, and then "" for unencrypted."""
        return [*(_derive(key, b"key id").hex() for key in self._keys), ""]

    def encrypt(self, store_key: str, entry: dict[str, Any]) -> dict[str, Any]:
        if not self._keys:
            return entry
        salt, nonce = os.urandom(_SALT_SIZE), os.urandom(_NONCE_SIZE)
        aes = AESGCM(_derive(self._keys[0], salt))
        sealed = aes.encrypt(nonce, json.dumps(entry).encode(), store_key.encode())
        return {_FIELD: base64.b64encode(salt + nonce + sealed).decode()}

    def decrypt(self, store_key: str, stored: object) -> tuple[Any, bool]:
        """Return the entry, or None if no key opens it, and whether to write it again with the first key."""
        if not (isinstance(stored, dict) and _FIELD in stored):
            return stored, bool(self._keys and stored)
        for key in self._keys:
            with suppress(InvalidTag, ValueError, TypeError):
                data = base64.b64decode(stored[_FIELD])
                salt, rest = data[:_SALT_SIZE], data[_SALT_SIZE:]
                nonce, sealed = rest[:_NONCE_SIZE], rest[_NONCE_SIZE:]
                plain = AESGCM(_derive(key, salt)).decrypt(nonce, sealed, store_key.encode())
                return json.loads(plain), key != self._keys[0]
        return None, False


@dataclass(frozen=True)
class StoreAccess:
    """How one client uses its store.

    Attributes:
        tenant: The client's owner. Its entries are bounded, each one and all together.
        repair: What to do about a damaged entry.
    """

    client: str | None
    store: TokenStore
    cipher: Cipher
    tenant: str | None = None
    repair: str = "Delete it from the store."

    @cached_property
    def label(self) -> dict[str, str]:
        """What the store needs to know of each entry, in the clear."""
        if self.tenant is None:
            return {}
        # With the key's id in it, the digest does not confirm a guess of the tenant.
        return share_label(self.store, store_key(self.tenant, self.cipher.key_ids[0])[:16])


class StoreEntry(Generic[Record]):
    """Loads, saves and locks one record on worker threads.

    A store may have a single lock for all keys. So inside a lock, use only the entries that it guards.

    Attributes:
        lacks_key: At the last load, it was encrypted and none of `token_keys` decrypted it.
    """

    def __init__(self, access: StoreAccess, key: str, kind: type[Record]) -> None:
        self.key = key
        self.lacks_key = False
        self._access = access
        self._store = access.store
        self._kind = kind

    async def exists(self) -> bool:
        """Tell whether there is an entry, whether or not it can be read."""
        with suppress(UnreadableEntryError):
            return await self._run(self._store.load, self.key) is not None
        return True

    async def load(self) -> Record | None:
        """Return the record, or None if there is none or no key decrypts it.

        A record that was written with an older key, or without its label, is written again.
        """
        entry, is_outdated = await self._run(self._load)
        try:
            record = None if entry is None else self._kind.model_validate(entry)
        except ValidationError:
            raise UnreadableEntryError(
                "its entry in the token store is damaged, and was left as it is.",
                client=self._access.client,
                fix=self._access.repair,
            ) from None
        if is_outdated:
            with suppress(TokenStoreError):  # It still opens, and the next read tries again.
                if asyncio.current_task() not in _lock_holders:
                    async with self.locked():
                        return await self.load()
                await self.write(entry)
        return record

    async def save(self, record: Record) -> None:
        await self.write(self.checked(record))

    async def write(self, entry: dict[str, Any]) -> None:
        """Save what `checked` gave."""
        cipher, label = self._access.cipher, self._access.label
        await self._run(lambda: self._store.save(self.key, cipher.encrypt(self.key, entry) | label))

    def checked(self, record: Record) -> dict[str, Any]:
        """Return the record as JSON values, or raise if it is too large to store."""
        entry = record.model_dump(mode="json", exclude_none=True)
        is_bounded = self._access.tenant is not None and not isinstance(record, _OF_ANY_SIZE)
        if is_bounded and len(json.dumps(entry)) > _LARGEST_OF_TENANT:
            raise TokenStoreError(
                f"what its authorization server sent is too large to store: over {_LARGEST_OF_TENANT} bytes.",
                client=self._access.client,
                fix="Tell the server's operator.",
            )
        return entry

    async def delete(self) -> None:
        await self._run(self._store.delete, self.key)

    async def change(self, function: Callable[[Record | None], Record | None]) -> None:
        """Replace it with what `function` makes of it, under the lock. None stands for no entry."""
        async with self.locked():
            old = await self.load()
            if (new := function(old)) != old:
                await (self.delete() if new is None else self.save(new))

    @asynccontextmanager
    async def locked(self) -> AsyncIterator[None]:
        """Hold the store's lock. One thread does all the work inside, as locks and transactions need."""
        held, task = ExitStack(), asyncio.current_task()
        holder = _lock_holders[task] = DaemonExecutor("di-mcp-tokens", 1)
        try:
            await self._run(lambda: held.enter_context(self._store.lock(self.key)))
            try:
                yield
            finally:
                with suppress(TokenStoreError):  # The work is done, and must not be reported as failed.
                    await self._run(held.close)
        finally:
            del _lock_holders[task]
            holder.submit(held.close)  # For a lock that comes only after its waiter has gone.
            holder.shutdown()

    def _load(self) -> tuple[Any, bool]:
        stored = self._store.load(self.key)
        entry, is_outdated = self._access.cipher.decrypt(self.key, stored)
        self.lacks_key = stored is not None and entry is None
        if stored and entry and (label := self._access.label):
            is_outdated |= not label.items() <= stored.items()
        return entry, is_outdated

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        holder = _lock_holders.get(asyncio.current_task())
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                work = asyncio.get_running_loop().run_in_executor(holder, function, *args)
                return await asyncio.shield(work)  # No cancellation calls off a save or a release.
        except MCPError as error:
            if not isinstance(error, TokenStoreError):
                raise
            raise type(error)(error.reason, client=self._access.client, fix=error.fix) from None
        except Exception as error:
            problem = f"the token store failed with {type(error).__name__}: {excerpt(str(error))}"
        raise TokenStoreError(problem, client=self._access.client, fix="Check `auth.oauth.token_store`.")


def store_key(*parts: object) -> str:
    """Return the key of the entry that these JSON values name. Stored entries depend on this recipe."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _derive(key: str, salt: bytes) -> bytes:
    """Derive a key for one entry, so that no AES key is used often enough to repeat a nonce."""
    derivation = HKDF(SHA256(), length=32, salt=salt, info=b"di-mcp token store")
    return derivation.derive(key.encode(errors="surrogatepass"))
