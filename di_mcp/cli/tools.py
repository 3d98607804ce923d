"""`tools`."""

import enum
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.cli.options import (
    AsJSON,
    ConfigFiles,
    ContextPairs,
    Profile,
    Toolset,
    open_container,
    provider_of,
)
from di_mcp.cli.survey import report_failures, survey
from di_mcp.errors import UsageError
from di_mcp.runtime import run_blocking
from di_mcp.tools.callback import Callbacks
from di_mcp.tools.exposure import ToolDefinition, check_unique


class ModelAPI(enum.StrEnum):
    OPENAI = "openai"
    OPENAI_RESPONSES = "openai-responses"
    ANTHROPIC = "anthropic"
    GEMINI = "gemini"
    GEMINI_INTERACTIONS = "gemini-interactions"
    BEDROCK = "bedrock"


def tools(
    show_all: Annotated[
        bool, typer.Option("--all", help="Add the hidden tools, and the rule that hid each.")
    ] = False,
    api: Annotated[
        ModelAPI | None, typer.Option("--format", help="Print a model API's tool definitions.")
    ] = None,
    search: Annotated[
        str | None, typer.Option("--search", metavar="TEXT", help="List the tools that fit best.")
    ] = None,
    toolset: Toolset = None,
    config: ConfigFiles = None,
    profile: Profile = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """List the exposed tools."""
    if api and show_all:
        raise UsageError(
            "--format prints what a model gets, which excludes hidden tools.", fix="Leave out --all."
        )
    with open_container(config, profile, context) as container:
        provider = provider_of(container, toolset)
        results = survey(container, provider, live=False)
        exposed: Sequence[ToolDefinition] = [tool for result in results for tool in result.exposed.tools]
        check_unique(exposed)
        if search is not None:
            exposed = run_blocking(provider.search(search))
        elif provider.handle.index().search:
            exposed = list(run_blocking(provider.get_tool_callbacks()))
        rows: list[tuple[ToolDefinition, str | None]] = [(callback, None) for callback in exposed]
        if show_all:
            rows += [hidden for result in results for hidden in result.exposed.hidden]
        if api:
            from di_mcp.integrations.model_apis import definitions_for

            output.data(definitions_for(api.value, map(Callbacks(provider.handle).of, exposed)))
        elif as_json:
            output.data(
                [_describe(callback) | ({"hidden_by": rule} if show_all else {}) for callback, rule in rows]
            )
        else:
            _print_table(rows, show_all=show_all)
        if report_failures(results):
            raise typer.Exit(1)


def _describe(callback: ToolDefinition) -> dict[str, Any]:
    return {
        "name": callback.name,
        "client": callback.client_name,
        "original_name": callback.original_name,
        "description": callback.description,
        "input_schema": callback.input_schema,
    } | ({"needs_approval": True} if callback.needs_approval else {})


def _print_table(rows: list[tuple[ToolDefinition, str | None]], *, show_all: bool) -> None:
    output.table(
        ["Tool", "Client", "Description", *(["Hidden by"] if show_all else [])],
        [
            [
                callback.name,
                callback.client_name,
                output.summary(callback.description),
                *([rule or ""] if show_all else []),
            ]
            for callback, rule in rows
        ],
    )
