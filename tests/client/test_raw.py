"""`send` and `open_event_stream`."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import di_mcp
from tests.support.helpers import stdio

ERROR = {"code": -32042, "message": "No.", "data": {"why": "because"}}


def call(name, id=7, **arguments):  # noqa: A002
    return {
        "jsonrpc": "2.0",
        "id": id,
        "method": "tools/call",
        "params": {"name": name, "arguments": arguments},
    }


def test_send_returns_the_envelope_errors_included(connect, way):
    client = connect(way)
    assert client.send(call("echo", text="hi")) == {
        "jsonrpc": "2.0",
        "id": 7,
        "result": {"content": [{"type": "text", "text": "hi"}]},
    }
    assert client.send(call("nope", id="x"))["error"] == {
        "code": -32602,
        "message": "Unknown tool nope",
        "data": {"tool": "nope"},
    }
    assert client.send({"method": "notifications/roots/list_changed"}) is None


def test_threads_may_use_the_same_id(connect, way):
    client = connect(way)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: client.send(call("echo", id=1, text=str(n))), range(64)))
    assert [(reply["id"], reply["result"]["content"][0]["text"]) for reply in replies] == [
        (1, str(n)) for n in range(64)
    ]


def test_a_late_reply_never_reaches_the_next_user_of_its_id(connect):
    client = connect(stdio())
    with pytest.raises(di_mcp.RequestTimeoutError):
        client.send(call("wait", id=1), timeout=0.05)
    stray = '{"jsonrpc":"2.0","id":1,"result":{"late":true}}\n'
    assert client.send(call("write", id=1, stdout=stray))["result"]["content"][0]["text"] == "written"


def test_send_adds_the_given_headers(connect, web):
    reply = connect({"url": web().url}).send(call("headers"), {"X-Extra": "1"})
    assert reply["result"]["structuredContent"]["x-extra"] == "1"


def test_a_rejected_notification_is_logged(connect, web, caplog):
    server = web()
    server.intercept = lambda exchange: exchange.method == "notifications/x" and exchange.respond(400)
    assert connect({"url": server.url}).send({"method": "notifications/x"}) is None
    assert "rejected" in caplog.text
    assert "HTTP 400" in caplog.text


def test_what_is_no_message_is_refused(connect):
    with pytest.raises(di_mcp.UsageError, match="not a JSON-RPC message"):
        connect(stdio()).send({"id": 1})


def test_a_request_stream_holds_its_notifications_and_its_reply(connect, way):
    with connect(way).open_event_stream(call("report")) as stream:
        assert [message.get("method") or message["id"] for message in stream] == ["notifications/message", 7]


@pytest.mark.parametrize("only_one_stream", [False, True])
def test_the_body_less_stream_holds_what_the_server_sends_unasked(connect, web, only_one_stream):
    server = web("legacy")
    client = connect({"url": server.url})
    client.start()
    server.intercept = lambda exchange: (
        only_one_stream and exchange.command == "GET" and exchange.respond(409)
    )
    with client.open_event_stream() as stream:
        server.broadcast("prompts/list_changed")
        assert next(stream)["method"] == "notifications/prompts/list_changed"


@pytest.mark.parametrize("status", [200, 400, 401, 404, 500])
def test_a_json_rpc_error_on_any_status_is_a_server_error(connect, web, status):
    server = web()
    server.intercept = lambda x: (
        x.method == "tools/call"
        and x.respond(status, {"jsonrpc": "2.0", "id": x.message["id"], "error": ERROR})
    )
    client = connect({"url": server.url})
    with pytest.raises(di_mcp.ServerError) as caught:
        client.open_event_stream(call("echo"))
    assert (caught.value.code, caught.value.message, caught.value.data) == (-32042, "No.", {"why": "because"})
    assert client.send(call("echo"))["error"] == ERROR


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (200, {"jsonrpc": "2.0", "id": 7, "result": {}}, "application/json"),
        (200, b"<p>", "text/html"),
        (202, b"", "text/plain"),
        (502, b"down", "text/event-stream"),
    ],
)
def test_anything_else_is_a_transport_error_and_never_an_empty_stream(connect, web, status, body, kind):
    server = web()
    server.intercept = lambda x: (
        (x.method == "tools/call" or x.command == "GET") and x.respond(status, body, kind)
    )
    client = connect({"url": server.url})
    for request in (call("echo"), None):
        with pytest.raises(di_mcp.TransportError, match=f"HTTP {status} with {kind}"):
            client.open_event_stream(request)


@pytest.mark.anyio
async def test_an_async_stream_opens_by_with_by_await_or_by_reading(make, web):
    client = make({"srv": {"url": web().url}}).clients()["srv"]
    async with client.open_event_stream(call("report")) as stream:
        assert len([message async for message in stream]) == 2
    assert len([message async for message in await client.open_event_stream(call("report"))]) == 2
    assert len([message async for message in client.open_event_stream(call("report"))]) == 2


@pytest.mark.parametrize(
    "transport", [lambda settings: httpx.AsyncHTTPTransport(), di_mcp.default_http_transport]
)
def test_a_factory_brings_its_own_transport_auth_and_hooks(make, web, transport):
    made, hooked = [], []

    async def read_it(response):
        if response.headers["content-type"] == "application/json":
            hooked.append(await response.aread())

    def factory(settings):
        made.append(
            httpx.AsyncClient(
                transport=transport(settings),
                auth=("u", "p"),
                headers={"X-Own": "1"},
                event_hooks={"response": [read_it]},
            )
        )
        return made[-1]

    container = make({"srv": {"url": web().url}})
    container.http_client_factory.override(factory)
    headers = container.sync_clients()["srv"].call_tool("headers").data
    assert (headers["authorization"], headers["x-own"]) == ("Basic dTpw", "1")
    assert b"x-own" in hooked[-1]
    container.shutdown_resources()
    assert [client.is_closed for client in made] == [True]


@pytest.mark.parametrize("request_", [None, call("hang")])
def test_closing_the_client_ends_its_streams(connect, web, request_):
    client = connect({"url": web("legacy").url})
    if request_:
        request_["params"]["_meta"] = {"progressToken": 1}
    with client.open_event_stream(request_) as stream:
        client.close()
        with pytest.raises(di_mcp.ClientClosedError):
            list(stream)


def test_a_stream_on_stdio_holds_no_other_calls_progress_and_raises_errors(connect):
    client = connect(stdio())
    with client.open_event_stream(call("wait")) as stream:
        client.call_tool("report", on_progress=lambda *_: None)
        client.call_tool("release")
        assert "notifications/progress" not in [message.get("method") for message in stream]
    with pytest.raises(di_mcp.ServerError, match="Unknown tool"):
        list(client.open_event_stream(call("nope")))
