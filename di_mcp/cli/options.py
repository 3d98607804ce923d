"""The options that several commands take, and the container that they describe."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, cast

import typer
from dependency_injector import providers

from di_mcp.cli import output
from di_mcp.config import MCPSettings
from di_mcp.container import MCPContainer, reload
from di_mcp.container.container import only_mcp_container
from di_mcp.context import tool_context
from di_mcp.errors import UsageError
from di_mcp.extras import import_object
from di_mcp.tools.provider import ToolCallbackProvider

ContextPairs = Annotated[
    list[str] | None,
    typer.Option("--context", metavar="KEY=VALUE", help="A context value. Repeat it for several."),
]
Toolset = Annotated[str | None, typer.Option("--toolset", metavar="NAME", help="Use only this toolset.")]
OnlyClient = Annotated[str | None, typer.Argument(metavar="[CLIENT]", help="By default, every client.")]
AsJSON = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Target:
    """Where a command gets its settings and its container. Each field is an option of every command."""

    config: Annotated[
        list[Path] | None,
        typer.Option("--config", "-c", metavar="FILE", help="A config file. Repeat it to merge several."),
    ] = None
    profile: Annotated[str | None, typer.Option("--profile", metavar="NAME", help="Add mcp.NAME.yaml.")] = (
        None
    )
    settings_class: Annotated[
        str | None,
        typer.Option("--settings", metavar="MODULE:CLASS", help="Load with your subclass of MCPSettings."),
    ] = None
    container: Annotated[
        str | None,
        typer.Option(
            "--container",
            metavar="MODULE:ATTRIBUTE",
            help="Use your service's container, with its overrides.",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.container and (self.config or self.profile or self.settings_class):
            raise UsageError(
                "--container has its own settings.",
                fix="Leave out --config, --profile and --settings.",
            )

    def settings(self, **overrides: Any) -> MCPSettings:
        """Return the settings, with these top-level keys merged over them."""
        if self.container is None:
            return self._class().load(*self.config or (), profile=self.profile, **overrides)
        return with_keys(self._of_service[1], overrides)

    def new_container(self, **overrides: Any) -> MCPContainer:
        """Return a container with those settings. A policy that they name is not the service's."""
        if self.container is None:
            return MCPContainer(settings=self.settings(**overrides))
        container, _ = self._of_service
        for key in overrides.keys() & container.providers.keys():
            container.providers[key].reset_override()
        container.settings.override(providers.Factory(self.settings, **overrides))
        reload(container)  # The service's module may have used it already.
        return container

    @contextmanager
    def open(self, context: list[str] | None, **overrides: Any) -> Iterator[MCPContainer]:
        """Give a container for one command, with the `--context` values in force."""
        values = parse_pairs(context or [], "--context")
        container = self.new_container(watch=False, **overrides)
        try:
            with tool_context(**values):
                yield container
        finally:
            container.shutdown_resources()

    def _class(self) -> type[MCPSettings]:
        found = import_object(self.settings_class or MCPSettings, key="--settings")
        if not (isinstance(found, type) and issubclass(found, MCPSettings)):
            raise UsageError(
                f"--settings: {self.settings_class!r} is not a subclass of MCPSettings.",
                fix="Name the class, not an instance.",
            )
        return found

    @cached_property
    def _of_service(self) -> tuple[MCPContainer, MCPSettings]:
        with output.kept_from_service():
            found = import_object(self.container, key="--container")
            is_factory = inspect.isclass(found) or inspect.isfunction(found)
            container = cast(MCPContainer, only_mcp_container(found() if is_factory else found))
            return container, container.settings()


def with_keys(settings: MCPSettings, keys: dict[str, Any]) -> MCPSettings:
    """Return a copy with these top-level keys merged over it."""
    update = {
        key: getattr(settings, key).model_copy(update=value) if isinstance(value, dict) else value
        for key, value in keys.items()
    }
    return settings.model_copy(update=update)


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
