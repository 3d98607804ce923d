"""The application's code around every call of a provider."""

import inspect
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from di_mcp.context import AmbientContext
from di_mcp.errors import UsageError
from di_mcp.events import MCPEvents
from di_mcp.runtime import call_user
from di_mcp.tool_result import ToolResult
from di_mcp.tools.policies.interceptors import CallNext, Interceptor, ToolCall
from di_mcp.tools.policies.meta import MetaConverter


@dataclass(frozen=True)
class Pipeline:
    interceptors: Sequence[Interceptor]
    meta_converter: MetaConverter
    events: MCPEvents

    async def intercept(self, call: ToolCall, validation: Interceptor | None, send: CallNext) -> ToolResult:
        """Validation is innermost, so that it sees the arguments that are really sent."""
        step = send if validation is None else partial(_pass_through, validation, send)
        for interceptor in reversed(self.interceptors):
            step = partial(_pass_through, interceptor, step)
        result: ToolResult = await (call_user(step, call) if self.interceptors else step(call))
        return result

    def announce(
        self, call: ToolCall, result: ToolResult | None, error: BaseException | None, started: float
    ) -> None:
        signal, duration = self.events.tool_called, time.perf_counter() - started
        if signal.receivers:
            signal.send(call.client_name, call=call, result=result, error=error, duration=duration)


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
