"""What a host is told of a failure. The details go to the operator's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import mcp_types as types
from mcp import MCPError as RPCError

from di_mcp.errors import AuthError, CallInterruptedError, ClientClosedError, ContextError, MCPError
from di_mcp.integrations.replies import failure_text
from di_mcp.redaction import excerpt

logger = logging.getLogger("di_mcp.integrations")


def text_for_host(error: Exception) -> str:
    """Return the text of a call's failed result."""
    if told := failure_text(error):
        return told
    # The other integrations raise the rest to the application. Here there is none to raise it to.
    if isinstance(error, AuthError):
        told = f"The server {error.client!r} has no valid credentials. The operator has to repair that."
    elif isinstance(error, ContextError):
        told = "The tool's server needs to know more of the caller than it was given. The call did not run."
    elif isinstance(error, ClientClosedError) and not isinstance(error, CallInterruptedError):
        told = "The tool's server has been shut down. The call did not run."
    else:
        told = (
            f"The call failed with {type(error).__name__}, which the operator has to look into. "
            "It may have run, so check before repeating it."
        )
    _log_failure(told, error)
    return told


@contextmanager
def as_rpc_error(message: str) -> Iterator[None]:
    """An error's own text is for the operator, unless it is the SDK's and so meant for the host."""
    try:
        yield
    except RPCError:
        raise
    except Exception as error:
        _log_failure(message, error)
        raise RPCError(types.INTERNAL_ERROR, f"{message} The server's log says why.") from None


def _log_failure(told: str, error: Exception) -> None:
    if isinstance(error, MCPError):
        logger.warning("The host is told: %s %s", told, error)
    else:
        logger.error("The host is told: %s The cause is %s", told, excerpt(repr(error)), exc_info=error)
