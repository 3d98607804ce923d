"""`serve`."""

import asyncio
from functools import partial
from typing import Annotated

import typer

from di_mcp.cli import log, output
from di_mcp.cli.options import ConfigFiles, ContextPairs, Profile, Toolset, load_settings, parse_pairs
from di_mcp.extras import needs_extra


def serve(
    toolset: Toolset = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve HTTP on this loopback port, not stdio."),
    ] = None,
    config: ConfigFiles = None,
    profile: Profile = None,
    context: ContextPairs = None,
) -> None:
    """Offer all the tools as one MCP server."""
    with needs_extra("serve", "Serving"):
        from di_mcp.cli.serve.endpoints import Loopback, Stdio
        from di_mcp.cli.serve.process import ServeProcess

    log.show_everything()
    endpoint = Stdio() if port is None else Loopback(port)  # First, since the config's modules may print.
    values = parse_pairs(context or [], "--context")
    process = ServeProcess(partial(load_settings, config, profile), toolset, values, endpoint)
    if isinstance(endpoint, Loopback):
        output.note(f"Serving at {endpoint.url}")
    asyncio.run(process.run())
