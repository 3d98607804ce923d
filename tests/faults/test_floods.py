"""A server that says too much. How little its neighbours notice is measured in the benchmark."""

import asyncio
import itertools
import logging
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import di_mcp
from tests.support.helpers import PATIENCE, Heard, eventually, stdio

LINES = 20_000
LOG = '{"jsonrpc": "2.0", "method": "notifications/message"}'
MESSAGES = ["noise", "ping", "notifications/message", "notifications/tools/list_changed"]


def dropped(caplog):
    said = (each.getMessage() for each in caplog.records if "dropped" in each.msg)
    return [int(found[1]) for each in said if (found := re.search(r"'srv': dropped (\d+) ", each))]


@pytest.mark.parametrize("stream", ["stderr", "stdout"])
def test_lines_past_the_allowance_are_counted_and_reported_once(connect, caplog, stream):
    caplog.set_level(logging.INFO)
    client = connect(stdio())
    assert client.call_tool("write", {stream: "the database is away\n", "times": LINES}).text == "written"
    (count,) = eventually(lambda: dropped(caplog))
    client.close()
    logged = sum("the database is away" in each for each in caplog.messages)
    assert (dropped(caplog), logged + count) == ([count], LINES)
    assert 1000 <= logged < LINES / 2


def test_what_was_dropped_just_before_a_close_is_reported_too(connect, caplog):
    client = connect(stdio())
    client.call_tool("write", {"stdout": "noise\n", "times": LINES})
    client.close()
    assert len(dropped(caplog)) == 1


def test_notifications_are_slowed_down_but_none_is_lost(connect, way):
    client = connect(way)
    client.start()
    heard = Heard(client.events.prompts_changed)
    assert client.call_tool("announce", {"what": "prompts/list_changed", "times": 5000}).text == "announced"
    for _ in range(5000):
        heard.next()


def test_a_reply_behind_a_flood_counts_though_the_server_then_exits(connect):
    notification = '{"jsonrpc": "2.0", "method": "notifications/message"}\n'
    script = f"""
import json, os, sys
for line in sys.stdin:
    asked = json.loads(line)
    if "id" in asked:
        is_call = asked["method"] == "tools/call"
        reply = json.dumps({{"jsonrpc": "2.0", "id": asked["id"], "result": {{"content": "the end"}}}})
        print({notification!r} * 5000 * is_call + reply, flush=True)
        if is_call:
            os._exit(0)
"""
    assert connect(stdio(), args=["-c", script], protocol="2025-11-25").call_tool("any").text == "the end"


@pytest.mark.parametrize(
    ("transport", "kind"), [("stdio", "stderr"), *itertools.product(["stdio", "http"], MESSAGES)]
)
def test_a_flooding_server_and_its_neighbour_both_keep_answering(make, web, transport, kind):
    noisy = stdio("legacy") if transport == "stdio" else {"url": web("legacy").url}
    container = make({"noisy": noisy, "quiet": stdio()})
    tools = container.sync_tools()
    try:
        tools.call("noisy_flood", {"kind": kind, "until": str(Path("enough").absolute())})
        assert [tools.call("quiet_count").text for _ in range(200)] == [str(n + 1) for n in range(200)]
        assert tools.call("noisy_echo", {"text": "still here"}).text == "still here"
    finally:
        Path("enough").touch()


def test_requests_past_the_bound_are_counted_and_reported_once(make, caplog):
    async def never(info):
        await asyncio.Event().wait()

    container = make({"srv": stdio("legacy")})
    container.handlers.override(di_mcp.Handlers(roots=never))
    requests = "".join(f'{{"jsonrpc": "2.0", "id": {n}, "method": "roots/list"}}\n' for n in range(1500))
    container.sync_clients()["srv"].call_tool("write", {"stdout": requests})
    assert eventually(lambda: dropped(caplog)) == [500]


def slow_listener(client, heard):
    """Each log message takes the loop a few milliseconds."""
    client.events.log.connect(lambda *_, **__: heard.put(threading.Event().wait(0.003)), weak=False)


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_neighbour_is_answered_in_the_middle_of_one_burst(make, web, transport):
    server, heard = web("legacy"), queue.SimpleQueue()
    clients = make(
        {"noisy": stdio() if transport == "stdio" else {"url": server.url}, "quiet": stdio()}
    ).sync_clients()
    for client in clients.values():
        client.start()
    slow_listener(clients["noisy"], heard)
    with ThreadPoolExecutor() as pool:
        if transport == "stdio":
            pool.submit(clients["noisy"].call_tool, "write", {"stdout": LOG + "\n", "times": 500})
        else:
            (stream,) = [each for each in server.exchanges if each.command == "GET"]
            stream.write(f"data: {LOG}\n\n".encode() * 500)
        heard.get(timeout=PATIENCE)
        assert clients["quiet"].call_tool("count").text == "1"
        assert heard.qsize() < 250
        clients["noisy"].close()


def test_a_reply_behind_a_flood_counts_though_the_connection_then_breaks(connect, web):
    server, heard = web(), queue.SimpleQueue()

    def flood_reply_and_drop(exchange):
        exchange.start_stream()
        exchange.write(f"data: {LOG}\n\n".encode() * 50)
        heard.get(timeout=PATIENCE)
        exchange.event(exchange.result({"content": "the end"}))
        return exchange.drop()

    server.intercept = lambda exchange: exchange.method == "tools/call" and flood_reply_and_drop(exchange)
    slow_listener(client := connect({"url": server.url}), heard)
    assert client.call_tool("any").text == "the end"


def test_a_server_that_is_being_slowed_down_can_still_clean_up(connect):
    script = f"""
import json, sys
print(json.dumps({{"jsonrpc": "2.0", "id": json.loads(input())["id"], "result": {{}}}}), flush=True)
input()
sys.stdout.write(({LOG!r} + "\\n") * 20_000)
sys.stdin.read()
open("cleaned", "w").close()
"""
    client = connect(stdio(), args=["-c", script], protocol="2025-11-25")
    heard = Heard(client.events.log)
    client.start()
    for _ in range(1000):
        heard.next()
    client.close()
    assert Path("cleaned").exists()
