"""A provider as an MCP server of the OpenAI Agents SDK."""

import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Self

from di_mcp.client.results import wire_form
from di_mcp.context import CallContext
from di_mcp.errors import UsageError
from di_mcp.extras import needs_extra
from di_mcp.integrations.adapter import FrameworkImages, ProviderAdapter, framework_adapter
from di_mcp.integrations.cutting import TurnShare
from di_mcp.integrations.media import Media
from di_mcp.integrations.providers import AnyProvider, ContextReader
from di_mcp.integrations.replies import failure, not_finished
from di_mcp.tools.exposure import ToolDefinition

with needs_extra("openai-agents", "di_mcp.integrations.openai_agents"):
    from agents import Agent, AgentBase, ModelBehaviorError, RunContextWrapper, ToolApprovalItem
    from agents.mcp import MCPServer, MCPToolMetaContext
    from agents.tool_context import ToolContext

    # These models differ between `mcp` 1 and 2, and the wire form does not, so they are built from that.
    from mcp.types import CallToolResult, GetPromptResult, ListPromptsResult, Tool

__all__ = ["instructions", "mcp_server"]

_CONTEXT_KEY = "di-mcp/call-context"
_NeedsApproval = Callable[[RunContextWrapper[Any], dict[str, Any], str], Awaitable[bool]]

_shares: dict[tuple[int, int], TurnShare] = {}


def mcp_server(
    provider: AnyProvider,
    *,
    context: ContextReader | None = None,
    name: str = "di-mcp",
    images: FrameworkImages = "result",
    **options: Any,
) -> MCPServer:
    """Return a server for `Agent(mcp_servers=[...])`. It needs no `connect()`, and is listed at each turn.

    Args:
        provider: An async or a sync provider.
        context: Turns the run's `context` into call context. Without it, one that is a mapping is used.
        name: Names the server in traces.
        images: `mark` leaves only a mark of an image, for a model that takes none in a tool's result.
        options: For `agents.mcp.MCPServer`, such as `require_approval` and `tool_input_guardrails`.

    Raises:
        UsageError: `provider` is no provider, `images` is unknown, or `tool_meta_resolver` was given.
    """
    if "tool_meta_resolver" in options:
        raise UsageError(
            "`tool_meta_resolver` would send metadata past each client's `meta.forward`.",
            fix="Pass `context`, and list the keys under `meta.forward`.",
        )
    return _ProviderServer(framework_adapter(provider, context, images), name, options)


def instructions(
    provider: AnyProvider, own: str = "", *, context: ContextReader | None = None
) -> Callable[[RunContextWrapper[Any], AgentBase[Any]], Awaitable[str]]:
    """Return a value for `Agent(instructions=...)`: your own text, and then the servers' instructions.

    The SDK gives a server no way to add to them.

    Args:
        provider: An async or a sync provider.
        own: The agent's own instructions.
        context: Turns the run's `context` into call context. Without it, one that is a mapping is used.

    Raises:
        UsageError: `provider` is no provider.
    """
    adapter = framework_adapter(provider, context)

    async def current(run_context: RunContextWrapper[Any], agent: AgentBase[Any]) -> str:
        theirs = await adapter.instructions(adapter.context_of(run_context.context))
        return "\n\n".join(filter(None, (own, theirs)))

    return current


@dataclass(frozen=True)
class _RunValues:
    """What the run knows, inside `meta`: the SDK has no other way from the run to `call_tool`."""

    context: CallContext | None = None
    approved: bool = False
    is_unfinished: bool = False
    share: TurnShare | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # The SDK copies `meta`, and the context may hold anything.


class _ApprovalTool(Tool):
    """A tool whose calls may need approval."""


class _ProviderServer(MCPServer):
    def __init__(self, adapter: ProviderAdapter, name: str, options: dict[str, Any]) -> None:
        options.setdefault("failure_error_function", _tell_model_or_raise)
        super().__init__(tool_meta_resolver=self._meta_with_run_values, **options)
        self._adapter = adapter
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    async def connect(self) -> None:
        """The clients connect on first use."""

    async def cleanup(self) -> None:
        """The container closes the clients."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        """For code written for the SDK's own servers."""

    async def list_tools(
        self, run_context: RunContextWrapper[Any] | None = None, agent: AgentBase[Any] | None = None
    ) -> list[Tool]:
        if run_context:  # A new turn begins, also with a model that does not count its requests.
            _shares.pop(_turn_of(run_context), None)
        context = self._adapter.context_of(run_context.context if run_context else None)
        return [
            _tool(
                callback, schema, may_need_approval=await self._adapter.may_need_approval(callback, context)
            )
            for callback, schema in await self._adapter.offers(context)
        ]

    async def call_tool(
        self, tool_name: str, arguments: dict[str, Any] | None, meta: dict[str, Any] | None = None
    ) -> CallToolResult:
        meta = dict(meta or {})
        run = meta.pop(_CONTEXT_KEY, _RunValues())
        if run.is_unfinished:
            reply = failure(not_finished("incomplete"))
        else:
            reply = await self._adapter.reply(
                tool_name, arguments, run.context, approved=run.approved, meta=meta, share=run.share
            )
        # The SDK does not pass `isError` on to the model.
        reply = reply.with_marks(lambda media: media.is_image)
        parts = reply.parts if reply.media else [reply.flagged_text]
        result = {"content": list(map(_block, parts)), "isError": reply.failed}
        data = {"structuredContent": reply.data} if isinstance(reply.data, dict) else {}
        return CallToolResult.model_validate(result | data)

    async def list_prompts(self) -> ListPromptsResult:
        return ListPromptsResult(prompts=[])

    async def get_prompt(self, name: str, arguments: dict[str, Any] | None = None) -> GetPromptResult:
        raise UsageError("A provider offers tools only.", fix="Use get_prompt() of the prompt's client.")

    def _meta_with_run_values(self, call: MCPToolMetaContext) -> dict[str, Any]:
        run = call.run_context
        made = run.tool_call if isinstance(run, ToolContext) else None
        is_unfinished = made is not None and made.status == "incomplete"
        context = self._adapter.context_of(run.context)
        return {_CONTEXT_KEY: _RunValues(context, _is_approved(run), is_unfinished, _join_turn(run))}

    def _get_needs_approval_for_tool(self, tool: Tool, agent: AgentBase[Any] | None) -> bool | _NeedsApproval:
        """The SDK's only hook that sees the arguments. Were it not called, such calls would be refused."""
        theirs = super()._get_needs_approval_for_tool(tool, agent)
        # Given a function, the SDK also pauses at arguments that it cannot parse.
        if theirs is True or not isinstance(tool, _ApprovalTool):
            return theirs

        async def needs_approval(
            run: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
        ) -> bool:
            if callable(theirs) and await theirs(run, arguments, call_id):
                return True
            context = self._adapter.context_of(run.context)
            return await self._adapter.approval_request(tool.name, arguments, context) is not None

        return needs_approval


def _turn_of(run: RunContextWrapper[Any]) -> tuple[int, int]:
    """Each call has a copy of the run's context, but all have the same `usage`."""
    return id(run.usage), run.usage.requests


def _join_turn(run: RunContextWrapper[Any]) -> TurnShare:
    """Count a call among those of its turn, and return their share."""
    if (turn := _turn_of(run)) not in _shares:
        _shares[turn] = TurnShare(calls=0)
        weakref.finalize(run.usage, _shares.pop, turn, None)
    _shares[turn].calls += 1
    return _shares[turn]


def _is_approved(run: RunContextWrapper[Any]) -> bool:
    """Tell whether the run's state holds a yes for the call at hand."""
    if (
        not isinstance(run, ToolContext)
        or not isinstance(run.agent, Agent)
        or run.tool_call is None
        or not run.tool_call_id
    ):
        return False
    call = ToolApprovalItem(agent=run.agent, raw_item=run.tool_call, tool_name=run.tool_name)
    return run.get_approval_status(run.tool_name, run.tool_call_id, current_invocation=call) is True


def _tell_model_or_raise(run_context: RunContextWrapper[Any], error: Exception) -> str:
    """The SDK's default would hide even a closed container behind a generic sentence."""
    if isinstance(error, ModelBehaviorError):
        return f"Error: {error}"
    raise error


def _tool(callback: ToolDefinition, schema: dict[str, Any], *, may_need_approval: bool) -> Tool:
    # Without `_meta`, which the SDK would send back with each call.
    tool = callback.tool
    return (_ApprovalTool if may_need_approval else Tool).model_validate(
        {
            "name": callback.name,
            "title": tool.title,
            "description": callback.description,
            "inputSchema": schema,
            "annotations": tool.annotations and wire_form(tool.annotations),
        }
    )


def _block(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "data": part.base64, "mimeType": part.media_type}
