"""Notes in Redis which worker holds the state of each caller of a `stateful` client."""

import asyncio
import logging
import uuid
from typing import Literal

from di_mcp.errors import ConnectError
from di_mcp.runtime import Backoff, TaskSet
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.redis_connections import FAILURES, AsyncRedis, fix_for

logger = logging.getLogger("di_mcp.client")

_PREFIX = "di-mcp:state:v1:"
_LIFETIME = 7 * 24 * 3600
_TIMEOUT = 1.0
# In place of a worker: the caller was told of the loss, so its next call starts afresh wherever it arrives.
_LOST = b"lost"


class StateClaims:
    """One worker's claims, for the life of its I/O loop. While Redis is down, calls go on without them."""

    def __init__(self, url: str) -> None:
        self.loop = asyncio.get_running_loop()
        self._worker = uuid.uuid4().hex.encode()
        # One retry, since Redis may have closed a connection while it was idle.
        self._redis = AsyncRedis(url, retries=1)
        self._giving_up = TaskSet()
        self._outage = Backoff()
        after_fork(self._forget_tasks)

    async def claim(self, key: str) -> Literal["here", "elsewhere", "lost"]:
        """Note that this worker holds the state from now on, and return where it was."""
        await self._giving_up.wait(_TIMEOUT)  # A call right after a release must not find the old claim.
        if self._outage.remaining:
            return "here"
        try:
            async with asyncio.timeout(_TIMEOUT):
                before = await self._redis.set(_PREFIX + key, self._worker, ex=_LIFETIME, get=True)
                if before not in (None, self._worker, _LOST):
                    await self._redis.set(_PREFIX + key, _LOST, ex=_LIFETIME)
        except FAILURES as error:
            self._note_outage(error)
            return "here"
        self._outage.reset()
        return "here" if before in (None, self._worker) else "lost" if before == _LOST else "elsewhere"

    def give_up(self, keys: list[str], *, in_any_worker: bool) -> None:
        """Delete these claims in the background: whoever made them, or only this worker's."""
        self._giving_up.spawn(self._delete([_PREFIX + key for key in keys], in_any_worker=in_any_worker))

    async def close(self) -> None:
        await self._giving_up.wait(_TIMEOUT)
        await self._redis.aclose()

    async def _delete(self, keys: list[str], *, in_any_worker: bool) -> None:
        try:
            for key in keys:
                async with asyncio.timeout(_TIMEOUT):
                    if in_any_worker or await self._redis.get(key) in (self._worker, _LOST):
                        await self._redis.delete(key)
        except FAILURES as error:
            self._note_outage(error)

    def _note_outage(self, error: Exception) -> None:
        self._outage.fail()
        reason = f"Redis is down, so a stateful caller who comes from another worker is not told: {error!r}"
        logger.warning("%s", ConnectError(reason, fix=fix_for(error)))

    def _forget_tasks(self) -> None:
        """Being registered also keeps a child from closing its parent's connections."""
        self._giving_up = TaskSet()
