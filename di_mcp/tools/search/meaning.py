"""Ranks tools by meaning, with the application's embedder."""

import asyncio
import logging
import math
import operator
import threading
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Protocol

from di_mcp.extras import check_function
from di_mcp.redaction import excerpt
from di_mcp.runtime import Backoff, Channel, call_user, call_user_off_loop
from di_mcp.runtime.fork import after_fork
from di_mcp.runtime.pacing import Steps

logger = logging.getLogger("di_mcp.tools")

TIMEOUT = 30.0
_BATCH = 64
_MAX_VECTORS = 50_000


class Embedder(Protocol):
    """A function, sync or async, with which search knows meaning. While it fails, search uses words."""

    def __call__(self, texts: list[str], /) -> Any:
        """Return a vector of numbers for each text, in order. All must have one length.

        Args:
            texts: Tools' descriptions and queries.
        """


class Embeddings:
    """Has each text embedded once, whichever thread or loop needs it first."""

    _pending: dict[str, Channel[None]]

    def __init__(self, embedder: Embedder) -> None:
        check_function("embedder", embedder, "texts")
        self.embedder = embedder
        self._vectors: OrderedDict[str, array[float]] = OrderedDict()
        self._backoff = Backoff()
        self._reset()
        after_fork(self._reset)

    async def similarities(self, query: str, texts: Sequence[str]) -> list[float] | None:
        """Return each text's cosine with the query, or None while the embedder fails."""
        if self._backoff.remaining:
            return None
        try:
            *vectors, wanted = await call_user(self._vectors_of, [*texts, query])  # A deadline needs a loop.
            if any(len(vector) != len(wanted) for vector in vectors):
                raise ValueError("its vectors differ in length")
        except Exception as error:
            self._backoff.fail()
            logger.warning("The embedder failed, so search goes on with words: %s", excerpt(repr(error)))
            return None
        self._backoff.reset()
        cosines, steps = [], Steps()
        for vector in vectors:
            await steps.next()
            cosines.append(sum(map(operator.mul, vector, wanted)))
        return cosines

    async def _vectors_of(self, texts: list[str]) -> list[Sequence[float]]:
        found: dict[str, Sequence[float]] = {}
        async with asyncio.timeout(TIMEOUT):
            while missing := self._take_known(texts, found):
                done: Channel[None] = Channel(0)
                with self._lock:
                    batch = [
                        text for text in missing if text not in self._pending and text not in self._vectors
                    ][:_BATCH]
                    others = self._pending.get(missing[0])
                    self._pending |= dict.fromkeys(batch, done)
                if batch:
                    await self._embed(batch, done)
                elif others is not None:
                    await anext(others, None)
        return [found[text] for text in texts]

    def _take_known(self, texts: list[str], found: dict[str, Sequence[float]]) -> list[str]:
        """Add the vectors that are there to `found`, and return the other texts."""
        with self._lock:
            for text in texts:
                if text not in found and text in self._vectors:
                    self._vectors.move_to_end(text)
                    found[text] = self._vectors[text]
        return [text for text in dict.fromkeys(texts) if text not in found]

    async def _embed(self, batch: list[str], done: Channel[None]) -> None:
        vectors = {}
        try:
            answer = await call_user_off_loop(self.embedder, list(batch))
            vectors = dict(zip(batch, map(_unit_vector, answer), strict=True))
        finally:
            with self._lock:
                self._vectors.update(vectors)
                while len(self._vectors) > _MAX_VECTORS:
                    self._vectors.popitem(last=False)
                for text in batch:
                    del self._pending[text]
            done.close()

    def _reset(self) -> None:
        self._lock, self._pending = threading.Lock(), {}


def _unit_vector(given: Any) -> "array[float]":
    values = [float(value) for value in given]
    if not math.isfinite(length := math.hypot(*values)):
        raise ValueError("a vector is not finite")
    return array("f", (value / (length or 1) for value in values))
