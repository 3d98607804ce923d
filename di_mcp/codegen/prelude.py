"""Copied, without this docstring, to the top of each generated file. Nothing imports it.

Those files outlive this release, so it uses only the public API. `source_text.py` reserves what it defines.
"""

import builtins  # noqa: F401
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, Literal, NotRequired, TypeVar  # noqa: F401

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError  # noqa: F401
from typing_extensions import TypedDict  # noqa: F401

from di_mcp import (
    SyncToolCallbackProvider,
    ToolCallbackProvider,
    ToolError,
    ToolResult,
    UsageError,
)

_T = TypeVar("_T")
_Values = Mapping[str, Any] | None


class Unset(Enum):
    """The default of an optional argument, which is then not sent."""

    UNSET = "UNSET"


UNSET = Unset.UNSET


class _Model(BaseModel):
    model_config = ConfigDict(
        extra="allow", protected_namespaces=(), serialize_by_alias=True, defer_build=True
    )


class _Base:
    # A tool is found by its client and its original name, since a deployment may change the exposed one.
    _client: str
    _provider: ToolCallbackProvider | SyncToolCallbackProvider

    def _wrong_provider(self, wanted: str) -> UsageError:
        return UsageError(
            f"{type(self).__name__} cannot use a {type(self._provider).__name__}.",
            client=self._client,
            fix=f"Give it the container's `{wanted}`, or one of its `{wanted}ets`.",
        )

    def _fit(self, tool: str, result: ToolResult, validate: Callable[[Any], _T]) -> _T:
        try:
            return validate(result.data)
        except ValidationError as error:
            problems = [
                f"{'.'.join(map(str, ('$', *each['loc'])))}: {each['msg']}" for each in error.errors()
            ]
        cause = "it has no structured content" if result.data is None else "; ".join(problems[:5])
        raise ToolError(
            f"the tool {tool!r} ran, but its result does not fit its output schema: {cause}.",
            result=result,
            client=self._client,
            fix="If the server has changed, run `di-mcp lock` and `di-mcp generate`. "
            "This error's `result` holds the answer.",
        )


class _Async(_Base):
    _provider: ToolCallbackProvider

    def __init__(self, provider: ToolCallbackProvider) -> None:
        self._provider = provider
        if isinstance(provider, SyncToolCallbackProvider):
            raise self._wrong_provider("tools")

    async def _call(
        self, tool: str, arguments: dict[str, Any], context: _Values, meta: _Values, timeout: float | None
    ) -> ToolResult:
        callback = await self._provider.get_tool_callback(self._client, tool, context=context)
        return await callback.call(_given(arguments), context=context, meta=meta, timeout=timeout)


class _Sync(_Base):
    _provider: SyncToolCallbackProvider

    def __init__(self, provider: SyncToolCallbackProvider) -> None:
        self._provider = provider
        if isinstance(provider, ToolCallbackProvider):
            raise self._wrong_provider("sync_tools")

    def _call(
        self, tool: str, arguments: dict[str, Any], context: _Values, meta: _Values, timeout: float | None
    ) -> ToolResult:
        callback = self._provider.get_tool_callback(self._client, tool, context=context)
        return callback.call(_given(arguments), context=context, meta=meta, timeout=timeout)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if value is not UNSET}
