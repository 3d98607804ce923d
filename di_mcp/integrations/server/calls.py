"""The way of a host's call, and what the host is told of a failure. The details go to the operator's log."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mcp_types as types
from mcp import MCPError as RPCError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from di_mcp.context import CallContext
from di_mcp.errors import (
    AuthError,
    CallInterruptedError,
    ClientClosedError,
    ContextError,
    MCPError,
    ToolError,
    ToolNotFoundError,
    ToolRefusedError,
)
from di_mcp.integrations.replies import NOT_APPROVED, failure_text
from di_mcp.integrations.server.hosts import Host, RunningCalls
from di_mcp.integrations.server.wire import DefinitionMask, Mask, call_result
from di_mcp.logs import about_caller
from di_mcp.redaction import excerpt, visible_json
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted

logger = logging.getLogger("di_mcp.integrations")

# With a field and no default, a host that accepts forms unseen approves nothing.
_APPROVAL_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Run the tool"}},
    "required": ["approve"],
}
_CANNOT_ASK = "The call needs a person's approval, and this host cannot ask for it. It did not run."


class _WrongRequestError(RPCError):
    """A fault of the host's request. The protocol wants an error for it, and a result for other failures."""


async def run_call(
    handle: ProviderHandle,
    running: RunningCalls,
    params: types.CallToolRequestParams,
    context: CallContext,
    host: Host,
) -> types.CallToolResult:
    """Nothing of the host's request is passed on but the name and the arguments."""
    try:
        try:
            with Call(handle, Wanted(params.name, None), params.arguments, context) as call:
                tool = await _find(call)
                if isinstance(tool, ExposedTool):
                    mask = Mask([tool.source], context)
                    if await call.needs_approval():
                        shown = DefinitionMask([tool.source], context).data(tool.shown(call.arguments))
                        await _get_approval(host, tool.name, shown)
                        call.approved = True
                else:
                    mask = DefinitionMask(await handle.index().sources(context), context)
                with running.call(host, tool.client_name):
                    result = await call.run(partial(_report_progress, host, mask))
        except ToolError as error:
            result = error.result
        promised = tool.tool.output_schema if tool.name == params.name else None
        return call_result(result, promised, mask, host.request.protocol_version)
    except _WrongRequestError:
        raise
    except Exception as error:
        with about_caller(context, handle.tenant_key):
            return types.CallToolResult(
                content=[types.TextContent(text=_text_for_host(error))], is_error=True
            )


async def _find(call: Call) -> ToolDefinition:
    named = call.wanted
    try:
        return await call.find()
    except ToolNotFoundError as error:
        if call.wanted is not named:  # The host's `call_tool` exists, and the name is only its argument.
            raise
        raise _WrongRequestError(types.INVALID_PARAMS, error.text_for_model) from None


async def _get_approval(host: Host, name: str, arguments: dict[str, Any]) -> None:
    """Return after a yes, and raise otherwise."""
    question = types.ElicitRequestFormParams(
        message=f"Run the tool {name!r} with these arguments?\n{visible_json(arguments)}",
        requested_schema=_APPROVAL_FORM,
    )
    if not host.can_ask(question):
        if host.request.protocol_version not in MODERN_PROTOCOL_VERSIONS:  # They have no error for this.
            raise ToolRefusedError(_CANNOT_ASK)
        needed: dict[str, Any] = {"requiredCapabilities": {"elicitation": {"form": {}}}}
        raise _WrongRequestError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, _CANNOT_ASK, needed)
    answer = await host.ask(question)
    if answer.action != "accept" or (answer.content or {}).get("approve") is not True:
        raise ToolRefusedError(NOT_APPROVED)


async def _report_progress(host: Host, mask: Mask, progress: object, total: object, message: object) -> None:
    if isinstance(progress, int | float):
        await host.request.session.report_progress(
            progress,
            total if isinstance(total, int | float) else None,
            mask.data(message) if isinstance(message, str) else None,
        )


def _text_for_host(error: Exception) -> str:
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
