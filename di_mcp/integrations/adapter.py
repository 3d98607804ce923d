"""A provider as a model sees it. The agent frameworks and the model APIs all go through this."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.caller import fingerprint_of
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.operations.paused import Resume
from di_mcp.context import CallContext, current_context
from di_mcp.errors import (
    ApprovalRequiredError,
    AuthError,
    ExchangeError,
    InputRequiredError,
    LoginRequiredError,
    MCPError,
    ServerError,
    TokenStoreError,
    ToolArgumentsError,
    ToolError,
    ToolNotFoundError,
    TransportError,
    UsageError,
    list_names,
)
from di_mcp.integrations.cutting import READ_RESULT, TurnShare, bounded, read_result
from di_mcp.integrations.limits import ANY_MODEL, Limits
from di_mcp.integrations.media import within_count
from di_mcp.integrations.offers import Offer, offers, with_original_names
from di_mcp.integrations.providers import (
    AnyProvider,
    ContextReader,
    as_async,
    checked_context,
    join_instructions,
)
from di_mcp.integrations.replies import Reply, failure, failure_text, outcome_of, parts_of
from di_mcp.logs import about_caller
from di_mcp.redaction import redact
from di_mcp.tools.call import Call, approval_required
from di_mcp.tools.callback import wanted_as
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.index import Wanted
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.tools.search.meta_tools import CALL
from di_mcp.tools.sources import ServerSource

logger = logging.getLogger("di_mcp.integrations")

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
        return await self._offers(await self._tools(context), context)

    async def offer_named(self, name: str, context: CallContext | None) -> Offer | None:
        found = await self._offers(
            [each for each in await self._tools(context) if each.name == name], context
        )
        return found[0] if found else None

    async def may_need_approval(self, tool: ToolDefinition, context: CallContext | None) -> bool:
        """Tell whether any call of this tool could need approval. No server is started."""
        handle = self.provider.handle
        if handle.pipeline.approval_policy is not None:
            return True
        if not (handle.index().search and tool.name == CALL):
            return tool.needs_approval
        return any(each.settings.tools.approval for each in await self._servers(context))

    async def may_pause(self, context: CallContext | None) -> bool:
        """Tell whether any of the caller's clients pauses a call at a question."""
        return any(each.settings.elicitation == "pause" for each in await self._servers(context))

    async def approval_request(
        self, name: str, arguments: Arguments, context: CallContext | None
    ) -> ApprovalRequest | None:
        """Return what to ask before this call, if it needs approval. Nothing runs."""
        call = Call(self.provider.handle, Wanted(name, None), arguments, context)
        if self._reads_result(call):
            return None
        try:
            tool = await self._find(call)
        except (AuthError, ServerError, ToolArgumentsError, ToolNotFoundError, TransportError):
            return None  # The call stays unapproved, and running it tells the model what is wrong.
        if not (isinstance(tool, ExposedTool) and await call.needs_approval()):
            return None
        return ApprovalRequest(tool.name, tool.shown(call.arguments))

    async def reply(
        self,
        tool: str | ToolDefinition,
        arguments: Arguments,
        context: CallContext | None,
        *,
        approved: bool,
        meta: Mapping[str, Any] | None = None,
        resume: Resume | None = None,
        can_ask: bool = False,
        share: TurnShare | None = None,
    ) -> Reply:
        """Run the model's call, and return what it is told.

        Args:
            can_ask: The framework can pause for a server's question, so `InputRequiredError` is raised.
            share: Of the call's turn, where the framework tells which calls the model made at once.
        """
        handle = self.provider.handle
        tool = READ_RESULT.name if tool is READ_RESULT else tool
        wanted = Wanted(tool, None) if isinstance(tool, str) else wanted_as(tool)
        call = Call(handle, wanted, arguments, context, meta, approved=approved)
        reply = await self.whole_reply(call, None, resume, (InputRequiredError,) if can_ask else ())
        reply = reply.with_marks(within_count(reply.media, self.limits))
        limit = (share or TurnShare()).take(reply.size, handle.policies.results.max_characters)
        return await bounded(reply, limit, handle.policies, call.context)

    async def whole_reply(
        self,
        call: Call,
        on_progress: ProgressCallback | None,
        resume: Resume | None,
        waits_for: tuple[type[MCPError], ...],
    ) -> Reply:
        """Run a call, and turn a failure that the model can work around into its reply. Nothing is cut.

        What only the application can repair is raised: settings, its own credentials, the lock, a missing
        context value, a closed container, and any bug in a policy. So are the errors in `waits_for`,
        unless going on after one would run the tool twice.
        """
        reader = None
        try:
            if self._reads_result(call):
                arguments = parse_arguments(call.given, READ_RESULT.name, READ_RESULT.client_name)
                return await read_result(arguments, self.provider.handle.policies, call.context)
            with call:
                tool = await self._find(call)
                if self.provider.handle.policies.results.keep:
                    source = tool.source if isinstance(tool, ExposedTool) else None
                    reader = self._caller_of(source, call.context)
                if waits_for:  # A call that waits is made anew from these, whatever an interceptor changes.
                    call.given = deepcopy(call.arguments)
                if ApprovalRequiredError in waits_for and await call.needs_approval():
                    call.postpone()
                    raise approval_required(tool)
                result = await call.run(on_progress, resume)
            reply = Reply(parts_of(result, tool, self.limits), data=result.data)
        except MCPError as error:
            can_go_on = isinstance(error, InputRequiredError) or not error.may_have_run
            if can_go_on and isinstance(error, waits_for):
                raise
            with about_caller(call.context, self.provider.handle.tenant_key):
                if (text := await self._failure_text(error, call)) is None:
                    raise
            reply = failure(text)
        reply = replace(reply, reader=reader)
        return reply if self.keeps_images else reply.with_marks()

    def record_refusal(self, call: Call) -> None:
        """Send `tool_called` for a call to which a person said no."""
        with suppress(ApprovalRequiredError), call:
            raise ApprovalRequiredError("a person refused the call.", client=call.wanted.client)

    async def caller_at(self, client: str, context: CallContext) -> dict[str, str]:
        """Return the fingerprint of who is calling, as far as that client tells callers apart."""
        return self._caller_of(await self._server(client, context), context)

    async def _tools(self, context: CallContext | None) -> Sequence[ToolDefinition]:
        tools = await self.provider.get_tool_callbacks(context=context)
        if not (tools and self.provider.handle.policies.results.keep):
            return tools
        return [*(each for each in tools if each.name != READ_RESULT.name), READ_RESULT]

    async def _offers(self, tools: Sequence[ToolDefinition], context: CallContext | None) -> list[Offer]:
        with about_caller(current_context(context), self.provider.handle.tenant_key):
            return await offers(tools, self.limits)

    def _reads_result(self, call: Call) -> bool:
        return call.wanted == (READ_RESULT.name, None) and bool(self.provider.handle.policies.results.keep)

    async def _find(self, call: Call) -> ToolDefinition:
        tool = await call.find()
        call.arguments = with_original_names(tool, call.arguments, self.limits)
        return tool

    async def _failure_text(self, error: MCPError, call: Call) -> str | None:
        tool = call.tool
        if (
            isinstance(error, ToolError)
            and isinstance(tool, ExposedTool)
            and error.client == tool.client_name
        ):
            with tool.source.masking(call.context):
                text = redact(Reply(parts_of(error.result, tool, self.limits)).text)
            return text or "The tool failed and gave no reason."
        if isinstance(error, ExchangeError) and error.fault == "provider":
            logger.warning("The model is told that an identity provider failed. %s", error)
            return f"The sign-in service for {error.client!r} is unavailable. {outcome_of(error)}"
        if isinstance(error, ExchangeError) and (error.fault == "settings" or error.claims):
            return None
        if isinstance(error, AuthError) and not isinstance(error, LoginRequiredError | TokenStoreError):
            server = await self._server(error.client, call.context)
            if server is not None and server.pool.callers.have_own_credentials:
                logger.warning("The model is told that a caller's credentials failed. %s", error)
                return (
                    f"The server {error.client!r} did not accept this user's credentials. {outcome_of(error)}"
                )
        return failure_text(error)

    async def _servers(self, context: CallContext | None) -> list[ServerSource]:
        sources = await self.provider.handle.index().sources(current_context(context))
        return [each for each in sources if isinstance(each, ServerSource)]

    async def _server(self, name: str | None, context: CallContext) -> ServerSource | None:
        return next((each for each in await self._servers(context) if each.name == name), None)

    def _caller_of(self, source: object, context: CallContext) -> dict[str, str]:
        if isinstance(source, ServerSource):
            return source.pool.callers.fingerprint(context)
        return fingerprint_of(context, [self.provider.handle.tenant_key])


def framework_adapter(
    provider: AnyProvider, read_context: ContextReader | None, images: FrameworkImages = "result"
) -> ProviderAdapter:
    check_images_option(images, get_args(FrameworkImages))
    return ProviderAdapter(as_async(provider), ANY_MODEL, images != "mark", read_context)


def check_images_option(images: str, choices: tuple[str, ...]) -> None:
    if images not in choices:
        raise UsageError(f"`images` cannot be {images!r}.", fix=f"Use one of: {list_names(choices)}.")
