"""A provider as an MCP server of the OpenAI Agents SDK."""

import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self

from di_mcp.client.arguments import Arguments
from di_mcp.client.results import wire_form
from di_mcp.context import CallContext
from di_mcp.errors import UsageError
from di_mcp.extras import needs_extra
from di_mcp.integrations.adapter import AnyProvider, ContextReader, FrameworkImages, ProviderAdapter
from di_mcp.integrations.content import Media
from di_mcp.integrations.cutting import TurnShare
from di_mcp.integrations.offers import Offer
from di_mcp.integrations.replies import Reply, failure, not_finished

with needs_extra("openai-agents", "di_mcp.integrations.openai_agents"):
    from agents import Agent, AgentBase, ModelBehaviorError, RunContextWrapper, ToolApprovalItem
    from agents.mcp import MCPServer, MCPToolMetaContext
    from agents.tool_context import ToolContext

    # These models differ between `mcp` 1 and 2, and the wire form does not, so they are built from that.
    from mcp.types import CallToolResult, GetPromptResult, ListPromptsResult, Tool

__all__ = ["instructions", "mcp_server"]

_REPLY_KEY = "di-mcp/reply"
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
    return _ProviderServer(ProviderAdapter(provider, context, images), name, options)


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
    adapter = ProviderAdapter(provider, context)

    async def current(run_context: RunContextWrapper[Any], agent: AgentBase[Any]) -> str:
        theirs = await adapter.instructions(adapter.context_of(run_context.context))
        return "\n\n".join(filter(None, (own, theirs)))

    return current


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
        return [await self._tool(offer, context) for offer in await self._adapter.offers(context)]

    async def call_tool(
        self, tool_name: str, arguments: dict[str, Any] | None, meta: dict[str, Any] | None = None
    ) -> CallToolResult:
        meta = dict(meta or {})
        reply_to = meta.pop(_REPLY_KEY, None) or partial(self._adapter.reply, context=None)
        reply = await reply_to(tool_name, arguments, meta=meta)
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

    async def _tool(self, offer: Offer, context: CallContext | None) -> Tool:
        """Without `_meta`, which the SDK would send back with each call."""
        callback, schema = offer
        kind = _ApprovalTool if await self._adapter.may_need_approval(callback, context) else Tool
        hints = callback.tool.annotations
        texts = {"name": callback.name, "title": callback.tool.title, "description": callback.description}
        return kind.model_validate(texts | {"inputSchema": schema, "annotations": hints and wire_form(hints)})

    def _meta_with_run_values(self, call: MCPToolMetaContext) -> dict[str, Any]:
        """The SDK has no other way from the run to `call_tool`. It copies `meta`, but no function in it."""
        run = call.run_context
        context, approved, share = self._adapter.context_of(run.context), _is_approved(run), _join_turn(run)

        async def reply_to(name: str, arguments: Arguments, meta: dict[str, Any]) -> Reply:
            if isinstance(run, ToolContext) and run.tool_call and run.tool_call.status == "incomplete":
                return failure(not_finished("incomplete"))
            return await self._adapter.reply(
                name, arguments, context, approved=approved, meta=meta, share=share
            )

        return {_REPLY_KEY: reply_to}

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
    if not (
        isinstance(run, ToolContext) and isinstance(run.agent, Agent) and run.tool_call and run.tool_call_id
    ):
        return False
    call = ToolApprovalItem(agent=run.agent, raw_item=run.tool_call, tool_name=run.tool_name)
    return run.get_approval_status(run.tool_name, run.tool_call_id, current_invocation=call) is True


def _tell_model_or_raise(run_context: RunContextWrapper[Any], error: Exception) -> str:
    """The SDK's default would hide even a closed container behind a generic sentence."""
    if isinstance(error, ModelBehaviorError):
        return f"Error: {error}"
    raise error


def _block(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "data": part.base64, "mimeType": part.media_type}
