"""The life of a `di-mcp serve` process, from its first listing to the end of its servers."""

import asyncio
import logging
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dependency_injector import providers
from mcp.server.context import CallNext, HandlerResult

from di_mcp.cli.options import Target, provider_of, with_keys
from di_mcp.cli.serve.cycles import CycleDetector
from di_mcp.cli.serve.endpoints import Loopback, Stdio
from di_mcp.client import ConnectionInfo, Handlers
from di_mcp.container import MCPContainer, reload
from di_mcp.context import CallContext
from di_mcp.integrations.server.catalog_server import CatalogServer
from di_mcp.integrations.server.hosts import Request, RunningCalls, ask_host

logger = logging.getLogger("di_mcp.integrations")

# A di-mcp that starts us has sent its first request long before we can read it.
_HOST_TIMEOUT = 1.0
_LISTING_TIMEOUT = 30.0


class ServeProcess:
    """Building one starts no server."""

    def __init__(
        self,
        target: Target,
        toolset: str | None,
        context: CallContext,
        endpoint: Stdio | Loopback,
    ) -> None:
        self._target = target
        self._context = context
        self._endpoint = endpoint
        self._cycles = CycleDetector(target.settings())
        running = RunningCalls()
        handler = running.ask_only_host if isinstance(endpoint, Stdio) else ask_host
        self._container = container = target.new_container(**self._introduction())
        _ask_with(container, handler)
        if target.container:  # It is in use already.
            self._reload()
        self._provider = provider_of(container, toolset)
        self._server = CatalogServer(
            self._provider, lambda _: context, running=running, version=self._cycles.server_version
        )
        self._has_host = asyncio.Event()
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None
        if isinstance(endpoint, Stdio):
            self._server.middleware.insert(0, self._inspect_host)
        else:
            self._has_host.set()  # No host has started this process.

    async def run(self) -> None:
        """Serve until the host has gone, a signal comes, or the config proves unusable."""
        loop = asyncio.get_running_loop()

        def on_connected(client: str, *, info: ConnectionInfo, **_: object) -> None:
            if refusal := self._cycles.refusal(info):
                loop.call_soon_threadsafe(self._stop, refusal)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(self._stop))
        with self._container.events().connected.connected_to(on_connected):
            listing = asyncio.create_task(self._list_once())
            serving = asyncio.create_task(self._serve(listing))
            await self._stopping.wait()
        listing.cancel()
        # The endpoint stays open meanwhile, for the results of the calls that `shutdown_grace` lets finish.
        await asyncio.to_thread(self._container.shutdown_resources)
        self._endpoint.stop()
        await serving
        if self._failure is not None:
            raise self._failure

    async def _list_once(self) -> None:
        """End the command if a required server fails, or if names clash."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_host.wait(), _HOST_TIMEOUT)
        try:
            if not self._cycles.is_repeated:
                await self._provider.handle.tools(self._context)
        except Exception as error:
            self._stop(error)

    async def _serve(self, listing: asyncio.Task[None]) -> None:
        try:
            await self._endpoint.serve(self._server)
            if not self._has_host.is_set():  # Someone is trying the command, to see whether it would work.
                await asyncio.wait([listing], timeout=_LISTING_TIMEOUT)
        finally:
            self._server.paused.end_all()  # Or the shutdown would wait out `shutdown_grace` for them.
            self._stop()

    async def _inspect_host(self, ctx: Request, call_next: CallNext) -> HandlerResult:
        """Before any server starts, see whether the host is a `di-mcp serve` itself."""
        if not self._has_host.is_set():
            self._has_host.set()
            before = self._cycles.client_version
            self._cycles.note_host(_host_version(ctx))
            if self._cycles.is_repeated:  # It still answers, so that the host can name its client.
                logger.warning("No server is started, since this config would serve itself")
                self._container.shutdown_resources()
            elif self._cycles.client_version != before:
                self._reload()
        return await call_next(ctx)

    def _reload(self) -> None:
        keys = self._introduction()
        self._container.settings.override(settings := self._target.settings(**keys))
        reload(self._container)
        if self._target.container:  # For `watch`. Loading again would forget keys that were merged in later.
            self._container.settings.override(providers.Factory(lambda: with_keys(settings.reloaded(), keys)))

    def _introduction(self) -> dict[str, Any]:
        return {"client_info": {"version": self._cycles.client_version}}

    def _stop(self, failure: Exception | None = None) -> None:
        if not self._stopping.is_set():
            self._failure = failure
            self._stopping.set()


def _ask_with(container: MCPContainer, elicitation: Callable[..., Any]) -> None:
    """The config's other handlers stay, also through a reload. The container reports malformed ones."""

    def with_elicitation(handlers: object) -> object:
        if isinstance(handlers, Mapping):
            return {**handlers, "elicitation": elicitation}
        return replace(handlers, elicitation=elicitation) if isinstance(handlers, Handlers) else handlers

    own = container.handlers
    configured = own.last_overriding or providers.Callable(own.provides, *own.args)
    own.override(providers.Callable(with_elicitation, configured))


def _host_version(request: Request) -> str:
    if known := request.session.client_params:
        return known.client_info.version
    introduced = (request.params or {}).get("clientInfo")  # The SDK has not read `initialize` yet.
    return str(introduced.get("version")) if isinstance(introduced, dict) else ""
