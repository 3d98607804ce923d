"""Each stated limit refuses early: in a process that could neither hold nor read all that it is offered."""

import gzip
import json
import socket
import sys

import pytest

from tests.support.capped import run_capped
from tests.support.helpers import PATIENCE, eventually, stdio

CLIENT = """
import asyncio, json, sys, di_mcp
client = di_mcp.SyncMCPClient("srv", **json.loads(sys.argv[1]))
try:
    {}
except di_mcp.MCPError as error:
    print(type(error).__name__, error)
client.close()
"""
# Answers the handshake, and leaves every other request to `serve`.
SERVER = """
import itertools, json, sys, time
def send(**message):
    print(json.dumps({{"jsonrpc": "2.0", **message}}), flush=True)
def serve(id, params):
    {}
for line in sys.stdin:
    asked = json.loads(line)
    if asked.get("method") == "initialize":
        send(id=asked["id"], result={{"protocolVersion": "2025-11-25", "capabilities": {{}}}})
    elif "id" in asked and "method" in asked:
        serve(asked["id"], asked.get("params"))
"""
ENDLESS_REPLY = """print('{"jsonrpc": "2.0", "id": %d, "result": "' % id, end="")
    while True: print("x" * 2**20, end="")"""
CALL, LIST = 'client.call_tool("any")', "client.list_tools()"


def outcome(use, serve, megabytes=400, **keys):
    settings = {"command": sys.executable, "args": ["-c", SERVER.format(serve)], "protocol": "2025-11-25"}
    return run_capped(CLIENT.format(use), json.dumps(settings | keys), megabytes=megabytes)


@pytest.mark.parametrize(
    ("use", "serve", "refusal"),
    [
        (CALL, ENDLESS_REPLY, "larger than max_message_size (67108864 bytes)"),
        (
            CALL,
            """print('{"jsonrpc": "2.0", "id": %d, "result": ' % id + "[" * 10**7, flush=True)""",
            "nested deeper than 200 levels",
        ),
        (LIST, 'send(id=id, result={"tools": [], "nextCursor": str(id)})', "past 2000 pages"),
        (LIST, 'send(id=id, result={"tools": [{"name": str(n)} for n in range(200_001)]})', "200000 items"),
        (
            LIST,
            'send(id=id, result={"tools": [{}] * 70_000, "nextCursor": str(id)})',
            "200000 items",
        ),
        (
            f"di_mcp.client.operations.rounds._STATE_ONLY_PAUSE = 0.001; {CALL}",
            'send(id=id, result={"resultType": "input_required", "requestState": "more"})',
            "after 20 rounds",
        ),
    ],
    ids=["size", "nesting", "pages", "items on one page", "items", "rounds"],
)
def test_what_a_process_sends(use, serve, refusal):
    said = outcome(use, serve)
    assert said.startswith(("LimitError Client 'srv'", "ReplyLimitError Client 'srv'"))
    assert refusal in said


def test_the_size_of_all_pages_together():
    page = 'send(id=id, result={"tools": [{"name": str(id), "title": "x" * 900_000}], "nextCursor": str(id)})'
    assert "4194304 bytes in all" in outcome(LIST, page, max_message_size="1MiB")


def test_the_unread_messages_of_a_stream():
    flood = 'while True: send(method="notifications/message", params={"data": "x" * 1000})'
    use = 'with client.open_event_stream({"id": 1, "method": "any"}) as stream: wait_and_read(stream)'
    waiting = """import threading
    full = threading.Event()
    def wait_and_read(stream):
        assert full.wait(60)
        sum(1 for _ in stream)
    seen = iter(range(12_000))
    client.events.log.connect(lambda *_, **__: next(seen, None) is None and full.set(), weak=False)
    """
    assert "10000 messages were waiting" in outcome(waiting + use, flood)


def test_the_bytes_that_a_process_does_not_read():
    use = """client.ping()
    for _ in range(1000):
        client.send({"method": "notifications/any", "params": {"text": "x" * 2**22}})"""
    said = outcome(use, "send(id=id, result={}); time.sleep(100)", 700)
    assert "LimitError Client 'srv': the server has stopped reading" in said


def test_unread_progress_is_dropped_and_the_result_is_not():
    serve = """token = params["_meta"]["progressToken"]
    for n in range(20_000):
        send(method="notifications/progress", params={"progressToken": token, "progress": n})
    send(method="notifications/message")
    send(id=id, result={"content": "done"})"""
    use = """import threading
    sent, reports = threading.Event(), []
    client.events.log.connect(lambda *_, **__: sent.set(), weak=False)
    result = client.call_tool("any", on_progress=lambda *report: reports.append(sent.wait(60)))
    print(result.text, len(reports))"""
    assert outcome(use, serve).split() == ["done", "1001"]


def test_the_calls_that_wait_and_their_timeouts():
    use = """async def crowd():
        await client.aio.start()
        calls = [asyncio.create_task(client.aio.call_tool("hang", timeout=90)) for _ in range(50_002)]
        (refused,), waiting = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        for call in waiting:
            call.cancel()
        await asyncio.wait(waiting)
        print((await client.aio.call_tool("count")).text, refused.exception())
    import gc; gc.disable()  # It would go through the waiting calls again and again.
    asyncio.run(crowd())"""
    said = run_capped(CLIENT.format(use), json.dumps(stdio() | {"max_concurrency": 1}), megabytes=900)
    assert said.startswith("1 Client 'srv': 50000 calls are already waiting")


def endless(exchange, content_type, start, **headers):
    exchange.streaming = exchange.close_connection = True
    exchange._begin(headers.pop("status", 200), content_type, headers)
    exchange.wfile.write(start)
    while True:
        exchange.wfile.write(b"x" * 2**20)


@pytest.mark.parametrize(
    ("answer", "refusal"),
    [
        (lambda each: endless(each, "application/json", b'{"result": "'), "larger than max_message_size"),
        (lambda each: endless(each, "text/event-stream", b"data: "), "larger than max_message_size"),
        (lambda each: endless(each, "text/html", b"<p>", status=400), "answered HTTP 400"),
        (
            lambda each: each.respond(200, gzip.compress(bytes(2**24)) * 100, content_encoding="gzip"),
            "larger than max_message_size",
        ),
        (lambda each: each.respond(307, location="/mcp"), "redirects more than 5 times"),
    ],
    ids=["JSON", "event", "error page", "compressed", "redirects"],
)
def test_what_a_remote_server_sends(web, answer, refusal):
    server = web()
    server.intercept = lambda exchange: exchange.method == "tools/call" and answer(exchange)
    assert refusal in run_capped(CLIENT.format(CALL), json.dumps({"url": server.url}))


def test_messages_for_a_redis_that_hangs_are_bounded_and_the_rest_counted(make, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}?socket_timeout=100"
        container = make({"s": stdio()}, redis_url=url)
        container.tools()
        changed = container.events().tenant_changed
        changed.send("first")
        silent.settimeout(PATIENCE)
        with silent.accept()[0], silent.accept()[0]:  # One listens, and the other has the first message.
            for tenant in range(10_007):
                changed.send(tenant)
            container.sync_clients()["s"].ping()  # The I/O thread has now seen them all.
    eventually(lambda: "Dropped 7 messages to other workers" in caplog.text)
