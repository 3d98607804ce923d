"""The best tools for a query."""

import heapq
import re
from collections.abc import Mapping, Sequence

from di_mcp.errors import UsageError
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.search.meaning import Embeddings

_SHARE_OF_WORDS = 0.3
_LONGEST_TEXT = 2_000


async def best_tools(
    query: str, tools: Sequence[ExposedTool], limit: int, embeddings: Embeddings | None
) -> list[ExposedTool]:
    """Rank a caller's tools by their words and, with an embedder, by their meaning."""
    from di_mcp.tools.search.bm25 import scores_by_words

    if not (isinstance(query, str) and isinstance(limit, int) and limit > 0):
        raise UsageError("A search needs text, and a limit of 1 or more.")
    query = query[:_LONGEST_TEXT].strip()
    if not (query and tools):
        return []
    scores = await scores_by_words(query, tools)
    if embeddings:
        texts = [*map(_text_of, tools)]
        shared = [text for text, tool in zip(texts, tools, strict=True) if not tool.source.belongs_to_tenant]
        if cosines := await embeddings.similarities(query, texts, shared):
            scores = _blended(scores, cosines)
    ranked = [tools[at] for at in heapq.nlargest(limit, scores, key=scores.__getitem__)]
    named = _named_in(query, tools)
    return list(dict.fromkeys(named + ranked))[: max(limit, len(named))]


def _named_in(query: str, tools: Sequence[ExposedTool]) -> list[ExposedTool]:
    """Return the tools whose names the query has. In a sentence, a name such as "list" is only a word."""
    words = {word.strip(".-") for word in re.findall(r"[\w.-]+", query)}
    exposed = {tool.name for tool in tools}
    names = {word for word in words if not (word.isalpha() and word[1:].islower())}
    if words <= exposed:
        names = words
    originals = names - exposed
    return [tool for tool in tools if tool.name in names or (tool.original_name in originals)]


def _text_of(tool: ExposedTool) -> str:
    return f"{tool.original_name.replace('_', ' ')}: {tool.description[:_LONGEST_TEXT]}"[:_LONGEST_TEXT]


def _blended(words: Mapping[int, float], cosines: list[float]) -> dict[int, float]:
    """Each kind of score is first scaled to run from 0 to 1."""
    best, lowest = max(words.values(), default=1.0), min(cosines)
    spread = (max(cosines) - lowest) or 1.0
    return {
        at: _SHARE_OF_WORDS * words.get(at, 0.0) / best + (1 - _SHARE_OF_WORDS) * (cosine - lowest) / spread
        for at, cosine in enumerate(cosines)
    }
