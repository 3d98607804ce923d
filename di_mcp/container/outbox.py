"""The messages that wait for Redis. They go out in batches, on one connection at a time."""

import asyncio
import json
import logging
from typing import Any

from di_mcp.container.bus import RELEASED, TENANT_CHANGED, TOOLS_CHANGED, Bus
from di_mcp.errors import ConnectError
from di_mcp.runtime import TaskSet
from di_mcp.runtime.redis_connections import TIMEOUT

logger = logging.getLogger("di_mcp.container")

MAX_WAITING = 10_000
_NOUNS = {TOOLS_CHANGED: "invalidation", TENANT_CHANGED: "tenant's change", RELEASED: "release"}


class Outbox:
    """Queues messages for other workers, and publishes them. It lives on the I/O loop."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._waiting: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
        self._dropped = 0
        self._tasks = TaskSet()
        self._sending: asyncio.Task[None] | None = None

    def put(self, topic: str, message: dict[str, Any]) -> None:
        """Queue a message unless an equal one waits."""
        key = topic, json.dumps(message)
        if key in self._waiting or len(self._waiting) < MAX_WAITING:
            self._waiting[key] = topic, message
        else:
            self._dropped += 1
        if self._sending is None or self._sending.done():
            self._sending = self._tasks.spawn(self._send())

    async def flush(self) -> None:
        """Send what is queued before the process exits."""
        await self._tasks.wait(2 * TIMEOUT)

    async def _send(self) -> None:
        while self._waiting:
            batch, self._waiting = list(self._waiting.values()), {}
            try:
                await self._bus.publish_all(batch)
            except ConnectError as error:
                nouns = " and the ".join(dict.fromkeys(_NOUNS[topic] for topic, _ in batch))
                logger.warning("Other workers were not told of the %s. %s", nouns, error)
            if self._dropped:
                logger.warning("Dropped %d messages to other workers, since Redis fell behind", self._dropped)
                self._dropped = 0
