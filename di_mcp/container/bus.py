"""Repeats invalidations, tenants' changes and releases in a service's other processes, over Redis."""

import asyncio
import json
import logging
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from di_mcp.client.caller import Selection, context_text
from di_mcp.container.reloader import Reloader
from di_mcp.errors import ClientClosedError, ConnectError
from di_mcp.redaction import Secrets
from di_mcp.runtime import Backoff, LoopLocal, Runtime, TaskSet
from di_mcp.runtime.redis_connections import FAILURES, TIMEOUT, AsyncRedis, database_of, fix_for

logger = logging.getLogger("di_mcp.container")

TOOLS_CHANGED, TENANT_CHANGED, RELEASED = TOPICS = "tools-changed", "tenant-changed", "released"
# A connection that died silently is noticed by a ping after this much quiet.
_QUIET = 15.0
_MAX_WAITING = 10_000
_NOUNS = {TOOLS_CHANGED: "invalidation", TENANT_CHANGED: "tenant's change", RELEASED: "release"}
# True in the task that listens, so that what it repeats here is not sent round again.
_is_repeating = ContextVar("di_mcp_is_repeating", default=False)


class Bus:
    """Publishes and receives the messages, on a Redis channel for each topic."""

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


class _Outbox:
    """Queues messages on the I/O loop, and publishes them in batches, on one connection at a time."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._waiting: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {}
        self._dropped = 0
        self._tasks = TaskSet()
        self._sending: asyncio.Task[None] | None = None

    def put(self, topic: str, message: dict[str, Any]) -> None:
        """Queue a message unless an equal one waits."""
        key = topic, json.dumps(message)
        if key in self._waiting or len(self._waiting) < _MAX_WAITING:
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


class Relay:
    """Tells the other workers what happened in this container, and does here what they tell."""

    def __init__(self, url: str, reloader: Reloader, runtime: Runtime) -> None:
        self._bus = Bus(url)
        self._reloader = reloader
        self._runtime = runtime
        self._outbox = LoopLocal(partial(_Outbox, self._bus))
        reloader.current.factory.shared.login_ended.connect(self.tell_of_selection)

    def tell_of_invalidation(self, clients: list[str]) -> None:
        self._tell(TOOLS_CHANGED, {"clients": clients})

    def tell_of_selection(self, selection: Selection) -> None:
        message = {"digests": selection.digests, "clients": selection.clients, "action": selection.action}
        self._tell(RELEASED, message)

    def tell_of_tenant(self, tenant: object) -> None:
        if not _is_repeating.get():
            key = self._reloader.current.settings.tenants.key
            self._tell(TENANT_CHANGED, {"tenant": None if tenant is None else context_text(key, tenant)})

    async def listen(self) -> None:
        _is_repeating.set(True)
        with suppress(ReferenceError):  # The container was dropped.
            await self._bus.listen(self._repeat, self._doubt_everything)

    def _tell(self, topic: str, message: dict[str, Any]) -> None:
        with suppress(ClientClosedError):
            self._runtime.submit(self._publish, topic, message)

    def _repeat(self, topic: str, message: dict[str, Any]) -> None:
        deployment = self._reloader.current
        if topic == RELEASED:
            action = message.get("action", "release")
            deployment.apply(Selection(message["digests"], message["clients"], action, is_relayed=True))
        elif topic == TENANT_CHANGED:
            deployment.factory.events.tenant_changed.send(message["tenant"])
        else:
            for name in deployment.entries:
                if message["clients"] is None or name in message["clients"]:
                    deployment.factory.events.tools_changed.send(name)

    def _doubt_everything(self) -> None:
        self._repeat(TOOLS_CHANGED, {"clients": None})
        self._repeat(TENANT_CHANGED, {"tenant": None})

    async def _publish(self, topic: str, message: dict[str, Any]) -> None:
        outbox = self._outbox.get()
        self._runtime.register(outbox.flush)
        outbox.put(topic, message)
