"""A provider as a Pydantic AI toolset."""

from typing import Any

from pydantic_core import SchemaValidator, core_schema

from di_mcp.client.operations.paused import resume_from
from di_mcp.errors import InputRequiredError
from di_mcp.extras import needs_extra
from di_mcp.integrations.adapter import AnyProvider, ContextReader, FrameworkImages, ProviderAdapter
from di_mcp.integrations.content import Media
from di_mcp.integrations.cutting import TurnShare
from di_mcp.integrations.replies import is_cut, not_finished
from di_mcp.tools import exposure

with needs_extra("pydantic-ai", "di_mcp.integrations.pydantic_ai"):
    from pydantic_ai import ApprovalRequired, BinaryContent, CallDeferred, RunContext, ToolFailed, ToolReturn
    from pydantic_ai.tools import ToolAnnotations, ToolDefinition
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool

__all__ = ["toolset"]

# The server checks the arguments, or `tools.validate` does.
_ANY_OBJECT = SchemaValidator(core_schema.dict_schema(core_schema.str_schema()))


def toolset(
    provider: AnyProvider,
    *,
    context: ContextReader | None = None,
    id: str | None = None,  # noqa: A002 (Pydantic AI's name for it)
    images: FrameworkImages = "result",
    instructions: bool = False,
) -> AbstractToolset[Any]:
    """Return a toolset for `Agent(toolsets=[...])`. It is listed at each step, from the provider's cache.

    Args:
        provider: An async or a sync provider.
        context: Turns the run's `deps` into call context. Without it, `deps` that are a mapping are used.
        id: Names the toolset, which durable execution needs.
        images: `mark` leaves only a mark of an image, for a model that takes none in a tool's result.
        instructions: Add the servers' instructions to the agent's.

    Raises:
        UsageError: `provider` is no provider, or `images` is unknown.
    """
    return _ProviderToolset(ProviderAdapter(provider, context, images), id, instructions=instructions)


class _ProviderToolset(AbstractToolset[Any]):
    def __init__(self, adapter: ProviderAdapter, name: str | None, *, instructions: bool) -> None:
        self._adapter = adapter
        self._name = name
        self._adds_instructions = instructions

    @property
    def id(self) -> str | None:
        return self._name

    async def get_instructions(self, ctx: RunContext[Any]) -> str | None:
        if not self._adds_instructions:
            return None
        return await self._adapter.instructions(self._adapter.context_of(ctx.deps)) or None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        context = self._adapter.context_of(ctx.deps)
        return {
            callback.name: ToolsetTool(
                toolset=self,
                tool_def=_definition(callback, schema),
                max_retries=ctx.max_retries,
                args_validator=_ANY_OBJECT,
            )
            for callback, schema in await self._adapter.offers(context)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        response = next((each for each in reversed(ctx.messages) if each.kind == "response"), None)
        if response and is_cut(response.finish_reason):
            raise ToolFailed(not_finished(response.finish_reason))
        context = self._adapter.context_of(ctx.deps)
        approved = ctx.tool_call_approved
        if not approved and (request := await self._adapter.approval_request(name, tool_args, context)):
            raise ApprovalRequired(metadata=request)
        given = ctx.tool_call_metadata or {}
        try:
            reply = await self._adapter.reply(
                name,
                tool_args,
                context,
                approved=approved,
                resume=resume_from(given.get("state"), given["answers"]) if "answers" in given else None,
                can_ask=True,
                share=TurnShare(len(response.tool_calls) if response else 1),
            )
        except InputRequiredError as error:
            # Not as an approval, since a bare yes would run the first round again.
            raise CallDeferred(metadata=self._adapter.question_request(name, error)) from None
        if reply.failed:
            raise ToolFailed(reply.text)  # ModelRetry would end the run at the second failure.
        value = list(map(_content, reply.parts)) if reply.media else reply.text
        return value if reply.data is None else ToolReturn(value, metadata={"structured_content": reply.data})


def _definition(callback: exposure.ToolDefinition, schema: dict[str, Any]) -> ToolDefinition:
    hints = callback.tool.annotations
    return ToolDefinition(
        name=callback.name,
        description=callback.description or None,
        parameters_json_schema=schema,
        strict=False,  # Left open, some models' adapters rewrite the schema for strict mode.
        annotations=ToolAnnotations(
            read_only=hints.read_only_hint,
            destructive=hints.destructive_hint,
            idempotent=hints.idempotent_hint,
            open_world=hints.open_world_hint,
        )
        if hints
        else None,
    )


def _content(part: str | Media) -> str | BinaryContent:
    return part if isinstance(part, str) else BinaryContent(part.data, media_type=part.media_type)
