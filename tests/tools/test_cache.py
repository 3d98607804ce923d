"""Discovery and the cache."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import di_mcp
from tests.support.helpers import Heard, eventually, held_port, journal, names, stdio
from tests.support.server import RPCError, tool


def listings(server):
    return len(server.requests("tools/list"))


def test_a_new_tool_is_there_on_the_first_lookup_after_its_notification(make, way):
    container = make({"srv": way})
    tools, seen = container.sync_tools(), Heard(container.events().tools_changed)
    for name in ("first", "second"):
        assert f"srv_{name}" not in names(tools)
        tools.call("srv_add_tool", {"name": name})
        seen.next()
        assert tools.call(f"srv_{name}").text == name
        assert f"srv_{name}" in names(tools)


@pytest.mark.parametrize(("era", "stream"), [("modern", "subscriptions/listen"), ("legacy", "GET")])
def test_the_change_stream_opens_before_the_first_listing(make, web, era, stream):
    server = web(era)
    names(make({"srv": {"url": server.url}}).sync_tools())
    assert [exchange.method or exchange.command for exchange in server.exchanges][-2:] == [
        stream,
        "tools/list",
    ]


def test_all_providers_share_one_listing_and_only_the_changed_client_is_asked_again(make, web):
    one, two = web(), web()
    container = make(
        {"one": {"url": one.url}, "two": {"url": two.url}}, toolsets={"some": {"clients": ["one"]}}
    )
    tools = container.sync_tools()

    def look_everywhere():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(names, [tools, container.sync_toolsets()["some"]] * 8))
        asyncio.run(container.tools().get_tool_callbacks())
        return listings(one), listings(two)

    assert look_everywhere() == look_everywhere() == (1, 1)
    tools.invalidate_cache("one")
    assert look_everywhere() == (2, 1)
    container.events().tools_changed.send("two")
    assert look_everywhere() == (2, 2)
    heard = Heard(container.events().tools_changed)
    tools.invalidate_cache()
    assert (look_everywhere(), [name for name, _ in heard.all]) == ((3, 3), ["one", "two"])
    container.events().tools_changed.send()
    assert look_everywhere() == (4, 4)
    with pytest.raises(di_mcp.UnknownNameError, match="Did you mean 'one'"):
        tools.invalidate_cache("onee")


def test_a_cached_lookup_never_leaves_its_thread(make):
    container = make({"srv": stdio()})
    expected = names(container.sync_tools())
    lookup = container.tools().get_tool_callbacks()

    async def one_step():
        with pytest.raises(StopIteration) as end:
            lookup.send(None)
        return [callback.name for callback in end.value.value]

    assert asyncio.run(one_step()) == expected


def test_the_returned_tools_cannot_be_changed_and_mix_with_lists(make):
    callbacks = make({"srv": stdio(tools=["a"])}).sync_tools().get_tool_callbacks()
    (only,) = callbacks
    with pytest.raises(TypeError):
        callbacks[0] = None
    assert (callbacks == [only], callbacks != [only], callbacks == []) == (True, False, False)
    assert [1] + callbacks + [2] == [1, only, 2]  # noqa: RUF005


def test_a_change_during_a_refresh_is_not_lost(make, web):
    def slow_first_listing(request):
        current = server.tools
        if listings(server) == 1:
            server.gate.wait(30)
        return {"tools": current}

    server = web(tools=["old"], results={"tools/list": slow_first_listing})
    container = make({"srv": {"url": server.url}})
    heard = Heard(container.events().tools_changed)
    with ThreadPoolExecutor(2) as pool:
        early = pool.submit(names, container.sync_tools())
        server.wait_for(lambda: listings(server))
        server.tool_add_tool(None, "new")
        heard.next()
        late = pool.submit(names, container.sync_tools())
        server.gate.set()
        assert "srv_old" in early.result()
        assert late.result() == ["srv_old", "srv_new"]
    assert (names(container.sync_tools()), listings(server)) == (["srv_old", "srv_new"], 2)


@pytest.mark.parametrize(
    ("hint", "ttl", "is_kept"),
    [
        ({}, 300, True),
        ({"ttlMs": 0}, 300, True),
        ({}, 0, False),
        ({"ttlMs": 10**6}, 0, False),
        ({"ttlMs": 10**6}, 1e-9, True),
        pytest.param({"ttlMs": 1e-6}, 300, False, marks=pytest.mark.posix),  # Windows' clock is too coarse.
    ],
)
def test_the_servers_ttl_wins_and_zero_turns_the_cache_off(make, web, hint, ttl, is_kept):
    server = web(results={"tools/list": {"tools": [], **hint}})
    tools = make({"srv": {"url": server.url, "tools": {"cache_ttl": ttl}}}).sync_tools()
    names(tools), names(tools)
    assert listings(server) == (1 if is_kept else 2)


def test_a_failed_refresh_keeps_the_last_good_list_until_one_works(make, web, caplog):
    def broken(request):
        raise RPCError(-32603, "Database down")

    server = web(tools=["echo"])
    tools = make({"srv": {"url": server.url}}).sync_tools()
    assert names(tools) == ["srv_echo"]
    server.results["tools/list"] = broken
    tools.invalidate_cache()
    assert [names(tools) for _ in range(30)] == [["srv_echo"]] * 30
    assert listings(server) < 12
    assert isinstance(tools.failures["srv"], di_mcp.ServerError)
    assert "Database down" in caplog.text
    assert tools.call("srv_echo", {"text": "works"}).text == "works"
    server.results["tools/list"] = {"tools": [tool("back")]}
    tools.invalidate_cache()
    assert (names(tools), tools.failures) == (["srv_back"], {})


def test_an_optional_failure_is_kept_and_a_required_one_raised(make):
    dead = {"url": f"http://127.0.0.1:{held_port()}/mcp"}
    tools = make({"dead": dead, "live": stdio(tools=["a"])}).sync_tools()
    assert names(tools) == ["live_a"]
    assert list(tools.failures) == ["dead"]
    with pytest.raises(di_mcp.ConnectError, match="'dead': cannot connect"):
        tools.call("dead_a")
    tools = make({"dead": dead | {"required": True}, "live": stdio(tools=["a"])}).sync_tools()
    with pytest.raises(di_mcp.ConnectError, match="'dead'"):
        names(tools)
    assert tools.call("live_a").text == "a"


def test_a_hanging_server_is_waited_for_once_and_then_retried_in_the_background(make, web):
    def hang(request):
        server.gate.wait(60)
        return {"tools": [tool("late")]}

    server = web(results={"tools/list": hang})
    container = make({"slow": {"url": server.url, "timeout": 1}, "live": stdio(tools=["a"])})
    tools = container.sync_tools()
    assert names(tools) == ["live_a"]
    first_failure = tools.failures["slow"]
    assert [names(tools) for _ in range(5)] == [["live_a"]] * 5
    assert tools.failures["slow"] is first_failure
    server.gate.set()
    eventually(lambda: names(tools) == ["slow_late", "live_a"])


def test_servers_are_asked_side_by_side_and_listed_in_config_order(make, web):
    together = threading.Barrier(4, timeout=20)

    def listing(request):
        together.wait()
        return {"tools": [tool("z"), tool("a")]}

    tools = make({name: {"url": web(results={"tools/list": listing}).url} for name in "dbca"}).sync_tools()
    assert names(tools) == [f"{client}_{name}" for client in "dbca" for name in "za"]


@pytest.mark.anyio
async def test_streaming_yields_each_servers_tools_as_they_arrive(make, tmp_path):
    clients = {"slow": stdio(tools=["a"], wait_for_file=tmp_path / "go"), "fast": stdio(tools=["b", "c"])}
    container = make(clients)
    stream = container.tools().stream_tool_callbacks()
    assert [(await anext(stream)).name for _ in "bc"] == ["fast_b", "fast_c"]
    (tmp_path / "go").touch()
    assert [callback.name async for callback in stream] == ["slow_a"]
    assert sorted(callback.name for callback in container.sync_tools().stream_tool_callbacks()) == [
        "fast_b",
        "fast_c",
        "slow_a",
    ]


def test_a_call_starts_only_the_server_that_can_have_the_tool(make, tmp_path):
    tools = make({"other": stdio(journal=tmp_path / "log"), "srv": stdio()}).sync_tools()
    assert tools.call("srv_count").text == "1"
    assert journal(tmp_path / "log") == []


def test_callbacks_outlive_a_restart_and_say_so_while_the_client_is_closed(make):
    container = make({"srv": stdio(tools=["count", "die"])})
    tools, client = container.sync_tools(), container.sync_clients()["srv"]
    count, die = tools.get_tool_callbacks()
    with pytest.raises(di_mcp.OutcomeUnknownError):
        die.call()
    assert count.call().text == "1"
    client.close()
    assert (names(tools), type(tools.failures["srv"])) == ([], di_mcp.ClientClosedError)
    for attempt in (count.call, lambda: tools.call("srv_count")):
        with pytest.raises(di_mcp.ClientClosedError, match="'srv': the client is closed"):
            attempt()
    client.start()
    assert (count.call().text, tools.failures) == ("1", {})


def per_caller(server, **keys):
    return {"srv": {"url": server.url, "headers": {"X-Tenant": "${context:tenant}"}, **keys}}


@pytest.mark.anyio
async def test_a_caller_that_is_evicted_in_mid_lookup_still_gets_its_answer(make, web):
    server = web("legacy", tools=["echo"])
    tools = make(per_caller(server, max_callers=2)).tools()

    async def as_tenant(n):
        context = {"tenant": f"t{n % 8}"}
        listed = await tools.get_tool_callbacks(context=context)
        return len(listed), (await tools.call("srv_echo", {"text": str(n)}, context=context)).text

    assert await asyncio.gather(*map(as_tenant, range(40))) == [(1, str(n)) for n in range(40)]
    await asyncio.to_thread(server.wait_for, lambda: len(server.sessions) <= 2)


def test_one_callers_dropped_stream_makes_only_that_caller_list_again(make, web):
    server = web()
    container = make(per_caller(server))
    tools, heard = container.sync_tools(), Heard(container.events().tools_changed)
    names(tools, context={"tenant": "wrong"})
    eventually(lambda: any(getattr(exchange, "is_held", False) for exchange in server.exchanges))
    (stream,) = [exchange for exchange in server.exchanges if exchange.method == "subscriptions/listen"]
    names(tools, context={"tenant": "other"})
    stream.drop()
    heard.next()
    for tenant in ("wrong", "other"):
        names(tools, context={"tenant": tenant})
    assert [request.headers["x-tenant"] for request in server.requests("tools/list")] == [
        "wrong",
        "other",
        "wrong",
    ]
    with pytest.raises(di_mcp.ToolError, match="It went wrong"):  # A tenant's plain name is no secret.
        tools.call("srv_fail", context={"tenant": "other"})


def test_a_lookup_with_no_caller_is_logged_and_kept(make, web, caplog):
    server = web()
    tools = make(per_caller(server)).sync_tools()
    assert (names(tools), type(tools.failures["srv"]), server.exchanges) == ([], di_mcp.ContextError, [])
    assert "needs the context value 'tenant'" in caplog.text


def test_sending_the_signal_asynchronously_invalidates_too(make, web):
    server = web()
    container = make({"srv": {"url": server.url}})
    heard = Heard(container.events().tools_changed)
    names(container.sync_tools())
    asyncio.run(container.events().tools_changed.send_async("srv"))
    names(container.sync_tools())
    assert (listings(server), heard.all) == (2, [("srv", {"tenant": None})])


def test_one_callers_list_changed_makes_only_that_caller_list_again(make, web):
    server = web("legacy")
    container = make(per_caller(server))
    tools, heard = container.sync_tools(), Heard(container.events().tools_changed)
    for tenant in ("told", "other"):
        names(tools, context={"tenant": tenant})
    (stream,) = [
        each for each in server.exchanges if (each.command, each.fields["x-tenant"]) == ("GET", "told")
    ]
    stream.event({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
    heard.next()
    for tenant in ("told", "other"):
        names(tools, context={"tenant": tenant})
    assert [request.headers["x-tenant"] for request in server.requests("tools/list")] == [
        "told",
        "other",
        "told",
    ]


def test_a_client_calls_a_newly_announced_task_tool_as_a_task(make, web):
    offer = {"tools": {"listChanged": True}, "tasks": {"requests": {"tools": {"call": {}}}}}
    server = web("legacy", results={"initialize": {"protocolVersion": "2025-11-25", "capabilities": offer}})
    client = make({"srv": {"url": server.url}}).sync_clients()["srv"]
    heard = Heard(client.events.tools_changed)
    client.call_tool("add_tool", {"name": "slow", "execution": {"taskSupport": "required"}})
    heard.next()
    client.call_tool("slow")
    assert ["task" in request.params for request in server.requests("tools/call")] == [False, True]


def test_changing_what_a_client_listed_leaves_the_providers_tools_alone(make):
    container = make({"srv": stdio(tools=["a"])})
    container.sync_clients()["srv"].list_tools()[0].input_schema["spoilt"] = True
    assert container.sync_tools().get_tool_callbacks()[0].tool.input_schema == {"type": "object"}


def test_a_clients_own_listing_does_not_replace_the_providers(make, web):
    server = web(tools=["a"])
    container = make({"srv": {"url": server.url}})
    names(container.sync_tools())
    server.tools = [tool("b")]
    assert [each.name for each in container.sync_clients()["srv"].list_tools()] == ["b"]
    assert names(container.sync_tools()) == ["srv_a"]


def test_a_call_of_a_known_tool_does_not_depend_on_a_listing_that_hangs(make, web):
    server = web()
    container = make({"srv": {"url": server.url}})
    client = container.sync_clients()["srv"]
    client.call_tool("count")
    server.results["tools/list"] = "silence"
    container.events().tools_changed.send("srv")
    assert [client.call_tool("count").text for _ in range(2)] == ["2", "3"]
    assert (listings(server), di_mcp.health(container).clients["srv"].error) == (2, None)
