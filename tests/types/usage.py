"""The forms that the manual teaches, for type checkers to read. They must reject each line marked "wrong"."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import assert_type

from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject
from mcp_types import Tool

import di_mcp
from di_mcp import MCPClient, MCPContainer, SyncMCPClient, SyncToolCallbackProvider, ToolCallbackProvider


class Greeter:
    def __init__(self, tools: SyncToolCallbackProvider) -> None:
        self.tools = tools


class App(containers.DeclarativeContainer):
    mcp = MCPContainer.nested()
    greeter = providers.Factory(Greeter, tools=mcp.sync_tools)


@inject
def view(tools: ToolCallbackProvider = Provide[App.mcp.tools]) -> None: ...


async def through_a_container(app: App) -> None:
    assert_type(app.mcp.tools(), ToolCallbackProvider)
    assert_type(MCPContainer().sync_tools(), SyncToolCallbackProvider)
    assert_type(app.mcp.sync_clients(), Mapping[str, SyncMCPClient])
    assert_type(app.mcp.events(), di_mcp.MCPEvents)
    assert_type(await app.mcp.tools().call("a"), di_mcp.ToolResult)
    assert_type(app.mcp.sync_toolsets()["safe"].call("a", {"b": 1}).text, str)
    assert_type(await app.mcp.toolsets()["safe"].get_tool_callbacks(), Sequence[di_mcp.ToolCallback])
    assert_type(app.mcp.sync_logins().begin("wiki"), str)
    app.mcp.tool_filter.override(lambda info, tool: True)
    app.mcp.settings.override(di_mcp.MCPSettings(clients={"a": {"url": "https://example.com"}}))
    await app.mcp.tools().cal("a")  # wrong
    await app.mcp.tools().call("a", timeot=1)  # wrong
    await app.mcp.sync_tools().call("a")  # wrong
    app.mcp.sync_tools().call("a", timeout="1")  # wrong
    app.mcp.sync_clients()["a"].call_tool()  # wrong


def by_hand() -> None:
    client = MCPClient("a", url="https://example.com", timeout="30s", auth={"bearer": "t"})
    SyncMCPClient(client)
    SyncMCPClient("git", preset="git", path=Path(), handlers=di_mcp.Handlers(roots=["."]))
    SyncMCPClient(name="a", command="python", args=["server.py"])
    SyncToolCallbackProvider([client], include=["get_*"])
    di_mcp.MCPSettings.load("mcp.yaml", profile="dev")
    di_mcp.TenantClientSettings(url="https://example.com", auth={"bearer": "t"})
    MCPClient(urll="https://example.com")  # wrong
    MCPClient(url=8080)  # wrong
    MCPClient(url="https://example.com", transport="websocket")  # wrong
    SyncMCPClient("a", urll="https://example.com")  # wrong
    SyncToolCallbackProvider([client], includes=["get_*"])  # wrong
    di_mcp.ClientSettings(urll="https://example.com")  # wrong
    di_mcp.MCPSettings(clientz={})  # wrong
    di_mcp.TenantClientSettings(url="https://example.com", command="python")  # wrong


def is_safe(server: di_mcp.ConnectionInfo, definition: Tool) -> bool:
    return server.name != definition.name


async def passes_on(request: di_mcp.ToolCall, proceed: di_mcp.CallNext) -> di_mcp.ToolResult:
    return await proceed(request)


async def is_risky(request: di_mcp.ToolCall) -> bool:
    return "force" in request.arguments


async def embed(batch: Sequence[str]) -> list[list[float]]:
    return [[len(text)] for text in batch]


def policies(typed: Callable[[di_mcp.ConnectionInfo, Tool], bool], chosen: di_mcp.ToolFilter) -> None:
    ToolCallbackProvider(tool_filter=is_safe, interceptors=[passes_on], approval_policy=is_risky)
    ToolCallbackProvider(tool_filter=typed, embedder=embed, meta_converter=di_mcp.forward_all)
    ToolCallbackProvider(name_prefix_generator=di_mcp.unprefixed_name)
    SyncToolCallbackProvider(
        tool_filter=lambda a, b: a.name != b.name,
        caller_filter=lambda a, b, c: b.name in c,
        name_prefix_generator=lambda a, b: f"{a.name}__{b.name}",
        meta_converter=lambda a, b, c: {"user": c["user_id"]},
        interceptors=[lambda a, b: b(a), di_mcp.limit_result_size(100)],
        approval_policy=lambda a: a.name == "pay",
        embedder=lambda a: [[len(text)] for text in a],
    )
    policies(chosen, typed)
    ToolCallbackProvider(caller_filter=is_safe)  # wrong
    ToolCallbackProvider(name_prefix_generator=is_safe)  # wrong
    ToolCallbackProvider(tool_filter=lambda a: True)  # wrong
    ToolCallbackProvider(meta_converter=di_mcp.prefixed_name)  # wrong
    ToolCallbackProvider(interceptors=[is_risky])  # wrong
    ToolCallbackProvider(approval_policy=passes_on)  # wrong
    ToolCallbackProvider(embedder=is_risky)  # wrong
