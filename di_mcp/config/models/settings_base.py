"""The base of all settings models: frozen, compared by value, and with secrets masked when printed."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SecretStr,
    SerializerFunctionWrapHandler,
    ValidationError,
    field_serializer,
    model_validator,
)

from di_mcp.config.key_shapes import shape_of
from di_mcp.config.models import masking
from di_mcp.config.problems import config_error, problems_in
from di_mcp.config.text import Expanded, map_strings, misplaced_context, substitutions_in, with_context_keys
from di_mcp.redaction import MASK, Secrets


def setting(description: str, *, default: Any = None) -> Any:
    """Declare a key that may be left out."""
    return Field(default=default, description=description)


def section(description: str) -> Any:
    """Declare a group of keys, which has all its defaults if it is left out."""
    return Field(default={}, validate_default=True, description=description)


class Settings(BaseModel):
    """The base of the settings models. A field of type `SecretStr` is masked everywhere."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        hide_input_in_errors=True,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    # Substituted values that the other fields must not show.
    _hidden: tuple[str, ...] = PrivateAttr(())
    # Held so that `redact` knows these secrets for as long as the settings live.
    _secrets: Secrets | None = PrivateAttr(None)

    if not TYPE_CHECKING:  # type checkers keep the signature that they derive from the fields

        def __init__(self, /, **keys):  # noqa: ANN003, ANN204
            try:
                return super().__init__(**keys)
            except ValidationError as error:
                problems = list(problems_in(error, type(self)))
            raise config_error(problems)  # out here, so that no cause holds the input

        # Nested models must not go through __init__, or the first bad one would hide the others.
        __init__.__pydantic_base_init__ = True

    @model_validator(mode="wrap")
    @classmethod
    def _build(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        keys = cls._normalize(data)
        if not isinstance(keys, dict):
            return handler(keys)
        own = cls._own_values(keys)
        settings: Self = handler(keys | own)
        settings._after_validation()
        settings._register_secrets(own)
        return settings

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        """Rewrite shorthand before the fields are validated."""
        return data

    def _after_validation(self) -> None:
        """Check the rules that span fields, and fill in what follows from them."""

    @classmethod
    def _own_values(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """Return the input of the fields that are not nested models."""
        own = {}
        for key, value in keys.items():
            shape = shape_of(cls).child(key)
            item = shape.item or shape
            if item.kind != "model":
                check = partial(_without_context_keys, key)
                own[key] = value if item.takes_context else map_strings(value, check)
        return own

    def _register_secrets(self, own: dict[str, Any]) -> None:
        """Register the secrets among these keys, so that they are masked in errors and logs."""
        of_secrets = {
            value: name for value, name in substitutions_in(own).items() if masking.is_secret_name(name)
        }
        named = [value for value, name in of_secrets.items() if masking.is_worth_masking(name, value)]
        if named:
            self._hidden = tuple(named)
        if secrets := [*named, *self._secret_values(own)]:
            self._secrets = Secrets(secrets)

    def _secret_values(self, own: dict[str, Any]) -> Iterator[str]:
        for key, given in own.items():
            value = getattr(self, key, None)
            listed = value if isinstance(value, tuple) else [value]
            entries = value.items() if isinstance(value, dict) else [("secret", each) for each in listed]
            for name, entry in entries:
                if isinstance(entry, SecretStr):
                    original = given.get(name) if isinstance(given, dict) else given
                    yield from secrets_in(name, entry.get_secret_value(), substitutions_in(original))

    def _masked(self, field: str) -> Any:
        """Return a field's value as it may be printed."""
        return _printable(getattr(self, field), self._hidden)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        return (
            (name, self._masked(name)) for name in type(self).model_fields if name in self.model_fields_set
        )

    @field_serializer("*", mode="wrap", when_used="json")
    def _dump_masked(self, value: Any, handler: SerializerFunctionWrapHandler, info: Any) -> Any:
        shape = shape_of(type(self)).child(info.field_name)
        return handler(value) if (shape.item or shape).kind == "model" else self._masked(info.field_name)

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in type(self).model_fields)

    def __given_keys__(self) -> dict[str, Any]:
        """Return the keys that were set, in a form that builds the same settings again."""
        fields = type(self).model_fields.items()
        return {
            field.alias or name: map_strings(getattr(self, name), self._as_expanded)
            for name, field in fields
            if name in self.model_fields_set
        }

    def __secrets__(self) -> Iterator[Secrets]:
        """Yield the secrets of these settings and of all those inside them."""
        yield from filter(None, [self._secrets])
        for _, value in self:
            for item in value.values() if isinstance(value, dict) else [value]:
                if isinstance(item, Settings):
                    yield from item.__secrets__()

    def _as_expanded(self, text: str) -> Expanded:
        """Mark a text as expanded already, and keep note of the secrets in it."""
        return Expanded.of(text, substituted={secret: "secret" for secret in self._hidden if secret in text})


def secrets_in(name: str, value: str, substituted: Iterable[str]) -> Iterator[str]:
    """Yield what to mask, in all text, of a header or variable called `name`."""
    if "${context:" not in value and masking.is_worth_masking(name, value):
        yield masking.secret_or_suspect(name, value)
    for inserted in substituted:
        if masking.is_worth_masking(name, inserted, substituted=True):
            yield masking.secret_or_suspect(name, inserted)
    if "://" in value:
        yield from masking.url_secrets(value)


def _without_context_keys(key: str, text: str) -> str:
    """Return the text with its escapes undone, or refuse a `${context:key}` in it."""
    if "${context:" in text and len((text := with_context_keys(text)).parts) > 1:
        raise misplaced_context(key)
    return text


def _printable(value: Any, hidden: tuple[str, ...]) -> Any:
    if isinstance(value, SecretStr):
        return MASK
    if isinstance(value, str | PurePath):
        return masking.mask_values(str(value), hidden)
    if isinstance(value, dict):
        return {
            key: MASK if isinstance(item, str) and masking.is_secret_name(key) else _printable(item, hidden)
            for key, item in value.items()
        }
    if isinstance(value, tuple | list):
        return [_printable(item, hidden) for item in value]
    if value is None or isinstance(value, int | float | Settings):
        return value
    # The repr of a user's object, such as a partial, may hold a token.
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"
