"""Interceptors, and those that ship."""

import asyncio
import contextvars
import dataclasses
import threading

import pytest

import di_mcp
from di_mcp import ToolResult, limit_result_size, require_approval
from tests.support.helpers import journal, stdio
from tests.support.server import text, tool

request_id = contextvars.ContextVar("request_id")


def tagging(tag, seen):
    async def interceptor(call, call_next):
        await asyncio.sleep(0)
        seen.append((tag, request_id.get(), threading.current_thread().name))
        result = await call_next(dataclasses.replace(call, arguments={"text": call.arguments["text"] + tag}))
        return ToolResult.model_validate(text(result.text + tag))

    return interceptor


def test_they_run_in_order_with_the_callers_context_and_off_the_io_loop(make):
    seen, arguments = [], {"text": "-"}
    container = make({"s": stdio()}, interceptors=[tagging("a", seen), tagging("b", seen)])
    request_id.set(7)
    assert container.sync_tools().call("s_echo", arguments).text == "-abba"
    assert asyncio.run(container.tools().call("s_echo", arguments)).text == "-abba"
    here = threading.current_thread().name
    assert seen == [("a", 7, "di-mcp-helper"), ("b", 7, "di-mcp-helper"), ("a", 7, here), ("b", 7, here)]
    assert arguments == {"text": "-"}


def test_one_can_change_context_and_meta_and_rescue_a_failure(make):
    async def interceptor(call, call_next):
        call.context["tenant"], call.meta["extra"] = "set", 1
        result = await call_next(call)
        return ToolResult.model_validate(text("rescued")) if result.is_error else result

    tools = make({"s": stdio() | {"meta": {"forward": ["tenant"]}}}, interceptors=[interceptor]).sync_tools()
    assert tools.call("s_meta").data == {"tenant": "set", "extra": 1}
    assert tools.call("s_fail").text == "rescued"


def test_one_that_forgets_to_return_is_told(make):
    async def forgetful(call, call_next):
        await call_next(call)

    with pytest.raises(di_mcp.UsageError, match="returned NoneType"):
        make({"s": stdio()}, interceptors=[forgetful]).sync_tools().call("s_count")


@pytest.mark.parametrize("is_async", [False, True])
def test_approval_is_asked_before_tools_that_are_not_read_only(make, tmp_path, is_async):
    def ask(call):
        return call.arguments["answer"]

    async def ask_async(call):
        return ask(call)

    settings = stdio(
        tools=[tool("look", annotations={"readOnlyHint": True}), "drop"], journal=tmp_path / "log"
    )
    tools = make(
        {"s": settings}, interceptors=[require_approval(ask_async if is_async else ask)]
    ).sync_tools()
    for answer in (False, None, "no"):
        with pytest.raises(di_mcp.ToolRefusedError, match="'s_drop' was not approved"):
            tools.call("s_drop", {"answer": answer})
    assert journal(tmp_path / "log", "tools/call") == []
    assert (tools.call("s_look").text, tools.call("s_drop", {"answer": True}).text) == ("look", "drop")


def test_the_size_cap_marks_what_it_cut(make):
    tools = make({"s": stdio()}, interceptors=[limit_result_size(10)]).sync_tools()
    assert tools.call("s_big", {"size": 10}).text == "x" * 10
    image = {"type": "image", "data": "A" * 40, "mimeType": "image/png"}
    raw = {
        "content": [image, *text("é" * 25)["content"], {"type": "odd"}],
        "structuredContent": {"a": "b" * 20},
    }
    result = tools.call("s_raw", {"result": raw})
    assert (
        result.text
        == "é" * 10
        + "\n[truncated to 10 characters; cut: one image block, 15 characters of text, "
        + "one unknown block, the structured content]"
    )
    assert result.data is None
    with pytest.raises(di_mcp.ToolError, match=r"failed: y{10}\n\[truncated"):
        tools.call("s_fail", {"why": "y" * 99})


COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def validating(make, *tools, **options):
    return make({"s": stdio(tools=list(tools), **options) | {"tools": {"validate": True}}}).sync_tools()


def test_validation_tells_a_model_what_to_correct(make, tmp_path):
    schema = {**COUNT, "required": ["n", "m"]}
    tools = validating(make, tool("f", inputSchema=schema), journal=tmp_path / "log")
    with pytest.raises(di_mcp.ToolArgumentsError) as caught:
        tools.call("s_f", {"n": "5"})
    assert "- $.n: '5' is not of type 'integer'\n- $: 'm' is a required property" in str(caught.value)
    assert journal(tmp_path / "log", "tools/call") == []
    assert tools.call("s_f", {"n": 5, "m": 1}).text == "f"


def test_results_are_validated_on_request_and_failures_never(make):
    definitions = [tool("f", outputSchema=COUNT), tool("fail", outputSchema=COUNT)]
    tools = validating(make, *definitions)
    assert tools.call("s_f", {"n": 1}).data == {"n": 1}
    with pytest.raises(di_mcp.ToolError, match="does not fit its output schema") as caught:
        tools.call("s_f", {"n": "x"})
    assert caught.value.result.data == {"n": "x"}
    with pytest.raises(di_mcp.ToolError, match=r"failed: It went wrong\.$"):
        tools.call("s_fail")
    assert make({"s": stdio(tools=definitions)}).sync_tools().call("s_f", {"n": "x"}).data == {"n": "x"}


def test_validation_follows_the_dialect_and_fetches_nothing(make, web):
    server = web()
    tools = validating(
        make,
        tool(
            "old",
            inputSchema={
                "$schema": "http://json-schema.org/draft-07/schema#",
                "properties": {"n": {"items": [{"type": "string"}]}},
            },
        ),
        tool("odd", inputSchema={"$schema": "urn:other"}),
        tool("far", inputSchema={"properties": {"n": {"$ref": server.url}}}),
        tool("loop", inputSchema={"$ref": "#"}),
    )
    with pytest.raises(di_mcp.ToolArgumentsError):
        tools.call("s_old", {"n": [1]})
    for name, words in (
        ("odd", "dialect"),
        ("far", "none is ever fetched"),
        ("loop", "without end"),
    ):
        with pytest.raises(di_mcp.ProtocolError, match=words):
            tools.call(f"s_{name}", {"n": 1})
    assert server.exchanges == []


def test_a_schema_that_python_cannot_check_never_costs_a_result(make):
    letters = {"type": "object", "properties": {"n": {"pattern": r"^\p{L}+$"}}}
    tools = validating(
        make,
        tool("js", inputSchema=letters, outputSchema=letters),
        tool("far", outputSchema={"$ref": "urn:x"}),
    )
    assert tools.call("s_js", {"n": "é"}).data == {"n": "é"}
    with pytest.raises(di_mcp.ToolError, match="The tool ran") as caught:
        tools.call("s_far", {"n": 1})
    assert caught.value.result.data == {"n": 1}
