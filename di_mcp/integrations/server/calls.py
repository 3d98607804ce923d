"""The way of a host's call: approval, the provider, and a result whatever happens."""

from functools import partial

import mcp_types as types

from di_mcp.context import CallContext
from di_mcp.errors import ToolError
from di_mcp.integrations.server.approval import get_approval
from di_mcp.integrations.server.failures import text_for_host
from di_mcp.integrations.server.hosts import Host, RunningCalls
from di_mcp.integrations.server.masks import DefinitionMask, Mask
from di_mcp.integrations.server.wire import call_result, failed_result
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted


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
                tool = await call.find()
                if isinstance(tool, ExposedTool):
                    mask = Mask([tool.source], context)
                    if await call.needs_approval():
                        shown = DefinitionMask([tool.source], context).data(tool.shown(call.arguments))
                        await get_approval(host, tool.name, shown)
                        call.approved = True
                else:
                    mask = DefinitionMask(await handle.index().sources(context), context)
                with running.call(host, tool.client_name):
                    result = await call.run(partial(_report_progress, host, mask))
        except ToolError as error:
            result = error.result
        promised = tool.tool.output_schema if tool.name == params.name else None
        return call_result(result, promised, mask, host.request.protocol_version)
    except Exception as error:
        return failed_result(text_for_host(error))


async def _report_progress(host: Host, mask: Mask, progress: object, total: object, message: object) -> None:
    if isinstance(progress, int | float):
        await host.request.session.report_progress(
            progress,
            total if isinstance(total, int | float) else None,
            mask.data(message) if isinstance(message, str) else None,
        )
