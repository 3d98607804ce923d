"""Tenants' own servers, from the application's database."""

import asyncio
import gc
import json
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import di_mcp
from di_mcp import MCPSettings, TenantClientSettings, tool_context
from di_mcp.testing import FakeServer
from tests.support.helpers import Heard, cli, eventually, held_port, names, stdio, write_config
from tests.support.server import tool

ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}


def failures(tools, context):
    with tool_context(**context):
        return tools.failures


def test_a_tenants_clients_follow_the_operators_and_belong_to_it_alone(saas, database, web):
    servers = {name: web(tools=[name, "headers"]) for name in ("acme", "globex")}
    database["acme"] = {"crm": TenantClientSettings(url=servers["acme"].url, auth={"bearer": "of-acme"})}
    database["globex"] = {
        "crm": {"url": servers["globex"].url},
        "off": {"url": servers["acme"].url, "enabled": False},
    }
    container = saas(
        {"own": stdio(tools=["a"])}, toolsets={"all": {"exclude": ["headers"]}, "some": {"clients": ["own"]}}
    )
    tools, toolsets = container.sync_tools(), container.sync_toolsets()
    assert names(tools, context=ACME) == ["own_a", "crm_acme", "crm_headers"]
    assert names(toolsets["all"], context=GLOBEX) == ["own_a", "crm_globex"]
    assert [each.name for each in tools.stream_tool_callbacks(context=GLOBEX)] == names(tools, context=GLOBEX)
    assert (
        names(tools)
        == names(toolsets["some"], context=ACME)
        == names(tools, context={"tenant_id": "new"})
        == ["own_a"]
    )
    listed_for_acme = tools.get_tool_callback("crm", "headers", context=ACME)
    assert listed_for_acme.call(context=ACME).data["authorization"] == "Bearer of-acme"
    assert "authorization" not in listed_for_acme.call(context=GLOBEX).data
    for attempt in (
        listed_for_acme.call,
        lambda: tools.call("crm_acme", context=GLOBEX),
        lambda: toolsets["some"].call("crm_acme", context=ACME),
    ):
        with pytest.raises(di_mcp.ToolNotFoundError):
            attempt()
    assert (database.asked, list(container.clients())) == (["acme", "globex", "new"], ["own"])


def test_the_operators_policies_apply_and_are_told_the_tenant(saas, database, web):
    async def audit(call, call_next):
        seen.append(call.name)
        return await call_next(call)

    seen, tenant = [], uuid.uuid4()
    database[tenant] = {
        "crm": {
            "url": web(tools=["echo", "secret", "banned", "other"]).url,
            "tools": {"include": ["echo", "secret", "banned"]},
        }
    }
    write_config("mcp.lock", version=1, clients={})
    container = saas(
        tenants={"key": "org", "defaults": {"tools": {"exclude": ["banned"]}}},
        interceptors=[audit],
        tool_filter=lambda info, tool: (info.tenant, tool.name) != (tenant, "secret"),
        lock={"mode": "enforce"},
    )
    connected = Heard(container.events().connected)
    assert names(container.sync_tools(), context={"org": tenant}) == ["crm_echo"]
    container.sync_tools().call("crm_echo", context={"org": tenant})
    assert (seen, connected.next()[1]["info"].tenant) == (["crm_echo"], tenant)


def test_an_interceptor_cannot_send_one_tenants_call_to_anothers_server(saas, database, web):
    async def switch(call, call_next):
        call.context |= GLOBEX
        return await call_next(call)

    server = web()
    database["acme"] = {"crm": {"url": server.url}}
    with pytest.raises(di_mcp.ContextError, match="another tenant"):
        saas(interceptors=[switch]).sync_tools().call("crm_echo", context=ACME)
    assert server.requests("tools/call") == []


@pytest.mark.anyio
async def test_the_application_is_asked_once_for_all_who_wait_on_their_loop_and_sees_no_user(saas, web):
    async def lookup(tenant):
        asked.append((asyncio.get_running_loop(), dict(di_mcp.current_context())))
        await asyncio.sleep(0)
        return {"crm": {"url": server.url}}

    server, asked = web(tools=["a"]), []
    tools = saas(tenant_clients=lookup).tools()
    results = await asyncio.gather(*(tools.call("crm_a", context=ACME | {"user": n}) for n in range(30)))
    assert ({each.text for each in results}, asked) == ({"a"}, [(asyncio.get_running_loop(), ACME)])


def test_an_edit_keeps_the_unchanged_connections_and_never_reuses_an_old_address(saas, database, web):
    same, old, new, removed = (web("legacy", tools=[name, "b"]) for name in ("same", "old", "new", "removed"))
    database["acme"] = {"same": {"url": same.url}, "moved": {"url": old.url}, "removed": {"url": removed.url}}
    container = saas()
    tools = container.sync_tools()
    names(tools, context=ACME)
    database["acme"] = {"same": {"url": same.url, "tools": {"exclude": ["b"]}}, "moved": {"url": new.url}}
    container.events().tenant_changed.send("globex")
    assert "moved_old" in names(tools, context=ACME)
    container.events().tenant_changed.send("acme")
    assert names(tools, context=ACME) == ["same_same", "moved_new", "moved_b"]
    assert (len(same.requests("initialize")), len(same.requests("tools/list"))) == (1, 1)
    for server in (old, removed):
        server.wait_for(lambda server=server: not server.sessions)


def test_a_change_during_a_lookup_is_not_lost(saas, web):
    def lookup(tenant):
        answer = current.copy()
        begun.set()
        assert go.wait(30)
        return answer

    begun, go, current = threading.Event(), threading.Event(), {}
    container = saas(tenant_clients=lookup)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(names, container.sync_tools(), context={"tenant_id": 7})
        assert begun.wait(30)
        current["crm"] = {"url": web(tools=["a"]).url}
        container.events().tenant_changed.send(7)
        late = pool.submit(names, container.sync_tools(), context={"tenant_id": 7})
        go.set()
        assert late.result() == ["crm_a"]


def test_an_answer_lasts_for_its_time_and_a_failure_keeps_the_last_one(saas, web, caplog):
    answers = [{}, OSError("the database is down"), {"crm": {"url": web(tools=["a"]).url}}]

    def lookup(tenant):
        if isinstance(answer := answers[-1], Exception):
            raise answer
        return answer

    tools = saas({"own": stdio(tools=["b"])}, {"cache_ttl": 0}, tenant_clients=lookup).sync_tools()
    assert names(tools, context=ACME) == ["own_b", "crm_a"]
    answers.pop()
    assert (names(tools, context=ACME), tools.call("crm_a", context=ACME).text) == (["own_b", "crm_a"], "a")
    reported = str(failures(tools, ACME)["tenant_clients"])
    assert ("failed with" in reported, "the database is down" in reported) == (True, False)
    assert ("the database is down" in caplog.text, tools.failures) == (True, {})
    assert names(tools, context=GLOBEX) == ["own_b"]
    answers.pop()
    eventually(lambda: names(tools, context=ACME) == ["own_b"])
    assert failures(tools, ACME) == {}


def test_a_lookup_that_hangs_has_a_deadline_and_holds_up_no_operators_tool(saas, monkeypatch):
    monkeypatch.setattr("di_mcp.tools.tenants.LOOKUP_TIMEOUT", 0.1)
    never, asked = threading.Event(), []
    tools = saas(
        {"own": stdio(tools=["a"])}, tenant_clients=lambda tenant: (asked.append(tenant), never.wait(30))
    ).sync_tools()
    assert (tools.call("own_a", context=ACME).text, asked) == ("a", [])
    assert names(tools, context=ACME) == ["own_a"]
    assert "no answer within 0.1 s" in str(failures(tools, ACME)["tenant_clients"])
    never.set()


def test_whatever_is_wrong_with_a_client_costs_only_that_one_and_shows_only_to_its_tenant(
    saas, database, web
):
    good = {"url": web(tools=["a"]).url}
    database["acme"] = {
        "down": {"url": f"http://127.0.0.1:{held_port()}/"},
        "invalid": {"url": "nowhere"},
        "not a mapping": 7,
        "own": good,
        "off": good,
        "local": good,
        "two\nlines": good,
        "trips": {"url": web(tools=["odd"]).url},
        "good": good,
        "too many": good,
        "more": good,
    }
    container = saas(
        {"own": stdio(tools=["b"]), "off": stdio() | {"enabled": False}},
        {"max_clients": 9},
        tool_filter=lambda info, tool: {"a": True, "b": True}[tool.name],
    )
    tools = container.sync_tools()
    assert names(tools, context=ACME) == ["own_b", "good_a"]
    taken = [f"{name} (the tenant's)" for name in ("own", "off", "local")]
    others = ["down", "invalid", "not a mapping", repr("two\nlines"), "trips", "too many"]
    assert set(failures(tools, ACME)) == {*taken, *others}
    assert (tools.failures, failures(tools, GLOBEX), list(di_mcp.health(container).clients)) == (
        {},
        {},
        ["own"],
    )
    assert tools.call("own_b", context=ACME).text == "b"
    with pytest.raises(di_mcp.ConfigError, match="'invalid': url"):
        tools.get_tool_callback("invalid", "a", context=ACME)


@pytest.mark.parametrize("generator", ["default", "none"])
def test_a_tenant_cannot_take_an_operators_tool_name_even_a_hidden_one(saas, database, web, generator):
    start = "hub_" if generator == "default" else ""
    theirs = web(tools=[f"{start}pay", f"{start}hidden", "free"])
    database["acme"] = {"git": {"url": theirs.url}}
    own = stdio(tools=["pay", "hidden"]) | {"tools": {"exclude": ["hidden"]}}
    tools = saas({"git_hub": own}, name_prefix_generator=generator).sync_tools()
    pay, hidden, free = ("git_hub_pay", "git_hub_hidden", "git_free") if start else ("pay", "hidden", "free")
    assert tools.call(pay, context=ACME).text == "pay"
    with pytest.raises(di_mcp.ToolNotFoundError):
        tools.call(hidden, context=ACME)
    assert (names(tools, context=ACME), theirs.requests("tools/call")) == ([pay, free], [])
    assert isinstance(failures(tools, ACME)["git"], di_mcp.DuplicateToolNameError)
    assert tools.call(free, context=ACME).text == "free"


def test_nor_while_the_operators_server_is_down(saas, database, web):
    theirs = web(tools=["hub_pay", "free"])
    database["acme"] = {"git": {"url": theirs.url}}
    tools = saas({"git_hub": {"url": f"http://127.0.0.1:{held_port()}/"}}).sync_tools()
    assert names(tools, context=ACME) == ["git_free"]
    with pytest.raises(di_mcp.MCPError):
        tools.call("git_hub_pay", context=ACME)
    assert theirs.requests("tools/call") == []


def test_max_connections_closes_the_least_recently_used_idle_one(saas, database, web):
    server = web("legacy")
    for name in "abc":
        database[name] = {"crm": {"url": server.url, "headers": {"X-Tenant": name}}}
    tools = saas(tenants={"max_connections": 2}).sync_tools()
    for name in "abac":
        tools.call("crm_echo", context={"tenant_id": name})
    assert sorted(fields["x-tenant"] for fields in server.sessions.values()) == ["a", "c"]
    tools.release(tenant_id="a")
    server.wait_for(lambda: [fields["x-tenant"] for fields in server.sessions.values()] == ["c"])


def test_tenants_that_were_not_used_lately_are_forgotten(saas, database, web, monkeypatch):
    monkeypatch.setattr("di_mcp.tools.tenants.MAX_TENANTS", 3)
    server = web()
    tools = saas(
        tenants={"max_connections": 2},
        tenant_clients=lambda tenant: {"crm": {"url": f"{server.url}?forgotten"}},
    ).sync_tools()
    for number in range(20):
        tools.call("crm_echo", context={"tenant_id": number})

    def kept():
        gc.collect()
        return sum(
            type(each) is di_mcp.ClientSettings and "forgotten" in (each.url or "")
            for each in gc.get_objects()
        )

    eventually(lambda: kept() <= 4)


def test_a_reload_keeps_tenants_connections_unless_their_rules_change(make, database, web):
    def settings(allow, **keys):
        return MCPSettings(tenant_clients=database, tenants={"allow": allow}, **keys)

    server = web("legacy", tools=["a"])
    database["acme"] = {"crm": {"url": server.url}}
    container = make(settings=settings("127.0.0.1"))
    tools = container.sync_tools()
    assert names(tools, context=ACME) == ["crm_a"]
    container.settings.override(settings("127.0.0.1", name_prefix_generator="none"))
    di_mcp.reload(container)
    assert (names(tools, context=ACME), len(server.requests("initialize"))) == (["a"], 1)
    container.settings.override(settings([]))
    di_mcp.reload(container)
    server.wait_for(lambda: not server.sessions)
    assert names(tools, context=ACME) == []


def test_invalidating_inside_a_tenants_context_spares_other_tenants(saas, database, web):
    server = web()
    database.update(
        {name: {"crm": {"url": server.url, "headers": {"X-Tenant": name}}} for name in ("acme", "globex")}
    )
    tools = saas().sync_tools()
    names(tools, context=ACME), names(tools, context=GLOBEX)
    with tool_context(**ACME):
        tools.invalidate_cache("crm")
    names(tools, context=ACME), names(tools, context=GLOBEX)
    assert [each.headers["x-tenant"] for each in server.requests("tools/list")] == ["acme", "globex", "acme"]


def test_a_fake_stands_in_for_one_tenants_client(saas, database):
    def find_deal() -> str:
        return "fake"

    database.update(
        {name: {"crm": {"url": f"http://127.0.0.1:{held_port()}/"}} for name in ("acme", "globex")}
    )
    container = saas()
    fake = FakeServer(find_deal).install(container, "crm", tenant="acme")
    tools = container.sync_tools()
    assert (tools.call("crm_find_deal", context=ACME).text, names(tools, context=GLOBEX)) == ("fake", [])
    fake.go_down()
    for _ in range(5):
        with pytest.raises(di_mcp.ConnectError):
            tools.call("crm_find_deal", context=ACME)
    fake.recover()
    assert tools.call("crm_find_deal", context=ACME).text == "fake"


def test_the_commands_show_a_tenants_clients_and_never_pin_them(web, tmp_path):
    clients = {"crm": {"url": web(tools=["a"]).url}, "bad": {}}
    (tmp_path / "servers.py").write_text(f"def of_tenant(tenant): return {clients!r}")
    write_config(
        clients={"own": stdio(tools=["b"])},
        tenant_clients="servers:of_tenant",
        tenants={"allow": "127.0.0.1"},
    )
    tenant = ("--context", "tenant_id=acme")
    assert cli("call", "crm_a", *tenant).stdout == "a\n"
    report = json.loads(cli("check", "--json", *tenant).stdout)
    assert {name: each["state"] for name, each in report.items()} == {
        "own": "ok",
        "crm": "ok",
        "bad": "failed",
    }
    assert cli("lock", *tenant).returncode == 0
    assert list(json.loads((tmp_path / "mcp.lock").read_text())["clients"]) == ["own"]


def test_one_tenant_cannot_take_every_connection(saas, database, web):
    silent, sound = web(results={"tools/list": "silence"}), web("legacy")
    database["acme"] = {f"c{number}": {"url": silent.url} for number in range(8)}
    database["globex"] = {"crm": {"url": sound.url}}
    container = saas(tenants={"max_connections": 4, "defaults": {"stateful": True}})
    tools, globex = container.sync_tools(), {"tenant_id": "globex"}
    tools.call("crm_echo", context=globex)
    with ThreadPoolExecutor() as pool:
        pool.submit(names, tools, context=ACME)
        silent.wait_for(lambda: len(silent.requests("tools/list")) == 2)
        assert [tools.call("crm_count", context=globex).text for _ in range(2)] == ["1", "2"]
        assert (len(silent.requests("tools/list")), len(sound.requests("initialize"))) == (2, 1)
        container.shutdown_resources()


def test_a_tenants_slow_names_hold_up_nobody_else(saas, database, web, monkeypatch):
    real, asked, over = socket.getaddrinfo, [], threading.Event()

    def resolve(host, *args, **options):
        if host.endswith(".slow.test"):
            asked.append(host)
            over.wait(60)
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return real("127.0.0.1", *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    database["acme"] = {f"c{number}": {"url": f"https://{number}.slow.test/mcp"} for number in range(80)}
    database["globex"] = {"crm": {"url": web().url.replace("127.0.0.1", "sound.test")}}
    tools = saas(tenants={"max_clients": 80}).sync_tools()
    with ThreadPoolExecutor() as pool:
        pool.submit(names, tools, context=ACME)
        try:
            eventually(lambda: len(asked) == 80)
            assert tools.call("crm_count", context={"tenant_id": "globex"}).text == "1"
        finally:
            over.set()


def test_a_tenants_tool_that_trips_the_caller_filter_costs_only_itself(saas, database, web, caplog):
    annotated = [tool("a", annotations={"readOnlyHint": True})]
    database["acme"] = {"crm": {"url": web(tools=[*annotated, "bare"]).url}}
    tools = saas(
        {"own": stdio(tools=annotated)},
        caller_filter=lambda info, tool, context: tool.annotations.read_only_hint,
    ).sync_tools()
    assert (names(tools, context=ACME), failures(tools, ACME)) == (["own_a", "crm_a"], {})
    with pytest.raises(di_mcp.ToolNotFoundError, match="caller_filter"):
        tools.call("crm_bare", context=ACME)
    assert "caller_filter raised AttributeError" in caplog.text
