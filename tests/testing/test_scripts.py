"""A fake can have a real server's definitions, report progress, ask a question and demand a login."""

import pytest
from mcp_types import Tool

import di_mcp
from di_mcp import Handlers, SyncMCPClient
from di_mcp.testing import FakeServer
from tests.support.helpers import cli, names, stdio, write_config
from tests.support.server import tool

SCHEMA = {"type": "object", "properties": {"$top": {"type": "integer", "minimum": 1}}}


def find(**arguments):
    """Find things."""
    return arguments


def test_a_tool_may_have_a_schema_of_its_own():
    fake = FakeServer(Tool(name="bare", input_schema=SCHEMA))
    fake.add_tool(find, schema=SCHEMA)
    with SyncMCPClient(fake.client()) as client:
        assert [each.input_schema for each in client.list_tools()] == [SCHEMA] * 2
        assert client.call_tool("find", {"$top": 3}).data == {"$top": 3}
        assert client.call_tool("bare", {"$top": 3}).text == "bare ran."


def test_the_tools_of_a_lock_file_pass_that_lock(make):
    clients = {"s": stdio(tools=[tool("find", inputSchema=SCHEMA), "other"])}
    write_config(clients=clients)
    assert cli("lock").returncode == 0
    container = make(clients, lock={"mode": "enforce"})
    fake = FakeServer.from_lock("s", find).install(container, "s")
    assert names(container.sync_tools()) == ["s_find", "s_other"]
    assert container.sync_tools().call("s_find", {"$top": 1}).data == fake.calls[0].arguments == {"$top": 1}
    with pytest.raises(di_mcp.UnknownNameError, match="Use one of: s"):
        FakeServer.from_lock("t")
    with pytest.raises(di_mcp.UsageError, match="no tool 'names'"):
        FakeServer.from_lock("s", names)


@pytest.mark.parametrize("protocol", ["auto", "2025-11-25"])
def test_a_question_and_progress_reach_the_application_in_either_era(make, protocol):
    answers, reports = [{"action": "accept", "content": {"sure": True}}, {"action": "decline"}], []
    handlers = Handlers(
        elicitation=lambda info, question: answers.pop(0) if question.message == "Sure?" else {}
    )
    container = make({"s": {"url": "https://s.invalid", "protocol": protocol}}, handlers=handlers)
    fake = FakeServer(find).install(container, "s")
    fake.ask("find", "Sure?")
    fake.report("find", 1, 2)
    fake.report("find", 2, 2, "Done")
    container.sync_tools().call("s_find", on_progress=lambda *report: reports.append(report))
    assert (reports, fake.calls[0].answer["content"]) == ([(1, 2, None), (2, 2, "Done")], {"sure": True})
    with pytest.raises(di_mcp.ToolError, match="did not accept"):
        container.sync_tools().call("s_find")


def test_a_login_is_demanded_of_each_user(make):
    container = make({"s": {"url": "https://s.invalid", "per": "user"}})
    fake, tools = FakeServer(find).install(container, "s"), container.sync_tools()
    assert names(tools, context={"user": "a"}) == ["s_find"]
    fake.demand_login()
    fake.log_in(user="b")
    assert (names(tools, context={"user": "a"}), names(tools, context={"user": "b"})) == ([], ["s_find"])
    with pytest.raises(di_mcp.LoginRequiredError):
        tools.call("s_find", context={"user": "a"})
    fake.log_in(user="a")
    assert tools.call("s_find", context={"user": "a"}).data == {}
