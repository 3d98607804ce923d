"""A provider as a model sees it. The agent frameworks and the model APIs all go through this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from di_mcp.client.arguments import Arguments
from di_mcp.client.handle import ProgressCallback
from di_mcp.context import CallContext, current_context
from di_mcp.errors import (
    ServerError,
    ToolArgumentsError,
    ToolNotFoundError,
    TransportError,
    UsageError,
    list_names,
)
from di_mcp.integrations.limits import ANY_MODEL, Limits
from di_mcp.integrations.offers import Offer, offers, with_original_names
from di_mcp.integrations.providers import (
    AnyProvider,
    ContextReader,
    as_async,
    checked_context,
    join_instructions,
)
from di_mcp.integrations.replies import Reply, reply_to
from di_mcp.tool_result import ToolResult
from di_mcp.tools.call import Call
from di_mcp.tools.callback import ToolCallback, wanted_as
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.index import Wanted
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.tools.search.meta_tools import CALL

FrameworkImages = Literal["result", "mark"]


class ApprovalRequest(NamedTuple):
    """What a person is asked to approve: the tool that would really run, also behind `call_tool`."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ProviderAdapter:
    """Offers a provider's tools within a model's limits, and runs the model's calls.

    Attributes:
        read_context: Turns a framework's run context into call context.
    """

    provider: ToolCallbackProvider
    limits: Limits
    keeps_images: bool
    read_context: ContextReader | None = None

    def context_of(self, run_context: Any) -> CallContext | None:
        """Return what a framework's run context adds to the `tool_context`.

        An object's attributes are never taken unasked: they tend to hold pools and keys.
        """
        if self.read_context is None or run_context is None:
            return run_context if isinstance(run_context, Mapping) else None
        return checked_context(self.read_context(run_context))

    async def instructions(self, context: CallContext | None) -> str:
        return join_instructions(await self.provider.instructions(context=context))

    async def offers(self, context: CallContext | None) -> list[Offer]:
        return offers(await self.provider.get_tool_callbacks(context=context), self.limits)

    async def offer_named(self, name: str, context: CallContext | None) -> Offer | None:
        callbacks = await self.provider.get_tool_callbacks(context=context)
        found = offers([each for each in callbacks if each.name == name], self.limits)
        return found[0] if found else None

    async def may_need_approval(self, callback: ToolCallback, context: CallContext | None) -> bool:
        """Tell whether any call of this tool could need approval. No server is started."""
        index = self.provider.handle.index()
        if not (index.search and callback.name == CALL):
            return callback.needs_approval
        sources = await index.sources(current_context(context))
        return any(each.settings and each.settings.tools.approval for each in sources)

    async def approval_request(
        self, name: str, arguments: Arguments, context: CallContext | None
    ) -> ApprovalRequest | None:
        """Return what to ask before this call, if it needs approval. Nothing runs."""
        call = Call(self.provider.handle, Wanted(name, None), arguments, context)
        try:
            tool = await call.find()
        except (ServerError, ToolArgumentsError, ToolNotFoundError, TransportError):
            return None  # The call stays unapproved, and running it tells the model what is wrong.
        if not (isinstance(tool, ExposedTool) and tool.needs_approval):
            return None
        return ApprovalRequest(tool.name, tool.shown(with_original_names(tool, call.arguments, self.limits)))

    async def reply(
        self,
        tool: str | ToolCallback,
        arguments: Arguments,
        context: CallContext | None,
        *,
        approved: bool,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Reply:
        """Run the model's call, and return what it is told."""
        wanted = Wanted(tool, None) if isinstance(tool, str) else wanted_as(tool)

        async def run() -> ToolResult:
            with Call(
                self.provider.handle, wanted, arguments, context, meta, timeout, approved=approved
            ) as call:
                found = await call.find()
                call.arguments = with_original_names(found, call.arguments, self.limits)
                return await call.run(on_progress)

        reply = await reply_to(run(), self.limits)
        return reply if self.keeps_images else reply.with_marks()


def framework_adapter(
    provider: AnyProvider, read_context: ContextReader | None, images: FrameworkImages = "result"
) -> ProviderAdapter:
    check_images_option(images, get_args(FrameworkImages))
    return ProviderAdapter(as_async(provider), ANY_MODEL, images != "mark", read_context)


def check_images_option(images: str, choices: tuple[str, ...]) -> None:
    if images not in choices:
        raise UsageError(f"`images` cannot be {images!r}.", fix=f"Use one of: {list_names(choices)}.")
