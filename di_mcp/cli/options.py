"""The options that several commands take, and the container that they describe."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.config import MCPSettings
from di_mcp.container import MCPContainer
from di_mcp.context import tool_context
from di_mcp.errors import UsageError
from di_mcp.tools.provider import ToolCallbackProvider

ConfigFiles = Annotated[
    list[Path] | None,
    typer.Option("--config", "-c", metavar="FILE", help="A config file. Repeat it to merge several."),
]
Profile = Annotated[str | None, typer.Option("--profile", metavar="NAME", help="Add mcp.NAME.yaml.")]
ContextPairs = Annotated[
    list[str] | None,
    typer.Option("--context", metavar="KEY=VALUE", help="A context value. Repeat it for several."),
]
Toolset = Annotated[str | None, typer.Option("--toolset", metavar="NAME", help="Use only this toolset.")]
OnlyClient = Annotated[str | None, typer.Argument(metavar="[CLIENT]", help="By default, every client.")]
AsJSON = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def load_settings(config: list[Path] | None, profile: str | None, **overrides: Any) -> MCPSettings:
    return MCPSettings.load(*config or (), profile=profile, **overrides)


@contextmanager
def open_container(
    config: list[Path] | None, profile: str | None, context: list[str] | None, **overrides: Any
) -> Iterator[MCPContainer]:
    """Give a container for one command, with the `--context` values in force."""
    values = parse_pairs(context or [], "--context")
    container = MCPContainer(settings=load_settings(config, profile, watch=False, **overrides))
    try:
        with tool_context(**values):
            yield container
    finally:
        container.shutdown_resources()


def provider_of(container: MCPContainer, toolset: str | None) -> ToolCallbackProvider:
    return container.toolsets()[toolset] if toolset else container.tools()


def parse_pairs(pairs: list[str], what: str) -> dict[str, str]:
    values = {}
    for position, pair in enumerate(pairs, 1):
        key, equals, value = pair.partition("=")
        if not (key and equals):  # Not quoted, since it may be a token.
            raise UsageError(f"Value {position} of {what} has no key.", fix="Write it as key=value.")
        if key in values:
            raise UsageError(
                f"The key {key!r} stands twice in {what}.", fix="Give a list as JSON: key='[1, 2]'."
            )
        values[key] = value
    return values
