"""The tool callbacks that a provider hands out."""

import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from di_mcp.client.arguments import Arguments
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.operations.paused import resume_from
from di_mcp.context import CallContext
from di_mcp.globs import matcher
from di_mcp.runtime import blocking
from di_mcp.tool_result import ToolResult
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTools, ToolDefinition, check_unique
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted
from di_mcp.tools.search.meta_tools import META_TOOLS

T = TypeVar("T")


class ToolCallback(ToolDefinition):
    """A tool of a `ToolCallbackProvider`. It keeps working across restarts and reloads.

    It never keeps the context that listed it, and each call is checked against the provider's current rules.
    """

    def __init__(self, tool: ToolDefinition, provider: ProviderHandle) -> None:
        super().__init__(tool.name, tool.client_name, tool.tool, needs_approval=tool.needs_approval)
        self._provider = provider
        self._wanted = wanted_as(tool)

    async def call(
        self,
        arguments: Arguments = None,
        *,
        context: CallContext | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        approved: bool = False,
        resume: str | None = None,
        answers: Mapping[str, Any] | None = None,
    ) -> ToolResult:
        """Call the tool.

        Args:
            arguments: A mapping or JSON text. Blank means none.
            context: Adds to the `tool_context`.
            meta: Entries for the request's `_meta`, sent as they are.
            timeout: Seconds, in place of the client's setting.
            on_progress: Called with `(progress, total, message)`.
            approved: A person has said yes to this call.
            resume: The `state` of an `InputRequiredError`, to go on with that call.
            answers: With `resume`, an elicitation result for each key of the error's `questions`.

        Raises:
            ToolError: The tool ran and failed.
            MCPError: Any other error of `ToolCallbackProvider.call`.
        """
        with Call(self._provider, self._wanted, arguments, context, meta, timeout, approved=approved) as call:
            return await call.run(on_progress, resume_from(resume, answers))


class SyncToolCallback(ToolDefinition):
    """The blocking twin of `ToolCallback`."""

    def __init__(self, callback: ToolCallback) -> None:
        super().__init__(
            callback.name, callback.client_name, callback.tool, needs_approval=callback.needs_approval
        )
        self.aio = callback

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SyncToolCallback) and other.aio is self.aio

    def __hash__(self) -> int:
        return hash(self.aio)

    call = blocking(ToolCallback.call)


class FrozenList(tuple[T, ...]):
    """A tuple that compares and concatenates with lists. Lookups share one, so they copy nothing."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Sequence[Any]) -> list[Any]:  # type: ignore[override]
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]


class ToolList(FrozenList[ToolCallback]):
    @cached_property
    def blocking(self) -> Sequence[SyncToolCallback]:
        return FrozenList(map(SyncToolCallback, self))


class Callbacks:
    """Gives each of a provider's tools one callback, and lookups that find the same tools one list."""

    def __init__(self, provider: ProviderHandle) -> None:
        self._provider = provider
        self._by_tool: weakref.WeakKeyDictionary[ToolDefinition, ToolCallback] = weakref.WeakKeyDictionary()
        self._joined: tuple[list[ExposedTools], ToolList] = [], ToolList()

    def of(self, tool: ToolDefinition) -> ToolCallback:
        return self._by_tool.get(tool) or self._by_tool.setdefault(tool, ToolCallback(tool, self._provider))

    def joined(self, parts: list[ExposedTools]) -> ToolList:
        """Return the callbacks of all these sources' tools."""
        known, callbacks = self._joined
        if parts != known:
            callbacks = ToolList(self.of(tool) for part in parts for tool in part.tools)
            if len(parts) > 1:  # Each part has checked itself.
                check_unique(callbacks)
            self._joined = parts, callbacks
        return callbacks

    def for_search(self, always: tuple[str, ...], parts: list[ExposedTools]) -> ToolList:
        """Return the tools that stand in for all others, and those that `always` names."""
        shown = (each for each in self.joined(parts) if matcher(always)(each.name))
        return ToolList(
            [*map(self.of, META_TOOLS.values()), *(each for each in shown if each.name not in META_TOOLS)]
        )


def wanted_as(tool: ToolDefinition) -> Wanted:
    """Return what finds the tool again. Its client and original name outlast any change of prefix."""
    is_meta_tool = tool.name in META_TOOLS and tool.tool is META_TOOLS[tool.name].tool
    return Wanted(tool.name, None) if is_meta_tool else Wanted(tool.original_name, tool.client_name)
