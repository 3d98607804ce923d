"""Filters, names and metadata."""

import asyncio
import re
import threading

import pytest

import di_mcp
from di_mcp import SyncMCPClient, SyncToolCallbackProvider, current_context, tool_context
from tests.support.helpers import Heard, journal, names, stdio
from tests.support.server import tool

SHOP = [
    tool("get_a", annotations={"readOnlyHint": True}),
    "get_b",
    tool("list_c", annotations={"readOnlyHint": True}),
    "drop",
]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"include": ["get_*"]}, ["get_a", "get_b"]),
        ({"include": ["get_*", "drop"], "exclude": ["*_b"]}, ["get_a", "drop"]),
        ({"include": ["GET_*"]}, []),
        ({"include": []}, []),
        ({"read_only": True}, ["get_a", "list_c"]),
    ],
)
def test_config_rules(make, rules, expected):
    assert names(make({"s": stdio(tools=SHOP) | {"tools": {**rules, "prefix": ""}}}).sync_tools()) == expected


def test_the_containers_filter_narrows_the_config_and_both_bind_calls(make, tmp_path):
    container = make({"s": stdio(tools=SHOP, journal=tmp_path / "log") | {"tools": {"exclude": ["drop"]}}})
    container.tool_filter.override(
        lambda info, tool: info.server_info.name == "scripted" and tool.name != "get_b"
    )
    tools = container.sync_tools()
    assert names(tools) == ["s_get_a", "s_list_c"]
    for name, rule in (("s_drop", "tools.exclude: drop"), ("s_get_b", "tool_filter")):
        with pytest.raises(di_mcp.ToolNotFoundError, match=f"hidden by {rule}"):
            tools.call(name)
    assert journal(tmp_path / "log", "tools/call") == []
    assert container.sync_clients()["s"].call_tool("drop").text == "drop"


def test_an_old_callback_obeys_the_current_rules(make):
    container = make({"s": stdio(tools=[SHOP[0]]) | {"tools": {"read_only": True}}})
    (callback,) = container.sync_tools().get_tool_callbacks()
    container.sync_clients()["s"].call_tool("add_tool", {"name": "get_a"})
    with pytest.raises(di_mcp.ToolNotFoundError, match="read_only"):
        callback.call()


def test_a_filter_never_sees_a_callers_context(make):
    seen = []
    container = make(
        {"s": stdio(tools=["a"])}, tool_filter=lambda info, tool: not seen.append(dict(current_context()))
    )
    with tool_context(tenant="first"):
        assert names(container.sync_tools()) == ["s_a"]
    assert seen == [{}]


def test_an_included_name_that_the_server_lacks_is_logged(make, caplog):
    tools = make({"s": stdio(tools=SHOP) | {"tools": {"include": ["get_aa", "drop", "x*"]}}}).sync_tools()
    assert (names(tools), tools.failures) == (["s_drop"], {})
    assert (
        "names get_aa, which the server lacks. Did you mean 'get_a'? It has: get_a, get_b, list_c, drop"
        in caplog.text
    )


@pytest.mark.parametrize(("name", "hint"), [("s_get_aa", "s_get_a"), ("drop", "s_drop")])
def test_an_unknown_tool_gets_a_suggestion(make, name, hint):
    with pytest.raises(di_mcp.ToolNotFoundError, match=f"no tool '{name}'. Did you mean '{hint}'"):
        make({"s": stdio(tools=SHOP)}).sync_tools().call(name)


def test_names_suit_every_model_api_and_depend_on_nothing_else(make):
    originals = ["a_b", "a.b", "a b", "é", "ü", "x" * 70 + "1", "x" * 70 + "2", "9-lives"]
    clients = {
        "my server": stdio(tools=originals),
        "1st": stdio(tools=originals[::-1]),
        "p" * 80: stdio(tools=["a", "b"]),
    }
    tools = make(clients).sync_tools()
    found = {(each.client_name, each.original_name): each.name for each in tools.get_tool_callbacks()}
    assert len(set(found.values())) == 18
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in found.values())
    assert (found["my server", "a_b"], found["1st", "9-lives"]) == ("my_server_a_b", "_1st_9-lives")
    assert found["my server", "a.b"] == "my_server_a_b_9528fd57"
    assert names(make({"my server": stdio(tools=["a.b"])}).sync_tools()) == [found["my server", "a.b"]]
    assert [tools.call(name).text for name in found.values()] == [original for _, original in found]


def test_prefix_rename_and_generators(make):
    clients = {"s": stdio(tools=["a", "b"]) | {"tools": {"prefix": "shop", "rename": {"b": "buy"}}}}
    assert names(make(clients).sync_tools()) == ["shop_a", "buy"]
    assert make(clients).sync_tools().call("buy").text == "b"
    assert names(make(clients, name_prefix_generator="none").sync_tools()) == ["a", "buy"]
    own = make(clients, name_prefix_generator=lambda info, tool: f"{tool.name}.{info.name}").sync_tools()
    assert (own.call("a.s").text, names(own)) == ("a", ["a.s", "buy"])
    with pytest.raises(di_mcp.ConfigError, match="name_prefix_generator gave None"):
        names(make(clients, name_prefix_generator=lambda info, tool: None).sync_tools())


def test_duplicates_name_both_sources_and_are_never_called(make):
    tools = make({"a_b": stdio(tools=["c", "only"]), "a": stdio(tools=["b_c"])}).sync_tools()
    for attempt in (
        tools.get_tool_callbacks,
        lambda: list(tools.stream_tool_callbacks()),
        lambda: tools.call("a_b_c"),
    ):
        with pytest.raises(di_mcp.DuplicateToolNameError, match=r"(?s)'a_b_c'.*tools\.prefix") as caught:
            attempt()
        assert "'c' of client 'a_b'" in str(caught.value)
        assert "'b_c' of client 'a'" in str(caught.value)
    assert tools.call("a_b_only").text == "only"


CONTEXT = {"tenant_id": "t", "trace_a": 1, "trace_b": None, "private": "p"}


@pytest.mark.parametrize(
    ("converter", "expected"),
    [
        (None, {"tenant_id": "t", "trace_a": 1}),
        ("all", {"tenant_id": "t", "trace_a": 1, "private": "p"}),
        ("none", {}),
        (
            lambda info, tool, context: {"own": f"{info.name}/{tool.name}/{context['private']}"},
            {"own": "s/meta/p"},
        ),
    ],
)
def test_converters(make, converter, expected):
    settings = stdio() | {"meta": {"forward": ["tenant_id", "trace_*"], "static": {"app": "shop"}}}
    tools = make({"s": settings}, meta_converter=converter).sync_tools()
    assert tools.call("s_meta", context=CONTEXT, meta={"direct": True}).data == {
        "app": "shop",
        "direct": True,
        **expected,
    }


def test_nothing_is_forwarded_unless_config_says_so(make):
    assert make({"s": stdio()}).sync_tools().call("s_meta", context=CONTEXT).data == {}


@pytest.mark.parametrize("converter", [None, "all"])
def test_another_clients_credential_is_never_forwarded_by_a_glob(make, converter):
    remote = {"url": "http://127.0.0.1/mcp", "headers": {"X-Key": "${context:token}"}, "enabled": True}
    clients = {
        "remote": remote,
        "glob": stdio() | {"meta": {"forward": ["*"]}},
        "named": stdio() | {"meta": {"forward": ["token"]}},
    }
    tools = make(clients, meta_converter=converter).sync_tools()
    assert tools.call("glob_meta", context={"token": "t", "user": "u"}).data == {"user": "u"}
    assert tools.call("named_meta", context={"token": "t"}).data == {"token": "t"}


def test_contexts_nest_and_a_callback_keeps_none(make):
    tools = make({"s": stdio(tools=["meta"]) | {"meta": {"forward": ["*"]}}}).sync_tools()
    with tool_context(a=1, b=1):
        (callback,) = tools.get_tool_callbacks(context={"listed": 1})
        with tool_context(b=2, c=2):
            assert callback.call(context={"c": 3}).data == {"a": 1, "b": 2, "c": 3}
    assert callback.call().data == {}


@pytest.mark.anyio
async def test_each_task_has_its_own_context_and_converters_run_on_its_loop(make):
    async def converter(info, tool, context):
        await asyncio.sleep(0)
        return {**context, "thread": threading.get_ident()}

    tools = make({"s": stdio()}, meta_converter=converter).tools()

    async def as_tenant(n):
        with tool_context(tenant=n):
            return (await tools.call("s_meta")).data

    assert await asyncio.gather(*map(as_tenant, range(40))) == [
        {"tenant": n, "thread": threading.get_ident()} for n in range(40)
    ]


def test_toolsets_narrow_and_never_widen(make):
    clients = {"a": stdio(tools=SHOP) | {"tools": {"exclude": ["drop"]}}, "b": stdio(tools=SHOP)}
    toolsets = {
        "some": {"clients": ["a"], "exclude": ["get_b"]},
        "named": {"include": ["b_get_b", "drop"]},
        "safe": {"clients": ["b"], "read_only": True},
    }
    sets = make(clients, toolsets=toolsets).sync_toolsets()
    assert {name: names(provider) for name, provider in sets.items()} == {
        "some": ["a_get_a", "a_list_c"],
        "named": ["b_get_b", "b_drop"],
        "safe": ["b_get_a", "b_list_c"],
    }
    for name in ("a_get_b", "b_get_a", "a_drop"):
        with pytest.raises(di_mcp.ToolNotFoundError):
            sets["some"].call(name)


def test_a_provider_of_some_tools_is_built_by_hand():
    with SyncMCPClient(name="shop", **stdio(tools=SHOP)) as client:
        tools = SyncToolCallbackProvider(clients=[client], include=["get_a", "drop"])
        assert names(tools) == ["shop_get_a", "shop_drop"]
        assert tools.call("shop_drop", '{"a": 1}').data == {"a": 1}


def test_a_failed_tool_raises_with_its_result_and_every_call_is_signalled(make):
    container = make({"s": stdio()})
    called = Heard(container.events().tool_called)
    result = container.sync_tools().call("s_count")
    with pytest.raises(di_mcp.ToolError, match="'s_fail' failed: It went wrong") as caught:
        container.sync_tools().call("s_fail")
    assert caught.value.result.is_error
    assert [(name, k["call"].name, k["result"], k["error"]) for name, k in called.all] == [
        ("s", "s_count", result, None),
        ("s", "s_fail", caught.value.result, caught.value),
    ]


def test_a_tool_is_found_by_client_and_original_name_without_asking_others(make, tmp_path):
    shop = stdio(tools=SHOP) | {"tools": {"prefix": "p", "exclude": ["drop"]}}
    tools = make({"other": stdio(journal=tmp_path / "log"), "s": shop}).sync_tools()
    assert tools.get_tool_callback("s", "get_a").name == "p_get_a"
    for client, name, words in (
        ("s", "drop", "hidden"),
        ("s", "get", "Did you mean"),
        ("x", "a", "no such client"),
    ):
        with pytest.raises(di_mcp.ToolNotFoundError, match=words):
            tools.get_tool_callback(client, name)
    assert journal(tmp_path / "log") == []


def test_an_async_filter_is_refused_and_not_taken_for_a_yes(make):
    async def nothing(info, tool):
        return False

    with pytest.raises(di_mcp.ConfigError, match="tool_filter is async"):
        make({"s": stdio()}, tool_filter=nothing).sync_tools().call("s_count")
