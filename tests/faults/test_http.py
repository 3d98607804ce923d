"""Remote servers that fail, forget, restart or bend the protocol."""

import functools
import gzip
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

import di_mcp
from tests.support.helpers import Heard, eventually, held_port, names
from tests.support.server import text, tool

ERAS = pytest.mark.parametrize("era", ["modern", "legacy"])


def on_calls(server, answer):
    """Let `answer` take each tools/call, and return the list that counts them."""
    calls = []

    def intercept(exchange):
        if exchange.method != "tools/call":
            return False
        calls.append(exchange)
        return answer(exchange)

    server.intercept = intercept
    return calls


def streaming(*chunks, then=lambda exchange: True, **headers):
    def answer(exchange):
        exchange.start_stream(**headers)
        for chunk in chunks:
            exchange.write(chunk.replace(b"$ID", b"%d" % exchange.message["id"]))
        return then(exchange)

    return answer


@ERAS
@pytest.mark.parametrize("replies", ["json", "sse"])
def test_both_kinds_of_reply_work_and_reuse_their_connections(connect, web, era, replies):
    server = web(era, replies=replies)
    client = connect({"url": server.url})
    assert [client.call_tool("count").text for _ in range(30)] == [str(n + 1) for n in range(30)]
    assert len({exchange.client_address for exchange in server.exchanges}) < 15


@pytest.mark.parametrize(
    "body", [b"Unauthorized", {"jsonrpc": "2.0", "id": None, "error": {"code": -32001, "message": "No"}}]
)
def test_a_401_is_one_typed_error(connect, web, body):
    server = web()
    server.intercept = lambda exchange: exchange.respond(401, body)
    with pytest.raises(di_mcp.AuthError, match=r"'srv'.*HTTP 401") as caught:
        connect({"url": server.url}).start()
    assert (caught.value.status, [x.method for x in server.exchanges]) == (
        401,
        ["server/discover", "initialize"],
    )


def test_a_closed_port_and_a_wrong_path_are_explained(connect, web):
    with pytest.raises(
        di_mcp.ConnectError, match=r"'srv': cannot connect to http://127.*key=\*\*\*"
    ) as caught:
        connect({"url": f"http://127.0.0.1:{held_port()}/mcp?key=abc"}).start()
    assert caught.value.__context__ is None
    with pytest.raises(di_mcp.HTTPStatusError, match=r"/wrong answered HTTP 404 with text/html.*\n.*`url`"):
        connect({"url": web().origin + "/wrong"}).start()


@pytest.mark.parametrize("path", ["/mcp", "/sse"])
def test_a_500_resolves_its_request_once_and_the_client_stays_usable(connect, web, path):
    server = web("legacy")
    client = connect({"url": server.origin + path})
    calls = on_calls(
        server, lambda exchange: len(calls) == 1 and exchange.respond(500, b"Oops", "text/plain")
    )
    with pytest.raises(di_mcp.HTTPStatusError, match="HTTP 500 with text/plain: Oops"):
        client.call_tool("count")
    assert client.call_tool("count").text == "1"


@pytest.mark.parametrize("status", [None, 400, 404, 500, 504])
def test_a_reply_on_the_old_sse_stream_counts_even_if_its_post_fails(make, web, status):
    def answer(exchange):
        (stream,) = server.sessions.values()
        stream.event(exchange.result(text("done")))
        stream.event({"jsonrpc": "2.0", "method": "notifications/prompts/list_changed"})
        after_the_reply.next()
        return exchange.respond(status) if status else exchange.drop()

    server = web("legacy")
    container = make({"srv": {"url": f"{server.origin}/sse"}})
    after_the_reply = Heard(container.events().prompts_changed)
    on_calls(server, answer)
    assert container.sync_clients()["srv"].call_tool("count").text == "done"
    assert [each.method for each in server.exchanges].count("tools/call") == 1


@ERAS
@pytest.mark.parametrize(
    "answer", [lambda x: x.drop(), streaming(), streaming(b": hi\n\n", then=lambda x: x.drop())]
)
def test_a_call_that_gets_no_reply_is_not_sent_again(connect, web, era, answer):
    server = web(era)
    calls = on_calls(server, answer)
    with pytest.raises(di_mcp.OutcomeUnknownError, match=r"(?s)outcome is unknown.*tools\.retry"):
        connect({"url": server.url}).call_tool("count")
    assert len(calls) == 1


@pytest.mark.parametrize("fault", [lambda x: x.drop(), lambda x: x.respond(503)])
def test_lists_reads_and_tools_marked_safe_are_sent_again(connect, web, fault):
    server, failed = web(), set()

    def once(exchange):
        if exchange.method in {"tools/list", "resources/read", "tools/call"} - failed:
            failed.add(exchange.method)
            return fault(exchange)
        return False

    server.intercept = once
    client = connect({"url": server.url}, tools={"retry": ["count"]})
    assert client.list_tools()
    assert client.read_resource("note://one").contents
    assert client.call_tool("count").text == "1"
    assert len(failed) == 3


@pytest.mark.parametrize("first_bytes", [b": open\n\n", b"event: endpoint\ndata: /silent\n\n"])
def test_a_server_that_goes_silent_at_the_start_meets_a_deadline(connect, web, first_bytes):
    server = web("legacy")

    def silent(exchange):
        if exchange.command == "POST":
            return exchange.respond(202)
        exchange.start_stream()
        exchange.write(first_bytes)
        return exchange.hold()

    server.intercept = silent
    with pytest.raises(di_mcp.ConnectError, match=r"not ready within 0\.3 s"):
        connect({"url": server.url, "transport": "sse", "startup_timeout": 0.3}).start()


@pytest.mark.parametrize("method", ["initialize", "notifications/initialized"])
def test_a_handshake_whose_connection_breaks_has_three_attempts(connect, web, method):
    def break_off(exchange):
        return exchange.method == method and next(breaks, False) and exchange.drop()

    server, breaks = web("legacy"), iter([True] * 5)
    server.intercept = break_off
    with pytest.raises(di_mcp.ConnectError, match="broke"):
        connect({"url": server.url}).start()
    assert connect({"url": server.url}).call_tool("count").text == "1"
    assert [each.method for each in server.exchanges].count(method) == 6


def test_a_server_that_ignores_the_probe_gets_the_handshake(connect, web):
    server = web("legacy")
    server.intercept = lambda exchange: exchange.method == "server/discover" and exchange.hold()
    assert connect({"url": server.url}, startup_timeout=3).call_tool("count").text == "1"


def test_keep_alives_do_not_extend_a_deadline(connect, web):
    def forever(exchange):
        while not done:
            exchange.write(b": still here\n\n")
            server.gate.wait(0.01)
        return True

    server, done = web(), []
    on_calls(server, streaming(then=forever))
    with pytest.raises(di_mcp.RequestTimeoutError):
        connect({"url": server.url}).call_tool("count", timeout=0.2)
    done.append(True)


@ERAS
def test_a_timeout_cancels_in_the_way_of_the_era(connect, web, era):
    server = web(era)
    client = connect({"url": server.url})
    client.list_tools()
    with pytest.raises(di_mcp.RequestTimeoutError):
        client.call_tool("hang", timeout=0.5)
    (call,) = [exchange for exchange in server.exchanges if exchange.method == "tools/call"]
    server.wait_for(lambda: not call.is_held)
    if era == "legacy":
        server.wait_for(lambda: server.requests("notifications/cancelled"))
    client.close()
    cancelled = [request.params["requestId"] for request in server.requests("notifications/cancelled")]
    assert cancelled == ([call.message["id"]] if era == "legacy" else [])


def test_a_quiet_change_stream_outlasts_the_calls_timeout(make, web):
    server = web("legacy")
    container = make({"srv": {"url": server.url, "timeout": 0.5}})
    client, changed = container.sync_clients()["srv"], Heard(container.events().tools_changed)
    with pytest.raises(di_mcp.RequestTimeoutError):
        client.call_tool("hang", timeout=1)
    assert changed.all == []
    server.broadcast("tools/list_changed")
    changed.next()
    assert [exchange.command for exchange in server.exchanges].count("GET") == 1


@pytest.mark.parametrize("status", [404, 400])
def test_a_forgotten_session_is_opened_again_once_for_all(connect, web, status):
    server = web("legacy")
    client = connect({"url": server.url})
    client.start()
    server.sessions.clear()
    refusal = {
        "jsonrpc": "2.0",
        "error": {"code": -32000, "message": "Bad Request: No valid session ID provided"},
    }
    on_calls(
        server, lambda x: x.fields["mcp-session-id"] not in server.sessions and x.respond(status, refusal)
    )
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: int(client.call_tool("count").text), range(8))) == list(range(1, 9))
    first, second = server.requests("initialize")
    assert "mcp-session-id" not in second.headers
    assert first.id != second.id


def test_a_call_that_is_refused_again_is_given_up(connect, web):
    server = web("legacy")
    calls = on_calls(server, lambda exchange: exchange.respond(404))
    with pytest.raises(di_mcp.ConnectError, match="does not know the session"):
        connect({"url": server.url}).call_tool("count")
    assert len(calls) == 2


@pytest.mark.parametrize("code", [-32602, -32000])
@pytest.mark.parametrize("words", ["Unknown session 5", "Saved, but the mailer is not initialized"])
def test_a_tools_own_complaint_about_a_session_is_not_resent(connect, web, code, words):
    server = web("legacy")
    error = {"code": code, "message": words}
    calls = on_calls(
        server, lambda x: x.respond(400, {"jsonrpc": "2.0", "id": x.message["id"], "error": error})
    )
    with pytest.raises(di_mcp.ServerError):
        connect({"url": server.url}).call_tool("count")
    assert len(calls) == 1


def test_the_session_and_version_go_on_every_request_and_end_with_a_delete(connect, web):
    server = web("legacy")
    with connect({"url": server.url}) as client:
        client.ping()
        (session,) = server.sessions
    later = server.exchanges[2:]
    assert {(x.fields["mcp-session-id"], x.fields["mcp-protocol-version"]) for x in later} == {
        (session, "2025-11-25")
    }
    assert (later[-1].command, server.sessions) == ("DELETE", {})


@pytest.mark.parametrize(("era", "path"), [("modern", "/mcp"), ("legacy", "/mcp"), ("legacy", "/sse")])
def test_a_restart_is_noticed_and_healed_with_no_call(make, web, era, path):
    server = web(era, tools=["old"])
    container = make({"srv": {"url": server.origin + path}})
    assert names(container.sync_tools()) == ["srv_old"]
    connected, disconnected = Heard(container.events().connected), Heard(container.events().disconnected)
    server.stop()
    disconnected.next()
    assert not container.clients()["srv"].is_alive
    server.sessions.clear()
    server.tools = [tool("new")]
    server.start()
    connected.next()
    assert names(container.sync_tools()) == ["srv_new"]


def test_a_session_survives_a_gap_in_the_network(connect, web):
    server = web("legacy")
    client = connect({"url": server.url})
    disconnected = Heard(client.events.disconnected)
    client.start()
    server.stop()
    disconnected.next()
    server.start()
    eventually(lambda: client.is_alive)
    assert client.call_tool("count").text == "1"
    assert len(server.requests("initialize")) == 1


@pytest.mark.parametrize(("before", "after"), [("modern", "legacy"), ("legacy", "modern")])
def test_a_server_that_changes_era_is_followed(connect, web, before, after):
    server = web(before)
    client = connect({"url": server.url})
    client.call_tool("count")
    server.era = after
    on_calls(
        server,
        lambda x: (
            after == "modern"
            and "mcp-session-id" in x.fields
            and x.respond(
                400,
                {
                    "jsonrpc": "2.0",
                    "id": x.message["id"],
                    "error": {
                        "code": -32022,
                        "message": "Unsupported",
                        "data": {"supported": ["2026-07-28"]},
                    },
                },
            )
        ),
    )
    assert client.call_tool("count").text == "2"
    assert (client.info.protocol_version == "2026-07-28") == (after == "modern")


@ERAS
def test_a_dropped_change_stream_reopens_and_invalidates(make, web, era):
    server = web(era, tools=["old"])
    container = make({"srv": {"url": server.url}})
    assert names(container.sync_tools()) == ["srv_old"]
    changed = Heard(container.events().tools_changed)
    server.tools = [tool("missed")]
    eventually(lambda: any(getattr(exchange, "is_held", False) for exchange in server.exchanges))
    server.drop_streams()
    changed.next()
    assert names(container.sync_tools()) == ["srv_missed"]


def test_listening_goes_on_after_a_lost_session(connect, web):
    server = web("legacy")
    client = connect({"url": server.url})
    with client.listen("note://one") as stream:
        server.sessions.clear()
        client.ping()
        assert {
            "jsonrpc": "2.0",
            "method": "notifications/resources/updated",
            "params": {"uri": "note://one"},
        } in stream
        assert len(server.requests("resources/subscribe")) == 2
    server.wait_for(lambda: server.requests("resources/unsubscribe"))


@pytest.mark.parametrize(
    "answer",
    [lambda x: x.respond(405), lambda x: x.respond(404), lambda x: x.respond(200, b"<p>", "text/html")],
)
def test_a_server_with_no_change_stream_is_asked_once(connect, web, answer):
    server = web("legacy")
    server.intercept = lambda exchange: exchange.command == "GET" and answer(exchange)
    client = connect({"url": server.url})
    assert [client.call_tool("count").text for _ in range(3)] == ["1", "2", "3"]
    assert [exchange.command for exchange in server.exchanges].count("GET") == 1


def test_a_broken_stream_is_resumed_from_its_last_event(connect, web):
    server = web("legacy")

    def intercept(exchange):
        if exchange.method == "tools/call":
            calls.append(exchange)
            return streaming(b"id: 41\nretry: 20\ndata:\n\n", then=lambda x: x.drop())(exchange)
        if exchange.fields.get("last-event-id") == "41":
            exchange.start_stream()
            return exchange.event(calls[0].result(text("resumed")))
        return False

    calls, server.intercept = [], intercept
    assert connect({"url": server.url}).call_tool("count").text == "resumed"
    assert len(calls) == 1


def test_a_resumption_that_is_refused_does_not_repeat_the_call(connect, web):
    server = web("legacy")
    calls = on_calls(
        server, streaming(b"id: 1\nretry: 1\ndata:\n\n", then=lambda x: server.sessions.clear() or True)
    )
    with pytest.raises(di_mcp.OutcomeUnknownError):
        connect({"url": server.url}).call_tool("count")
    assert len(calls) == 1


def test_a_reply_may_come_on_the_change_stream(connect, web):
    server = web("legacy")
    on_calls(
        server,
        lambda x: x.respond(202) and next(iter(server.listeners.values()))[0](x.result(text("elsewhere"))),
    )
    assert connect({"url": server.url}).call_tool("count").text == "elsewhere"


REPLY = '{"jsonrpc":"2.0",\n"id":$ID,"result":{"content":[{"type":"text","text":"é\u2028\u2029\x85"}]}}'


@pytest.mark.parametrize("end", ["\n", "\r", "\r\n"])
def test_events_are_read_byte_by_byte_with_any_line_ending(connect, web, end):
    def answer(exchange):
        data = REPLY.replace("$ID", str(exchange.message["id"])).replace("\n", "\ndata: ")
        stream = f"\ufeffid: 1\ndata:\n\n: ping\n\nevent: ping\ndata: tick\n\ndata: {data}\n\n".replace(
            "\n", end
        ).encode()
        return streaming(*(stream[n : n + 1] for n in range(len(stream))), then=lambda x: x.hold())(exchange)

    server = web()
    on_calls(server, answer)
    assert connect({"url": server.url}).call_tool("count").text == "é\u2028\u2029\x85"


def test_a_last_event_needs_no_blank_line(connect, web):
    server = web()
    on_calls(server, streaming(b'data: {"jsonrpc":"2.0","id":$ID,"result":{"content":"cut"}}'))
    assert connect({"url": server.url}).call_tool("count").text == "cut"


def test_an_unparsable_event_fails_fast(connect, web):
    server = web()
    on_calls(server, streaming(b"data: {oops\n\n", then=lambda x: x.hold()))
    with pytest.raises(di_mcp.ProtocolError, match=r"not JSON-RPC: \{oops"):
        connect({"url": server.url}).call_tool("count")


@pytest.mark.parametrize("status", [301, 307, 308])
@pytest.mark.parametrize(("given", "real"), [("/mcp", "/mcp/"), ("/mcp/", "/mcp")])
def test_redirects_on_the_same_origin_keep_method_body_and_headers(connect, web, status, given, real):
    server = web()
    server.intercept = lambda exchange: exchange.path == given and exchange.respond(status, location=real)
    client = connect({"url": server.origin + given}, headers={"X-Api-Key": "k"})
    assert client.call_tool("headers").data["x-api-key"] == "k"
    assert server.exchanges[0].path == given


@pytest.mark.parametrize("change", ["port", "scheme"])
def test_nothing_follows_a_redirect_to_another_origin(connect, web, change):
    server, other = web(), web()
    target = other.url if change == "port" else server.url.replace("http:", "https:")
    server.intercept = lambda exchange: exchange.respond(307, location=target)
    with pytest.raises(di_mcp.ProtocolError, match=f"{server.url} redirects .* to {target}"):
        connect({"url": server.url}, headers={"X-Api-Key": "k"}).start()
    assert other.exchanges == []


def test_an_old_server_cannot_direct_messages_to_another_origin(connect, web):
    server, other = web("legacy"), web("legacy")
    server.intercept = lambda x: (
        x.start_stream() or x.write(f"event: endpoint\ndata: {other.url}\n\n".encode())
    )
    with pytest.raises(di_mcp.ProtocolError, match="another origin"):
        connect({"url": server.url, "transport": "sse"}).start()
    assert other.exchanges == []


def test_a_redirect_to_a_page_or_in_circles_fails_at_once(connect, web):
    server = web()
    server.intercept = lambda x: (
        x.respond(200, b"Sign in", "text/html") if x.path == "/login" else x.respond(302, location="/login")
    )
    with pytest.raises(di_mcp.ProtocolError, match="/login answered HTTP 200 with text/html"):
        connect({"url": server.url}).start()
    server.intercept = lambda exchange: exchange.respond(307, location="/mcp")
    with pytest.raises(di_mcp.ProtocolError, match="more than 5 times"):
        connect({"url": server.url}).start()


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
@pytest.mark.parametrize(
    ("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("identity", bytes)]
)
def test_a_reply_counts_at_its_expanded_size(connect, web, kind, encoding, pack):
    def answer(exchange):
        body = json.dumps(
            exchange.result(text("x" * exchange.message["params"]["arguments"]["size"]))
        ).encode()
        return exchange.respond(
            200, pack(body if "json" in kind else b"data: %s\n\n" % body), kind, content_encoding=encoding
        )

    server = web()
    on_calls(server, answer)
    client = connect({"url": server.url}, max_message_size=1_000_000)
    with pytest.raises(di_mcp.LimitError, match="max_message_size"):
        client.call_tool("big", {"size": 2_000_000})
    assert len(client.call_tool("big", {"size": 900_000}).text) == 900_000


@pytest.mark.parametrize(("era", "status"), [("modern", 202), ("legacy", 200), ("legacy", 204)])
def test_an_empty_reply_fails_at_once(connect, web, era, status):
    server = web(era)
    on_calls(server, lambda exchange: exchange.respond(status))
    with pytest.raises(di_mcp.ProtocolError, match=f"HTTP {status}"):
        connect({"url": server.url}).call_tool("count")


@pytest.mark.posix
def test_a_quiet_stream_is_probed_by_tcp(connect, web):
    server = web()
    connect({"url": server.url}).start()
    ours = [
        each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == server.port
    ]
    with socket.fromfd(ours[0].fd, socket.AF_INET, socket.SOCK_STREAM) as stream:
        assert stream.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_tracer_that_wraps_httpxs_send_sees_each_call(connect, web, monkeypatch):
    client, seen, send = connect({"url": web().url}), [], httpx.AsyncClient.send

    @functools.wraps(send)
    async def traced(self, request, **options):
        seen.append(request.content)
        return await send(self, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", traced)
    client.call_tool("headers")
    assert any(b"tools/call" in each for each in seen)


def test_a_repeated_header_is_taken(connect, web):
    server = web()

    def answer(exchange):
        body = json.dumps(exchange.result({"content": "taken"})).encode()
        head = b"HTTP/1.1 200 OK\r\n" + b"server: a\r\ncontent-type: application/json\r\n" * 2
        return exchange.wfile.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)

    server.intercept = lambda exchange: exchange.method == "tools/call" and answer(exchange)
    assert connect({"url": server.url}).call_tool("any").text == "taken"


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_sse_declared_for_a_streamable_server_is_named(connect, web, era):
    with pytest.raises(di_mcp.HTTPStatusError, match="remove `transport: sse`"):
        connect({"url": web(era).url, "transport": "sse"}).start()


def test_a_replica_that_lacks_the_old_transports_session_is_named(connect, web):
    server = web("legacy")
    server.intercept = lambda exchange: exchange.command == "POST" and exchange.respond(404)
    with pytest.raises(di_mcp.ConnectError, match="several replicas"):
        connect({"url": f"{server.origin}/sse", "transport": "sse"}).start()


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_listen_reports_all_as_changed_after_its_stream_was_cut(connect, web, era):
    server = web(era)
    with connect({"url": server.url}).listen("note://one") as changes:
        server.wait_for(lambda: any(getattr(each, "is_held", False) for each in server.exchanges))
        server.drop_streams()
        assert [next(changes)["method"].split("/", 1)[1] for _ in range(4)][::3] == [
            "tools/list_changed",
            "resources/updated",
        ]
