"""One exposed tool."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

from mcp_types import Tool

from di_mcp.client.arguments import Arguments
from di_mcp.client.progress import ProgressCallback
from di_mcp.client.timeouts import shared
from di_mcp.context import CallContext, current_context
from di_mcp.runtime import blocking
from di_mcp.tool_result import ToolResult

T = TypeVar("T")
# Takes a tool's original name, the context, the call's timeout and the client.
FindOriginal = Callable[[str, CallContext, float | None, str], Awaitable[T]]


class Invocable(Protocol):
    def invoke(
        self,
        arguments: Arguments,
        context: CallContext | None,
        meta: Mapping[str, Any] | None,
        timeout: float | None,
        on_progress: ProgressCallback | None,
        *,
        approved: bool,
    ) -> Awaitable[ToolResult]: ...


class _Described:
    """What a callback and its blocking twin both tell of a tool.

    Attributes:
        name: The exposed name.
        client_name: The client that offers the tool, or "local".
        tool: The server's definition, with `tools.overrides` applied.
        needs_approval: Whether a call needs a person's yes.
    """

    name: str
    client_name: str
    tool: Tool
    needs_approval: bool

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It stands for live connections, which have no copy.

    @property
    def original_name(self) -> str:
        """The tool's name on its server."""
        return self.tool.name

    @property
    def description(self) -> str:
        """The tool's description, or else its title, or else ""."""
        return self.tool.description or self.tool.title or ""

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        """The whole schema, with the `type` and `properties` that model APIs insist on. Do not change it."""
        schema = self.tool.input_schema
        return {
            **schema,
            "type": schema.get("type") or "object",
            "properties": schema.get("properties") or {},
        }


class ToolCallback(_Described):
    """A tool of a `ToolCallbackProvider`. It keeps working across restarts and reloads.

    It never keeps the context that listed it, and each call is checked against the provider's current rules.
    """

    def __init__(
        self,
        name: str,
        client_name: str,
        tool: Tool,
        find: FindOriginal[Invocable],
        *,
        needs_approval: bool = False,
    ) -> None:
        self.name = name
        self.client_name = client_name
        self.tool = tool
        self.needs_approval = needs_approval
        self._find = find

    async def call(
        self,
        arguments: Arguments = None,
        *,
        context: CallContext | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        approved: bool = False,
    ) -> ToolResult:
        """Call the tool. The arguments and errors are those of `ToolCallbackProvider.call`."""
        timeout = timeout and shared(timeout)
        current = await self._find(self.tool.name, current_context(context), timeout, self.client_name)
        return await current.invoke(arguments, context, meta, timeout, on_progress, approved=approved)


class SyncToolCallback(_Described):
    """The blocking twin of `ToolCallback`."""

    def __init__(self, callback: ToolCallback) -> None:
        self.name = callback.name
        self.client_name = callback.client_name
        self.tool = callback.tool
        self.needs_approval = callback.needs_approval
        self.aio = callback

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SyncToolCallback) and other.aio is self.aio

    def __hash__(self) -> int:
        return hash(self.aio)

    call = blocking(ToolCallback.call)
