"""A provider's tools as plain functions, for any framework that makes tools of functions."""

from collections.abc import Coroutine, Mapping, Sequence, Set
from typing import Any, Protocol, TypeVar, cast, overload

from pydantic import BaseModel

from di_mcp.client.arguments import as_json
from di_mcp.context import NAMES_A_REQUEST, AmbientContext, CallContext, current_context
from di_mcp.errors import UsageError, list_names
from di_mcp.integrations.adapter import ProviderAdapter, framework_adapter
from di_mcp.integrations.functions.names import function_names
from di_mcp.integrations.functions.signatures import Declaration
from di_mcp.runtime import run_blocking
from di_mcp.tools.exposure import ToolDefinition
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider

__all__ = ["as_functions"]

Told_co = TypeVar("Told_co", covariant=True)


class ToolFunction(Protocol[Told_co]):
    """What a type checker knows of a function. Its signature is known only at run time."""

    __name__: str
    input_schema: dict[str, Any]

    def __call__(self, /, *values: Any, **named: Any) -> Told_co: ...


@overload
def as_functions(
    provider: SyncToolCallbackProvider, *, context: CallContext | None = None
) -> list[ToolFunction[str]]: ...
@overload
def as_functions(
    provider: ToolCallbackProvider, *, context: CallContext | None = None
) -> Coroutine[Any, Any, list[ToolFunction[Coroutine[Any, Any, str]]]]: ...
def as_functions(
    provider: SyncToolCallbackProvider | ToolCallbackProvider, *, context: CallContext | None = None
) -> Any:
    """Return the tools as they are now, as functions that return what a model is to be told.

    Each has a signature, annotations, a docstring and `input_schema`. An argument that has its default
    is not sent. A call that needs approval is refused.

    Args:
        provider: With an async one, await the result; the functions are then async too.
        context: Adds to the `tool_context`. The functions keep both, and serve that caller in any thread.
            If neither names a caller, each call takes the `tool_context` around it.

    Raises:
        UsageError: The `tool_context` names another caller than `context`. A function raises it too, when
            it is called inside another caller's `tool_context`.
    """
    adapter = framework_adapter(provider, None, "mark")
    if not isinstance(context, Mapping | None):
        raise UsageError(
            f"`context` is {type(context).__name__}, not a mapping.",
            fix='Pass one such as {"tenant_id": ...}.',
        )
    _check_same_caller(context or {})
    # Read now: the result may be awaited in another block.
    owner = dict(current_context(context))
    if isinstance(provider, SyncToolCallbackProvider):
        return run_blocking(_functions(adapter, owner, blocking=True))
    return _functions(adapter, owner, blocking=False)


async def _functions(
    adapter: ProviderAdapter, owner: CallContext, *, blocking: bool
) -> list[ToolFunction[Any]]:
    with AmbientContext(owner):
        offered = await adapter.offers(owner)
    names = function_names([tool.name for tool, _ in offered])
    return [
        _function(
            adapter, tool, Declaration(names[tool.name], tool.description, schema), owner, blocking=blocking
        )
        for tool, schema in offered
    ]


def _function(
    adapter: ProviderAdapter,
    tool: ToolDefinition,
    declaration: Declaration,
    owner: CallContext,
    *,
    blocking: bool,
) -> ToolFunction[Any]:
    async def call(*values: Any, **named: Any) -> str:
        arguments, context = _plain(declaration.arguments(values, named)), _context_of_call(owner)
        with AmbientContext(context):  # Or the block around the call would add its values.
            reply = await adapter.reply(tool, arguments, context, approved=False)
        return reply.flagged_text

    def call_blocking(*values: Any, **named: Any) -> str:
        return run_blocking(call(*values, **named))

    function = call_blocking if blocking else call
    declaration.put_on(function)
    return cast(ToolFunction[Any], function)


def _context_of_call(owner: CallContext) -> CallContext:
    """Return the owner's values. Only what names the request comes from the block around the call."""
    around = current_context()
    if all(map(NAMES_A_REQUEST.match, owner)):
        return {**owner, **around}
    _check_same_caller(owner)
    return {**owner, **{key: value for key, value in around.items() if NAMES_A_REQUEST.match(key)}}


def _check_same_caller(owner: CallContext) -> None:
    """Whichever of two callers won, one of them would get what belongs to the other."""
    around = current_context()
    shared = [key for key in owner if key in around and not NAMES_A_REQUEST.match(key)]
    if differing := [key for key in shared if owner[key] != around[key]]:
        raise UsageError(
            f"These functions are for one caller, and the `tool_context` names another: "
            f"they differ in {list_names(differing)}. Nothing was sent.",
            fix="Call as_functions for each caller, outside any other caller's `tool_context`.",
        )


def _plain(value: Any) -> Any:
    """Return as JSON whatever a framework has made of the model's arguments."""
    if isinstance(value, BaseModel):  # Its defaults are not the model's words.
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return as_json({key: _plain(each) for key, each in value.items()})
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        return list(map(_plain, value))
    return as_json(value)
