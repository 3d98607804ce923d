"""Offers a provider's tools as one MCP server, built on the official SDK."""

from collections.abc import Callable
from typing import Any

from di_mcp.errors import UsageError
from di_mcp.extras import needs_extra
from di_mcp.integrations.adapter import AnyProvider, as_async

with needs_extra("serve", "Serving"):
    from mcp.server import Server, ServerRequestContext

    from di_mcp.integrations.server.catalog_server import CatalogServer
    from di_mcp.integrations.server.hosts import ask_host

__all__ = ["as_server", "ask_host"]


def as_server(
    provider: AnyProvider, *, context: Callable[[ServerRequestContext[Any]], Any] | None = None
) -> Server[Any]:
    """Return a low-level server of the official SDK that offers the provider's tools. Nothing is started.

    It has no authentication of its own. For servers' questions to reach the host, make `ask_host` the
    container's elicitation handler.

    Args:
        provider: `tools`, a toolset, or the sync twin of either.
        context: A function, sync or async, that returns the caller's context for each request. It gets the
            SDK's request context, whose `request` is the HTTP request. If it raises, the request is refused.

    Raises:
        UsageError: `provider` is no provider, or `context` is no function.
    """
    if not (context is None or callable(context)):
        raise UsageError(
            f"`context` must be a function, not {type(context).__name__}.",
            fix='Pass one such as lambda ctx: {"user_id": ...}.',
        )
    return CatalogServer(as_async(provider), context)
