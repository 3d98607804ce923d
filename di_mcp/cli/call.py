"""`call`."""

import sys
from collections.abc import Iterable, Iterator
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
    ConfigFiles,
    ContextPairs,
    Profile,
    Toolset,
    open_container,
    parse_pairs,
    provider_of,
)
from di_mcp.client.progress import ProgressCallback
from di_mcp.client.results import wire_form
from di_mcp.context import current_context
from di_mcp.errors import ApprovalRequiredError, ToolError
from di_mcp.redaction import Secrets, redact_data
from di_mcp.runtime import run_blocking
from di_mcp.tool_result import ToolResult
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.handle import ProviderHandle


def call(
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
    config: ConfigFiles = None,
    profile: Profile = None,
    context: ContextPairs = None,
    as_json: AsJSON = False,
) -> None:
    """Call a tool. Values of key=value are converted by the tool's schema."""
    with open_container(config, profile, context) as container:
        handle = provider_of(container, toolset).handle
        with _progress(name) as on_progress:
            given = _read_arguments(arguments or [], _find(handle, name))
            callback, values = run_blocking(handle.resolve(name, given, None, timeout))
            own = list(_secrets_of(handle, callback.client_name))
            try:
                result = run_blocking(
                    callback.call(values, timeout=timeout, on_progress=on_progress, approved=approve)
                )
            except ApprovalRequiredError as error:
                raise ApprovalRequiredError(error.reason, client=error.client, fix="Add --approve.") from None
            except ToolError as error:
                if not as_json:
                    raise
                result = error.result
        _print_result(result, own, as_json=as_json)
        if result.is_error:
            raise typer.Exit(1)


def _find(handle: ProviderHandle, name: str) -> ToolCallback:
    if handle.index().search and name in handle.meta_tools.callbacks:
        return handle.meta_tools.callbacks[name]
    return run_blocking(handle.find(name, current_context())).callback


def _secrets_of(handle: ProviderHandle, client: str) -> Iterator[Secrets]:
    """The client may be a tenant's, which the container's settings do not have."""
    for source in run_blocking(handle.index().sources(current_context())):
        if source.name == client and source.settings:
            yield from source.settings.__secrets__()


def _read_arguments(words: list[str], callback: ToolCallback) -> str | dict[str, Any]:
    if words == ["-"]:
        return sys.stdin.read()
    if len(words) == 1 and ("=" not in words[0] or words[0].lstrip().startswith(("{", "["))):
        return words[0]
    return convert_arguments(parse_pairs(words, "the arguments"), callback)


def _print_result(result: ToolResult, own: Iterable[Secrets], *, as_json: bool) -> None:
    if as_json:
        output.data(redact_data(wire_form(result), own))
    elif result.text:
        output.text(redact_data(result.text, own))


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
