"""The values that travel with a call: tenant, user, token."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar
from types import MappingProxyType
from typing import Any

CallContext = Mapping[str, Any]

# Such a key identifies one request, and so says nothing about who is calling.
NAMES_A_REQUEST = re.compile(
    r"(?i)(x.)?(request|correlation|trace|span|idempotency)(.?(id|key|parent|state))?$"
)

# The context variables of di-mcp, sniffio, decimal and pydantic.
_NAMES_NO_CALLER = ("di_mcp", "current_async_library", "decimal_context", "_GENERIC_TYPES_CACHE")
_NOTHING: CallContext = MappingProxyType({})
_ambient: ContextVar[CallContext] = ContextVar("di_mcp_tool_context", default=_NOTHING)


@contextmanager
def tool_context(**values: Any) -> Iterator[None]:
    """Set context values for every call made inside the block, in this task or thread.

    Blocks nest, and a call's own `context=` adds to them. A value leaves the process only for the
    clients whose `meta.forward` or headers name its key.

    Args:
        **values: The values, such as `tenant_id="acme"`.
    """
    outer, own = _ambient.get(), MappingProxyType(dict(current_context(values)))
    # No Python call stands between `try` and either `set`, where a signal's exception could skip one.
    try:
        _ambient.set(own)
        yield
    except GeneratorExit:  # The block was never left, and is collected later, perhaps inside another.
        if _ambient.get() is not own:
            outer = _ambient.get()
        raise
    finally:
        _ambient.set(outer)


def current_context(extra: CallContext | None = None) -> CallContext:
    """Return the ambient context with `extra` laid over it.

    Args:
        extra: Values that win over those of `tool_context`.
    """
    ambient = _ambient.get()
    return {**ambient, **extra} if extra else ambient


def application_variables(context: Context) -> dict[ContextVar[Any], Any]:
    """Return the context variables that may say who is calling, other than di-mcp's own."""
    return {variable: value for variable, value in context.items() if _may_name_a_caller(variable, value)}


def _may_name_a_caller(variable: ContextVar[Any], value: object) -> bool:
    if variable.name == "current_context" and isinstance(value, Mapping):
        # OpenTelemetry's. Each call has its own span there, but baggage may name a user.
        return not all(str(key).startswith("current-span") for key in value)
    return not variable.name.startswith(_NAMES_NO_CALLER)


def is_same_caller(one: Context, other: Context) -> bool:
    """Tell whether the application's code would find the same values in both."""
    mine, theirs = application_variables(one), application_variables(other)
    return (
        one.get(_ambient, _NOTHING) == other.get(_ambient, _NOTHING)
        and mine.keys() == theirs.keys()
        and all(value is theirs[variable] for variable, value in mine.items())
    )


def with_only(values: CallContext, context: Context) -> Context:
    """Return a copy that has these call values, and none of the application's variables."""
    foreign, copy = application_variables(context), Context()
    for variable, value in {**context, _ambient: MappingProxyType(dict(values))}.items():
        if variable not in foreign:
            copy.run(variable.set, value)
    return copy


class WatchedContext(Mapping[str, Any]):
    """Is the context of a block, and notes which values the block reads.

    Attributes:
        read: The keys that were read and had a value.
    """

    def __init__(self, values: CallContext) -> None:
        self.read: set[str] = set()
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        self.read.add(key)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __enter__(self) -> None:
        self._outer = _ambient.get()
        _ambient.set(self)

    def __exit__(self, *exc_info: object) -> None:
        if _ambient.get() is self:
            _ambient.set(self._outer)


class AmbientContext:
    """Makes exactly these values the context of a block, so that all the user code of a call sees them."""

    __slots__ = ("_token", "_values")

    def __init__(self, values: CallContext) -> None:
        self._values = values

    def __enter__(self) -> None:
        values = self._values
        self._token = None if values is _ambient.get() else _ambient.set(MappingProxyType(dict(values)))

    def __exit__(self, *exc_info: object) -> None:
        try:
            if self._token is not None:
                _ambient.reset(self._token)
        except ValueError:  # An abandoned call is being collected, in another context.
            pass
