"""A tool's arguments, as callers and models give them."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from di_mcp.errors import ToolArgumentsError

Arguments = Mapping[str, Any] | str | bytes | None


def parse_arguments(arguments: Arguments, tool: str, client: str) -> dict[str, Any]:
    """Return a new dict. Blank arguments mean none."""
    value: Any = arguments
    if type(value) is dict:
        return value.copy()
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            raise _malformed(f"are not valid JSON: {error}", tool, client) from None
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise _malformed(f"must be a JSON object, not {type(value).__name__}", tool, client)
    return dict(value)


def as_json(value: Any) -> Any:
    """Return the value as JSON would carry it."""
    return to_jsonable_python(
        value, fallback=lambda other: dict(other) if isinstance(other, Mapping) else str(other)
    )


def _malformed(problem: str, tool: str, client: str) -> ToolArgumentsError:
    return ToolArgumentsError(
        f"the arguments of {tool!r} {problem}.",
        client=client,
        fix='Pass a mapping, or JSON such as {"name": "value"}.',
    )
