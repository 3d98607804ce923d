"""One entry of a token store, used from a loop that must not block."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from di_mcp.auth.oauth.cipher import Cipher
from di_mcp.auth.stores import LOCK_TIMEOUT, SHARE, FileTokenStore, TokenStore
from di_mcp.errors import MCPError, TokenStoreError, UnreadableEntryError
from di_mcp.redaction import excerpt
from di_mcp.runtime.workers import DaemonExecutor

T = TypeVar("T")
Record = TypeVar("Record", bound=BaseModel)

# For a user's store that hangs. Ours give up sooner.
_STORE_TIMEOUT = LOCK_TIMEOUT + 5
# A stranger's authorization server decides how long its tokens and metadata are.
_LARGEST_OF_TENANT = 2**17


class StoreAccess(NamedTuple):
    """How one client uses its store.

    Attributes:
        tenant: The one whose servers fill the entries, which bounds them.
        repair: What to do about a damaged entry.
    """

    client: str | None
    store: TokenStore
    cipher: Cipher
    tenant: str | None
    repair: str


class StoreEntry(Generic[Record]):
    """Loads, saves and locks one record on worker threads. Only one task at a time may use it.

    Never use one inside another's lock: a store may have a single lock for all keys.

    Attributes:
        lacks_key: At the last load, it was encrypted and none of `token_keys` decrypted it.
    """

    def __init__(
        self, access: StoreAccess, key: str, kind: type[Record], lock_holder: DaemonExecutor | None = None
    ) -> None:
        self.key = key
        self.lacks_key = False
        self._access = access
        self._client = access.client
        self._store = access.store
        self._kind = kind
        self._lock_holder = lock_holder

    def sibling(self, key: str) -> "StoreEntry[Record]":
        """Return another entry that this one's lock guards, for as long as that is held."""
        return StoreEntry(self._access, key, self._kind, self._lock_holder)

    async def exists(self) -> bool:
        """Tell whether there is an entry, whether or not it can be read."""
        with suppress(UnreadableEntryError):
            return await self._run(self._store.load, self.key) is not None
        return True

    async def load(self) -> Record | None:
        """Return the record, or None if there is none or no key decrypts it.

        A record that was written with an older key is encrypted again.
        """
        decrypted = await self._run(lambda: self._access.cipher.decrypt(self.key, self._store.load(self.key)))
        self.lacks_key = decrypted.lacks_key
        try:
            record = None if decrypted.entry is None else self._kind.model_validate(decrypted.entry)
        except ValidationError:
            raise UnreadableEntryError(
                "its entry in the token store is damaged, and was left as it is.",
                client=self._client,
                fix=self._access.repair,
            ) from None
        if decrypted.is_outdated:
            with suppress(TokenStoreError):  # It still opens, and the next read tries again.
                if self._lock_holder is None:
                    async with self.locked():
                        return await self.load()
                await self._run(self._save, decrypted.entry)
        return record

    async def save(self, record: Record) -> None:
        await self._run(self._save, self.checked(record))

    def checked(self, record: Record) -> dict[str, Any]:
        """Return the record as JSON values, or raise if it is too large to store."""
        entry = record.model_dump(mode="json", exclude_none=True)
        if self._access.tenant is not None and len(json.dumps(entry)) > _LARGEST_OF_TENANT:
            raise TokenStoreError(
                f"what its authorization server sent is too large to store: over {_LARGEST_OF_TENANT} bytes.",
                client=self._client,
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
        held = ExitStack()
        holder = self._lock_holder = DaemonExecutor("di-mcp-tokens", 1)
        try:
            await self._run(lambda: held.enter_context(self._store.lock(self.key)))
            try:
                yield
            finally:
                with suppress(TokenStoreError):  # The work is done, and must not be reported as failed.
                    await self._run(held.close)
        finally:
            self._lock_holder = None
            holder.submit(held.close)  # For a lock that comes only after its waiter has gone.
            holder.shutdown()

    def _save(self, entry: dict[str, Any]) -> None:
        tenant, cipher = self._access.tenant, self._access.cipher
        stored = cipher.encrypt(self.key, entry)
        if tenant is not None and isinstance(self._store, FileTokenStore):
            # With the key's id in it, the digest does not confirm a guess of the tenant.
            stored = stored | {SHARE: [store_key(tenant, cipher.key_ids[0])[:16], len(json.dumps(stored))]}
        self._store.save(self.key, stored)

    async def _run(self, function: Callable[..., T], *args: Any) -> T:
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                work = asyncio.get_running_loop().run_in_executor(self._lock_holder, function, *args)
                return await asyncio.shield(work)  # No cancellation calls off a save or a release.
        except MCPError as error:
            if not isinstance(error, TokenStoreError):
                raise
            raise type(error)(error.reason, client=self._client, fix=error.fix) from None
        except Exception as error:
            problem = f"the token store failed with {type(error).__name__}: {excerpt(str(error))}"
        raise TokenStoreError(problem, client=self._client, fix="Check `auth.oauth.token_store`.")


def store_key(*parts: object) -> str:
    """Return the key of the entry that these JSON values name. Stored entries depend on this recipe."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
