"""What one caller is offered: its tools, and their servers' instructions."""

import asyncio
import logging
from contextlib import aclosing

import mcp_types as types

from di_mcp.context import CallContext
from di_mcp.integrations.providers import join_instructions
from di_mcp.integrations.server.masks import DefinitionMask
from di_mcp.integrations.server.wire import definition
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.provider import ToolCallbackProvider

logger = logging.getLogger("di_mcp.integrations")

# Instructions are part of the opening answer, for which hosts do not wait long.
_INSTRUCTIONS_TIMEOUT = 3.0


async def tools_for(provider: ToolCallbackProvider, context: CallContext, version: str) -> list[types.Tool]:
    callbacks = await provider.get_tool_callbacks(context=context)
    sources = {each.name: [each] for each in await provider.handle.index().sources(context)}
    tools = (
        definition(each, DefinitionMask(sources.get(each.client_name, []), context), version)
        for each in sorted(callbacks, key=lambda each: each.name)
    )
    return [tool for tool in tools if tool is not None]


async def instructions_for(handle: ProviderHandle, context: CallContext) -> str:
    """Return those of the servers that answer in time. A failure is left for the listing to report."""
    by_client = {}
    try:
        async with asyncio.timeout(_INSTRUCTIONS_TIMEOUT), aclosing(handle.stream(context)) as arrivals:
            async for source, exposed, _ in arrivals:
                if exposed.tools and (text := exposed.tools[0].info.instructions):
                    by_client[source.name] = DefinitionMask([source], context).data(text)
    except Exception as error:
        logger.debug("The host does not get every server's instructions: %r", error)
    return join_instructions(dict(sorted(by_client.items())))
