"""A session or a process for each caller: `per`, `idle_timeout`, `stateful`, `release` and `max_callers`."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import di_mcp
from di_mcp import MCPSettings, StateLostError
from tests.auth.mocks import token_of
from tests.support.helpers import Heard, eventually, is_running, journal, names, stdio, write_config
from tests.support.server import tool

ONE, TWO, THREE = ({"chat": name} for name in ("one", "two", "three"))


def per_user(server, **keys):
    headers = {"Authorization": "Bearer ${context:token}", "X-Request-Id": "${context:request}"}
    return {"srv": {"url": server.url, "per": "user", "headers": headers, **keys}}


def as_user(user, token, request="r"):
    return {"user": user, "token": token, "request": request}


def per_chat(**keys):
    return {"srv": stdio(journal="log") | {"per": "chat", **keys}}


def pid_of(tools, context):
    return tools.call("srv_process", context=context).data["pid"]


@pytest.mark.anyio
async def test_each_request_carries_its_own_calls_headers_on_the_users_one_session(make, web):
    server = web("legacy")
    tools = make(per_user(server)).tools()
    contexts = [as_user(f"u{n % 2}", f"token-{n}", n) for n in range(60)]
    results = await asyncio.gather(*(tools.call("srv_headers", context=each) for each in contexts))
    seen = [(each.data["authorization"], each.data["x-request-id"]) for each in results]
    assert seen == [(f"Bearer token-{n}", str(n)) for n in range(60)]
    assert [len({each.data["mcp-session-id"] for each in results[user::2]}) for user in (0, 1)] == [1, 1]
    assert (len(server.sessions), len(server.requests("tools/list"))) == (2, 2)


def test_background_work_uses_the_latest_headers(make, web):
    server = web("legacy")
    tools = make(per_user(server)).sync_tools()
    for token in ("old", "new"):
        tools.call("srv_echo", context=as_user("u1", token))
    server.drop_streams()
    server.wait_for(
        lambda: [token_of(each) for each in server.exchanges if each.command == "GET"] == ["old", "new"]
    )
    tools.release(user="u1")
    server.wait_for(lambda: not server.sessions)
    assert (server.exchanges[-1].command, token_of(server.exchanges[-1])) == ("DELETE", "new")


@pytest.mark.anyio
@pytest.mark.parametrize(("scope", "listings"), [("private", 2), ("public", 1)])
async def test_a_private_list_is_not_reused_under_another_token(make, web, scope, listings):
    def own_tools(request):
        return {"tools": [tool(request.headers["authorization"].split()[1])], "cacheScope": scope}

    async def listed(token, request):
        return [each.name for each in await tools.get_tool_callbacks(context=as_user("u1", token, request))]

    server = web(results={"tools/list": own_tools})
    tools = make(per_user(server)).tools()
    seen = [await listed(token, n) for n, token in enumerate(("admin", "admin", "viewer", "viewer"))]
    assert (seen[-1], len(server.requests("tools/list"))) == (
        ["srv_viewer" if scope == "private" else "srv_admin"],
        listings,
    )
    if scope == "private":
        tokens = ["admin", "viewer", "guest"] * 4
        assert await asyncio.gather(*(listed(each, 0) for each in tokens)) == [
            [f"srv_{each}"] for each in tokens
        ]


def test_a_new_token_does_not_inherit_the_old_ones_failure(make, web):
    server = web()
    server.intercept = lambda exchange: token_of(exchange) == "expired" and exchange.respond(401)
    tools = make(per_user(server)).sync_tools()
    for _ in range(6):
        assert names(tools, context=as_user("u1", "expired")) == []
    assert tools.call("srv_count", context=as_user("u1", "renewed")).text == "1"


@pytest.mark.parametrize("lacking", ["user", "token"])
def test_a_call_without_a_needed_value_sends_nothing_even_on_a_warm_session(make, web, lacking):
    server = web()
    tools = make(per_user(server)).sync_tools()
    tools.call("srv_echo", context=as_user("u1", "token"))
    with pytest.raises(di_mcp.ContextError, match=f"'{lacking}', which is missing"):
        tools.call("srv_echo", context=as_user("u1", "token") | {lacking: None})
    assert len(server.requests("tools/call")) == 1


def test_two_chats_of_one_user_share_no_process(make):
    tools = make(per_chat(per=["user", "chat"])).sync_tools()
    contexts = [{"user": "u1"} | ONE, {"user": "u1"} | TWO, {"user": "u2"} | ONE, {"user": "u1"} | ONE]
    assert [tools.call("srv_count", context=each).text for each in contexts] == ["1", "1", "1", "2"]


def test_a_context_value_in_env_starts_a_process_for_each_value_and_stays_out_of_meta(make):
    env = {"TOKEN": "of ${context:token}", "PLAIN": "$${context:token}"}
    path = write_config(clients={"srv": stdio() | {"env": env}}, meta_converter="all")
    for settings in (
        MCPSettings.load(path),
        MCPSettings(clients={"srv": stdio() | {"env": env}}, meta_converter="all"),
    ):
        tools = make(settings=settings).sync_tools()
        seen = [tools.call("srv_process", context={"token": each}).data for each in ("a;$(x)", "b", "a;$(x)")]
        assert [each["env"]["TOKEN"] for each in seen] == ["of a;$(x)", "of b", "of a;$(x)"]
        assert (len({each["pid"] for each in seen}), seen[0]["env"]["PLAIN"]) == (2, "${context:token}")
        assert tools.call("srv_meta", context={"token": "b", "other": 1}).data == {"other": 1}


@pytest.mark.parametrize("key", ["command", "args", "cwd"])
def test_a_context_value_never_chooses_the_program(key):
    with pytest.raises(di_mcp.ConfigError, match=f"{key}: .*works only in"):
        di_mcp.ClientSettings(**{"command": "x", key: ["${context:a}"] if key == "args" else "${context:a}"})


def test_the_escape_works_in_code_and_in_variables_as_in_files(monkeypatch):
    client = {"url": "https://example.com", "headers": {"X-A": "$${context:a}${context:b}"}}
    program = {"command": "x", "args": ["$${context:a}"]}
    monkeypatch.setenv("DI_MCP_CLIENTS__WEB__HEADERS__X_A", "$${context:a}${context:b}")
    path = write_config(clients={"web": client, "program": program})
    for settings in (
        MCPSettings(clients={"web": client, "program": program}),
        MCPSettings.load(path, env_prefix=None),
        MCPSettings.load(path),
    ):
        assert settings.clients["web"].render_headers({"b": "B"}) == {"X-A": "${context:a}B"}
        assert settings.clients["program"].args == ("${context:a}",)


def test_an_idle_server_closes_keeps_its_tools_listed_and_reopens(make):
    container = make(
        {"srv": stdio(journal="log") | {"idle_timeout": 0.05, "required": True, "tools": {"cache_ttl": 0.5}}}
    )
    tools, closed = container.sync_tools(), Heard(container.events().disconnected)
    listed, pid = names(tools), pid_of(tools, {})
    eventually(lambda: not is_running(pid))
    assert closed.next() == ("srv", {"tenant": None, "error": None})
    received = len(journal("log"))
    assert (names(tools), tools.failures, bool(di_mcp.health(container))) == (listed, {}, True)
    assert len(journal("log")) == received
    assert pid_of(tools, {}) != pid


def test_a_list_that_is_past_its_time_wakes_no_idle_server(make):
    container = make({"srv": stdio(journal="log") | {"idle_timeout": 0.05, "tools": {"cache_ttl": 0.001}}})
    closed = Heard(container.events().disconnected)
    listed = names(container.sync_tools())
    closed.next()
    assert (names(container.sync_tools()), len(journal("log", "tools/list"))) == (listed, 1)


def test_the_idle_time_begins_when_the_last_call_or_stream_has_ended(make, web):
    server, clock = web("legacy"), web("legacy")
    container = make(
        {name: {"url": each.url, "idle_timeout": 0.02} for name, each in (("srv", server), ("clock", clock))}
    )
    client, closed = container.sync_clients()["srv"], Heard(container.events().disconnected)

    def let_the_time_pass():
        container.sync_clients()["clock"].ping()
        assert closed.next()[0] == "clock"

    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.call_tool, "wait")
        server.wait_for(lambda: server.requests("tools/call"))
        let_the_time_pass()
        with client.listen():
            server.gate.set()
            assert call.result().text == "released"
            let_the_time_pass()
    assert (closed.next()[0], server.sessions) == ("srv", {})


LOSSES = {
    "crash": ({}, lambda tools, pid: os.kill(pid, signal.SIGKILL)),
    "idle close": ({"idle_timeout": 1}, lambda tools, pid: None),
    "eviction": ({"max_callers": 1}, lambda tools, pid: pid_of(tools, TWO)),
}


# Only POSIX tells whether a dying process has read what was written to it.
@pytest.mark.parametrize("loss", [pytest.param("crash", marks=pytest.mark.posix), "idle close", "eviction"])
def test_a_stateful_caller_is_told_once_and_nothing_is_sent(make, loss):
    keys, lose = LOSSES[loss]
    tools = make(per_chat(stateful=True, tools={"retry": ["*"]}, **keys)).sync_tools()
    pid = pid_of(tools, ONE)
    lose(tools, pid)
    eventually(lambda: not is_running(pid))
    assert names(tools, context=ONE)
    with pytest.raises(StateLostError, match=r"'srv'.* not sent"):
        tools.call("srv_count", context=ONE)
    assert [each["params"]["name"] for each in journal("log", "tools/call")].count("count") == 0
    assert tools.call("srv_count", context=ONE).text == "1"


def test_a_session_that_the_server_forgot_or_a_reload_replaced_is_lost_state_too(make, web):
    def settings(version):
        return MCPSettings(clients={"srv": {"url": f"{server.url}?v={version}", "stateful": True}})

    server = web("legacy")
    container = make(settings=settings(1))
    client = container.sync_clients()["srv"]
    client.ping()
    server.sessions.clear()
    assert client.call_tool("count").text == "1"  # No call had run yet, so there was nothing to lose.
    container.settings.override(settings(2))
    for lose in (server.sessions.clear, lambda: di_mcp.reload(container)):
        lose()
        with pytest.raises(StateLostError):
            client.call_tool("count")
        client.call_tool("echo")
    assert client.call_tool("count").text == "2"


@pytest.mark.anyio
async def test_release_closes_only_those_callers_after_their_calls_and_loses_no_state(make):
    container = make(per_chat(stateful=True) | {"shared": stdio()})
    tools, begun = container.sync_tools(), Heard(container.events().progress)
    one, two, shared = pid_of(tools, ONE), pid_of(tools, TWO), tools.call("shared_process").data["pid"]
    call = asyncio.create_task(container.tools().call("srv_hang", context=ONE))
    await asyncio.to_thread(begun.next)
    tools.release(chat="one")
    assert (pid_of(tools, ONE) != one, is_running(one)) == (True, True)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    eventually(lambda: not is_running(one))
    tools.release(chat="two", user="somebody")
    assert (pid_of(tools, TWO), is_running(shared)) == (two, True)
    with pytest.raises(di_mcp.UsageError, match="whose"):
        tools.release()


def test_release_also_forgets_a_loss_that_was_not_told_yet(make):
    tools = make(per_chat(stateful=True, max_callers=1)).sync_tools()
    pid_of(tools, {"chat": 1}), pid_of(tools, TWO)
    tools.release(chat=1)
    assert tools.call("srv_count", context={"chat": 1}).text == "1"


@pytest.mark.anyio
async def test_max_callers_bounds_the_processes_and_closes_none_during_a_call(make):
    container = make(per_chat(max_callers=2))
    client, begun = container.clients()["srv"], Heard(container.events().progress)
    waiting = [asyncio.create_task(client.call_tool("wait", context=each)) for each in (ONE, TWO)]
    for _ in waiting:
        await asyncio.to_thread(begun.next)
    third = asyncio.create_task(client.call_tool("process", context=THREE))
    first = (await client.call_tool("process", context=ONE)).data["pid"]
    assert (len({each["pid"] for each in journal("log")}), third.done()) == (2, False)
    await client.call_tool("release", context=ONE)
    await third
    assert not is_running(first)
    await client.call_tool("release", context=TWO)
    assert [(await each).text for each in waiting] == ["released"] * 2


def test_a_caller_that_finds_no_room_in_time_is_told_which_key_to_raise(make):
    container = make(per_chat(max_callers=1, startup_timeout=2))
    client, begun = container.sync_clients()["srv"], Heard(container.events().progress)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.call_tool, "wait", context=ONE)
        begun.next()
        with pytest.raises(di_mcp.ConnectError, match="Raise `max_callers`"):
            client.call_tool("count", context=TWO)
        client.call_tool("release", context=ONE)


def test_a_header_of_any_name_may_be_what_a_private_list_depends_on(make, web):
    server = web(
        results={
            "tools/list": lambda asked: {"tools": [tool(asked.headers["x-as"])], "cacheScope": "private"}
        }
    )
    tools = make(per_user(server, headers={"X-As": "${context:role}"})).sync_tools()
    seen = [names(tools, context={"user": "u1", "role": role}) for role in ("admin", "viewer")]
    assert seen == [["srv_admin"], ["srv_viewer"]]
