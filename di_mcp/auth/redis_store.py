"""OAuth tokens in Redis, for workers on several machines."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from di_mcp.auth.stores import LOCK_TIMEOUT
from di_mcp.errors import MCPError, StoreDownError, TokenStoreError, UnreadableEntryError
from di_mcp.extras import needs_extra

with needs_extra("redis", "`redis_url`"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

_TIMEOUT = 3.0
# The lock of a worker that died ends before the others give up waiting.
_LOCK_LIFETIME = LOCK_TIMEOUT - 5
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
        with self._connect() as connection:
            lock = connection.lock(f"{_PREFIX}{key}:lock", timeout=_LOCK_LIFETIME, sleep=0.05)
            if not lock.acquire(blocking_timeout=LOCK_TIMEOUT):
                raise TokenStoreError(f"the tokens in Redis stayed locked for {LOCK_TIMEOUT:g} s.")
            try:
                yield
            finally:
                with suppress(redis.RedisError, OSError):  # It ends by itself.
                    lock.release()

    def _connect(self) -> AbstractContextManager[Any]:
        return connected(self._url, StoreDownError, "the OAuth tokens")


@contextmanager
def connected(url: str, outage: type[MCPError], contents: str) -> Iterator[Any]:
    """Give a blocking connection for one use. A failure in the block is raised as an `outage`."""
    try:
        with redis.Redis.from_url(
            url, socket_connect_timeout=_TIMEOUT, socket_timeout=_TIMEOUT, retry=Retry(NoBackoff(), 0)
        ) as connection:
            yield connection
    except (redis.RedisError, OSError) as error:
        raise outage(
            f"Redis, which keeps {contents}, cannot be used: {error}", fix="Check `redis_url`."
        ) from None
