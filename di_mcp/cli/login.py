"""`login`, `logout` and `forget`."""

import threading
import webbrowser
from typing import TYPE_CHECKING, Annotated, Any

import typer

from di_mcp.cli import output
from di_mcp.config import oauth_of
from di_mcp.container import MCPContainer
from di_mcp.context import current_context
from di_mcp.errors import ConfigError, UsageError
from di_mcp.logins.logins import account_at
from di_mcp.runtime import run_blocking

if TYPE_CHECKING:
    from di_mcp.logins.account import Account

ClientName = Annotated[str, typer.Argument(metavar="NAME", help="The client.")]

# A login comes before the lock file can be written, and may run where these cannot be imported.
WITHOUT_TOOL_POLICIES: dict[str, Any] = {
    "lock": {"mode": "off"},
    "interceptors": [],
    "local_tools": [],
    **dict.fromkeys(["tool_filter", "caller_filter", "name_prefix_generator", "meta_converter"]),
    **dict.fromkeys(["approval_policy", "embedder", "handlers"]),
}


def login(
    container: MCPContainer,
    name: ClientName,
    scope: Annotated[
        list[str] | None, typer.Option("--scope", metavar="SCOPE", help="Ask for this too. Repeatable.")
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open the browser, or only print the address.")] = True,
) -> None:
    """Log in to a server with OAuth, and store the tokens for the service."""

    def show(url: str) -> None:
        # Not masked: it is made for a browser's address bar, and has to work.
        typer.echo(f"Log in to {name} at this address:\n\n{url}\n", err=True)
        if browser:  # Opening returns only when some browsers exit.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    record = run_blocking(_account(container, name).log_in_here(scope or [], show))
    output.text(f"Logged in to {name}.")
    if record.refresh_token is None and record.expires_at is not None:
        output.note(f"The server gave no refresh token, so this lasts {record.seconds_left / 60:.0f} min.")


def logout(container: MCPContainer, name: ClientName) -> None:
    """Revoke a client's OAuth tokens, and forget them."""
    declared = container.settings().clients.get(name)
    if declared is not None and (oauth := oauth_of(declared)) and oauth.per is None:
        had_tokens = run_blocking(_account(container, name).log_out())
    else:
        had_tokens = container.sync_logins().logout(name)
    output.text(f"Logged out of {name}." if had_tokens else f"Nobody was logged in to {name}.")


def forget(container: MCPContainer) -> None:
    """Revoke and delete every login of the tenant or the user that --context names."""
    if not current_context():
        raise UsageError("forget needs to know whose.", fix="Add one such as --context tenant_id=acme.")
    count = container.sync_logins().forget(**current_context())
    output.text(f"Forgot {count} login{'' if count == 1 else 's'}.")


def _account(container: MCPContainer, name: str) -> "Account":
    declared = container.settings().clients.get(name)
    if declared is not None and not declared.enabled:
        raise ConfigError("the client is disabled.", client=name, fix="Set `enabled: true`.")
    return run_blocking(account_at(container.tools().handle, name, current_context()))
