"""The SDK's server, with a handler for each request that it offers."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, aclosing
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
from di_mcp.integrations.asgi import at_stop_signal
from di_mcp.integrations.providers import checked_context, join_instructions
from di_mcp.integrations.server.calls import as_rpc_error, run_call
from di_mcp.integrations.server.changes import Listener, Listeners
from di_mcp.integrations.server.hosts import HandshakeHost, Request, RunningCalls, caller_of
from di_mcp.integrations.server.paused import PausedCalls
from di_mcp.integrations.server.wire import DefinitionMask, definition
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.version import __version__

logger = logging.getLogger("di_mcp.integrations")

# Instructions are part of the opening answer, for which hosts do not wait long.
_INSTRUCTIONS_TIMEOUT = 3.0
# The SDK keeps a request for as long as its stream is open.
_LARGEST_LISTEN_REQUEST = 64 * 1024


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
        self._paused = PausedCalls()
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

    def end_paused_calls(self) -> None:
        """Cancel the calls that wait for an answer, once no host can give one."""
        self._paused.end_all()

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
        with as_rpc_error("The tools could not be listed."):
            callbacks = await self._provider.get_tool_callbacks(context=context)
            sources = {each.name: [each] for each in await self._handle.index().sources(context)}
            version = request.protocol_version
            tools = [
                definition(each, DefinitionMask(sources.get(each.client_name, []), context), version)
                for each in sorted(callbacks, key=lambda each: each.name)
            ]
        return types.ListToolsResult(tools=list(filter(None, tools)), cache_scope="private", ttl_ms=0)

    async def _call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        context = await self._context_of(request)
        call = partial(run_call, self._handle, self._running, params, context)
        if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            caller = caller_of(request, context, self._handle.tenant_key)
            return await self._paused.start_or_resume(request, params, caller, call)
        return await call(HandshakeHost(request))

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
        with as_rpc_error("The caller could not be identified."):
            context = self._read_context(request) if self._read_context else None
            if inspect.isawaitable(context):
                context = await context
            return current_context(checked_context(context))
