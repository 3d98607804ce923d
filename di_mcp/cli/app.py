"""The commands, and what they share: exit codes, the options that all take, and the container."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from di_mcp.cli import call, configure, content, deployment, login, output, tools
from di_mcp.cli.demo.story import demo
from di_mcp.cli.options import ContextPairs, Target
from di_mcp.errors import ConfigError, MCPError, ToolArgumentsError, ToolNotFoundError, UsageError
from di_mcp.redaction import EVERY_SECRET
from di_mcp.version import __version__

_WRONG_USAGE = (ConfigError, ToolArgumentsError, ToolNotFoundError, UsageError)
_Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the debug log, and tracebacks.")]
_Trace = Annotated[bool, typer.Option("--trace", help="Show each message to and from the servers.")]
_option = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
_CONTEXT_OPTION = _option("context", default=None, annotation=ContextPairs)
_TARGET_OPTIONS = inspect.signature(Target).parameters
_SHARED_OPTIONS = [
    *_TARGET_OPTIONS.values(),
    _option("verbose", default=False, annotation=_Verbose),
    _option("trace", default=False, annotation=_Trace),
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


def _register(panel: str, *commands: Callable[..., None], **overrides: Any) -> None:
    for command in commands:
        app.command(rich_help_panel=panel)(_guarded(command, overrides))


def _guarded(command: Callable[..., None], overrides: dict[str, Any]) -> Callable[..., None]:
    """A command first takes the `Target`, or a container with these overrides and the `--context`."""
    first, *own = inspect.signature(command).parameters.values()
    takes_target = first.annotation is Target

    @functools.wraps(command)
    def run(*, verbose: bool, trace: bool, **arguments: Any) -> None:
        EVERY_SECRET.enter()
        output.show_log(verbose=verbose, trace=trace)
        sys.path.append(str(Path.cwd()))  # For the modules that the config names.
        try:
            target = Target(**{name: arguments.pop(name) for name in _TARGET_OPTIONS})
            if takes_target:
                command(target, **arguments)
            else:
                with target.open(arguments.pop("context"), **overrides) as container:
                    command(container, **arguments)
        except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
            raise
        except Exception as error:
            output.error(
                error if isinstance(error, MCPError) else f"{error!r}\nAdd --verbose for the traceback."
            )
            if verbose:
                output.traceback(error)
            raise typer.Exit(2 if isinstance(error, _WRONG_USAGE) else 1) from None

    options = [*own, *([] if takes_target else [_CONTEXT_OPTION]), *_SHARED_OPTIONS]
    run.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in options}
    return run


_register("Get started", demo, configure.init)
_register("Settings", configure.config, configure.schema)
_register("Servers", tools.tools, call.call, tools.check)
_register("Servers", content.resources, content.read, content.prompts, content.prompt)
_register("OAuth", login.login, login.logout, login.forget, **login.WITHOUT_TOOL_POLICIES)
_register("Deployment", deployment.lock, deployment.generate, **deployment.FOR_PINNING)
_register("Deployment", deployment.invalidate, deployment.serve)
