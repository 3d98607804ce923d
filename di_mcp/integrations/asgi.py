"""Ties a container to the life of a FastAPI or Starlette application."""

import asyncio
import inspect
import signal
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from dependency_injector import providers

from di_mcp.client.sync import handle_of
from di_mcp.container.container import mcp_containers_in

__all__ = ["lifespan"]

Lifespan = Callable[[Any], AbstractAsyncContextManager[Any]]

_POLL_INTERVAL = 0.25


def lifespan(container: Any, inner: Lifespan | None = None) -> Lifespan:
    """Return a lifespan that starts the container's resources, and shuts them down even if starting fails.

    Whatever may block runs in a thread. An application's async resources run on the loop.

    Args:
        container: An `MCPContainer`, or an application's container that holds one.
        inner: The application's own lifespan. It runs while the clients are open, and its state is passed on.

    Raises:
        UsageError: The container holds no `MCPContainer`.
    """
    mcp_containers_in(container)  # A wrong argument fails here, not when the server starts.

    @asynccontextmanager
    async def run(app: Any) -> AsyncIterator[Any]:
        # One by one, since `shutdown_resources()` is either all in a thread or all on the loop.
        resources = sorted(_resources_under(container), key=lambda each: len(_resources_under(each)))
        started = AsyncExitStack()
        for resource in resources:
            started.push_async_callback(_step, resource, resource.shutdown)
        try:
            for resource in resources:
                await _step(resource, resource.init)
            async with (
                at_stop_signal(partial(_end_change_streams, container)),
                inner(app) if inner else nullcontext() as state,
            ):
                yield state
        finally:
            await asyncio.shield(started.aclose())

    return run


@asynccontextmanager
async def at_stop_signal(end_streams: Callable[[], None]) -> AsyncIterator[None]:
    """Within the block, call the function again and again once uvicorn has been told to stop.

    uvicorn waits for every open response before it ends a lifespan, and ASGI has no event for that wait.
    """
    web_server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)

    async def watch() -> None:
        while web_server is not None:
            await asyncio.sleep(_POLL_INTERVAL)
            if getattr(web_server, "should_exit", False):
                end_streams()

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()


def _end_change_streams(container: Any) -> None:
    """One may lead back to this application, whose web server would then wait for it for ever."""
    for each in mcp_containers_in(container):
        clients = each.providers["clients"]()
        for handle in filter(None, map(handle_of, clients.values() if isinstance(clients, Mapping) else ())):
            handle.runtime.call_if_running(handle.entry.pool.end_change_streams)


def _resources_under(owner: Any) -> list[providers.Resource[Any]]:
    """A resource has more of these than any that it needs, so their number orders the start."""
    return list(owner.traverse(types=[providers.Resource]))


async def _step(resource: providers.Resource[Any], action: Callable[[], Any]) -> None:
    needs_loop = any(map(_is_async, (resource, *resource.traverse())))
    outcome = action() if needs_loop else await asyncio.to_thread(action)
    if needs_loop and inspect.isawaitable(outcome):
        await outcome


def _is_async(provider: providers.Provider[Any]) -> bool:
    if not provider.is_async_mode_undefined():
        return provider.is_async_mode_enabled()
    made_by = getattr(provider, "provides", None)
    if isinstance(provider, providers.Object) or isinstance(made_by, providers.Provider):
        return False
    if isinstance(made_by, type):
        is_async_only = hasattr(made_by, "__aenter__") and not hasattr(made_by, "__enter__")
        return is_async_only and isinstance(provider, providers.Resource)
    function = inspect.unwrap(made_by) if callable(made_by) else None
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
