"""What a session needs of the connection that it belongs to."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from di_mcp.client import handlers
from di_mcp.client.info import ConnectionInfo
from di_mcp.client.spec import ClientOptions, ConnectionSpec
from di_mcp.events import ConnectionChanges, MCPEvents
from di_mcp.runtime import Deadlines, Timeout

timeout_of_call: ContextVar[Timeout | None] = ContextVar("di_mcp_timeout_of_call", default=None)


@dataclass(frozen=True, eq=False, slots=True)
class SessionOwner:
    spec: ConnectionSpec
    options: Callable[[], ClientOptions]
    events: MCPEvents
    tools_changed: ConnectionChanges
    deadlines: Deadlines
    caller_values: Mapping[str, object]

    async def answer(self, info: ConnectionInfo, method: object, params: object) -> dict[str, Any]:
        """Answer the server's request. A person's time stops the asking call's clock, or else all."""
        options = self.options()
        seconds = options.settings.elicitation_timeout if method == "elicitation/create" else None
        with nullcontext() if seconds is None else self.deadlines.paused(timeout_of_call.get(), seconds):
            return await handlers.answer(options.handlers, info, method, params)
