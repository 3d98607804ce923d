"""Ranks tools by their words, in any script: BM25F, which weighs each field and its length apart."""

import functools
import itertools
import math
import re
import unicodedata
import weakref
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import Stemmer

from di_mcp.runtime.pacing import Steps
from di_mcp.tools.exposure import ExposedTool

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
# Of the name, the client's name, the description and the arguments.
_FIELD_WEIGHTS = (3.0, 1.0, 1.0, 0.3)
_LONGEST_FIELD = 10_000

# Each word of a query is sought in every tool.
_MOST_QUERY_TERMS = 64
_TOOLS_IN_STEP = 100


class _Document(NamedTuple):
    """A tool's words, each between two spaces. An index of them would take many times the memory.

    Attributes:
        fields: The words of each field.
        lengths: How many each has.
    """

    fields: tuple[bytes, ...]
    lengths: tuple[int, ...]


_documents: weakref.WeakKeyDictionary[ExposedTool, _Document] = weakref.WeakKeyDictionary()


async def scores_by_words(query: str, tools: Sequence[ExposedTool]) -> dict[int, float]:
    """Return the score of each tool that shares a word with the query, by its position.

    The statistics are those of these tools alone, so that no other caller's have a say in the ranking.
    """
    documents, steps = [], Steps()
    for tool in tools:
        if (document := _documents.get(tool)) is None:
            await steps.next()
            document = _documents[tool] = _document_of(tool)
        documents.append(document)
    averages = [fmean(field) or 1 for field in zip(*(each.lengths for each in documents), strict=True)]
    words = [f" {term} ".encode() for term in dict.fromkeys(terms_in(query))][:_MOST_QUERY_TERMS]
    frequencies = {word: array("d", [0.0]) * len(tools) for word in words}
    for first in range(0, len(documents), _TOOLS_IN_STEP):
        fields = [field for each in documents[first : first + _TOOLS_IN_STEP] for field in each.fields]
        text, ends = b"".join(fields), list(itertools.accumulate(map(len, fields)))
        for word in words:
            await steps.next()
            end = 0
            while (start := text.find(word, end)) >= 0:
                index = bisect(ends, start)
                end, (position, field) = ends[index], divmod(index, len(_FIELD_WEIGHTS))
                length = documents[first + position].lengths[field] / averages[field]
                weight = _FIELD_WEIGHTS[field] / (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length)
                frequencies[word][first + position] += text.count(word, start, end) * weight
    scores: dict[int, float] = defaultdict(float)
    for of_word in frequencies.values():
        await steps.next()
        found = list(itertools.compress(enumerate(of_word), of_word))
        rarity = math.log(1 + (len(tools) - len(found) + 0.5) / (len(found) + 0.5))
        for position, frequency in found:
            scores[position] += rarity * frequency / (frequency + _SATURATION)
    return scores


def _document_of(tool: ExposedTool) -> _Document:
    properties = tool.input_schema["properties"]
    arguments = " ".join(
        f"{name} {own.get('description', '') if isinstance(own, dict) else ''}"
        for name, own in (properties.items() if isinstance(properties, dict) else ())
    )
    # A tool that was renamed is known to the model by that name.
    name = (
        tool.original_name if tool.name.endswith(tool.original_name) else f"{tool.original_name} {tool.name}"
    )
    texts = (name, tool.client_name, tool.description, arguments)
    fields = [terms_in(text[:_LONGEST_FIELD])[: len(text)] for text in texts]
    encoded = tuple("".join(f" {term} " for term in terms).encode() for terms in fields)
    return _Document(encoded, tuple(map(len, fields)))


_CAMEL_CASE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_MIXED_CASE_WORD = re.compile(r"(?<![A-Za-z])[A-Z]?[a-z]+[A-Z][A-Za-z]*")
_ASCII_WORD = re.compile(r"[a-z]+|[0-9]+")
# Scripts that put no space between words, or join endings to them: Thai, Lao, Myanmar, Khmer, CJK and Hangul.
_UNSPACED = re.compile(r"([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+)")
_STOP_WORDS = """
a about all also am an and any are as at be been but by can could did do does for from had has have how i if
in into is it its just like me my need of on or our please should so some than that the their them then there
these they this those to us want was we were what when where which who why will with would you your
"""
_IGNORED = frozenset(_STOP_WORDS.split())
_stem = Stemmer.Stemmer("english").stemWord


def terms_in(text: str) -> list[str]:
    # "GitHub" counts whole and in parts, since people also type "github", and `getUser` means "get user".
    text = " ".join([_CAMEL_CASE.sub(" ", text), *_MIXED_CASE_WORD.findall(text)]).casefold()
    words = _ASCII_WORD.findall(text) if text.isascii() else _words_in_any_script(text)
    return [_stem(word) for word in words if word not in _IGNORED]


def _words_in_any_script(text: str) -> list[str]:
    folded = unicodedata.normalize(
        "NFC", "".join(map(_folded, unicodedata.normalize("NFKD", text)[: 4 * len(text)]))
    )
    words: list[str] = []
    for index, part in enumerate(_UNSPACED.split(folded)):
        words += [part[at : at + 2] for at in range(max(1, len(part) - 1))] if index % 2 else part.split()
    return words


@functools.lru_cache(maxsize=16_384)
def _folded(char: str) -> str:
    """Drop accents, and keep the marks that other scripts write their vowels with."""
    if "\u0300" <= char <= "\u036f":
        return ""
    return char if unicodedata.category(char)[0] in "LMN" else " "
