"""Text on its way from a source to a model: how it was written, and which boolean or list it spells."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from di_mcp.config.problems import InvalidError

_CONTEXT_REFERENCE = re.compile(r"\$(\$\{context:)|\$\{context:([^{}]+)\}")
_JSON_SCALAR = re.compile(r"true|false|0|-?[1-9]\d{0,17}|-?(0|[1-9]\d*)\.\d+")
_BOOLEAN = TypeAdapter(bool, config={"defer_build": True})


class Unquoted(str):
    """A number or a boolean as it was typed. It stays text unless its key takes any JSON value."""


class Verbatim(str):
    """Text from a YAML block or from single quotes, where a backslash is no escape."""


class GuessedTransport(str):
    """A transport that was guessed from a URL. It is dropped if a later layer replaces that URL."""


class Expanded(str):
    """Final text: nothing in it is expanded again.

    Attributes:
        substituted: Each value that was put into it, with the name of its variable or file.
        parts: Literal text and context keys in turn, starting and ending with text.
    """

    substituted: Mapping[str, str]
    parts: tuple[str, ...]

    @classmethod
    def of(cls, *parts: str, substituted: Mapping[str, str] | None = None) -> "Expanded":
        text = cls("".join(f"${{context:{part}}}" if index % 2 else part for index, part in enumerate(parts)))
        text.parts = parts
        text.substituted = substituted or {}
        return text


def misplaced_context(key: str = "") -> InvalidError:
    return InvalidError(
        "${context:...} works only in headers, env, auth.bearer, an assertion and a tool's hidden argument.",
        fix="Send the value in one of those. If each tenant has an address of its own, use `tenant_clients`.",
        key=key,
    )


def with_context_keys(text: str) -> Expanded:
    """Find the `${context:key}` in text that has no other variables. `$${context:` is a literal."""
    if isinstance(text, Expanded):
        return text
    first, *rest = _CONTEXT_REFERENCE.split(text)
    parts = [first]
    for escaped, key, literal in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if escaped:
            parts[-1] += escaped + literal
        else:
            parts += [key, literal]
    return Expanded.of(*parts)


def reads_as_json(text: str) -> bool:
    """Tell whether `text` loses nothing as a number or boolean: `1.5`, but not `1.10` or `010`."""
    return _JSON_SCALAR.fullmatch(text) is not None and json.dumps(json.loads(text)) == text


def is_on(value: Any) -> bool:
    """Tell whether pydantic reads the value as true, as it does `true`, `yes`, `on` and `1`."""
    return _as_boolean(value) is True


def is_off(value: Any) -> bool:
    """Tell whether pydantic reads the value as false. What is no boolean is neither on nor off."""
    return _as_boolean(value) is False


def _as_boolean(value: Any) -> bool | None:
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        return None


def children(value: Any) -> Iterable[Any]:
    """Return the values directly inside a list or a mapping, and none for any other value."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else ()


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy of nested lists and dicts, with every string in them changed."""
    if type(value) is dict:  # A subclass is the user's own object, such as a policy.
        return {key: map_strings(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> Iterator[str]:
    """Yield every string in nested lists and mappings."""
    if isinstance(value, str):
        yield value
    for item in children(value):
        yield from strings_in(item)


def substitutions_in(value: Any) -> dict[str, str]:
    """Return each value substituted anywhere in `value`, with the name of its variable or file."""
    texts = (text for text in strings_in(value) if isinstance(text, Expanded))
    return {inserted: name for text in texts for inserted, name in text.substituted.items() if inserted}


def as_names(value: Any) -> Any:
    """Turn `a,b` or `["a", "b"]` into a list. Return a value that is not text unchanged."""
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
