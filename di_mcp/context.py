"""The values that travel with a call: tenant, user, token."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

CallContext = Mapping[str, Any]

_NOTHING: CallContext = MappingProxyType({})
_ambient: ContextVar[CallContext] = ContextVar("di_mcp_tool_context", default=_NOTHING)


@contextmanager
def tool_context(**values: Any) -> Iterator[None]:
    """Set context values for every call made inside the block, in this task or thread.

    Blocks nest, and a call's own `context=` adds to them. A value leaves the process only for the
    clients whose `meta.forward` or headers name its key.
    """
    token = _ambient.set(MappingProxyType({**_ambient.get(), **values}))
    try:
        yield
    finally:
        _ambient.reset(token)


def current_context(extra: CallContext | None = None) -> CallContext:
    """Return the ambient context with `extra` laid over it."""
    ambient = _ambient.get()
    return {**ambient, **extra} if extra else ambient
