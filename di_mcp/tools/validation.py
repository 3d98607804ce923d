"""The interceptor behind `tools.validate`.

A server's schema can make a check take for ever, so each runs in a thread of its own, within a time limit.
"""

import itertools
import math
import re
import sys
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from mcp_types import TextContent

from di_mcp.client.arguments import as_json
from di_mcp.errors import ProtocolError, ToolArgumentsError
from di_mcp.extras import needs_extra
from di_mcp.redaction import excerpt
from di_mcp.runtime import call_user_off_loop
from di_mcp.tool_result import ToolResult
from di_mcp.tools.interceptors import CallNext, ToolCall
from di_mcp.tools.sources import ToolSource

with needs_extra("validate", "`tools.validate`"):
    import jsonschema
    import referencing
    import referencing.exceptions
    import regex

_MOST_PROBLEMS = 10
_SECONDS, _SECONDS_FOR_TENANT = 30.0, 2.0
_MATCH_SECONDS = 1.0
_CALLS_BETWEEN_LOOKS, _CALLS_BETWEEN_PAUSES = 50, 1000
_PAUSE_FACTOR = 4
# Compiling a pattern writes each repeat out, as often as it must match and once more.
_LONGEST_PATTERN, _LARGEST_PATTERN, _LARGEST_KEPT_PATTERN = 2_000, 20_000, 200
_REPEAT = re.compile(r"(\)?)(?:\+|\{(\d+))")
# Recursion, spaced-out and fuzzy patterns, whose cost cannot be told. JSON Schema has none of them.
_BEYOND_THE_STANDARD = re.compile(r"\(\?(?![:=!<]|P<|[aimsu]+[:)])|\{[\d<=+ ]*[deis][\d<=+,deis ]*[:}]")
# With no way to retrieve anything, a `$ref` to the network fails instead of being fetched.
_NO_NETWORK: referencing.Registry[Any] = referencing.Registry()
# The tenant of each check that is under way.
_checking: list[object] = []


class SchemaValidation:
    """Checks one tool's arguments before a call, and its structured result after."""

    def __init__(self, hidden: Container[str], source: ToolSource) -> None:
        self._hidden = hidden
        self._source = source
        self._validators: dict[str, jsonschema.protocols.Validator] = {}

    async def __call__(self, call: ToolCall, call_next: CallNext) -> ToolResult:
        # A model could not correct a hidden value, and must not read it in the error.
        arguments = {name: value for name, value in call.arguments.items() if name not in self._hidden}
        if problems := await self._problems(call, "input", call.tool.input_schema, as_json(arguments)):
            raise ToolArgumentsError(
                f"the arguments of {call.name!r} do not fit its schema:\n{problems}",
                client=call.client_name,
                fix="Correct them and call again.",
            )
        result = await call_next(call)
        if result.is_error or call.tool.output_schema is None:
            return result
        try:
            problems = await self._problems(call, "output", call.tool.output_schema, result.data)
        except ProtocolError as error:  # The tool has run, so its result must not be lost.
            problems = error.reason
        if not problems:
            return result
        verdict = TextContent(
            text=f"The tool ran, but its result does not fit its output schema:\n{problems}"
        )
        return result.model_copy(update={"content": [verdict, *result.content], "is_error": True})

    async def _problems(self, call: ToolCall, side: str, schema: dict[str, Any], value: Any) -> str:
        problems: str = await call_user_off_loop(self._check, call, side, schema, value)
        return problems

    def _check(self, call: ToolCall, side: str, schema: dict[str, Any], value: Any) -> str:
        tenant = self._source.subject_in(call.context).tenant if self._source.belongs_to_tenant else None
        try:
            with _time_limit(tenant):
                if side not in self._validators:
                    self._validators[side] = _validator(schema)
                found = list(itertools.islice(self._validators[side].iter_errors(value), _MOST_PROBLEMS))
            with self._source.masking(call.context):
                return "\n".join(f"- {excerpt(each.json_path)}: {excerpt(each.message)}" for each in found)
        except (_TooSlow, TimeoutError):
            cause = "that takes too long"
        except jsonschema.SchemaError as error:
            cause = error.message
        except referencing.exceptions.Unresolvable as error:
            cause = f"the reference {error.ref!r} leads nowhere, and none is ever fetched"
        except RecursionError:
            cause = "it refers to itself without end"
        raise ProtocolError(
            f"the {side} schema of {call.name!r} cannot be checked: {excerpt(cause)}.",
            client=call.client_name,
            fix="Turn `tools.validate` off for this client, or exclude the tool.",
        )


def _validator(schema: dict[str, Any]) -> jsonschema.protocols.Validator:
    kind: Any = None if "$schema" in schema else jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, default=kind)
    if kind is None:
        raise jsonschema.SchemaError(f"the dialect {schema['$schema']!r} is not supported")
    kind.check_schema(schema, format_checker=None)
    # These keywords would match with `re`, which nothing can interrupt.
    additional = kind.VALIDATORS["additionalProperties"]
    keywords = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": lambda validator, allowed, value, schema: additional(
            validator, allowed, value, _with_matches_as_properties(schema, value)
        ),
    }
    if "patternProperties" in repr(schema):
        keywords["unevaluatedProperties"] = lambda *_: ()
    limited = jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
    validator: jsonschema.protocols.Validator = limited(_without_dialects(schema), registry=_NO_NETWORK)
    return validator


def _without_dialects(node: Any) -> Any:
    """A part that names its dialect would be checked by the library's own keywords."""
    if isinstance(node, dict):
        return {
            key: _without_dialects(each)
            for key, each in node.items()
            if key != "$schema" or not isinstance(each, str)
        }
    return list(map(_without_dialects, node)) if isinstance(node, list) else node


def _matches(pattern: str, text: str) -> bool | None:
    """Return None for a pattern that is left to the server: a huge one, or one of another dialect."""
    if len(pattern) > _LONGEST_PATTERN or _BEYOND_THE_STANDARD.search(pattern):
        return None
    repeats = [(of_group, int(count or 1) + 1) for of_group, count in _REPEAT.findall(pattern)]
    size = len(pattern) + sum(count for of_group, count in repeats if not of_group)
    size *= math.prod(count for of_group, count in repeats if of_group)
    if size > _LARGEST_PATTERN:
        return None
    try:
        compiled = regex.compile(pattern, cache_pattern=size < _LARGEST_KEPT_PATTERN)
    except regex.error:
        return None
    return compiled.search(text, timeout=_MATCH_SECONDS, concurrent=True) is not None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for pattern, name in itertools.product(patterns, value if isinstance(value, dict) else ()):
        if _matches(pattern, name):
            yield from validator.descend(value[name], patterns[pattern], path=name, schema_path=pattern)


def _with_matches_as_properties(schema: dict[str, Any], value: Any) -> dict[str, Any]:
    patterns, names = schema.get("patternProperties", ()), value if isinstance(value, dict) else ()
    matched = [name for name in names if any(_matches(each, name) is not False for each in patterns)]
    return {"properties": dict.fromkeys([*schema.get("properties", ()), *matched])}


class _TooSlow(BaseException):
    """It is no `Exception`, so that the library does not take it for a failed match."""


@contextmanager
def _time_limit(tenant: object) -> Iterator[None]:
    """Stop this thread's Python code when it has had its time on the processor. The loops run in between."""
    calls, resumed, profiler = itertools.count(1), time.thread_time(), sys.getprofile()
    until = resumed + (_SECONDS if tenant is None else _SECONDS_FOR_TENANT)

    def look(frame: object, event: str, argument: object) -> None:
        nonlocal resumed
        if event != "c_call":  # Other events also come while a generator is collected, where a raise is lost.
            return
        if not (count := next(calls)) % _CALLS_BETWEEN_LOOKS and time.thread_time() > until:
            raise _TooSlow
        if not count % _CALLS_BETWEEN_PAUSES:
            # However many checks a tenant has, together they leave most of the interpreter to others.
            others = 0 if tenant is None else _checking.count(tenant) - 1
            time.sleep(_PAUSE_FACTOR * others * (time.thread_time() - resumed))
            resumed = time.thread_time()

    _checking.append(tenant)
    if profiler is None:  # A thread has room for one, and a developer's own comes first.
        sys.setprofile(look)
    try:
        yield
    finally:
        if profiler is None:
            sys.setprofile(None)
        _checking.remove(tenant)
