"""`listen` behind a proxy that has faults. After each, it reports that anything may have changed."""

import threading

import pytest

CHANGED = "notifications/tools/list_changed"
AWAY = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "Away"}}


def cut(server, intercept):
    server.wait_for(lambda: any(getattr(each, "is_held", False) for each in server.exchanges))
    server.intercept = intercept
    server.drop_streams()


@pytest.mark.parametrize(("era", "status", "body"), [("legacy", 524, b"Timeout"), ("modern", 503, AWAY)])
def test_a_stream_is_opened_again_after_a_refusal(connect, web, era, status, body):
    server, refusals = web(era), iter([True])

    def refuse_once(exchange):
        is_ours = exchange.command == "GET" or b"note://one" in exchange.body
        return is_ours and next(refusals, False) and exchange.respond(status, body)

    with connect({"url": server.url}).listen("note://one") as changes:
        cut(server, refuse_once)
        assert next(changes)["method"] == CHANGED
    assert next(refusals, None) is None


def test_a_session_that_is_refused_in_unknown_words_is_replaced(connect, web):
    server = web("legacy")
    with connect({"url": server.url}).listen() as changes:
        [old] = server.sessions
        cut(server, lambda x: x.fields.get("mcp-session-id") == old and x.respond(400, b"Who are you?"))
        assert next(changes)["method"] == CHANGED
    assert len(server.requests("initialize")) == 2


def test_a_session_that_outlives_a_gap_in_the_network_reports_the_gap(make, web):
    server = web("legacy")
    container = make({"srv": {"url": server.url}})
    lost = threading.Event()
    container.events().disconnected.connect(lambda *_, **__: lost.set(), weak=False)
    with container.sync_clients()["srv"].listen() as changes:
        server.stop()
        assert lost.wait(30)
        server.start()
        assert next(changes)["method"] == CHANGED
    assert len(server.requests("initialize")) == 1
