"""Keeps the tokens that their store has not taken yet, and goes on trying to save them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from di_mcp.errors import TokenStoreError
from di_mcp.runtime import Backoff, LoopLocal, Runtime, TaskSet

if TYPE_CHECKING:
    from di_mcp.auth.oauth.record import TokenRecord

logger = logging.getLogger("di_mcp.auth")

# Until they are saved, another worker may spend the refresh token that they replace.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_LAST_ATTEMPT_TIMEOUT = 10.0


class Unsaved(NamedTuple):
    """New tokens of one login that are not in the store yet.

    Attributes:
        entry: The record as it is to be stored.
        was_stored: The store had the login, so its absence there means a logout.
        save: Takes the store's lock and saves them, unless the store shows newer tokens or a logout.
    """

    record: "TokenRecord"
    entry: dict[str, Any]
    was_stored: bool
    save: Callable[[], Awaitable[None]]


class UnsavedTokens:
    """A container's unsaved tokens, by store key.

    They outlast their connection, since they may hold a login's only valid refresh token.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._by_key: dict[str, Unsaved] = {}
        self._tasks = LoopLocal(TaskSet)

    def get(self, key: str) -> Unsaved | None:
        return self._by_key.get(key)

    def add(self, key: str, unsaved: Unsaved) -> None:
        earlier = self._by_key.get(key)
        if earlier is None or earlier.record.obtained_at <= unsaved.record.obtained_at:
            self._by_key[key] = unsaved
        if not (tasks := self._tasks.get()):
            self._runtime.register(self.save_before_closing)
            tasks.spawn(self._keep_trying())

    def discard(self, key: str, record: "TokenRecord") -> None:
        if (unsaved := self._by_key.get(key)) and unsaved.record is record:
            del self._by_key[key]

    async def save_before_closing(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_ATTEMPT_TIMEOUT):
                await self._save_all()
        if count := len(self._by_key):
            logger.warning("The new tokens of %d logins could not be saved before the shutdown", count)

    async def _keep_trying(self) -> None:
        backoff = Backoff()
        while self._by_key:
            await asyncio.sleep(min(max(backoff.fail(), _SHORTEST_PAUSE), _LONGEST_PAUSE))
            await self._save_all()

    async def _save_all(self) -> None:
        for unsaved in list(self._by_key.values()):
            try:
                await unsaved.save()
            except TokenStoreError as error:
                logger.debug("Tokens are still only in memory. %s", error)
