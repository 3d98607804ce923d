"""Each client as its users call it. `open(target)` gives an async function that calls the echo tool."""

import itertools
import json
import logging
import os
import sys
import tempfile
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path


def stdio_arguments(tools=1, delay=0):
    return ["-S", str(Path(__file__).with_name("server.py")), "stdio", str(tools), str(delay)]


def client_settings(target="stdio", **server):
    return (
        {"command": sys.executable, "args": stdio_arguments(**server)}
        if target == "stdio"
        else {"url": target}
    )


@contextmanager
def container_of(clients, **keys):
    from di_mcp import MCPContainer, MCPSettings

    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.yaml")
        config.write_text(
            "clients:\n" + "".join(f"  {name}: {json.dumps(own)}\n" for name, own in clients.items())
        )
        container = MCPContainer(settings=MCPSettings.load(config, **keys))
        try:
            yield container
        finally:
            container.shutdown_resources()


@asynccontextmanager
async def di_mcp(target):
    with container_of({"s": client_settings(target)}) as container:
        tools = container.tools()
        await tools.get_tool_callbacks()
        yield lambda arguments: tools.call("s_echo", arguments)


@asynccontextmanager
async def sdk(target):
    from mcp import Client, StdioServerParameters, stdio_client

    if target == "stdio":
        target = stdio_client(StdioServerParameters(**client_settings()))
    async with Client(target) as client:
        await client.list_tools()
        yield lambda arguments: client.call_tool("echo", arguments)


@asynccontextmanager
async def fastmcp(target):
    from fastmcp import Client
    from fastmcp.client.transports import StdioTransport

    async with Client(
        StdioTransport(**client_settings(), keep_alive=False) if target == "stdio" else target
    ) as client:
        await client.list_tools()
        yield lambda arguments: client.call_tool("echo", arguments)


@asynccontextmanager
async def aiomcp(target):
    from aiomcp import McpClient

    client = McpClient("benchmark")
    await client.initialize(target)
    try:
        yield lambda arguments: client.invoke_result("echo", arguments)
    finally:
        await client.close()


USERS = [{"tenant_id": "acme", "user_id": f"u{n}", "token": f"the-token-of-user-{n}"} for n in range(4)]


def as_in_a_service(*, telemetry):
    """Log at INFO to nowhere. With `telemetry`, also record spans and metrics, and export none."""
    logging.basicConfig(level=logging.INFO, filename=os.devnull)
    if telemetry:
        from opentelemetry import metrics, trace
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from opentelemetry.sdk.trace import TracerProvider

        trace.set_tracer_provider(TracerProvider())
        metrics.set_meter_provider(MeterProvider([InMemoryMetricReader()]))


@asynccontextmanager
async def di_mcp_service(target, telemetry=False):
    async def intercept(call, call_next):
        return await call_next(call)

    def audit(client, *, call, error, **others):
        records[client, call.name, error is None] += 1

    as_in_a_service(telemetry=telemetry)
    own = {"per": "user_id", "auth": {"bearer": "${context:token}"}, "meta": {"forward": ["tenant_id"]}}
    with container_of({"s": {"url": target, **own}}, interceptors=[intercept]) as container:
        tools, records, users = container.tools(), Counter(), itertools.cycle(USERS)
        container.events().tool_called.connect(audit)
        for user in USERS:
            await tools.get_tool_callbacks(context=user)
        yield lambda arguments: tools.call("s_echo", arguments, context=next(users))
        assert list(records) == [("s", "s_echo", True)]


@asynccontextmanager
async def sdk_service(target, telemetry=False):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    as_in_a_service(telemetry=telemetry)
    async with AsyncExitStack() as stack:
        clients = []
        for user in USERS:
            http = httpx2.AsyncClient(headers={"authorization": f"Bearer {user['token']}"}, timeout=300)
            transport = streamable_http_client(target, http_client=await stack.enter_async_context(http))
            clients.append(await stack.enter_async_context(Client(transport)))
            await clients[-1].list_tools()
        turns = itertools.cycle(clients)
        yield lambda arguments: next(turns).call_tool("echo", arguments, meta={"tenant_id": "acme"})
