"""Keeps the results that were cut for a model, so that it can read the rest. They go to no other caller."""

import hashlib
import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

from di_mcp.auth.access import digests_of
from di_mcp.client.caller import context_text, has_fingerprint
from di_mcp.context import CallContext
from di_mcp.errors import ConnectError, ContextError
from di_mcp.runtime import call_user_off_loop

logger = logging.getLogger("di_mcp.tools")

MAX_RESULTS = 10_000
MAX_BYTES = 256 * 2**20


class Label(NamedTuple):
    """What is known of a kept result without reading it.

    Attributes:
        caller: The digests of the context values that a reader must have.
        values: Those of all the call's context values, by which `forget` finds it.
    """

    expires: float
    size: int
    tenant: str
    caller: dict[str, str]
    values: dict[str, str]


class Shelf(Protocol):
    """Holds texts and their labels by key. Its methods may block, and raise `ConnectError` in an outage."""

    def labels(self) -> dict[str, Label]: ...

    def put(self, key: str, label: Label, text: bytes) -> None: ...

    def get(self, key: str) -> tuple[Label, bytes] | None: ...

    def delete(self, keys: list[str]) -> None: ...


class KeptResults:
    """A container's kept results: in Redis if it has one, or else in memory. They outlast a reload."""

    def __init__(self, redis_url: str | None, tenant_key: str) -> None:
        self._shelf: Shelf = _RedisShelf(redis_url) if redis_url else _MemoryShelf()
        self._tenant_key = tenant_key

    async def keep(
        self, text: str, seconds: float, caller: dict[str, str], context: CallContext
    ) -> str | None:
        """Return the result's id, or None if it cannot be kept."""
        values = {}
        for key, value in context.items():
            with suppress(ContextError):
                values[key] = context_text(key, value)
        digests, result_id = digests_of(values), secrets.token_urlsafe(16)
        label = Label(time.time() + seconds, 0, digests.get(self._tenant_key, ""), caller, digests)
        try:
            is_kept = await call_user_off_loop(self._put, _key_of(result_id), label, text)
        except ConnectError as error:
            logger.warning("A result that was cut is not kept. %s", error)
            return None
        return result_id if is_kept else None

    async def read(self, result_id: str, context: CallContext) -> str | None:
        """Return None for a result that has expired, never was, or is another caller's."""
        text: str | None = await call_user_off_loop(self._get, _key_of(result_id), context)
        return text

    async def forget(self, values: Mapping[str, str]) -> None:
        """Delete the results of the calls that had these context values."""
        await call_user_off_loop(self._delete, digests_of(values))

    def _put(self, key: str, label: Label, text: str) -> bool:
        data = text.encode(errors="replace")
        if len(data) > MAX_BYTES // 2:
            return False
        label = label._replace(size=len(data))
        going = _over_the_bounds({**self._shelf.labels(), key: label})
        self._shelf.delete(going)
        if key not in going:
            self._shelf.put(key, label, data)
        return key not in going

    def _get(self, key: str, context: CallContext) -> str | None:
        if (found := self._shelf.get(key)) is None:
            return None
        label, data = found
        return (
            data.decode() if label.expires > time.time() and has_fingerprint(context, label.caller) else None
        )

    def _delete(self, digests: dict[str, str]) -> None:
        labels = self._shelf.labels()
        self._shelf.delete([key for key in labels if digests.items() <= labels[key].values.items()])


class _MemoryShelf:
    def __init__(self) -> None:
        self._results: dict[str, tuple[Label, bytes]] = {}

    def labels(self) -> dict[str, Label]:
        # From a copy, since another thread may add a result meanwhile.
        return {key: label for key, (label, _) in self._results.copy().items()}

    def put(self, key: str, label: Label, text: bytes) -> None:
        self._results[key] = label, text

    def get(self, key: str) -> tuple[Label, bytes] | None:
        return self._results.get(key)

    def delete(self, keys: list[str]) -> None:
        for key in keys:
            self._results.pop(key, None)


class _RedisShelf:
    """One hash has all the labels, and each text has a key that expires."""

    _LABELS, _TEXT = "di-mcp:results:v1:labels", "di-mcp:results:v1:text:"

    def __init__(self, url: str) -> None:
        from di_mcp.runtime.redis_connections import connected

        self._connected = partial(connected, url, ConnectError, "kept results")

    def labels(self) -> dict[str, Label]:
        with self._connected() as redis:
            stored = redis.hgetall(self._LABELS)
        return {key.decode(): Label(*json.loads(label)) for key, label in stored.items()}

    def put(self, key: str, label: Label, text: bytes) -> None:
        seconds = int(label.expires - time.time()) + 1
        with self._connected() as redis:
            redis.hset(self._LABELS, key, json.dumps(label))  # First, so that `forget` finds every text.
            if redis.ttl(self._LABELS) < seconds:
                redis.expire(self._LABELS, seconds)
            redis.set(self._TEXT + key, text, ex=seconds)

    def get(self, key: str) -> tuple[Label, bytes] | None:
        with self._connected() as redis:
            label, text = redis.hget(self._LABELS, key), redis.get(self._TEXT + key)
        return None if label is None or text is None else (Label(*json.loads(label)), text)

    def delete(self, keys: list[str]) -> None:
        if keys:
            with self._connected() as redis:
                for key in keys:  # One at a time, since a cluster has them on several nodes.
                    redis.delete(self._TEXT + key)
                redis.hdel(self._LABELS, *keys)


def _key_of(result_id: str) -> str:
    return hashlib.sha256(result_id.encode(errors="replace")).hexdigest()


def _over_the_bounds(labels: dict[str, Label]) -> list[str]:
    """Return the expired results, and the oldest of whichever tenant has most until the rest fit."""
    now = time.time()
    going = [key for key, label in labels.items() if label.expires <= now]
    staying = {
        key: labels[key]
        for key in sorted(labels, key=lambda key: labels[key].expires)
        if labels[key].expires > now
    }
    while (is_too_large := sum(each.size for each in staying.values()) > MAX_BYTES) or len(
        staying
    ) > MAX_RESULTS:
        use: Counter[str] = Counter()
        for label in staying.values():
            use[label.tenant] += label.size if is_too_large else 1
        ((tenant, _),) = use.most_common(1)
        going.append(next(key for key, label in staying.items() if label.tenant == tenant))
        del staying[going[-1]]
    return going
