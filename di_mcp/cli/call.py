"""`call`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from di_mcp.cli import output
from di_mcp.cli.convert import convert_arguments
from di_mcp.cli.options import (
    AsJSON,
    ContextPairs,
    Target,
    Toolset,
    parse_pairs,
    provider_of,
)
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.results import wire_form
from di_mcp.context import current_context
from di_mcp.errors import ApprovalRequiredError, ToolError, UsageError
from di_mcp.runtime import Deadline, run_blocking
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted
from di_mcp.tools.search.meta_tools import META_TOOLS


def call(
    target: Target,
    name: Annotated[str, typer.Argument(help="The tool's exposed name.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="JSON | KEY=VALUE", help="The arguments. - reads JSON from stdin."),
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0.001, metavar="SECONDS", help="In place of the setting.")
    ] = None,
    approve: Annotated[
        bool, typer.Option("--approve", help="Say yes to a tool that needs approval.")
    ] = False,
    toolset: Toolset = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """Call a tool. Values of key=value are converted by the tool's schema."""
    with target.open(context) as container:
        handle = provider_of(container, toolset).handle
        with _progress(name) as on_progress:
            given = _read_arguments(arguments or [], handle, name)
            try:
                with Call(
                    handle, Wanted(name, None), given, None, None, timeout, approved=approve
                ) as running:
                    tool = run_blocking(running.find())
                    result = run_blocking(running.run(on_progress))
            except ApprovalRequiredError as error:
                raise ApprovalRequiredError(error.reason, client=error.client, fix="Add --approve.") from None
            except ToolError as error:
                if not as_json:
                    raise
                result = error.result
        settings = tool.source.settings if isinstance(tool, ExposedTool) else None
        if as_json:
            output.data(output.masked(wire_form(result), settings))
        elif result.text:
            output.text(output.masked(result.text, settings))
        if result.is_error:
            raise typer.Exit(1)


def _read_arguments(words: list[str], handle: ProviderHandle, name: str) -> str | dict[str, Any]:
    if words == ["-"]:
        try:
            return sys.stdin.read()
        except UnicodeDecodeError:
            raise UsageError("The arguments on stdin are not UTF-8.", fix="Send them as UTF-8.") from None
    if len(words) == 1 and ("=" not in words[0] or words[0].lstrip().startswith(("{", "["))):
        return words[0]
    if not words:
        return {}
    tool = META_TOOLS.get(name) if handle.index().search else None
    tool = tool or run_blocking(handle.find(Wanted(name, None), current_context(), Deadline(None)))
    return convert_arguments(parse_pairs(words, "the arguments"), tool)


@contextmanager
def _progress(name: str) -> Iterator[ProgressCallback | None]:
    if not output.err.is_terminal:
        yield None
        return
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=output.err, transient=True) as bar:
        task = bar.add_task(output.safe(name).plain, total=None)

        def advance(done: object, total: object, message: object) -> None:
            bar.update(task, description=output.safe(f"{name}: {message}" if message else name).plain)
            if isinstance(done, int | float) and isinstance(total, int | float):
                bar.update(task, completed=done, total=total)

        yield advance
