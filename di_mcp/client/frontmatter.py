"""Compares the top of a SKILL.md with its entry.

Servers read it as YAML 1.2, in which `yes` and `2026-01-01` are text. PyYAML would build other values, so
its parser's events are compared instead. That ends at the first difference, however the file goes on.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

_MAX_CHARACTERS = 65_536

_BLOCK = re.compile(r"---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)
_WORDS = {
    spelling: value
    for word, value in {"": None, "~": None, "null": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_WITH_BASE = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


def difference(text: str, expected: dict[str, Any]) -> str | None:
    """Say how the file's frontmatter differs from the entry's, if it does."""
    if (block := _BLOCK.match(text, 0, _MAX_CHARACTERS)) is None:
        return f"it has no frontmatter that ends within {_MAX_CHARACTERS} characters"
    events = yaml.parse(block[1], Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))  # libyaml is optional
    comparison = _Comparison(events)
    try:
        if comparison.is_only_document(expected):
            return None
    except (yaml.YAMLError, ValueError, OverflowError):
        return "its frontmatter is not YAML"
    return "its frontmatter differs" + (f" in {comparison.field[:80]!r}" if comparison.field else "")


class _Comparison:
    """Reads the events in step with the entry.

    Attributes:
        field: The top-level key at which it has arrived.
    """

    def __init__(self, events: Iterator[Any]) -> None:
        self.field = ""
        self._events = events
        self._anchors: dict[str, str] = {}

    def is_only_document(self, expected: dict[str, Any]) -> bool:
        first = next((each for each in self._events if isinstance(each, yaml.NodeEvent)), None)
        is_same = isinstance(first, yaml.MappingStartEvent) and self._has_fields(expected, is_top=True)
        return is_same and not any(isinstance(each, yaml.NodeEvent) for each in self._events)

    def _matches(self, event: Any, value: Any) -> bool:
        if isinstance(event, yaml.AliasEvent):
            return self._anchors.get(str(event.anchor)) == json.dumps(value, sort_keys=True)
        if getattr(event, "anchor", None):
            self._anchors[event.anchor] = json.dumps(value, sort_keys=True)
        if isinstance(event, yaml.MappingStartEvent):
            return isinstance(value, dict) and self._has_fields(value, is_top=False)
        if isinstance(event, yaml.SequenceStartEvent):
            is_same = isinstance(value, list) and all(
                self._matches(next(self._events), item) for item in value
            )
            return is_same and isinstance(next(self._events), yaml.SequenceEndEvent)
        if not isinstance(event, yaml.ScalarEvent) or event.tag not in (None, "tag:yaml.org,2002:str"):
            return False
        found = event.value if event.style or event.tag else _unquoted(event.value)
        return bool(found == value) and isinstance(found, bool) == isinstance(value, bool)

    def _has_fields(self, expected: dict[str, Any], *, is_top: bool) -> bool:
        unseen = dict(expected)
        while isinstance(key := next(self._events), yaml.ScalarEvent):
            self.field = key.value if is_top else self.field
            if key.value not in unseen or not self._matches(next(self._events), unseen.pop(key.value)):
                return False
        self.field = next(iter(unseen), "") if is_top else self.field
        return isinstance(key, yaml.MappingEndEvent) and not unseen


def _unquoted(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _WITH_BASE.fullmatch(text):
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)
