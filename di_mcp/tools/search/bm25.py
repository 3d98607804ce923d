"""Ranks tools by their words, in any script: BM25F, which weighs each field and its length apart."""

import functools
import math
import re
import unicodedata
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

import Stemmer

from di_mcp.tools.exposure import ExposedTool

_SATURATION, _LENGTH_WEIGHT = 1.2, 0.75
# Of the name, the client's name, the description and the arguments.
_FIELD_WEIGHTS = (3.0, 1.0, 1.0, 0.3)
_LONGEST_FIELD = 10_000

_fields: weakref.WeakKeyDictionary[ExposedTool, list[Counter[str]]] = weakref.WeakKeyDictionary()


class WordIndex:
    """The words of one caller's tools, so that no other tool has a say in the ranking."""

    def __init__(self, tools: Sequence[ExposedTool]) -> None:
        documents = [_fields.get(tool) or _fields.setdefault(tool, _terms_by_field(tool)) for tool in tools]
        averages = [fmean(terms.total() for terms in field) or 1 for field in zip(*documents, strict=True)]
        self._postings: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for position, document in enumerate(documents):
            counts: dict[str, float] = defaultdict(float)
            for terms, weight, average in zip(document, _FIELD_WEIGHTS, averages, strict=True):
                scale = weight / (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * terms.total() / average)
                for term, count in terms.items():
                    counts[term] += scale * count
            for term, weighted in counts.items():
                self._postings[term].append((position, weighted / (weighted + _SATURATION)))
        self._size = len(tools)

    def scores(self, query: str) -> dict[int, float]:
        """Return the score of each tool that shares a word with the query, by its position."""
        scores: dict[int, float] = defaultdict(float)
        for term in dict.fromkeys(terms_in(query)):
            postings = self._postings.get(term, ())
            rarity = math.log(1 + (self._size - len(postings) + 0.5) / (len(postings) + 0.5))
            for position, weight in postings:
                scores[position] += rarity * weight
        return scores


def _terms_by_field(tool: ExposedTool) -> list[Counter[str]]:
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
    return [Counter(terms_in(text[:_LONGEST_FIELD])) for text in texts]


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
    folded = unicodedata.normalize("NFC", "".join(map(_folded, unicodedata.normalize("NFKD", text))))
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
