"""Ranks tools by meaning, with the application's embedder."""

import asyncio
import functools
import logging
import math
import operator
import threading
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from di_mcp.extras import check_function
from di_mcp.logs import current_subject
from di_mcp.redaction import excerpt
from di_mcp.runtime import Backoff, Channel, call_user, call_user_off_loop
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.pacing import Steps

logger = logging.getLogger("di_mcp.tools")

TIMEOUT = 30.0
_BATCH = 64
_MAX_VECTORS = 50_000
# One tenant may have the first in a search. With its queries, it keeps the second.
_TENANTS_TEXTS, _TENANTS_VECTORS = 2_000, 2_200
_REMEMBERED_TENANTS = 3_000

_Vectors = dict[str, Sequence[float]]


class Embedder(Protocol):
    """A function, sync or async, with which search knows meaning. While it fails, search uses words."""

    def __call__(self, texts: list[str], /) -> Any:
        """Return a vector of numbers for each text, in order. All must have one length.

        Args:
            texts: Tools' descriptions and queries.
        """


class _Kept(NamedTuple):
    vector: "array[float]"
    tenant: str | None


class Embeddings:
    """Has each text embedded once, whichever thread or loop needs it first.

    A tenant's texts may be what the embedder fails on. So they go in batches of their own, and each tenant
    has its own pause after a failure.
    """

    _pending: dict[str, Channel[None]]

    def __init__(self, embedder: Embedder) -> None:
        check_function("embedder", embedder, "texts")
        self.embedder = embedder
        self._vectors: OrderedDict[str, _Kept] = OrderedDict()
        self._counts: Counter[str | None] = Counter()
        self._backoff_of = functools.lru_cache(_REMEMBERED_TENANTS)(lambda tenant: Backoff())
        self._reset()
        after_fork(self._reset)

    async def similarities(
        self, query: str, texts: Sequence[str], shared: Sequence[str]
    ) -> list[float] | None:
        """Return each text's cosine with the query, or None if the search is to use words alone.

        Args:
            shared: Those of the texts that are the operator's. The others are the current tenant's.
        """
        tenant = current_subject.get().tenant_text
        if (backoff := self._backoff_of(tenant)).remaining:
            return None
        if len(set(texts).difference(shared)) > _TENANTS_TEXTS:
            backoff.fail()
            logger.warning("Search goes on with words, since the tenant has over %d tools", _TENANTS_TEXTS)
            return None
        try:
            # A deadline needs a loop.
            *vectors, wanted = await call_user(self._vectors_of, [*texts, query], shared, tenant)
            if any(len(vector) != len(wanted) for vector in vectors):
                raise ValueError("its vectors differ in length")
        except Exception as error:
            backoff.fail()
            logger.warning("The embedder failed, so search goes on with words: %s", excerpt(repr(error)))
            return None
        backoff.reset()
        cosines, steps = [], Steps()
        for vector in vectors:
            await steps.next()
            cosines.append(sum(map(operator.mul, vector, wanted)))
        return cosines

    async def _vectors_of(
        self, texts: Sequence[str], shared: Sequence[str], tenant: str | None
    ) -> list[Sequence[float]]:
        found: _Vectors = {}
        async with asyncio.timeout(TIMEOUT):
            if tenant is not None:
                await self._find(shared, found, None)
            await self._find(texts, found, tenant)
        return [found[text] for text in texts]

    async def _find(self, texts: Sequence[str], found: _Vectors, tenant: str | None) -> None:
        """Add the texts' vectors to `found`. New ones count as that tenant's."""
        while missing := self._take_known(texts, found):
            done: Channel[None] = Channel(0)
            with self._lock:
                new = [text for text in missing if text not in self._pending and text not in self._vectors]
                batch, others = new[:_BATCH], self._pending.get(missing[0])
                self._pending |= dict.fromkeys(batch, done)
            if batch:
                await self._embed(batch, done, tenant)
            elif others is not None:
                await anext(others, None)

    def _take_known(self, texts: Sequence[str], found: _Vectors) -> list[str]:
        """Add the vectors that are there to `found`, and return the other texts."""
        with self._lock:
            for text in texts:
                if text not in found and text in self._vectors:
                    self._vectors.move_to_end(text)
                    found[text] = self._vectors[text].vector
        return [text for text in dict.fromkeys(texts) if text not in found]

    async def _embed(self, batch: list[str], done: Channel[None], tenant: str | None) -> None:
        try:
            answer = await call_user_off_loop(self.embedder, list(batch))
            vectors, steps = {}, Steps()
            for text, given in zip(batch, answer, strict=True):
                await steps.next()
                vectors[text] = _Kept(_unit_vector(given), tenant)
            with self._lock:
                self._vectors.update(vectors)
                self._counts[tenant] += len(vectors)
                self._drop_oldest(tenant)
        finally:
            with self._lock:
                for text in batch:
                    del self._pending[text]
            done.close()

    def _drop_oldest(self, tenant: str | None) -> None:
        if tenant is not None and self._counts[tenant] > _TENANTS_VECTORS:
            own = [text for text, kept in self._vectors.items() if kept.tenant == tenant]
            for text in own[: -_TENANTS_TEXTS - _BATCH]:
                self._drop(text)
        while len(self._vectors) > _MAX_VECTORS:
            self._drop(next(iter(self._vectors)))

    def _drop(self, text: str) -> None:
        tenant = self._vectors.pop(text).tenant
        self._counts[tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant]

    def _reset(self) -> None:
        self._lock, self._pending = threading.Lock(), {}


def _unit_vector(given: Any) -> "array[float]":
    values = [float(value) for value in given]
    if not math.isfinite(length := math.hypot(*values)):
        raise ValueError("a vector is not finite")
    return array("f", (value / (length or 1) for value in values))
