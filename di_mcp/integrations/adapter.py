"""A provider as a model sees it. The agent frameworks and the model APIs all go through this."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal, get_args

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.caller import fingerprint_of
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.operations.paused import Resume
from di_mcp.client.results import wire_form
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
from di_mcp.integrations.content import parts_of, within_count
from di_mcp.integrations.cutting import READ_RESULT, TurnShare, bounded, read_result
from di_mcp.integrations.limits import ANY_MODEL, Limits
from di_mcp.integrations.offers import Offer, offers, with_original_names
from di_mcp.integrations.replies import Reply, failure, failure_text, outcome_of
from di_mcp.logs import about_caller
from di_mcp.redaction import redact
from di_mcp.tools.call import Call, approval_required
from di_mcp.tools.callback import wanted_as
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.index import Wanted
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider
from di_mcp.tools.search.meta_tools import CALL
from di_mcp.tools.sources import ServerSource

logger = logging.getLogger("di_mcp.integrations")

AnyProvider = ToolCallbackProvider | SyncToolCallbackProvider
ContextReader = Callable[[Any], CallContext | None]
FrameworkImages = Literal["result", "mark"]


class ProviderAdapter:
    """Offers a provider's tools within a model's limits, and runs the model's calls.

    Args:
        read_context: Turns a framework's run context into call context.
    """

    def __init__(
        self,
        provider: AnyProvider,
        read_context: ContextReader | None = None,
        images: FrameworkImages = "result",
        limits: Limits = ANY_MODEL,
    ) -> None:
        check_images_option(images, get_args(FrameworkImages))
        self._provider = as_async(provider)
        self.handle = self._provider.handle
        self._read_context = read_context
        self._images = images
        self._limits = limits

    def context_of(self, run_context: Any) -> CallContext | None:
        """Return what a framework's run context adds to the `tool_context`.

        An object's attributes are never taken unasked: they tend to hold pools and keys.
        """
        if self._read_context is None or run_context is None:
            return run_context if isinstance(run_context, Mapping) else None
        return checked_context(self._read_context(run_context))

    async def instructions(self, context: CallContext | None) -> str:
        return join_instructions(await self._provider.instructions(context=context))

    async def offers(self, context: CallContext | None, only: str | None = None) -> list[Offer]:
        """Return the tools that the model gets, or `only` the one of that name."""
        tools: Sequence[ToolDefinition] = await self._provider.get_tool_callbacks(context=context)
        if tools and self.handle.policies.results.keep:
            tools = [*(each for each in tools if each.name != READ_RESULT.name), READ_RESULT]
        with about_caller(current_context(context), self.handle.tenant_key):
            return await offers([each for each in tools if only in (None, each.name)], self._limits)

    async def may_need_approval(self, tool: ToolDefinition, context: CallContext | None) -> bool:
        """Tell whether any call of this tool could need approval. No server is started."""
        if self.handle.pipeline.approval_policy is not None:
            return True
        if not (self.handle.index().search and tool.name == CALL):
            return tool.needs_approval
        return any(each.settings.tools.approval for each in await self._servers(context))

    async def may_pause(self, context: CallContext | None) -> bool:
        """Tell whether any of the caller's clients pauses a call at a question."""
        return any(each.settings.elicitation == "pause" for each in await self._servers(context))

    async def approval_request(
        self, name: str, arguments: Arguments, context: CallContext | None
    ) -> dict[str, Any] | None:
        """If the call needs approval, return the `name` and `arguments` to ask a person about. Nothing runs.

        They are those of the tool that would really run, also behind `call_tool`.
        """
        call = Call(self.handle, Wanted(name, None), arguments, context)
        if self._reads_result(call):
            return None
        try:
            tool = await self._find(call)
        except (AuthError, ServerError, ToolArgumentsError, ToolNotFoundError, TransportError):
            return None  # The call stays unapproved, and running it tells the model what is wrong.
        if not (isinstance(tool, ExposedTool) and await call.needs_approval()):
            return None
        return {"name": tool.name, "arguments": tool.shown(call.arguments)}

    def question_request(self, name: str, error: InputRequiredError) -> dict[str, Any]:
        """Return a paused call's questions and state as JSON, which a framework stores while it waits."""
        questions = {key: wire_form(each) for key, each in error.questions.items()}
        return {"name": name, "questions": questions, "state": error.state}

    async def reply(
        self,
        tool: str | ToolDefinition,
        arguments: Arguments,
        context: CallContext | None,
        *,
        approved: bool = False,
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
        tool = READ_RESULT.name if tool is READ_RESULT else tool
        wanted = Wanted(tool, None) if isinstance(tool, str) else wanted_as(tool)
        call = Call(self.handle, wanted, arguments, context, meta, approved=approved)
        reply = await self.whole_reply(call, None, resume, (InputRequiredError,) if can_ask else ())
        reply = reply.with_marks(within_count(reply.media, self._limits))
        limit = (share or TurnShare()).take(reply.size, self.handle.policies.results.max_characters)
        return await bounded(reply, limit, self.handle.policies, call.context)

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
                return await read_result(arguments, self.handle.policies, call.context)
            with call:
                tool = await self._find(call)
                if self.handle.policies.results.keep:
                    source = tool.source if isinstance(tool, ExposedTool) else None
                    reader = self._caller_of(source, call.context)
                if waits_for:  # A call that waits is made anew from these, whatever an interceptor changes.
                    call.given = deepcopy(call.arguments)
                if ApprovalRequiredError in waits_for and await call.needs_approval():
                    call.postpone()
                    raise approval_required(tool)
                result = await call.run(on_progress, resume)
            with about_caller(call.context, self.handle.tenant_key):
                reply = Reply(await parts_of(result, tool, self._limits), data=result.data)
        except MCPError as error:
            can_go_on = isinstance(error, InputRequiredError) or not error.may_have_run
            if can_go_on and isinstance(error, waits_for):
                raise
            with about_caller(call.context, self.handle.tenant_key):
                if (text := await self._failure_text(error, call)) is None:
                    raise
            reply = failure(text)
        reply = replace(reply, reader=reader)
        return reply.with_marks() if self._images == "mark" else reply

    def record_refusal(self, call: Call) -> None:
        """Send `tool_called` for a call to which a person said no."""
        with suppress(ApprovalRequiredError), call:
            raise ApprovalRequiredError("a person refused the call.", client=call.wanted.client)

    async def caller_at(self, client: str, context: CallContext) -> dict[str, str]:
        """Return the fingerprint of who is calling, as far as that client tells callers apart."""
        return self._caller_of(await self._server(client, context), context)

    def _reads_result(self, call: Call) -> bool:
        return call.wanted == (READ_RESULT.name, None) and bool(self.handle.policies.results.keep)

    async def _find(self, call: Call) -> ToolDefinition:
        tool = await call.find()
        call.arguments = with_original_names(tool, call.arguments, self._limits)
        return tool

    async def _failure_text(self, error: MCPError, call: Call) -> str | None:
        tool = call.tool
        if (
            isinstance(error, ToolError)
            and isinstance(tool, ExposedTool)
            and error.client == tool.client_name
        ):
            text = Reply(await parts_of(error.result, tool, self._limits)).text
            with tool.source.masking(call.context):
                return redact(text) or "The tool failed and gave no reason."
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
        sources = await self.handle.index().sources(current_context(context))
        return [each for each in sources if isinstance(each, ServerSource)]

    async def _server(self, name: str | None, context: CallContext) -> ServerSource | None:
        return next((each for each in await self._servers(context) if each.name == name), None)

    def _caller_of(self, source: object, context: CallContext) -> dict[str, str]:
        if isinstance(source, ServerSource):
            return source.pool.callers.fingerprint(context)
        return fingerprint_of(context, [self.handle.tenant_key])


def as_async(provider: AnyProvider) -> ToolCallbackProvider:
    if isinstance(provider, SyncToolCallbackProvider):
        return provider.aio
    if not isinstance(provider, ToolCallbackProvider):
        raise UsageError(
            f"Expected a tool provider, not {type(provider).__name__}.",
            fix="Pass container.tools(), container.sync_tools() or one of the toolsets.",
        )
    return provider


def checked_context(context: object) -> CallContext | None:
    """Check what an application's `context` function has returned."""
    if not isinstance(context, Mapping | None):
        raise UsageError(
            f"The `context` function returned {type(context).__name__}, not a mapping.",
            fix='Return one such as {"tenant_id": ...}.',
        )
    return context


def join_instructions(by_client: Mapping[str, str]) -> str:
    """Return the servers' instructions for a system prompt, each under its client's name."""
    return "\n\n".join(
        f"Instructions of the MCP server {name!r}:\n{text}" for name, text in by_client.items()
    )


def check_images_option(images: str, choices: tuple[str, ...]) -> None:
    if images not in choices:
        raise UsageError(f"`images` cannot be {images!r}.", fix=f"Use one of: {list_names(choices)}.")
