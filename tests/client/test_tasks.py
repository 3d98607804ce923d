"""Calls that a server runs as tasks, behind a gateway that has faults."""

import threading

import pytest

import di_mcp
from tests.support.server import text, tool

TASK = {"taskId": "task-7", "status": "working", "pollIntervalMs": 1, "pollInterval": 1}
DONE = TASK | {"status": "completed"}
TAKES_TASKS = {"requests": {"tools": {"call": {}}}}


def modern(web, polled, created=TASK):
    return web(
        results={"tools/call": {"resultType": "task", **created}, "tasks/get": polled, "tasks/cancel": {}}
    )


def legacy(web, tasks=TAKES_TASKS, **results):
    offer = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "tasks": tasks}}
    scripted = {f"tasks/{name}": result for name, result in results.items()}
    return web(
        "legacy",
        tools=[tool("slow", execution={"taskSupport": "required"})],
        results={"initialize": offer, "tools/call": {"task": TASK}, **scripted},
    )


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.respond(429),
        lambda x: x.respond(503),
        lambda x: x.respond(502, {"jsonrpc": "2.0", "id": None, "error": {"code": -1, "message": "Away"}}),
        lambda x: x.drop(),
        lambda x: x.respond(404, b"404 page not found", "text/plain"),
        lambda x: x.respond(200, b"<h1>Back soon</h1>", "text/html"),
        lambda x: x.respond(200, b'{"jsonrpc": "2.0", "res'),
    ],
    ids=["429", "503", "502 as JSON-RPC", "dropped", "no route", "maintenance page", "cut body"],
)
def test_an_outage_of_the_polls_does_not_end_the_task(connect, web, fault):
    server, failures = modern(web, DONE | {"result": text("done")}), iter(range(4))
    server.intercept = lambda x: x.method == "tasks/get" and next(failures, None) is not None and fault(x)
    assert connect({"url": server.url}).call_tool("echo").text == "done"
    assert (len(server.requests("tools/call")), server.requests("tasks/cancel")) == (1, [])


def test_a_task_that_ended_at_once_is_asked_for_its_outcome(connect, web):
    server = modern(web, DONE | {"result": text("done")}, created=DONE)
    assert connect({"url": server.url}).call_tool("echo").text == "done"


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_a_timeout_names_the_task_and_cancels_it(connect, web, era):
    tasks = TAKES_TASKS | {"cancel": {}}
    server = modern(web, TASK) if era == "modern" else legacy(web, tasks, result="silence", cancel={})
    client = connect({"url": server.url})
    client.list_tools()
    with pytest.raises(di_mcp.RequestTimeoutError, match="task has the id task-7"):
        client.call_tool("slow", timeout=1)
    server.wait_for(lambda: server.requests("tasks/cancel"))


def test_an_older_task_is_polled_where_a_gateway_ends_requests_that_wait(connect, web):
    states = iter([TASK, TASK])
    server = legacy(web, get=lambda request: next(states, DONE), result=text("done"))
    server.intercept = lambda x: (
        x.method == "tasks/result" and len(server.requests("tasks/get")) < 3 and x.respond(504)
    )
    assert connect({"url": server.url}).call_tool("slow").text == "done"
    assert (len(server.requests("tasks/get")), len(server.requests("tools/call"))) == (3, 1)


def test_a_tasks_timeout_says_why_its_polls_failed(connect, web):
    server = modern(web, DONE)
    client = connect({"url": server.url})
    client.list_tools()
    server.intercept = lambda x: x.method == "tasks/get" and x.respond(404, b"no route", "text/plain")
    with pytest.raises(di_mcp.RequestTimeoutError, match=r"(?s)has the id .*HTTP 404.*no route"):
        client.call_tool("slow", timeout=1.5)


def test_an_older_tasks_own_error_is_no_outage(connect, web):
    server, error = legacy(web, get=TASK | {"status": "failed"}), {"code": -32603, "message": "No disk"}
    server.intercept = lambda x: (
        x.method == "tasks/result"
        and x.respond(500, {"jsonrpc": "2.0", "id": x.message["id"], "error": error})
    )
    with pytest.raises(di_mcp.ServerError, match="No disk"):
        connect({"url": server.url}).call_tool("slow", timeout=10)


def test_an_older_task_reports_progress_until_it_ends(connect, web):
    reported = threading.Event()

    def finish(request):
        token = server.requests("tools/call")[0].meta["progressToken"]
        request.notify("progress", progressToken=token, progress=1)
        return text("done")

    server = legacy(web, result=finish)
    assert (
        connect({"url": server.url}).call_tool("slow", on_progress=lambda *_: reported.set()).text == "done"
    )
    assert reported.is_set()


def test_an_older_server_gets_only_the_task_requests_that_it_declares(connect, web):
    server = legacy(web, {"list": {}})
    connect({"url": server.url}).call_tool("slow")
    assert "task" not in server.requests("tools/call")[0].params
    server = legacy(web, result="silence")
    with connect({"url": server.url}) as client, pytest.raises(di_mcp.RequestTimeoutError):
        client.call_tool("slow", timeout=0.5)
    assert server.requests("tasks/cancel") == []
