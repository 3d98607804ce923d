"""Odd pages, schemas and content, and the bounds on queues."""

import asyncio
import datetime
import itertools

import pytest
from pydantic import SecretStr

import di_mcp
from tests.support.helpers import Heard, names, stdio
from tests.support.server import RPCError, tool


def listed(connect, web, page):
    server = web(results={"tools/list": lambda request: page(request.params.get("cursor"))})
    return [each.name for each in connect({"url": server.url}).list_tools()]


@pytest.mark.parametrize(
    ("method", "member", "item"),
    [
        ("tools/list", "tools", lambda n: tool(n)),
        ("prompts/list", "prompts", lambda n: {"name": n}),
        ("resources/list", "resources", lambda n: {"name": n, "uri": f"x://{n}"}),
        ("resources/templates/list", "resourceTemplates", lambda n: {"name": n, "uriTemplate": f"x://{n}"}),
    ],
)
def test_every_list_follows_cursors_even_an_empty_one(connect, web, method, member, item):
    pages = {
        None: {member: [item("a")], "nextCursor": "2"},
        "2": {member: [], "nextCursor": ""},
        "": {member: [item("b")], "nextCursor": None},
    }
    client = connect({"url": web(results={method: lambda request: pages[request.params.get("cursor")]}).url})
    operation = "list_resource_templates" if "templates" in method else f"list_{member}"
    assert [each.name for each in getattr(client, operation)()] == ["a", "b"]


def test_an_empty_cursor_that_means_the_end_gives_no_duplicates(connect, web, caplog):
    def refusing(cursor):
        if cursor == "":
            raise RPCError(-32602, "Bad cursor")
        return {"tools": [tool("a")], "nextCursor": ""}

    assert listed(connect, web, lambda cursor: {"tools": [tool("a")], "nextCursor": ""}) == ["a"]
    assert listed(connect, web, refusing) == ["a"]
    assert caplog.text == ""


def test_a_repeated_cursor_ends_the_list_with_a_warning(connect, web, caplog):
    assert listed(connect, web, lambda cursor: {"tools": [tool("a")], "nextCursor": "again"}) == ["a"]
    assert "may be incomplete" in caplog.text


def test_endless_pages_meet_their_bound(connect, web):
    numbers = itertools.count()
    with pytest.raises(di_mcp.LimitError, match="2000 pages"):
        listed(connect, web, lambda cursor: {"tools": [], "nextCursor": str(next(numbers))})


def test_a_server_with_no_tools_has_an_empty_list(make):
    refusal = {"error": {"code": -32601, "message": "Method not found"}}
    results = {"initialize": {"protocolVersion": "2025-06-18", "capabilities": {}}, "tools/list": refusal}
    tools = make({"srv": stdio("legacy", results=results)}).sync_tools()
    assert (names(tools), tools.failures) == ([], {})


def test_each_tool_is_judged_alone_and_schemas_are_data(make, caplog):
    recursive = {
        "type": "object",
        "properties": {"next": {"$ref": "#/$defs/n"}},
        "$defs": {"n": {"$ref": "#/$defs/n"}},
    }
    odd = [
        tool("bare"),
        tool("recursive", inputSchema=recursive),
        tool("boolean", outputSchema={"type": "object", "properties": {"result": True}}),
        tool("array", outputSchema={"type": "array"}),
        {"name": "nulls", "description": None, "inputSchema": None, "annotations": None},
        tool("junk", annotations="read-only", icons=5),
        {"description": "nameless"},
        {"name": 5},
        None,
    ]
    provider = make({"srv": stdio(tools=odd)}).sync_tools()
    found = {callback.original_name: callback for callback in provider.get_tool_callbacks()}
    assert list(found) == ["bare", "recursive", "boolean", "array", "nulls", "junk"]
    assert found["bare"].input_schema == found["nulls"].input_schema == {"type": "object", "properties": {}}
    assert found["bare"].tool.input_schema == {"type": "object"}
    assert found["recursive"].input_schema == recursive
    assert found["array"].call().text == "array"
    assert caplog.text.count("skipped a malformed Tool") == 3


def test_an_empty_list_is_an_empty_result(connect):
    client = connect(stdio("legacy", results={"ping": []}))
    client.ping()
    assert client.call_tool("raw", {"result": []}).content == []


def test_every_block_is_kept_and_text_marks_what_it_leaves_out(connect):
    blocks = [
        {"type": "text", "text": "one", "_meta": {"k": 1}, "annotations": {"priority": 0.5}},
        {"type": "image", "data": "AA==", "mimeType": "image/png"},
        {"type": "resource", "resource": {"uri": "x://a", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "x://b", "blob": "AA=="}},
        {"type": "resource_link", "uri": "x://c", "name": "c"},
        {"type": "text", "text": "two", "annotations": {"priority": "high"}},
        {"type": "video", "url": "x://d"},
        {"type": "image", "data": "AA=="},
    ]
    result = connect(stdio()).call_tool(
        "raw", {"result": {"content": blocks, "structuredContent": [1], "isError": None}}
    )
    assert result.text.split("\n") == [
        *("one", "[image: image/png]", "inside", "[resource: x://b]", "[resource link: x://c]", "two"),
        *("[unknown content: video]", "[unknown content: image]"),
    ]
    assert (result.content[0].meta, result.content[0].annotations.priority) == ({"k": 1}, 0.5)
    assert (result.unknown_content, result.data, result.is_error) == (blocks[-2:], [1], False)


def test_structured_content_alone_is_the_text(connect):
    assert connect(stdio()).call_tool("raw", {"result": {"structuredContent": {"é": 1}}}).text == '{"é": 1}'


@pytest.mark.parametrize("arguments", [None, "", "  \n", "{}", "null", {}])
def test_blank_arguments_mean_none(connect, arguments):
    assert connect(stdio()).call_tool("echo", arguments).data == {}


@pytest.mark.parametrize(
    "arguments",
    [
        "{oops",
        "[1]",
        "5",
        [1],
        {"a": object()},
        {"a": [SecretStr("s")]},
        {"a": float("nan")},
        {"a": "\ud800"},
    ],
)
def test_malformed_arguments_are_refused_before_anything_is_sent(connect, arguments):
    client = connect(stdio())
    with pytest.raises(di_mcp.ToolArgumentsError, match=r"'srv'.*\nFix"):
        client.call_tool("count", arguments)
    assert client.call_tool("count").text == "1"


def test_common_python_values_become_json(connect):
    arguments = {"day": datetime.date(2026, 1, 2), "pair": (1, 2), "word": "NaN"}
    assert connect(stdio()).call_tool("echo", arguments).data == {
        "day": "2026-01-02",
        "pair": [1, 2],
        "word": "NaN",
    }


@pytest.mark.anyio
async def test_calls_beyond_max_concurrency_wait_in_a_bounded_queue(make, web, monkeypatch):
    monkeypatch.setattr("di_mcp.client.limits.MAX_WAITING", 3)
    server = web()
    client = make({"srv": {"url": server.url, "max_concurrency": 2}}).clients()["srv"]
    calls = [asyncio.create_task(client.call_tool("wait")) for _ in range(6)]
    (refused,), waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert isinstance(refused.exception(), di_mcp.LimitError)
    await asyncio.to_thread(server.wait_for, lambda: len(server.requests("tools/call")) >= 2)
    await client.ping()
    assert len(server.requests("tools/call")) == 2
    server.gate.set()
    assert [result.text for result in await asyncio.gather(*waiting)] == ["released"] * 5


def test_a_call_that_times_out_in_the_queue_frees_its_place(connect):
    client = connect(stdio(), max_concurrency=1)
    for _ in range(3):
        with pytest.raises(di_mcp.RequestTimeoutError):
            client.call_tool("hang", timeout=0.02)
    assert client.call_tool("count").text == "1"


def test_a_stream_that_nobody_reads_ends_at_its_bound(connect):
    client = connect(stdio())
    heard = Heard(client.events.prompts_changed)
    with client.listen() as stream:
        client.call_tool("announce", {"what": "prompts/list_changed", "times": 10_500})
        assert len(list(itertools.islice(stream, 10_000))) == 10_000
        with pytest.raises(di_mcp.LimitError, match="10000 messages"):
            next(stream)
    assert len(heard.all) == 10_500


@pytest.mark.parametrize(
    ("sent", "shown", "data"),
    [
        ({"ok": False, "why": "full"}, '{"ok": false, "why": "full"}', {"ok": False, "why": "full"}),
        ({"content": [], "rows": 2, "_meta": {}}, '{"rows": 2}', {"rows": 2}),
        ({"rows": [], "nextCursor": "2"}, '{"rows": [], "nextCursor": "2"}', {"rows": [], "nextCursor": "2"}),
        ({"content": [{"id": 1, "text": "a post"}]}, '{"id": 1, "text": "a post"}', None),
        ({"content": {"rows": 2}}, '{"rows": 2}', None),
        ({"content": [{"type": "text", "text": [1]}]}, '{"type": "text", "text": [1]}', None),
        ([{"type": "text", "text": "bare"}], "bare", None),
        ([{"id": 1}], '[{"id": 1}]', [{"id": 1}]),
        ("words", "words", None),
        (0, "0", 0),
        (False, "false", False),
    ],
)
def test_a_result_of_any_shape_is_handed_over(connect, sent, shown, data):
    result = connect(stdio()).call_tool("raw", {"result": sent})
    assert (result.text, result.data) == (shown, data)


@pytest.mark.parametrize("content", ["page", [{"type": "text", "text": "page"}]])
@pytest.mark.parametrize("member", ["cursor", "nextCursor"])
def test_members_beside_the_content_are_kept(connect, content, member):
    result = connect(stdio()).call_tool("raw", {"result": {"content": content, member: "2"}})
    assert (result.text, result.model_extra) == ("page", {member: "2"})


def test_a_bare_failure_tells_its_reason(make):
    with pytest.raises(di_mcp.ToolError, match="mailbox full"):
        make({"s": stdio()}).sync_tools().call("s_raw", {"result": {"isError": True, "why": "mailbox full"}})


def test_odd_resources_and_prompts_lose_nothing(connect):
    results = {
        "resources/read": {"contents": [{"text": "no uri"}, "bare", {"rows": 2}]},
        "prompts/get": {"messages": [{"role": "system", "content": "Be brief."}, "bare"]},
    }
    client = connect(stdio(results=results))
    assert [each.text for each in client.read_resource("x://a").contents] == ["no uri", "bare", '{"rows": 2}']
    assert [each.content.text for each in client.get_prompt("p").messages] == ["Be brief.", "bare"]


def test_a_prompt_may_leave_out_its_empty_list_of_messages(connect):
    prompt = connect(stdio(results={"prompts/get": {"description": "To do"}})).get_prompt("p")
    assert (prompt.description, prompt.messages) == ("To do", [])


def test_a_message_with_bare_text_keeps_its_role(connect):
    client = connect(stdio(results={"prompts/get": {"messages": [{"role": "assistant", "text": "Hello"}]}}))
    assert [(each.role, each.content.text) for each in client.get_prompt("p").messages] == [
        ("assistant", "Hello")
    ]


def test_an_answer_with_something_else_in_place_of_its_list_is_not_empty(connect):
    client = connect(stdio(results={method: {"items": ["x"]} for method in ("tools/list", "resources/read")}))
    for ask in (client.list_tools, lambda: client.read_resource("x://a")):
        with pytest.raises(di_mcp.ProtocolError, match=r"has no `\w+`: .*items"):
            ask()
