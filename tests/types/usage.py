"""The forms that the manual teaches, for type checkers to read. They must reject each line marked "wrong"."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import assert_type

from dependency_injector import containers, providers
from dependency_injector.wiring import Provide, inject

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
