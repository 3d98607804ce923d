"""What is particular to one agent framework."""

import asyncio
import json
import re

import pytest

from di_mcp import DuplicateToolNameError, UsageError
from tests.integrations import loops
from tests.integrations.loops import Failed
from tests.support.helpers import run_python, stdio
from tests.support.server import tool


def test_loaded_langchain_tools_work_with_invoke_and_ainvoke(make):
    from di_mcp.integrations.langchain import load_tools

    tools = {each.name: each for each in asyncio.run(load_tools(make({"srv": stdio()}).tools()))}
    echo = tools["srv_echo"]
    assert echo.invoke({"text": "sync"}) == "sync"
    assert asyncio.run(echo.ainvoke({"text": "async"})) == "async"
    message = echo.invoke({"type": "tool_call", "id": "1", "name": echo.name, "args": {"n": 1}})
    assert (message.content, message.artifact) == ('{"n": 1}', {"structured_content": {"n": 1}})


@pytest.mark.parametrize("sync", [False, True])
def test_loaded_langchain_tools_work_in_an_agent(make, sync):
    from di_mcp.integrations.langchain import load_tools_sync

    tools = load_tools_sync(make({"srv": stdio() | {"meta": {"forward": ["tenant"]}}}).sync_tools())
    seen = loops.run_langchain_agent(
        [("srv_fail", {}), ("srv_meta", {})], {"tenant": "a"}, sync=sync, tools=tools
    )
    assert seen.results == [Failed("It went wrong."), '{"tenant": "a"}']


def test_langchain_middlewares_work_beside_each_other_and_the_agents_own_tools(make):
    from di_mcp.integrations.langchain import middleware

    def own() -> str:
        """The agent's own tool."""
        return "own"

    both = [middleware(make({name: stdio(tools=[name])}).tools()) for name in "ab"]
    script = [("a_a", {}), ("b_b", {}), ("own", {}), ("invented", {})]
    *results, unknown = loops.run_langchain_agent(script, tools=[own], middleware=both).results
    assert results == ["a", "b", "own"]
    assert isinstance(unknown, Failed)


def test_langchain_middleware_refuses_to_shadow_a_tool(make):
    from di_mcp.integrations.langchain import load_tools_sync, middleware

    provider = make({"srv": stdio(tools=["x"])}).tools()
    with pytest.raises(DuplicateToolNameError, match="srv_x"):
        loops.run_langchain_agent([], tools=load_tools_sync(provider), middleware=[middleware(provider)])


def test_pydantic_ai_wrappers_see_annotations_and_history_keeps_structured_content(make):
    from pydantic_ai import Agent

    from di_mcp.integrations.pydantic_ai import toolset

    server = stdio(tools=[tool("look", annotations={"readOnlyHint": True}), "change"])
    reading = toolset(make({"srv": server}).tools()).filtered(
        lambda ctx, tool: bool(tool.annotations and tool.annotations.read_only)
    )
    seen = loops.Seen()
    agent = Agent(loops.pydantic_ai_model([("x_srv_look", {"n": 1})], seen), toolsets=[reading.prefixed("x")])
    messages = asyncio.run(agent.run("go")).all_messages()
    assert list(seen.schemas[0]) == ["x_srv_look"]
    assert messages[2].parts[0].metadata == {"structured_content": {"n": 1}}


def test_openai_agents_survives_broken_json_and_sends_no_tool_metadata(make):
    provider = make({"srv": stdio(tools=[tool("meta", _meta={"vendor": "hint"})])}).tools()
    broken, meta = loops.run_openai_agents(provider, [("srv_meta", "{oops"), ("srv_meta", {})]).results
    assert "Invalid JSON" in broken.text
    assert json.loads(meta) == {}


def test_openai_agents_approval_holds_a_call_back(make):
    from agents import Agent, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    from di_mcp.integrations.openai_agents import mcp_server

    provider = make({"srv": stdio()}).sync_tools()
    model = ScriptedModel([[function_call("srv_count", "{}", call_id="1")], [assistant_message("done")]])

    async def run():
        async with mcp_server(provider, require_approval="always") as server:
            agent = Agent(name="test", model=model, mcp_servers=[server])
            paused = await Runner.run(agent, "go")
            assert provider.call("srv_count").text == "1"
            state = paused.to_state()
            state.approve(paused.interruptions[0])
            return await Runner.run(agent, state)

    assert asyncio.run(run()).final_output == "done"
    assert provider.call("srv_count").text == "3"
    with pytest.raises(UsageError, match=r"meta\.forward"):
        mcp_server(provider, tool_meta_resolver=dict)


def test_a_missing_framework_names_its_extra_and_the_rest_needs_none():
    done = run_python("""
        import importlib, sys
        from di_mcp import MissingExtraError

        for name in ("langchain", "agents", "pydantic_ai", "starlette", "openai", "anthropic", "mcp"):
            sys.modules[name] = None
        import di_mcp.integrations.asgi, di_mcp.integrations.model_apis
        for name in ("langchain", "openai_agents", "pydantic_ai"):
            try:
                importlib.import_module(f"di_mcp.integrations.{name}")
            except MissingExtraError as error:
                print(error.fix)
    """)
    assert [re.split("[<>]", line)[0] for line in done.stdout.splitlines()] == [
        f'pip install "{package}' for package in ("langchain", "openai-agents", "pydantic-ai-slim")
    ]
