"""The references of a JSON Schema to its own parts, such as `#/$defs/Item`."""

from typing import Any, TypeGuard
from urllib.parse import unquote


def is_pointer(reference: object) -> TypeGuard[str]:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def steps(reference: object) -> list[str]:
    """Return the keys that a pointer leads through. Anything else has none."""
    parts = unquote(reference).split("/")[1:] if is_pointer(reference) else []
    return [part.replace("~1", "/").replace("~0", "~") for part in parts]


def follow(document: Any, reference: object) -> Any:
    """Return what a pointer leads to, or None."""
    value = document if is_pointer(reference) else None
    for step in steps(reference):
        if isinstance(value, dict):
            value = value.get(step)
        elif isinstance(value, list) and step.isdecimal() and len(step) < 10 and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
