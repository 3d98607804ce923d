"""Users' functions that block, and processes without real threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import di_mcp
from tests.support import warm
from tests.support.helpers import PATIENCE, run_python, stdio

MANY = 300


def test_pending_approvals_hold_up_neither_a_token_nor_another_approval(make, web):
    gate, waiting = threading.Event(), threading.Semaphore(0)

    def approve(call):
        waiting.release()
        return call.arguments["text"] == "now" or gate.wait(PATIENCE)

    remote = {"url": web().url, "auth": {"provider": lambda: "a-token-123"}}
    container = make({"a": stdio(), "b": remote})
    container.interceptors.override([di_mcp.require_approval(approve)])
    tools = container.sync_tools()
    with ThreadPoolExecutor(100) as pool:
        pending = [pool.submit(tools.call, "a_echo", {"text": "later"}) for _ in range(100)]
        assert all(waiting.acquire(timeout=PATIENCE) for _ in pending)
        assert tools.call("b_echo", {"text": "now"}).text == "now"
        assert not any(call.done() for call in pending)
        gate.set()
        assert {call.result().text for call in pending} == {"later"}


@pytest.mark.anyio
async def test_a_stuck_local_tool_takes_a_bounded_number_of_threads_and_only_its_own(make):
    gate, threads = threading.Event(), set()

    def stuck() -> None:
        threads.add(threading.get_ident())
        gate.wait(PATIENCE)

    def quick() -> str:
        return "ok"

    container = make()
    container.local_tools.override([stuck, quick])
    tools = container.tools()
    calls = [asyncio.create_task(tools.call("stuck")) for _ in range(MANY)]
    await asyncio.sleep(0)
    assert (await tools.call("quick")).text == container.sync_tools().call("quick").text == "ok"
    assert await asyncio.to_thread(str, "the application's own pool") != ""
    assert not any(call.done() for call in calls)
    gate.set()
    await asyncio.gather(*calls)
    assert len(threads) == 256


@pytest.mark.parametrize(
    "call", ["tools.call('stuck', timeout=0.1)", "asyncio.run(tools.aio.call('stuck', timeout=0.1))"]
)
def test_a_stuck_local_tool_does_not_keep_the_interpreter_from_exiting(call):
    script = f"""
        import asyncio, threading, di_mcp
        def stuck() -> None:
            threading.Event().wait()
        tools = di_mcp.SyncToolCallbackProvider(local_tools=[stuck])
        try:
            {call}
        except di_mcp.RequestTimeoutError:
            print("timed out")
    """
    assert run_python(script, imported=warm.LIBRARY).stdout == "timed out\n"


@pytest.mark.parametrize(
    ("library", "patch"),
    [
        ("gevent", "from gevent import monkey; monkey.patch_all()"),
        ("eventlet", "import eventlet; eventlet.monkey_patch()"),
    ],
)
@pytest.mark.parametrize("before", ["", "import di_mcp.api"], ids=["patched first", "preloaded"])
def test_without_real_threads_the_first_use_says_what_to_run_instead(library, patch, before):
    script = f"""
        {before}
        {patch}
        import di_mcp
        container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients={{"srv": {stdio()!r}}}))
        for use in (container.sync_tools().get_tool_callbacks, container.sync_clients()["srv"].ping):
            try:
                use()
            except di_mcp.UsageError as error:
                print(repr(error))
    """
    said = run_python(script, imported=warm.LIBRARY if before else None).stdout.splitlines()
    assert [library in line and "--worker-class gthread" in line for line in said] == [True, True]


def test_new_callbacks_share_the_idle_threads(make):
    class Bar:
        def update(self, *report):
            threads.add(threading.current_thread())

    container, threads, bars = make({"srv": stdio()}), set(), [Bar() for _ in range(100)]
    container.interceptors.override([lambda call, call_next: call_next(call)])
    for bar in bars:
        container.sync_tools().call("srv_report", on_progress=bar.update)
    assert 0 < len(threads) < 20
