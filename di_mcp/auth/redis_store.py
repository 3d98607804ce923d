"""OAuth tokens in Redis, for workers on several machines."""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from di_mcp.auth.stores import LOCK_TIMEOUT
from di_mcp.errors import StoreDownError, TokenStoreError, UnreadableEntryError
from di_mcp.runtime.redis_connections import FAILURES, TIMEOUT, connected

# The lock of a worker that died ends before the others give up waiting.
_LOCK_LIFETIME = int(LOCK_TIMEOUT) - 5
_LOCK_PAUSE = 0.05
_PREFIX = "di-mcp:oauth:v1:"


class RedisTokenStore:
    """A `TokenStore` in Redis. It connects for each use, since tokens change rarely, so it needs no close."""

    def __init__(self, url: str) -> None:
        self._url = url

    def load(self, key: str) -> dict[str, Any] | None:
        with self._connect() as connection:
            stored: Any = connection.get(_PREFIX + key)
        if stored is None:
            return None
        with suppress(ValueError):
            if isinstance(record := json.loads(stored), dict):
                return record
        raise UnreadableEntryError(
            f"the Redis key {_PREFIX + key} is damaged, and was left as it is.",
            fix="Delete it, and log in again.",
        )

    def save(self, key: str, record: dict[str, Any]) -> None:
        with self._connect() as connection:
            connection.set(_PREFIX + key, json.dumps(record))

    def delete(self, key: str) -> None:
        with self._connect() as connection:
            connection.delete(_PREFIX + key)

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Take a key that expires. redis-py's own lock needs scripts, which many users may not run."""
        name, ours, began = f"{_PREFIX}{key}:lock", secrets.token_hex().encode(), time.monotonic()
        with self._connect() as connection:
            while not connection.set(name, ours, nx=True, ex=_LOCK_LIFETIME):
                if time.monotonic() > began + LOCK_TIMEOUT:
                    raise TokenStoreError(f"the tokens in Redis stayed locked for {LOCK_TIMEOUT:g} s.")
                time.sleep(_LOCK_PAUSE)
            ends = time.monotonic() + _LOCK_LIFETIME
            try:
                yield
            finally:
                with suppress(*FAILURES):  # It ends by itself.
                    # Near its end, it may be another worker's by the time that the deletion arrives.
                    if connection.get(name) == ours and time.monotonic() < ends - TIMEOUT:
                        connection.delete(name)

    def _connect(self) -> AbstractContextManager[Any]:
        return connected(self._url, StoreDownError, "the OAuth tokens")
