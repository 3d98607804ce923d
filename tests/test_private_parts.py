"""Each test fails if a library drops a private or undocumented part that docs/architecture.md lists."""

import asyncio
import logging
import signal
from pathlib import Path

import httpx
import pytest
from dependency_injector import containers, providers
from pydantic_settings import InitSettingsSource
from rich.pretty import pretty_repr

from di_mcp import ConfigError, MCPContainer, MCPSettings, ToolCallbackProvider, reload
from di_mcp.cli.serve.endpoints import Loopback
from di_mcp.config import ClientSettings
from di_mcp.integrations.server import as_server
from tests.support.helpers import PATIENCE, write_config

URL = "https://example.com/mcp"


def test_pydantic_builds_nested_settings_without_their_constructor():
    with pytest.raises(ConfigError, match="2 problems"):
        ClientSettings(url=URL, tls={"wrong": 1}, tools={"wrong": 1})


def test_pydantic_prints_a_model_through_repr_args():
    settings = ClientSettings(command="run", args=["--token", "hunter2"])
    for text in (repr(settings), str(settings), pretty_repr(settings)):
        assert ("--token" in text, "hunter2" in text) == (True, False)


def test_pydantic_keeps_the_fields_of_a_frozen_model_in_its_dict():
    settings = ClientSettings(url=URL, auth={"bearer": "${context:token}"})
    assert settings.model_dump(include={"transport", "auth"}) == {"transport": "http", "auth": None}
    assert "headers" in settings.model_fields_set


def test_pydantic_settings_keeps_a_sources_values_under_its_own_name():
    class Own(MCPSettings):
        @classmethod
        def settings_customise_sources(cls, settings_cls, **sources):
            source = InitSettingsSource(settings_cls, {"clients": {"a": {"url": URL}}})
            source.__name__ = "Named"
            return (source,)

    assert list(Own.load().clients) == ["a"]


def test_dotenvs_parser_gives_each_lines_text_and_number():
    Path(".env").write_text("# One\n\nDI_MCP_WATCH=true\nDI_MCP_WATCH=false\n")
    with pytest.raises(ConfigError, match=r"\.env:4: DI_MCP_WATCH is given twice, first on line 3"):
        MCPSettings.load()


def test_dependency_injector_asks_an_overridden_provider_and_injects_through_our_call():
    @containers.copy(MCPContainer)
    class Own(MCPContainer):
        settings = providers.Singleton(MCPSettings.load, "own.yaml")

    write_config("own.yaml", clients={})
    for container in (Own(), MCPContainer(settings=MCPSettings.load("own.yaml"))):
        write_config("own.yaml", clients={})
        assert list(container.clients()) == []
        write_config("own.yaml", clients={"a": {"url": URL}})
        reload(container)
        assert providers.Callable(lambda settings: list(settings.clients), container.settings)() == ["a"]
        container.shutdown_resources()


@pytest.mark.anyio
async def test_uvicorn_serves_our_socket_leaves_us_the_signals_and_stops_when_told(monkeypatch):
    monkeypatch.setattr(logging.getLogger("uvicorn.error"), "disabled", False)  # `stop` switches it off.
    endpoint, handler = Loopback(0, "token"), signal.getsignal(signal.SIGTERM)
    serving = asyncio.create_task(endpoint.serve(as_server(ToolCallbackProvider())))
    async with httpx.AsyncClient(timeout=PATIENCE) as http:
        assert (await http.get(endpoint.url)).status_code == 401
    assert signal.getsignal(signal.SIGTERM) is handler
    endpoint.stop()
    await asyncio.wait_for(serving, PATIENCE)


@pytest.mark.anyio
async def test_openai_agents_asks_us_whether_a_calls_arguments_need_approval(make):
    from agents import Agent, RunContextWrapper

    from di_mcp.integrations.openai_agents import mcp_server

    def pay(amount: int) -> str:
        return "paid"

    tools = make(local_tools=[pay], approval_policy=lambda call: call.arguments["amount"] > 10).tools()
    run = RunContextWrapper(None)
    [tool] = await Agent(name="clerk", mcp_servers=[mcp_server(tools)]).get_mcp_tools(run)
    assert [await tool.needs_approval(run, {"amount": each}, "call-1") for each in (5, 50)] == [False, True]


def test_httpx_hands_a_patched_transports_request_to_its_pool(connect, web, monkeypatch):
    original, seen = httpx.AsyncHTTPTransport.handle_async_request, []

    async def patched(transport, request):
        seen.append(request.method)
        return await original(transport, request)

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", patched)
    assert connect({"url": web().url}).call_tool("count").text == "1"
    assert "POST" in seen


def test_httpx_asks_its_cookies_property_to_take_a_responses_cookies(connect, web, monkeypatch):
    monkeypatch.setattr(httpx.Cookies, "extract_cookies", lambda *_: pytest.fail("there is no cookie"))
    assert connect({"url": web().url}).call_tool("count").text == "1"
