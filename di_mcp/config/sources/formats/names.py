"""A list of names that is written as one text, with commas or as JSON."""

import json
import re
from contextlib import suppress
from typing import Any

from di_mcp.config.problems import InvalidError


def as_names(value: Any) -> Any:
    """Read one text as the list that it spells. Taken for one glob, it would match nothing."""
    if not isinstance(value, str):
        return value
    if not re.match(r'\s*\[\s*["\]]', value):
        return [name.strip() for name in value.split(",") if name.strip()]
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise InvalidError("is not a valid JSON list.", fix='Write it as ["a", "b"], or as a,b.') from None


def names_in(value: Any) -> list[Any]:
    """Return the names in a value that is not validated yet, and none if it is no list."""
    with suppress(InvalidError):  # the model will say what is wrong with it
        value = as_names(value)
    return list(value) if isinstance(value, list | tuple) else []
