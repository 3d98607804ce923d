"""`serve`."""

import asyncio
import secrets
from pathlib import Path
from typing import Annotated

import typer

from di_mcp.cli import log, output
from di_mcp.cli.options import (
    ContextPairs,
    Target,
    Toolset,
    parse_pairs,
)
from di_mcp.config.sources.environment import Environment, LoadRequest
from di_mcp.errors import UsageError
from di_mcp.extras import needs_extra

_TOKEN_VARIABLE = "DI_MCP_SERVE_TOKEN"


def serve(
    target: Target,
    toolset: Toolset = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve HTTP on this loopback port, not stdio."),
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Demand no token, so that any program can use the port.")
    ] = False,
    context: ContextPairs = None,
) -> None:
    """Offer all the tools as one MCP server."""
    with needs_extra("serve", "Serving"):
        from di_mcp.cli.serve.endpoints import Loopback, Stdio
        from di_mcp.cli.serve.process import ServeProcess

    log.show_everything()
    if no_auth and port is None:
        raise UsageError("--no-auth has no effect without --port.", fix="Add --port, or leave it out.")
    given = None if port is None or no_auth else _given_token(target)
    token = None if no_auth else given or secrets.token_urlsafe(32)
    endpoint = Stdio() if port is None else Loopback(port, token)  # First: the config's modules may print.
    values = parse_pairs(context or [], "--context")
    process = ServeProcess(target, toolset, values, endpoint)
    if isinstance(endpoint, Loopback):
        # A token that the owner chose is known to them, and must not end up in a log.
        output.note(f"Serving at {endpoint.url}" + (f"?token={token}" if token and not given else ""))
        if given:
            output.note(
                f"A host must send {_TOKEN_VARIABLE} as a bearer token, or as ?token= in the address."
            )
    asyncio.run(process.run())


def _given_token(target: Target) -> str | None:
    """Like every variable of di-mcp's, it may be in a .env file."""
    request = LoadRequest(tuple(target.config or ()), target.profile, "DI_MCP_", {}, Path.cwd(), None)
    return Environment(request).control("SERVE_TOKEN") or None
