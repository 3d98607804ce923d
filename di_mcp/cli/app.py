"""The commands, and what they share: exit codes, and the options that all take."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.cli import call, check, configure, content, generate, invalidate, lock, log, login, output, tools
from di_mcp.cli.demo.story import demo
from di_mcp.cli.options import Target
from di_mcp.cli.serve.command import serve
from di_mcp.errors import ConfigError, MCPError, ToolArgumentsError, ToolNotFoundError, UsageError
from di_mcp.redaction import EVERY_SECRET
from di_mcp.version import __version__

_WRONG_USAGE = (ConfigError, ToolArgumentsError, ToolNotFoundError, UsageError)
_Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the debug log, and tracebacks.")]
_Trace = Annotated[bool, typer.Option("--trace", help="Show each message to and from the servers.")]
_TARGET_OPTIONS = inspect.signature(Target).parameters
_SHARED_OPTIONS = [
    *(option.replace(kind=inspect.Parameter.KEYWORD_ONLY) for option in _TARGET_OPTIONS.values()),
    inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose),
    inspect.Parameter("trace", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Trace),
]

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)


def _show_version(wanted: bool) -> None:  # noqa: FBT001 - Typer's callback
    if wanted:
        output.text(f"di-mcp {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Use the MCP servers that your config declares."""


def _register(panel: str, *commands: Callable[..., None]) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(_guarded(command))


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*, verbose: bool, trace: bool, **arguments: Any) -> None:
        EVERY_SECRET.enter()
        log.show(verbose=verbose, trace=trace)
        sys.path.append(str(Path.cwd()))  # For the modules that the config names.
        try:
            command(Target(**{name: arguments.pop(name) for name in _TARGET_OPTIONS}), **arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:
            output.error(
                error if isinstance(error, MCPError) else f"{error!r}\nAdd --verbose for the traceback."
            )
            if verbose:
                output.traceback(error)
            raise typer.Exit(2 if isinstance(error, _WRONG_USAGE) else 1) from None

    _, *own = inspect.signature(command).parameters.values()  # The first is the target.
    run.__signature__ = inspect.Signature([*own, *_SHARED_OPTIONS])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *_SHARED_OPTIONS)}
    return run


_register("Get started", demo, configure.init)
_register("Settings", configure.config, configure.schema)
_register(
    "Servers",
    tools.tools,
    call.call,
    check.check,
    content.resources,
    content.read,
    content.prompts,
    content.prompt,
)
_register("OAuth", login.login, login.logout, login.forget)
_register("Deployment", lock.lock, generate.generate, invalidate.invalidate, serve)
