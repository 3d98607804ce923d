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
_MOST_RESTARTS = 200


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
    values, at, restarts = _values(data), 0, 0
    for value in islice(values, _MOST_VALUES):
        if (found := _find(text, value, at)) < 0:  # Mostly they come in the same order.
            restarts += 1
            if restarts > _MOST_RESTARTS or (found := _find(text, value, 0)) < 0:
                return False
        at = found
    return next(values, None) is None or text[:100].lstrip().startswith(("{", "["))


def _values(data: Any) -> Iterator[str | float]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values(item)
    elif data not in (None, ""):
        yield data


def _find(text: str, value: str | float, start: int) -> int:
    """Return where a spelling of the value begins, or -1. The 7 in "17 items" is none."""
    for spelling in _spellings(value):
        at = start
        for _ in range(_MOST_RESTARTS):
            if (at := text.find(spelling, at, start + len(spelling) + _LONGEST_PARSED)) < 0:
                break
            end = at + len(spelling)
            if not (_joins(text[at - 1 : at], spelling[0]) or _joins(text[end : end + 1], spelling[-1])):
                return at
            at += 1
    return -1


def _spellings(value: str | float) -> Iterator[str]:
    yield str(value)
    if isinstance(value, str):
        yield from (json.dumps(value, ensure_ascii=each)[1:-1] for each in (False, True))
    else:
        yield json.dumps(value).removesuffix(".0")


def _joins(neighbour: str, edge: str) -> bool:
    return neighbour.isascii() and neighbour.isalnum() and edge.isalnum()
