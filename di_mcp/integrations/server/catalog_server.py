"""The SDK's server, with a handler for each request. A failure's details go to the operator's log."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from functools import partial
from typing import Any

import mcp_types as types
from mcp import MCPError as RPCError
from mcp.server import NotificationOptions, Server
from mcp.server.context import CallNext, HandlerResult
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from di_mcp.context import CallContext, current_context
from di_mcp.errors import (
    AuthError,
    CallInterruptedError,
    ClientClosedError,
    ContextError,
    MCPError,
    ToolError,
    ToolNotFoundError,
    ToolRefusedError,
)
from di_mcp.integrations.adapter import checked_context, join_instructions
from di_mcp.integrations.asgi import at_stop_signal
from di_mcp.integrations.replies import NOT_APPROVED, failure_text
from di_mcp.integrations.server.changes import Listener, Listeners
from di_mcp.integrations.server.hosts import (
    HandshakeHost,
    Host,
    PausedCalls,
    Request,
    RunningCalls,
    caller_of,
)
from di_mcp.integrations.server.wire import DefinitionMask, Mask, call_result, definition
from di_mcp.logs import about_caller
from di_mcp.redaction import excerpt, visible_json
from di_mcp.runtime.pacing import Steps
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.index import Wanted
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.version import __version__

logger = logging.getLogger("di_mcp.integrations")

# Instructions are part of the opening answer, for which hosts do not wait long.
_INSTRUCTIONS_TIMEOUT = 3.0
# The SDK keeps a request for as long as its stream is open.
_LARGEST_LISTEN_REQUEST = 64 * 1024

# With a field and no default, a host that accepts forms unseen approves nothing.
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run the tool"}},
    "required": ["approve"],
}
_CANNOT_ASK = "The call needs a person's approval, and this host cannot ask for it. It did not run."


class CatalogServer(Server[Any]):
    def __init__(
        self,
        provider: ToolCallbackProvider,
        read_context: Callable[[Request], Any] | None,
        *,
        running: RunningCalls | None = None,
        version: str = __version__,
    ) -> None:
        self._listeners = Listeners(provider.handle)
        super().__init__(
            "di-mcp",
            version=version,
            lifespan=lambda _: at_stop_signal(self._listeners.end_all),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listen,
            # No schema of ours asks for headers. The SDK would list all tools before each call to see that.
            get_tool_input_schema=lambda name: None,
        )
        self._provider, self._handle = provider, provider.handle
        self._read_context = read_context
        self._running = running or RunningCalls()
        self.paused = PausedCalls()
        self.middleware.append(self._add_instructions)
        self.add_notification_handler(
            "notifications/initialized", types.NotificationParams, self._on_initialized
        )

    def create_initialization_options(
        self, notification_options: NotificationOptions | None = None, *args: Any, **kwargs: Any
    ) -> InitializationOptions:
        """Over HTTP the SDK passes no options, and would say that the list never changes."""
        options = notification_options or NotificationOptions(tools_changed=True)
        return super().create_initialization_options(options, *args, **kwargs)

    async def _add_instructions(self, ctx: Request, call_next: CallNext) -> HandlerResult:
        """They depend on the caller, and the SDK takes only a fixed text."""
        result = await call_next(ctx)
        if ctx.method in ("initialize", "server/discover") and isinstance(result, dict):
            theirs = await self._instructions_for(await self._context_of(ctx))
            if theirs:
                return {**result, "instructions": "\n\n".join(filter(None, [self.instructions, theirs]))}
        return result

    async def _instructions_for(self, context: CallContext) -> str:
        """Return those of the servers that answer in time. A failure is left for the listing to report."""
        by_client = {}
        try:
            async with (
                asyncio.timeout(_INSTRUCTIONS_TIMEOUT),
                aclosing(self._handle.stream(context)) as arrivals,
            ):
                async for source, exposed, _ in arrivals:
                    if exposed.tools and (text := exposed.tools[0].info.instructions):
                        by_client[source.name] = DefinitionMask([source], context).data(text)
        except Exception as error:
            logger.debug("The host does not get every server's instructions: %r", error)
        return join_instructions(dict(sorted(by_client.items())))

    async def _list_tools(
        self, request: Request, params: types.PaginatedRequestParams | None
    ) -> types.ListToolsResult:
        context = await self._context_of(request)
        if params and params.cursor:
            raise RPCError(types.INVALID_PARAMS, "There is no such cursor, since the list has only one page.")
        with _as_rpc_error("The tools could not be listed."):
            callbacks = await self._provider.get_tool_callbacks(context=context)
            sources = {each.name: [each] for each in await self._handle.index().sources(context)}
            tools, steps = [], Steps()
            with about_caller(context, self._handle.tenant_key):
                for each in sorted(callbacks, key=lambda each: each.name):
                    await steps.next()
                    mask = DefinitionMask(sources.get(each.client_name, []), context)
                    tools.append(definition(each, mask, request.protocol_version))
        return types.ListToolsResult(tools=list(filter(None, tools)), cache_scope="private", ttl_ms=0)

    async def _call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        context = await self._context_of(request)
        call = partial(self._run, params, context)
        if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            caller = caller_of(request, context, self._handle.tenant_key)
            return await self.paused.start_or_resume(request, params, caller, call)
        return await call(HandshakeHost(request))

    async def _run(
        self, params: types.CallToolRequestParams, context: CallContext, host: Host
    ) -> types.CallToolResult:
        """Nothing of the host's request is passed on but the name and the arguments."""
        try:
            try:
                with Call(self._handle, Wanted(params.name, None), params.arguments, context) as call:
                    tool = await _find(call)
                    if isinstance(tool, ExposedTool):
                        mask = Mask([tool.source], context)
                        if await call.needs_approval():
                            shown = DefinitionMask([tool.source], context).data(tool.shown(call.arguments))
                            await _get_approval(host, tool.name, shown)
                            call.approved = True
                    else:
                        mask = DefinitionMask(await self._handle.index().sources(context), context)
                    with self._running.call(host, tool.client_name):
                        result = await call.run(partial(_report_progress, host, mask))
            except ToolError as error:
                result = error.result
            promised = tool.tool.output_schema if tool.name == params.name else None
            with about_caller(context, self._handle.tenant_key):
                return await call_result(result, promised, mask, host.request.protocol_version)
        except _WrongRequestError:
            raise
        except Exception as error:
            with about_caller(context, self._handle.tenant_key):
                told = _text_for_host(error)
            return types.CallToolResult(content=[types.TextContent(text=told)], is_error=True)

    async def _listen(
        self, request: Request, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        """The SDK's own handler would queue notices for a slow host, and promise kinds that never come."""
        meta = {SUBSCRIPTION_ID_META_KEY: request.request_id}
        send = partial(request.session.send_notification, related_request_id=request.request_id)
        granted = types.SubscriptionFilter(tools_list_changed=params.notifications.tools_list_changed or None)
        with self._listening(request, await self._context_of(request)) as listener:
            opening = types.SubscriptionsAcknowledgedNotificationParams(notifications=granted, _meta=meta)
            await send(types.SubscriptionsAcknowledgedNotification(params=opening))
            if granted.tools_list_changed:
                notice = types.ToolListChangedNotification(params=types.NotificationParams(_meta=meta))
                await self._listeners.forward_changes(listener, partial(send, notice))
        return types.SubscriptionsListenResult(_meta=meta)

    async def _on_initialized(self, request: Request, params: object) -> None:
        """Tell a handshake session of changes. The SDK cancels this when the session ends."""
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            with self._listening(request, await self._context_of(request)) as listener:
                await self._listeners.forward_changes(listener, request.session.send_tool_list_changed)

    def _listening(self, request: Request, context: CallContext) -> AbstractContextManager[Listener]:
        if len(to_json(request.params)) > _LARGEST_LISTEN_REQUEST:
            raise RPCError(types.INVALID_PARAMS, "The request is too large to be kept open.")
        return self._listeners.add(caller_of(request, context, self._handle.tenant_key), context)

    async def _context_of(self, request: Request) -> CallContext:
        with _as_rpc_error("The caller could not be identified."):
            context = self._read_context(request) if self._read_context else None
            if inspect.isawaitable(context):
                context = await context
            return current_context(checked_context(context))


class _WrongRequestError(RPCError):
    """A fault of the host's request. The protocol wants an error for it, and a result for other failures."""


async def _find(call: Call) -> ToolDefinition:
    named = call.wanted
    try:
        return await call.find()
    except ToolNotFoundError as error:
        if call.wanted is not named:  # The host's `call_tool` exists, and the name is only its argument.
            raise
        raise _WrongRequestError(types.INVALID_PARAMS, error.text_for_model) from None


async def _get_approval(host: Host, name: str, arguments: dict[str, Any]) -> None:
    """Return after a yes, and raise otherwise."""
    question = types.ElicitRequestFormParams(
        message=f"Run the tool {name!r} with these arguments?\n{visible_json(arguments)}",
        requested_schema=_APPROVAL_FORM,
    )
    if not host.can_ask(question):
        if host.request.protocol_version not in MODERN_PROTOCOL_VERSIONS:  # They have no error for this.
            raise ToolRefusedError(_CANNOT_ASK)
        needed: dict[str, Any] = {"requiredCapabilities": {"elicitation": {"form": {}}}}
        raise _WrongRequestError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, _CANNOT_ASK, needed)
    answer = await host.ask(question)
    if answer.action != "accept" or (answer.content or {}).get("approve") is not True:
        raise ToolRefusedError(NOT_APPROVED)


async def _report_progress(host: Host, mask: Mask, progress: object, total: object, message: object) -> None:
    if isinstance(progress, int | float):
        await host.request.session.report_progress(
            progress,
            total if isinstance(total, int | float) else None,
            mask.data(message) if isinstance(message, str) else None,
        )


def _text_for_host(error: Exception) -> str:
    """Return the text of a call's failed result."""
    if told := failure_text(error):
        return told
    # The other integrations raise the rest to the application. Here there is none to raise it to.
    if isinstance(error, AuthError):
        told = f"The server {error.client!r} has no valid credentials. The operator has to repair that."
    elif isinstance(error, ContextError):
        told = "The tool's server needs to know more of the caller than it was given. The call did not run."
    elif isinstance(error, ClientClosedError) and not isinstance(error, CallInterruptedError):
        told = "The tool's server has been shut down. The call did not run."
    else:
        told = (
            f"The call failed with {type(error).__name__}, which the operator has to look into. "
            "It may have run, so check before repeating it."
        )
    _log_failure(told, error)
    return told


@contextmanager
def _as_rpc_error(message: str) -> Iterator[None]:
    """An error's own text is for the operator, unless it is the SDK's and so meant for the host."""
    try:
        yield
    except RPCError:
        raise
    except Exception as error:
        _log_failure(message, error)
        raise RPCError(types.INTERNAL_ERROR, f"{message} The server's log says why.") from None


def _log_failure(told: str, error: Exception) -> None:
    if isinstance(error, MCPError):
        logger.warning("The host is told: %s %s", told, error)
    else:
        logger.error("The host is told: %s The cause is %s", told, excerpt(repr(error)), exc_info=error)
