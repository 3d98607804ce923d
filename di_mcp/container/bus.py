"""Messages between the processes of a service, over Redis pub/sub."""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from di_mcp.errors import ConnectError
from di_mcp.redaction import Secrets
from di_mcp.runtime import Backoff
from di_mcp.runtime.redis_connections import FAILURES, TIMEOUT, AsyncRedis, database_of, fix_for

logger = logging.getLogger("di_mcp.container")

TOOLS_CHANGED, TENANT_CHANGED, RELEASED = TOPICS = "tools-changed", "tenant-changed", "released"
# A connection that died silently is noticed by a ping after this much quiet.
_QUIET = 15.0


class Bus:
    def __init__(self, url: str) -> None:
        self._url = url
        self._id = uuid.uuid4().hex
        # Channels are shared by all the databases of a server, and applications are kept apart by those.
        self._prefix = f"di-mcp:{database_of(url)}:"
        self._secrets = Secrets([urlsplit(url).password or ""], shared=True)

    async def publish(self, topic: str, message: dict[str, Any]) -> int:
        """Return how many processes listen."""
        return (await self.publish_all([(topic, message)]))[0]

    async def publish_all(self, messages: list[tuple[str, dict[str, Any]]]) -> list[int]:
        try:
            async with self._connect() as connection, connection.pipeline(transaction=False) as batch:
                for topic, message in messages:
                    batch.publish(self._prefix + topic, json.dumps({"from": self._sender(), **message}))
                return [int(listeners) for listeners in await batch.execute()]
        except FAILURES as error:
            raise ConnectError(f"Redis cannot be reached: {error}", fix=fix_for(error)) from None

    async def listen(
        self, on_message: Callable[[str, dict[str, Any]], None], on_gap: Callable[[], None]
    ) -> None:
        """Hand over other processes' messages for as long as the loop runs, through any outage."""
        backoff, was_down = Backoff(), False
        while True:
            try:
                async with self._connect() as connection, connection.pubsub() as subscription:
                    await connection.check_is_no_sentinel()
                    await subscription.subscribe(*(self._prefix + topic for topic in TOPICS))
                    while True:
                        message = await self._next(subscription)
                        if message["type"] == "message":
                            self._deliver(message, on_message)
                        elif was_down:  # Nothing is replayed, so anything may have been missed.
                            was_down = False
                            backoff.reset()
                            on_gap()
            except FAILURES as error:
                if not was_down:
                    reason = f"Redis is down, so tool caches fall back on their TTL: {error}"
                    logger.warning("%s", ConnectError(reason, fix=fix_for(error)))
                was_down = True
            await asyncio.sleep(backoff.fail())

    async def _next(self, subscription: Any) -> dict[str, Any]:
        message = await subscription.get_message(timeout=_QUIET)
        if message is None:
            await subscription.ping()
            message = await subscription.get_message(timeout=TIMEOUT)
        if message is None:
            raise TimeoutError("no answer to a ping")
        return dict(message)

    def _deliver(self, received: dict[str, Any], on_message: Callable[[str, dict[str, Any]], None]) -> None:
        topic = received["channel"].decode().removeprefix(self._prefix)
        try:
            message = json.loads(received["data"])
            if message["from"] != self._sender():
                on_message(topic, message)
        except (AttributeError, KeyError, TypeError, ValueError):
            logger.warning("Ignored a malformed message on %s", self._prefix + topic)

    def _connect(self) -> AsyncRedis:
        # The library's own retries would reconnect unseen, and hide that messages were missed.
        return AsyncRedis(self._url, retries=0)

    def _sender(self) -> str:
        return f"{self._id}:{os.getpid()}"  # Forked workers share the id.
