"""`shutdown_grace`, and the calls that a shutdown cuts off."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import di_mcp
from di_mcp.integrations.model_apis import SyncModelTools
from tests.support.helpers import Heard, eventually, is_running, stdio


def test_calls_under_way_finish_while_new_ones_are_refused(make, web):
    server = web("legacy")
    container = make({"srv": {"url": server.url}}, shutdown_grace="1m")
    tools, client = container.sync_tools(), container.sync_clients()["srv"]
    with ThreadPoolExecutor(2) as pool, client.listen():
        call = pool.submit(tools.call, "srv_wait")
        server.wait_for(lambda: server.requests("tools/call"))
        shutdown = pool.submit(container.shutdown_resources)
        eventually(lambda: client.state == "closed")
        with pytest.raises(di_mcp.ClientClosedError) as refused:
            tools.call("srv_echo")
        assert not isinstance(refused.value, di_mcp.OutcomeUnknownError)
        assert not shutdown.done()
        server.gate.set()
        assert call.result().text == "released"
        shutdown.result()
    assert (server.sessions, len(server.requests("tools/call"))) == ({}, 1)


@pytest.mark.parametrize("grace", [0, 0.05])
def test_a_call_that_is_cut_off_may_have_run_and_is_not_repeated(make, way, grace):
    container = make({"srv": way | {"tools": {"retry": ["*"]}}}, shutdown_grace=grace)
    begun = Heard(container.events().progress)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(container.sync_tools().call, "srv_hang")
        begun.next()
        container.shutdown_resources()
    error = pickle.loads(pickle.dumps(call.exception()))
    assert (isinstance(error, di_mcp.ClientClosedError), isinstance(error, di_mcp.OutcomeUnknownError)) == (
        True,
        True,
    )


def test_a_call_is_cut_off_alike_while_an_old_sse_server_holds_its_post(make, web):
    server = web("legacy")
    server.intercept = lambda exchange: exchange.method == "tools/call" and exchange.hold()
    container = make({"srv": {"url": f"{server.origin}/sse"}}, shutdown_grace=0)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(container.sync_tools().call, "srv_echo")
        server.wait_for(lambda: any(each.method == "tools/call" for each in server.exchanges))
        container.shutdown_resources()
    assert isinstance(call.exception(), di_mcp.CallInterruptedError)


def test_a_task_that_is_cut_off_may_have_run_too(make, web):
    task = {"resultType": "task", "taskId": "t", "status": "working", "pollIntervalMs": 10}
    server = web(results={"tools/call": task, "tasks/get": task})
    container = make({"srv": {"url": server.url}})
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(container.sync_tools().call, "srv_echo")
        server.wait_for(lambda: server.requests("tasks/get"))
        container.shutdown_resources()
    assert isinstance(call.exception(), di_mcp.CallInterruptedError)


def test_a_model_is_told_of_lost_state_and_the_application_of_a_shutdown(make):
    def run(name):
        (message,) = model_tools.run(
            {"content": [{"type": "tool_use", "id": "1", "name": name, "input": {}}]}
        )
        return message["content"][0]["content"]

    container = make({"srv": stdio() | {"stateful": True}})
    model_tools, begun = SyncModelTools(container.tools(), "anthropic"), Heard(container.events().progress)
    run("srv_die")
    assert "has ended" in run("srv_count")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, "srv_hang")
        begun.next()
        container.shutdown_resources()
    assert isinstance(call.exception(), di_mcp.CallInterruptedError)


@pytest.mark.parametrize("kept", ["container", "provider", "callback", "client", "own client"])
def test_what_the_application_has_dropped_ends_its_processes(kept):
    def build():
        if kept == "own client":
            client = di_mcp.SyncMCPClient(**stdio())
            return lambda: client.call_tool("process")
        container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients={"srv": stdio()}))
        return {
            "container": lambda: container.sync_tools().call("srv_process"),
            "provider": partial(container.sync_tools().call, "srv_process"),
            "callback": container.sync_tools().get_tool_callback("srv", "process").call,
            "client": partial(container.sync_clients()["srv"].call_tool, "process"),
        }[kept]

    call = build()
    pid = call().data["pid"]
    gc.collect()
    assert call().data["pid"] == pid
    del call
    eventually(lambda: gc.collect() is not None and not is_running(pid))


def test_a_policy_that_leads_to_its_container_does_not_keep_it_open():
    def script():
        """Like a Streamlit page, whose functions refer to its globals."""
        container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients={"srv": stdio()}))
        container.tool_filter.override(lambda *_: container is not None)
        return container.sync_tools().call("srv_process").data["pid"]

    pid = script()
    eventually(lambda: gc.collect() is not None and not is_running(pid))
