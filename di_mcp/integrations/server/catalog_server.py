"""The SDK's server, with a handler for each request that it offers."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import mcp_types as types
from mcp.server import NotificationOptions, Server
from mcp.server.context import CallNext, HandlerResult
from mcp.server.models import InitializationOptions
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from di_mcp.context import CallContext, current_context
from di_mcp.integrations.providers import checked_context
from di_mcp.integrations.server.calls import run_call
from di_mcp.integrations.server.changes import Listeners
from di_mcp.integrations.server.failures import as_rpc_error
from di_mcp.integrations.server.hosts import HandshakeHost, Request, RunningCalls
from di_mcp.integrations.server.listing import instructions_for, tools_for
from di_mcp.integrations.server.paused import PausedCalls
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.version import __version__


class CatalogServer(Server[Any]):
    def __init__(
        self,
        provider: ToolCallbackProvider,
        read_context: Callable[[Request], Any] | None,
        *,
        running: RunningCalls | None = None,
        version: str = __version__,
    ) -> None:
        super().__init__(
            "di-mcp",
            version=version,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=self._listen,
            # No schema of ours asks for headers. The SDK would list all tools before each call to see that.
            get_tool_input_schema=lambda name: None,
        )
        self._provider = provider
        self._read_context = read_context
        self._running = running or RunningCalls()
        self._paused = PausedCalls()
        self._listeners = Listeners(provider.handle)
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
            theirs = await instructions_for(self._provider.handle, await self._context_of(ctx))
            if theirs:
                return {**result, "instructions": "\n\n".join(filter(None, [self.instructions, theirs]))}
        return result

    async def _list_tools(self, request: Request, params: object) -> types.ListToolsResult:
        context = await self._context_of(request)
        with as_rpc_error("The tools could not be listed."):
            tools = await tools_for(self._provider, context, request.protocol_version)
        return types.ListToolsResult(tools=tools, cache_scope="private", ttl_ms=0)

    async def _call_tool(
        self, request: Request, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        context = await self._context_of(request)
        call = partial(run_call, self._provider.handle, self._running, params, context)
        if request.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return await self._paused.start_or_resume(request, params, context, call)
        return await call(HandshakeHost(request))

    async def _listen(
        self, request: Request, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        bus = InMemorySubscriptionBus()  # One for each stream, since each caller has its own list.
        with self._listeners.add(await self._context_of(request)) as listener:
            forwarding = asyncio.create_task(
                listener.forward_changes(partial(bus.publish, ToolsListChanged()))
            )
            try:
                return await ListenHandler(bus)(request, params)
            finally:
                forwarding.cancel()

    async def _on_initialized(self, request: Request, params: object) -> None:
        """Tell a handshake session of changes. The SDK cancels this when the session ends."""
        if request.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            with self._listeners.add(await self._context_of(request)) as listener:
                await listener.forward_changes(request.session.send_tool_list_changed)

    async def _context_of(self, request: Request) -> CallContext:
        with as_rpc_error("The caller could not be identified."):
            context = self._read_context(request) if self._read_context else None
            if inspect.isawaitable(context):
                context = await context
            return current_context(checked_context(context))
