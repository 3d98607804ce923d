"""Starting, closing, and whose task or loop does it."""

import asyncio
import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import di_mcp
from di_mcp import MCPClient, SyncMCPClient
from tests.support.helpers import Heard, eventually, is_running, journal, stdio

pytestmark = pytest.mark.anyio


def test_created_started_closed_and_started_again(connect, way):
    client = connect(way)
    connected, disconnected = Heard(client.events.connected), Heard(client.events.disconnected)
    assert (client.state, client.is_alive) == ("created", False)
    client.start()
    client.start()
    assert (client.state, client.is_alive, len(connected.all)) == ("started", True, 1)
    client.close()
    client.close()
    assert (client.state, client.is_alive, client.info) == ("closed", False, None)
    assert disconnected.all == [("srv", {"tenant": None, "error": None})]
    with pytest.raises(di_mcp.ClientClosedError, match=r"'srv'.*closed.*\n.*start\(\)"):
        client.call_tool("echo")
    client.start()
    assert client.call_tool("echo", {"text": "back"}).text == "back"


def test_building_and_closing_start_nothing(tmp_path):
    threads = threading.active_count()
    client = SyncMCPClient(name="idle", **stdio(journal=tmp_path / "log"))
    assert threading.active_count() <= threads
    client.close()
    assert (client.state, journal(tmp_path / "log")) == ("closed", [])


def test_a_hand_built_client_ends_its_process_and_its_thread():
    before = set(threading.enumerate())
    with SyncMCPClient(name="own", **stdio()) as client:
        pid = client.call_tool("process").data["pid"]
        assert is_running(pid)
    assert not is_running(pid)
    assert set(threading.enumerate()) <= before


async def test_clients_close_in_any_order_and_from_any_task():
    first, second = MCPClient("a", **stdio()), MCPClient("b", **stdio())
    await first.start()
    await second.start()
    await asyncio.create_task(first.close())
    assert (await second.call_tool("count")).text == "1"
    await asyncio.gather(second.close(), second.close())
    assert not second.is_alive


async def test_the_first_to_enter_may_leave_first():
    client = MCPClient("a", **stdio())
    await client.__aenter__()

    async with client:
        await asyncio.create_task(client.__aexit__())
        assert (await client.call_tool("count")).text == "1"
    assert client.state == "closed"


def test_one_connection_serves_loops_that_come_and_go(make, way):
    client = make({"srv": way}).clients()["srv"]
    connected = Heard(client.events.connected)
    asyncio.run(client.list_tools())
    assert [asyncio.run(client.call_tool("count")).text for _ in range(2)] == ["1", "2"]
    assert len(connected.all) == 1


async def test_a_sync_call_works_inside_a_running_loop(connect):
    assert connect(stdio()).call_tool("echo", {"text": "notebook"}).text == "notebook"


async def test_closing_fails_the_calls_under_way(make, way):
    client = make({"srv": way}).clients()["srv"]
    begun = asyncio.Event()
    call = asyncio.create_task(client.call_tool("hang", on_progress=lambda *_: begun.set()))
    await begun.wait()
    await client.close()
    with pytest.raises(di_mcp.ClientClosedError, match="may have run"):
        await call


async def test_closing_during_a_start_ends_the_process(make, tmp_path):
    settings = stdio(results={"server/discover": "silence"}, journal=tmp_path / "log")
    client = make({"srv": settings}).clients()["srv"]
    starting = asyncio.create_task(client.start())
    pid = (await asyncio.to_thread(eventually, lambda: journal(tmp_path / "log")))[0]["pid"]
    await client.close()
    with pytest.raises(di_mcp.ClientClosedError):
        await starting
    assert not is_running(pid)


async def test_one_waiter_giving_up_does_not_end_the_start_for_others(make, tmp_path):
    client = make({"srv": stdio(wait_for_file=tmp_path / "go")}).clients()["srv"]
    patient = asyncio.create_task(client.call_tool("count"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.call_tool("count"), 0.05)
    (tmp_path / "go").touch()
    assert (await patient).text == "1"


def test_a_blocking_call_from_a_receiver_raises_instead_of_deadlocking(connect):
    client, errors = connect(stdio()), []

    def receiver(name, **_):
        try:
            client.ping()
        except di_mcp.UsageError as error:
            errors.append(error)

    with client.events.connected.connected_to(receiver):
        client.start()
    assert "deadlock" in str(errors[0])


def test_a_receiver_that_raises_stops_no_other(connect, caplog):
    client = connect(stdio())
    for _ in range(5):
        client.events.connected.connect(lambda name, **_: 1 / 0, weak=False)
    heard = Heard(client.events.connected)
    client.start()
    assert len(heard.all) == 1
    assert caplog.text.count("ZeroDivisionError") == 5


def test_an_async_receiver_is_refused():
    async def receiver(name):
        raise AssertionError

    with pytest.raises(di_mcp.UsageError, match="async"):
        di_mcp.MCPEvents().tools_changed.connect(receiver)


def test_errors_survive_pickling(make):
    tools = make({"srv": stdio()}).sync_tools()
    with pytest.raises(di_mcp.ToolError) as caught:
        tools.call("srv_fail")
    twin = pickle.loads(pickle.dumps(caught.value))
    assert (type(twin), str(twin), twin.result.text) == (
        di_mcp.ToolError,
        str(caught.value),
        "It went wrong.",
    )


@pytest.mark.parametrize("url", ["", "  ", "/mcp", "example.com/mcp", "ftp://example.com"])
def test_a_bad_endpoint_is_refused_at_construction(url):
    with pytest.raises(di_mcp.ConfigError, match=r"'remote'.*url"):
        MCPClient("remote", url=url)


@pytest.mark.parametrize("in_container", [False, True])
async def test_a_cancelled_close_still_closes_and_the_next_start_waits_for_it(make, in_container):
    client = make({"srv": stdio()}).clients()["srv"] if in_container else MCPClient("srv", **stdio())
    pids = (await client.call_tool("spawn")).data.values()
    closing = asyncio.create_task(client.close())
    await asyncio.sleep(0)
    closing.cancel()
    async with client:
        assert not any(map(is_running, pids))
        assert (await client.call_tool("count")).text == "1"


async def test_a_second_close_returns_only_when_the_process_is_gone():
    client = MCPClient("srv", **stdio())
    pids = (await client.call_tool("spawn")).data.values()
    first = asyncio.create_task(client.close())
    await asyncio.sleep(0)
    await client.close()
    assert not any(map(is_running, pids))
    await first


def test_clients_providers_and_callbacks_are_their_own_deep_copies(make):
    container = make({"srv": stdio()})
    originals = [
        container.clients()["srv"],
        container.tools(),
        container.sync_tools().get_tool_callbacks()[0],
    ]
    assert copy.deepcopy(originals) == originals


@pytest.mark.parametrize("timeout", ["30s", -1, float("nan")])
def test_a_timeout_must_be_seconds(connect, timeout):
    with pytest.raises(di_mcp.UsageError, match="no number of seconds"):
        connect(stdio()).ping(timeout=timeout)


def test_a_password_that_is_a_word_is_masked_in_quotations_and_not_in_our_sentences(connect):
    client = connect(stdio(), env={"PASSWORD": "server"})
    with pytest.raises(di_mcp.ServerError, match=r"the server answered .*: Unknown tool \*\*\*$"):
        client.call_tool("server")


@pytest.mark.parametrize("in_container", [False, True])
def test_starts_closes_and_calls_may_race(make, tmp_path, in_container):
    threads, settings = set(threading.enumerate()), stdio(journal=tmp_path / "log")
    container = make({"srv": settings})
    client = container.sync_clients()["srv"] if in_container else SyncMCPClient("srv", **settings)

    def work(seed):
        choose = random.Random(seed).choice
        for _ in range(60):
            with suppress(di_mcp.ClientClosedError):
                choose([client.start, client.start, client.close, client.ping])()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    with client:
        assert client.call_tool("count").text == "1"
    assert not any(is_running(entry["pid"]) for entry in journal(tmp_path / "log"))
    container.shutdown_resources()
    assert set(threading.enumerate()) <= threads
