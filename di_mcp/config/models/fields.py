"""The types of the settings' fields. Each takes text, since files and variables deliver text."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    PlainValidator,
    SecretStr,
    TypeAdapter,
    WithJsonSchema,
)

from di_mcp.config.key_shapes import Shape
from di_mcp.config.problems import InvalidError
from di_mcp.config.text import Expanded, Unquoted, as_names, is_off, is_on, with_context_keys
from di_mcp.errors import did_you_mean

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"^\s*(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*([a-z]+)?\s*$")
_IMPORT_STRING = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_BYTE_SIZE = TypeAdapter(ByteSize, config={"defer_build": True})
_SHORTEST_KEY = 32
_ANY_SCALAR = {"type": ["string", "number", "boolean"]}


class Template(SecretStr):
    """A secret text in which `${context:key}` is filled for each caller."""

    kind = "template"

    def __init__(self, secret_value: str) -> None:
        text = with_context_keys(secret_value)
        super().__init__(str(text))
        self._parts = text.parts

    @property
    def context_keys(self) -> tuple[str, ...]:
        return self._parts[1::2]

    def render(self, values: Mapping[str, str]) -> str:
        return "".join(values[part] if index % 2 else part for index, part in enumerate(self._parts))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Template):
            return self._parts == other._parts
        return isinstance(other, SecretStr) and self._parts == (other.get_secret_value(),)

    def __hash__(self) -> int:
        return super().__hash__()


class HeaderValue(Template):
    kind = "header"

    def render(self, values: Mapping[str, str]) -> str:
        return super().render(values).strip(" \t")

    def prefixed(self, prefix: str) -> "HeaderValue":
        return HeaderValue(Expanded.of(prefix + self._parts[0], *self._parts[1:]))


def _template_text(value: Any) -> str:
    text = Expanded.of(value.get_secret_value()) if isinstance(value, SecretStr) else _as_text(value)
    if not isinstance(text, str):
        raise InvalidError("must be text.")
    return text


def _as_template(value: Any) -> Template:
    return value if isinstance(value, Template) else Template(_template_text(value))


def _as_header(value: Any) -> HeaderValue:
    if isinstance(value, HeaderValue):
        return value
    text = _template_text(value)
    if "\n" in text or "\r" in text:
        raise InvalidError("holds a line break.", fix="Remove it; look at the end of the value first.")
    if not (text.isascii() and text.replace("\t", " ").isprintable()):
        raise InvalidError("holds a character that a header cannot carry.", fix="Use printable ASCII.")
    return HeaderValue(text)


def _as_text(value: Any) -> Any:
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    text = value.__fspath__() if hasattr(value, "__fspath__") else value
    if isinstance(text, str) and "\0" in text:
        raise InvalidError("holds a NUL character.")
    return text


def _as_json(value: Any, *, with_templates: bool = False) -> Any:
    """Return a plain JSON value. `with_templates` makes a `Template` of each text that names the context."""
    if isinstance(value, Unquoted):
        return json.loads(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item, with_templates=with_templates) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, with_templates=with_templates) for item in value]
    if with_templates and isinstance(value, str):
        return template if (template := Template(value)).context_keys else template.get_secret_value()
    if isinstance(value, str):
        return str(value)
    is_plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if is_plain or (with_templates and isinstance(value, Template)):
        return value
    raise InvalidError("must be a JSON value.")


def _as_seconds(value: Any) -> float:
    given = value.total_seconds() if isinstance(value, timedelta) else value
    found = _QUANTITY.match(str(given).lower()) if isinstance(given, str | int | float) else None
    seconds = float(found[1]) * _SECONDS.get(found[2] or "s", math.nan) if found else math.nan
    if not math.isfinite(seconds):
        raise InvalidError("must be a number of seconds, or a duration such as 500ms, 30s or 2m.")
    return round(seconds, 9)


def _as_bytes(value: Any) -> int:
    # Alone, pydantic would read 1,5MB as one byte, and refuse 1e6.
    with suppress(ValueError, OverflowError):
        if found := _QUANTITY.match(str(value).lower()):
            return int(float(found[1]) * _BYTE_SIZE.validate_python(f"1{found[2] or 'b'}"))
    raise InvalidError("must be a number of bytes, or a size such as 512KiB or 64MiB.")


def _above_zero(value: float) -> float:
    if value <= 0:
        raise InvalidError("must be more than 0.")
    return value


def _long_enough(key: SecretStr) -> SecretStr:
    if len(key.get_secret_value().strip()) < _SHORTEST_KEY:
        raise InvalidError(
            f"is too short to be a safe key: it needs {_SHORTEST_KEY} characters.",
            fix="Make one with `openssl rand -base64 32`.",
        )
    return key


def _url(*schemes: str) -> AfterValidator:
    def check(text: str) -> str:
        url = text.strip()
        try:
            parts = urlsplit(url)
            valid = parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
        except ValueError:
            valid = False
        if not valid or not url.isprintable() or " " in parts.netloc:
            raise InvalidError(
                f"must be an absolute {' or '.join(schemes)} URL." if url else "is blank.",
                fix=f"Write it as {schemes[0]}://host:port/path, with a password percent-encoded.",
            )
        return url

    return AfterValidator(check)


def _matching(pattern: str, cause: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InvalidError(cause)
        return text

    return AfterValidator(check)


def importable(*words: str) -> AfterValidator:
    """Accept `package.module:attribute`, one of `words`, or any object given in code. Nothing is imported."""

    def check(value: Any) -> Any:
        if isinstance(value, str) and (value in words or _IMPORT_STRING.fullmatch(value)):
            return str(value)
        if isinstance(value, str | int | float | list) or type(value) is dict:
            choices = "".join(f"{word!r}, " for word in words) + ("or " if words else "")
            hint = did_you_mean(value, words) if isinstance(value, str) else ""
            raise InvalidError(f"must be {choices}an import string such as package.module:attribute.{hint}")
        return value

    return AfterValidator(check)


_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})
IMPORT_STRING_SCHEMA = WithJsonSchema({"type": "string"})
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
# For a section: `true` stands for all its defaults, and `false` for no section.
ON_OR_OFF = BeforeValidator(lambda value: {} if is_on(value) else None if is_off(value) else value)

Text = Annotated[str, BeforeValidator(_as_text), WithJsonSchema(_ANY_SCALAR)]
Secret = Annotated[SecretStr, BeforeValidator(_as_text), WithJsonSchema(_ANY_SCALAR)]
EncryptionKey = Annotated[Secret, AfterValidator(_long_enough)]
Header = Annotated[HeaderValue, PlainValidator(_as_header), WithJsonSchema(_ANY_SCALAR)]
Variable = Annotated[Template, PlainValidator(_as_template), WithJsonSchema(_ANY_SCALAR)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_names)]
Json = Annotated[Any, BeforeValidator(_as_json), Shape("json")]
TemplatedJson = Annotated[
    Any,
    BeforeValidator(lambda value: _as_json(value, with_templates=True)),
    Shape("json", holds_templates=True),
]
Seconds = Annotated[float, BeforeValidator(_as_seconds), _TEXT_OR_NUMBER]
Timeout = Annotated[Seconds, AfterValidator(_above_zero)]
Size = Annotated[int, BeforeValidator(_as_bytes), AfterValidator(_above_zero), _TEXT_OR_NUMBER]
Count = Annotated[int, AfterValidator(_above_zero)]
HttpUrl = Annotated[str, _url("https", "http")]
ProxyUrl = Annotated[str, _url("http", "https", "socks5", "socks5h")]
Name = Annotated[str, _matching(r"(?=.*\S)[^\x00-\x1f\x7f]+", "is not a usable name.")]
HeaderName = Annotated[str, _matching(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "is not a valid header name.")]
VariableName = Annotated[str, _matching(r"[^=\x00]+", "is not a valid name for a variable.")]
Importable = Annotated[Any, importable(), IMPORT_STRING_SCHEMA]
ContextKey = Annotated[Text, _matching(r"[^{}\s]+", "must be the name of a context value, such as user_id.")]
ContextKeys = Annotated[tuple[ContextKey, ...], BeforeValidator(as_names)]
