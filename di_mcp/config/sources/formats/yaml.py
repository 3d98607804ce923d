"""Reads YAML from the parser's events, so that scalars stay as typed and each key has its line."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from di_mcp.config.problems import InvalidError, logger
from di_mcp.config.text import Unquoted, Verbatim, children, reads_as_json
from di_mcp.config.tree import Expansion, Origin, Source, Table, TooDeepError, check_depth

_NULLS = {"", "~", "null", "Null", "NULL"}
# YAML takes a no-break space for a letter, so one that stands for a space changes the structure.
_NO_BREAK_LINE = re.compile(r"(?m)^[ -]*+([\w.-]++:? *+)?\u00a0")
_NO_BREAK_ENTRY = re.compile(r"(-|[\w.-]+:)?\u00a0")
_NO_BREAK_IN_KEY = re.compile(r"^-?\u00a0|:\u00a0|\u00a0$")
_SYNTAX_FIX = (
    "Indent with spaces. Put 'single quotes' round text with *, \\, ': ' or, inside [] and {}, ${...}."
)


def parse_yaml(text: str, source: Source) -> list[Any]:
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))  # libyaml is optional
    try:
        return _Builder(events, source).documents()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, cause = (mark.line + 1, f"{error.problem} (column {mark.column + 1})") if mark else (0, "")
    except yaml.YAMLError:
        line, cause = 0, "it holds a control character"
    if "maximum nesting" in cause:  # libyaml looks ahead, and may meet its own limit first
        raise TooDeepError(line=line)
    if (found := _NO_BREAK_LINE.search(text)) and (first := text.count("\n", 0, found.end()) + 1) <= line:
        raise _no_break_space(first)
    raise InvalidError(f"YAML syntax error: {cause}.", fix=_SYNTAX_FIX, line=line)


class _Builder:
    def __init__(self, events: Iterator[Any], source: Source) -> None:
        self._events = events
        self._source = source
        self._key_line = 0
        self._anchors: dict[str, Any] = {}
        self._aliased = Expansion("its aliases expand to", "Put shared values under `defaults`.")

    def documents(self) -> list[Any]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        return [self._value(next(self._events), 0) for _ in starts]

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        check_depth(depth, line=_line(event))
        if event.tag and event.tag.rpartition(":")[2] not in {"str", "int", "float", "bool", "map", "seq"}:
            raise InvalidError(
                "YAML tags are not supported.", fix="Quote text that starts with !.", line=_line(event)
            )
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            self._check_spaces(event)
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._until(yaml.SequenceEndEvent)]
        else:
            value = self._table(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            fix = "Quote text that starts with *."
            raise InvalidError("an alias refers to no earlier anchor.", fix=fix, line=_line(event))
        value = self._anchors[event.anchor]
        self._aliased.add_copies(value, line=_line(event))
        check_depth(depth + _height(value), line=_line(event))
        return value

    def _table(self, depth: int) -> Table:
        table = Table()
        for key in self._until(yaml.MappingEndEvent):
            if isinstance(key, yaml.MappingStartEvent) and key.flow_style:
                cause = "holds {{...}} without quotes, which YAML takes for a mapping."
                raise InvalidError(cause, fix="Put 'single quotes' round the value.", line=_line(key))
            if not isinstance(key, yaml.ScalarEvent):
                raise InvalidError("a key must be plain text.", fix=_SYNTAX_FIX, line=_line(key))
            if not key.style and _NO_BREAK_IN_KEY.search(key.value):
                raise _no_break_space(_line(key))
            self._key_line = _line(key)
            table.add(key.value, self._value(next(self._events), depth), Origin(self._source, _line(key)))
        shared = table.pop("<<", [])
        for other in shared if isinstance(shared, list) else [shared]:
            if not isinstance(other, Table):
                raise InvalidError("<< takes a mapping, or a list of them.", line=table.origins["<<"].line)
            for name in other:
                if name not in table:
                    table.put(name, other[name], other.origins[name])
        return table

    def _check_spaces(self, event: Any) -> None:
        if event.style or "\u00a0" not in event.value:
            return
        if _NO_BREAK_ENTRY.match(event.value) and _line(event) > self._key_line:
            raise _no_break_space(_line(event))
        if "\u00a0" in (event.value[0], event.value[-1]):
            where = Origin(self._source, _line(event))
            logger.warning("%s: a value starts or ends with a no-break space, which is kept.", where)

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event


def _scalar(event: Any) -> str | None:
    text: str = event.value
    if event.style in ("'", "|", ">"):
        return Verbatim(text)
    if event.style or (event.tag or "").endswith(":str"):
        return text
    if text in _NULLS:
        return None
    return Unquoted(text) if reads_as_json(text) else text


def _height(value: Any) -> int:
    return max((1 + _height(item) for item in children(value)), default=0)


def _no_break_space(line: int) -> InvalidError:
    cause = "holds a no-break space, which YAML does not take for a space."
    return InvalidError(cause, fix="Replace the no-break spaces with plain ones.", line=line)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
