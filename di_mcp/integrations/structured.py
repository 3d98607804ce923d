"""Decides whether a model needs a result's structured content beside its text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from mcp_types import Tool

# These bound the work on a large result. Past them, the data counts as new unless the text is JSON itself.
_LONGEST_PARSED = 1_000_000
_MOST_VALUES = 5_000
# Counted in characters that are searched. Each attempt counts as some, too.
_MOST_EFFORT, _ATTEMPT = 30_000_000, 1000


def has_own_ui(tool: Tool) -> bool:
    """Tell whether the tool's structured content is meant for a page that shows it to the user."""
    meta = tool.meta or {}
    ui = meta.get("ui")
    return (isinstance(ui, dict) and "resourceUri" in ui) or not meta.keys().isdisjoint(
        ("ui/resourceUri", "openai/outputTemplate")
    )


def holds_all_values(text: str, data: Any) -> bool:
    """Tell whether each string, number and boolean of the data stands in the text."""
    if len(text) <= _LONGEST_PARSED:
        with suppress(ValueError, RecursionError):
            # The official SDKs wrap a value that is no object.
            if data in ((parsed := json.loads(text)), {"result": parsed}):
                return True
    values, at, search = _values(data), 0, _Search(text)
    for value in islice(values, _MOST_VALUES):
        # Mostly they come in the same order.
        if (at := search.find(value, at)) < 0 and (at := search.find(value, 0)) < 0:
            return False
    return next(values, None) is None or text[:100].lstrip().startswith(("{", "["))


def _values(data: Any) -> Iterator[str | float]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    elif data not in (None, ""):
        yield data


class _Search:
    """Seeks values in one text, with a bounded effort for all of them."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._effort = 0

    def find(self, value: str | float, start: int) -> int:
        """Return where a spelling of the value begins, or -1. The 7 in "17 items" is none."""
        text = self._text
        for spelling in _spellings(value):
            at, limit = start, min(len(text), start + len(spelling) + _LONGEST_PARSED)
            while self._effort < _MOST_EFFORT:
                found = text.find(spelling, at, limit)
                self._effort += _ATTEMPT + (limit if found < 0 else found) - at
                if found < 0:
                    break
                at, end = found + 1, found + len(spelling)
                if not (
                    _joins(text[found - 1 : found], spelling[0]) or _joins(text[end : end + 1], spelling[-1])
                ):
                    return found
        return -1


def _spellings(value: str | float) -> Iterator[str]:
    yield str(value)
    if isinstance(value, str):
        yield from (json.dumps(value, ensure_ascii=each)[1:-1] for each in (False, True))
    else:
        yield json.dumps(value).removesuffix(".0")


def _joins(neighbour: str, edge: str) -> bool:
    return neighbour.isascii() and neighbour.isalnum() and edge.isalnum()
