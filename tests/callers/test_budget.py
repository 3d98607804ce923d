"""What one tenant's servers can make us keep, open and compute. The times are in the benchmark."""

import asyncio
import gzip
import itertools
import json
import logging
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import mcp
import psutil
import pytest

import di_mcp
from di_mcp.integrations.model_apis import ModelTools
from di_mcp.integrations.server import as_server
from tests.support import greedy
from tests.support.helpers import Heard, eventually, names
from tests.support.server import text, tool

ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}
WORDY = [tool(f"t{n}", description="word " * 2000) for n in range(20)]  # They weigh about 0.7 MB.


@pytest.fixture(scope="module")
def origin():
    with greedy.running() as address:
        yield address


def sockets_to(origin):
    port = int(origin.rpartition(":")[2])
    return sum(each.raddr[1:] == (port,) for each in psutil.Process().net_connections())


def test_past_the_budget_only_the_offending_client_fails_and_its_owner_is_told(saas, database, web):
    small, large = web(tools=["a"]), web(tools=WORDY)
    database["acme"] = database["globex"] = {"small": {"url": small.url}, "first": {"url": large.url}}
    container = saas(tenants={"max_memory": "1MiB"})
    status = container.sync_connections().status
    assert {each.state for tenant in (ACME, GLOBEX) for each in status(context=tenant).values()} == {"ready"}

    def change(**clients):
        database["acme"] = {name: {"url": server.url} for name, server in clients.items()}
        container.events().tenant_changed.send("acme")
        return status(context=ACME)

    found = change(small=small, first=large, second=large)
    assert [each.state for each in found.values()] == ["ready", "ready", "failed"]
    assert "past the 1 MiB" in found["second"].reason
    assert "tenants.max_memory" in found["second"].fix
    assert container.sync_tools().call("first_t0", context=ACME).text == "t0"
    closed = Heard(container.events().disconnected)
    change(small=small)
    closed.next()
    assert change(small=small, third=large)["third"].state == "ready"


def test_a_list_that_all_users_get_counts_once_also_when_it_is_fetched_again(saas, database, web):
    database["acme"] = {"crm": {"url": web(tools=WORDY).url}}
    tools = saas(tenants={"max_memory": "1MiB", "defaults": {"per": "user_id"}}).sync_tools()
    for user in [*range(10), 0]:
        with di_mcp.tool_context(**ACME, user_id=user):
            tools.invalidate_cache()
            assert (len(names(tools)), tools.failures) == (20, {})


def test_fifty_large_ordinary_servers_fit(saas, database, web):
    argument = {"type": "string", "description": "What this argument means, in a sentence or two. " * 2}
    schema = {"type": "object", "properties": {f"argument{n}": argument for n in range(6)}}
    server = web(
        tools=[tool(f"t{n}", description="Does a job. " * 25, inputSchema=schema) for n in range(100)]
    )
    assert len(json.dumps(server.tools)) > 115_000
    database["acme"] = {f"c{n}": {"url": server.url} for n in range(50)}
    assert len(names(saas().sync_tools(), context=ACME)) == 5000


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("huge", "a message from the server has more than 200000 values"),
        ("too-many-blocks", "more than 10000 blocks"),
        ("long-numbers", "a number of more than 400 digits"),
        ("instructions", "its description would take"),
        ("interim", "bytes of headers"),
        ("header", "bytes of headers"),
        ("trailer", "bytes of headers"),
        ("junk", "compressed reply is damaged"),
    ],
)
def test_an_abuse_is_refused_by_name(saas, database, origin, kind, words):
    database["acme"] = {"crm": {"url": f"{origin}/{kind}/1"}}
    with pytest.raises(di_mcp.TransportError, match=words):
        saas(tenants={"max_memory": "16MiB"}).sync_tools().call("crm_t0", context=ACME)


def test_one_tool_or_block_has_a_bound_of_its_own(saas, database, web):
    link = {"type": "resource_link", "uri": "a://b", "name": "b", "icons": [{}] * 10_001}
    database["acme"] = {
        "crm": {"url": web().url},
        "odd": {"url": web(tools=[tool("a", icons=link["icons"])]).url},
    }
    tools = saas().sync_tools()
    for name, arguments in (("odd_a", {}), ("crm_raw", {"result": {"content": [link]}})):
        with pytest.raises(di_mcp.LimitError, match="more than 10000 values"):
            tools.call(name, arguments, context=ACME)


def test_commas_and_digits_in_text_are_no_values(saas, database, web):
    table = '1,"a \\ b",{[\n' * 100_000 + "7" * 1000
    database["acme"] = {"crm": {"url": web(results={"tools/call": text(table)}).url}}
    assert saas().sync_tools().call("crm_echo", context=ACME).text == table


def test_half_sent_messages_count_too(saas, database, origin, caplog):
    caplog.set_level(logging.DEBUG, "di_mcp.client")
    database["acme"] = {f"c{n}": {"url": f"{origin}/half/{n}"} for n in range(3)}
    names(saas(tenants={"max_memory": "10MiB"}).sync_tools(), context=ACME)
    eventually(lambda: "its replies would take the tenant's clients past" in caplog.text)


@pytest.mark.parametrize("kind", ["pings", "many"])
def test_a_tenant_with_no_call_under_way_holds_few_sockets(saas, database, origin, kind):
    database["acme"] = {
        f"c{n}": {"url": f"{origin}/{kind}/{n}", "tools": {"include": ["t0"]}} for n in range(50)
    }
    tools = saas(tenants={"max_memory": "1MiB" if kind == "many" else "64MiB"}).sync_tools()
    names(tools, context=ACME)
    eventually(lambda: sockets_to(origin) < 50)
    assert 20 <= max(sockets_to(origin) for _ in range(20)) < 50


def test_servers_on_the_old_transport_share_the_tenants_streams(saas, database, web):
    server = web("legacy")
    database["acme"] = {f"c{n}": {"url": f"{server.origin}/sse", "transport": "sse"} for n in range(25)}
    tools = saas().sync_tools()
    names(tools, context=ACME)
    eventually(lambda: len(server.sessions) == 20)
    assert [tools.call(f"c{n}_echo", {"text": "on"}, context=ACME).text for n in range(25)] == ["on"] * 25


def test_only_the_newest_cookies_are_kept(connect, web):
    server, numbers = web(), itertools.count()
    server.intercept = lambda x: (
        x.method == "tools/call"
        and x.respond(
            200, x.result(text(x.fields.get("cookie"))), set_cookie=f"c{next(numbers)}={'v' * 3000}"
        )
    )
    client = connect({"url": server.url})
    *_, sent = (client.call_tool("any").text for _ in range(40))
    assert ("c38=" in sent, len(sent) < 65_536) == (True, True)


def test_a_gzip_member_may_end_in_a_later_packet(connect, web):
    server = web()
    client = connect({"url": server.url})
    heard = Heard(client.events.log)

    def answer(exchange):
        first = gzip.compress(greedy.event(greedy.NOTICE))
        exchange.start_stream(content_encoding="gzip")
        exchange.write(first[:-8])
        heard.next()
        exchange.write(first[-8:])
        return exchange.write(gzip.compress(greedy.event(exchange.result(text("whole")))))

    server.intercept = lambda exchange: exchange.method == "tools/call" and answer(exchange)
    assert client.call_tool("any").text == "whole"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("work", "kind"), [("search", "wordy"), ("definitions", "nested"), ("serving", "nested")]
)
async def test_the_applications_loop_goes_on_during_work_on_a_tenants_tools(
    saas, database, origin, work, kind
):
    async def serve():
        async with mcp.Client(as_server(tools, context=lambda request: ACME)) as host:
            await host.list_tools()

    database["acme"] = {"crm": {"url": f"{origin}/{kind}/1"}}
    tools = saas().tools()
    await tools.get_tool_callbacks(context=ACME)
    doing = {
        "search": lambda: tools.search("find", context=ACME),
        "definitions": lambda: ModelTools(tools, "openai").definitions(context=ACME),
        "serving": serve,
    }[work]()
    task, rounds = asyncio.ensure_future(doing), 0
    while not task.done():
        rounds += 1
        await asyncio.sleep(0)
    await task
    assert rounds > (100 if work == "serving" else 15)


@pytest.mark.anyio
async def test_a_short_search_does_not_wait_for_the_end_of_anothers_long_one(saas, database, web):
    for tenant, count in (("acme", 400), ("globex", 20)):
        listed = [tool(f"t{n}", description="word " * 400) for n in range(count)]
        database[tenant] = {"crm": {"url": web(tools=listed).url}}
    tools = saas().tools()
    await asyncio.gather(*(tools.get_tool_callbacks(context=each) for each in (ACME, GLOBEX)))
    short, long = (asyncio.ensure_future(tools.search("word", context=each)) for each in (GLOBEX, ACME))
    await short
    assert not long.done()
    await long


def test_a_neighbour_is_answered_while_many_blocks_are_read(make, web):
    server = web(results={"tools/call": {"content": [{}] * 200_000}})
    clients = make({"large": {"url": server.url}, "small": {"url": web().url}}).sync_clients()
    clients["small"].start()
    with ThreadPoolExecutor() as pool:
        reading, answers = pool.submit(clients["large"].call_tool, "any"), 0
        server.wait_for(lambda: server.requests("tools/call"))
        while not reading.done():
            answers = int(clients["small"].call_tool("count").text)
    assert (len(reading.result().unknown_content), answers > 30) == (200_000, True)


def doubling(depth):
    """A small schema with 2**depth ways through it."""
    parts = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": parts | {f"d{depth}": {}}, "$ref": "#/$defs/d0"}


@pytest.mark.anyio
@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a|aa)+$"}}},
        {"patternProperties": {"^(a|aa)+$": {}}, "additionalProperties": False},
        doubling(40),
    ],
    ids=["pattern", "patternProperties", "references"],
)
async def test_a_schema_that_takes_for_ever_is_refused_off_the_loop(saas, database, web, schema):
    server, stubborn = web(tools=[tool("a", inputSchema={"type": "object", **schema})]), "a" * 80 + "!"
    database["acme"] = {"crm": {"url": server.url}}
    tools = saas(tenants={"defaults": {"tools": {"validate": True}}}).tools()
    await tools.get_tool_callbacks(context=ACME)
    task = asyncio.ensure_future(tools.call("crm_a", {"a": stubborn, stubborn: 1}, context=ACME))
    await asyncio.sleep(0.01)
    assert not task.done()
    with pytest.raises(di_mcp.ProtocolError, match="takes too long"):
        await task
    assert server.requests("tools/call") == []


@pytest.mark.anyio
async def test_a_tenants_checks_make_way_when_it_has_several(saas, database, web, monkeypatch):
    server, pauses, sleep = web(tools=[tool("a", inputSchema=doubling(9))]), [], time.sleep
    database["acme"] = database["globex"] = {"crm": {"url": server.url}}
    tools = saas(tenants={"defaults": {"tools": {"validate": True}}}).tools()
    clock = SimpleNamespace(
        thread_time=time.thread_time, sleep=lambda each: (pauses.append(each), sleep(0.001))
    )
    monkeypatch.setattr("di_mcp.tools.validation.time", clock)
    for contexts, makes_way in (((ACME, GLOBEX), False), ((ACME, ACME), True)):
        await asyncio.gather(*(tools.call("crm_a", context=each) for each in contexts))
        assert (max(pauses) > 0) == makes_way


def test_patterns_are_still_checked(make, web):
    schema = {"properties": {"a": {"pattern": "^(?!no)"}}, "patternProperties": {"^n_": {"type": "integer"}}}
    server = web(tools=[tool("a", inputSchema=schema | {"additionalProperties": False})])
    tools = make({"srv": {"url": server.url, "tools": {"validate": True}}}).sync_tools()
    assert tools.call("srv_a", {"a": "yes", "n_1": 1}).text == "a"
    for arguments, words in (({"a": "no"}, "does not match"), ({"n_1": "x"}, "integer"), ({"b": 1}, "'b'")):
        with pytest.raises(di_mcp.ToolArgumentsError, match=words):
            tools.call("srv_a", arguments)


def test_a_server_that_hangs_for_one_caller_does_not_hold_up_the_next(make, web):
    server = web(results={"tools/list": "silence"})
    tools = make({"srv": {"url": server.url, "per": "user_id", "timeout": 1.5}}).sync_tools()

    def failure(user):
        with di_mcp.tool_context(user_id=user):
            names(tools)
            return str(tools.failures.get("srv"))

    assert "timed out after 1.5 s" in failure("first")
    assert "in the background" in failure("second")
    del server.results["tools/list"]
    assert failure("third") == "None"


def test_one_tenants_timeout_does_not_shorten_anothers_wait(make, web):
    server = web(results={"tools/list": "silence"})
    tools = make({"srv": {"url": server.url, "per": "user_id", "timeout": 1.5}}).sync_tools()

    def failure(tenant):
        with di_mcp.tool_context(tenant_id=tenant, user_id="ann"):
            names(tools)
            return str(tools.failures["srv"])

    assert all("timed out after 1.5 s" in failure(tenant) for tenant in ("acme", "globex"))
    assert "in the background" in failure("initech")


def test_a_text_that_the_embedder_refuses_costs_only_its_tenant(saas, database, web):
    def embed(texts):
        if any("refused" in each for each in texts):
            raise ValueError("too long")
        return [[1.0, float("shower" in each or "rain" in each)] for each in texts]

    database["acme"] = {"crm": {"url": web(tools=[tool("a", description="refused")]).url}}
    database["globex"] = {"crm": {"url": web(tools=["other", tool("sky", description="A shower")]).url}}
    tools = saas(embedder=embed).sync_tools()
    assert [list(tools.search("rain", context=ACME)) for _ in range(5)] == [[]] * 5
    assert tools.search("rain", context=GLOBEX)[0].name == "crm_sky"


def test_a_tenant_keeps_a_bounded_part_of_the_vectors(saas, database, web, monkeypatch, caplog):
    def embed(texts):
        embedded.extend(texts)
        return [[1.0, len(each)] for each in texts]

    monkeypatch.setattr("di_mcp.tools.search.meaning._MAX_VECTORS", 2500)
    servers = [{"url": web(tools=[f"t{k}x{n}" for n in range(900)]).url} for k in range(3)]
    database["globex"] = {"crm": {"url": web(tools=["own"]).url}}
    container, embedded = saas(embedder=embed), []
    tools = container.sync_tools()
    tools.search("mine", context=GLOBEX)
    for chosen in (*([each] for each in servers), servers):
        database["acme"] = {f"c{n}": each for n, each in enumerate(chosen)}
        container.events().tenant_changed.send("acme")
        tools.search("any", context=ACME)
    assert "the tenant has over 2000 tools" in caplog.text
    tools.search("mine", context=GLOBEX)
    assert len(embedded) > 2700
    assert embedded.count("mine") == 1


def test_lookups_do_not_keep_an_idle_server_open(make, web):
    container = make({"srv": {"url": web("legacy").url, "idle_timeout": 0.3, "tools": {"cache_ttl": 0.05}}})
    closed, tools = Heard(container.events().disconnected), container.sync_tools()
    tools.call("srv_count")
    eventually(lambda: names(tools) and closed.all)


def test_each_tenants_search_ranks_by_its_own_tools(saas, database, web):
    ours = web(tools=[tool("a", description="apple"), tool("b", description="pear")])
    for tenant, word in (("acme", "apple"), ("globex", "pear")):
        database[tenant] = {
            "own": {"url": web(tools=[tool(f"t{n}", description=word) for n in range(9)]).url}
        }
    search = saas({"ours": {"url": ours.url}}).sync_tools().search
    assert [search("apple pear", context=each)[0].name for each in (ACME, GLOBEX)] == ["ours_b", "ours_a"]


def chatty(web):
    """A server that sends many notifications before each reply."""
    server = web()

    def answer(exchange):
        exchange.start_stream()
        return exchange.write(greedy.event(greedy.NOTICE) * 2000 + greedy.event(exchange.result(text("end"))))

    server.intercept = lambda exchange: exchange.method == "tools/call" and answer(exchange)
    return server


def test_a_tenant_does_not_wait_out_the_pauses_of_anothers_flood(saas, database, origin, web):
    database["acme"] = {f"c{n}": {"url": f"{origin}/notices/{n}"} for n in range(20)}
    database["globex"] = {"c0": {"url": chatty(web).url}}
    tools = saas().sync_tools()
    assert len(names(tools, context=ACME)) == 20
    assert tools.call("c0_echo", context=GLOBEX).text == "end"


def test_an_endless_stream_leaves_turns_for_its_tenants_other_work(saas, database, origin):
    database["acme"] = {f"c{n}": {"url": f"{origin}/bombs/{n}"} for n in range(50)}
    assert len(names(saas().sync_tools(), context=ACME)) == 50


def test_a_tenants_own_chatty_calls_do_not_multiply_each_others_pauses(saas, database, web):
    database["acme"] = {"crm": {"url": chatty(web).url}}
    tools = saas().sync_tools()
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: tools.call("crm_echo", context=ACME).text, range(8))) == {"end"}


def test_a_call_gets_its_answer_out_while_another_server_takes_none(saas, database, origin, web):
    database["acme"] = {"odd": {"url": f"{origin}/pings/1"}, "crm": {"url": web("legacy").url}}
    tools = saas().sync_tools()
    names(tools, context=ACME)
    eventually(lambda: sockets_to(origin) > 8)
    assert tools.call("crm_ask", {"method": "ping"}, context=ACME, timeout=5).data == {}


def test_answers_that_a_server_does_not_take_end_with_its_calls(saas, database, origin, monkeypatch):
    monkeypatch.setattr("di_mcp.client.protocol.session._BACKGROUND_TIMEOUT", 600)
    monkeypatch.setattr("di_mcp.transports.http.pooled._KEEP_ALIVE", 0.1)
    database["acme"] = {"odd": {"url": f"{origin}/questions/1"}}
    tools = saas().sync_tools()
    assert tools.call("odd_t0", context=ACME).text == "ok"
    eventually(lambda: sockets_to(origin) == 1)


def test_a_quiet_stream_does_not_keep_its_last_event(saas, database, origin):
    database["acme"] = {"crm": {"url": f"{origin}/once/1"}}
    container, sizes = saas(), []
    tools = container.sync_tools()
    container.events().log.connect(lambda client, data, **_: sizes.append(len(data)), weak=False)
    tracemalloc.start()
    try:
        names(tools, context=ACME)
        eventually(lambda: sizes)
        eventually(lambda: max(each.size for each in tracemalloc.take_snapshot().traces) < sizes[0])
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("first", ["task", "input_required"])
def test_what_an_unfinished_call_keeps_counts(saas, database, web, first):
    waiting = {"resultType": first, "taskId": "a", "status": "working", "requestState": "x" * 2**19}
    server = web(results={"tools/call": waiting, "tasks/get": waiting, "tasks/cancel": {}})
    database["acme"] = {"crm": {"url": server.url}}
    with pytest.raises(di_mcp.LimitError, match="past the 2 MiB"):
        saas(tenants={"max_memory": "2MiB"}).sync_tools().call("crm_echo", context=ACME, timeout=5)


def test_a_resource_has_a_bound_on_its_parts(saas, database, web):
    database["acme"] = {"crm": {"url": web(results={"resources/read": {"contents": [{}] * 10_001}}).url}}
    tools = saas(tenants={"defaults": {"tools": {"resources": True}}}).sync_tools()
    with pytest.raises(di_mcp.LimitError, match="more than 10000 values"):
        tools.call("crm_read_resource", {"uri": "a://b"}, context=ACME)


@pytest.mark.parametrize(("length", "words"), [(9000, "over 8192 characters"), (60_000, "is too long")])
def test_a_very_long_redirect_is_not_followed(connect, web, length, words):
    server = web()
    server.intercept = lambda exchange: exchange.respond(307, location="/mcp?" + "x" * length)
    with pytest.raises(di_mcp.TransportError, match=words):
        connect({"url": server.url}).ping()


def test_a_cookie_of_very_many_parts_is_not_parsed(connect, web):
    server, given = web(), iter(["plain=1", "odd=1" + ";x" * 1000, "last=1"])
    server.intercept = lambda x: (
        x.method == "tools/call"
        and x.respond(200, x.result(text(x.fields.get("cookie"))), set_cookie=next(given))
    )
    client = connect({"url": server.url})
    assert [client.call_tool("any").text for _ in range(3)] == ["None", "plain=1", "plain=1"]


@pytest.mark.parametrize(
    ("pattern", "is_checked"),
    [
        ("(a{0000000000300}){0000000000300}", False),
        ("(?x)(a{ 300}){ 300}", False),
        ("(" * 16 + "a" + ")+" * 16, False),
        ("(a(?R)?)", False),
        ("(?i)^(?:a{8}-a{4}-a{4}-a{4}-a{12}|a{32}|a{40})$", True),
    ],
)
def test_only_a_pattern_that_is_costly_to_compile_is_left_to_the_server(make, web, pattern, is_checked):
    server = web(tools=[tool("a", inputSchema={"properties": {"a": {"pattern": pattern}}})])
    tools = make({"srv": {"url": server.url, "tools": {"validate": True}}}).sync_tools()
    with suppress(di_mcp.ToolArgumentsError):
        tools.call("srv_a", {"a": "b"})
    assert len(server.requests("tools/call")) == (not is_checked)
