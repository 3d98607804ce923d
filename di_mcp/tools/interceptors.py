"""The application's code around every call of a provider."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import mcp_types as types
from pydantic_core import to_json

from di_mcp.context import AmbientContext
from di_mcp.errors import ConfigError, ToolRefusedError, UsageError
from di_mcp.events import MCPEvents
from di_mcp.extras import check_function
from di_mcp.runtime import call_user, call_user_off_loop
from di_mcp.tool_result import ToolResult
from di_mcp.tools.policies import MetaConverter, is_read_only


@dataclass(slots=True, kw_only=True)
class ToolCall:
    """One call on its way. An interceptor may change all from `arguments` on, in place or in a copy.

    Attributes:
        name: The exposed name.
        client_name: The client that offers the tool.
        tool: The definition that is offered.
        needs_approval: Whether `tools.approval` or `approval_policy` asks for a person's yes.
        arguments: A copy of the caller's.
        context: The ambient context with the call's own laid over it.
        meta: The entries that the caller gave for `_meta`.
        timeout: Seconds, or None for the client's setting.
        approved: Whether a person has said yes.
    """

    name: str
    client_name: str
    tool: types.Tool = field(repr=False)
    needs_approval: bool = False
    arguments: dict[str, Any] = field(repr=False)
    context: dict[str, Any] = field(default_factory=dict, repr=False)
    meta: dict[str, Any] = field(default_factory=dict, repr=False)
    timeout: float | None = None
    approved: bool = False

    @property
    def original_name(self) -> str:
        return self.tool.name


CallNext = Callable[[ToolCall], Awaitable[ToolResult]]
"""Passes a call on to the next interceptor, or to the tool, and gives its result."""


class Interceptor(Protocol):
    """An async function round every call. It may change the call or its result, repeat it or refuse it."""

    def __call__(self, call: ToolCall, call_next: CallNext, /) -> Awaitable[ToolResult]:
        """Return the call's result, or raise `ToolRefusedError` to refuse it.

        Args:
            call: The call, with its arguments and context.
            call_next: Passes it on. Without that, the tool does not run.
        """


class ApprovalPolicy(Protocol):
    """A function, sync or async, that asks for a person's yes by a call's arguments or context."""

    def __call__(self, call: ToolCall, /) -> bool | Awaitable[bool]:
        """Return whether the call needs approval. False does not lift `tools.approval`.

        Args:
            call: The call as it would be sent.
        """


def require_approval(approve: Callable[[ToolCall], bool | Awaitable[bool]]) -> Interceptor:
    """Ask `approve` before each tool that is not annotated read-only, or that needs approval.

    Args:
        approve: Gets the `ToolCall`. Unless it returns True, the call raises `ToolRefusedError`. It may be
            async, or block: a plain function does not hold up the caller's loop.
    """

    async def approval(call: ToolCall, call_next: CallNext) -> ToolResult:
        if call.needs_approval or not is_read_only(call.tool):
            if await call_user_off_loop(approve, call) is not True:
                raise ToolRefusedError(
                    f"the call of {call.name!r} was not approved.", client=call.client_name
                )
            call.approved = True
        return await call_next(call)

    return approval


def limit_result_size(max_characters: int) -> Interceptor:
    """Cut a result's content down to `max_characters`, and add a block that says what was cut.

    Text is cut short. Other blocks, and structured content, are left out whole if their JSON does not fit.

    Args:
        max_characters: For all the blocks of one result together.

    Raises:
        ConfigError: It is below 1.
    """
    if max_characters < 1:
        raise ConfigError("limit_result_size needs a positive number of characters.")

    async def size_limit(call: ToolCall, call_next: CallNext) -> ToolResult:
        return _cut(await call_next(call), max_characters)

    return size_limit


def _cut(result: ToolResult, limit: int) -> ToolResult:
    room, lost = limit, []
    kept: list[Any] = []
    unknown: list[Any] = []
    for block, target in [
        *((b, kept) for b in result.content),
        *((b, unknown) for b in result.unknown_content),
    ]:
        size = (
            len(block.text)
            if isinstance(block, types.TextContent)
            else len(to_json(block, exclude_none=True))
        )
        if size <= room:
            target.append(block)
            room -= size
        elif isinstance(block, types.TextContent):
            kept += [block.model_copy(update={"text": block.text[:room]})] if room else []
            lost.append(f"{size - room} characters of text")
            room = 0
        else:
            lost.append(f"one {getattr(block, 'type', 'unknown')} block")
    data = result.structured_content  # It repeats the text, so it is measured alone.
    if data is not None and len(to_json(data).decode()) > limit:
        data = None
        lost.append("the structured content")
    if not lost:
        return result
    summary = ", ".join(lost[:5]) + (f" and {len(lost) - 5} more parts" if len(lost) > 5 else "")
    kept.append(types.TextContent(text=f"[truncated to {limit} characters; cut: {summary}]"))
    return result.model_copy(update={"content": kept, "unknown_content": unknown, "structured_content": data})


@dataclass(frozen=True)
class Pipeline:
    """What a provider applies to each call, and where it reports the call's end."""

    interceptors: Sequence[Interceptor]
    meta_converter: MetaConverter
    events: MCPEvents
    approval_policy: ApprovalPolicy | None

    def __post_init__(self) -> None:
        check_function("meta_converter", self.meta_converter, "info", "tool", "context")
        if self.approval_policy is not None:
            check_function("approval_policy", self.approval_policy, "call")
        for interceptor in self.interceptors:
            check_function("Each of interceptors", interceptor, "call", "call_next")

    def intercept(self, call: ToolCall, send: CallNext) -> Awaitable[ToolResult]:
        """Pass the call through the interceptors, the first outermost, and then to `send`."""
        for interceptor in reversed(self.interceptors):
            send = partial(_pass_through, interceptor, send)
        return call_user(send, call)


async def _pass_through(interceptor: Interceptor, call_next: CallNext, call: ToolCall) -> ToolResult:
    with AmbientContext(call.context):
        outcome: Any = interceptor(call, call_next)
        result = await outcome if inspect.isawaitable(outcome) else outcome
    if not isinstance(result, ToolResult):
        raise UsageError(
            f"the interceptor {interceptor!r} returned {type(result).__name__}, not a ToolResult.",
            client=call.client_name,
            fix="End it with `return await call_next(call)`.",
        )
    return result
