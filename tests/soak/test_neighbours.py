"""Every kind of bad neighbour at once, beside two healthy clients that must see no error."""

import asyncio
import logging
import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import di_mcp
from di_mcp.integrations.model_apis import ModelTools
from tests.support import greedy
from tests.support.helpers import PATIENCE, Heard, eventually, stdio

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

FLOODS = {
    "stderr": "stderr",
    "noise": "noise",
    "pings": "ping",
    "logs": "notifications/message",
    "changes": "notifications/tools/list_changed",
}
ROUNDS_OF_THE_WORST = 2
FREEZES, APPROVALS, STUCK_CALLS, FORKS = 3, 100, 100, 20


class Neighbours:
    def __init__(self, make, web):
        self.over, self.hanging = threading.Event(), web()

        def stuck() -> None:
            self.over.wait()

        remote = {"url": web("legacy").url, "auth": {"provider": lambda: "a-token-123"}}
        clients = {name: stdio("legacy") for name in (*FLOODS, "frozen", "asking", "near")}
        self.container = make(clients | {"far": remote, "hanging": {"url": self.hanging.url}})
        self.container.local_tools.override([stuck])
        approve = di_mcp.require_approval(lambda call: call.client_name != "asking" or self.over.wait())
        self.container.interceptors.override([approve])
        self.tools = self.container.sync_tools()
        self.tools.get_tool_callbacks()

    def flood(self):
        for name, kind in FLOODS.items():
            self.tools.call(f"{name}_flood", {"kind": kind, "until": str(Path("over").absolute())})

    def hang_a_listing(self):
        self.hanging.results["tools/list"] = "silence"
        self.tools.invalidate_cache("hanging")
        for _ in range(20):
            assert self.tools.call("hanging_echo", {"text": "on"}, timeout=5).text == "on"

    def get_stuck(self):
        for _ in range(STUCK_CALLS):
            with pytest.raises(di_mcp.RequestTimeoutError):
                self.tools.call("stuck", timeout=0.02)

    def freeze(self):
        client, disconnected = (
            self.container.sync_clients()["frozen"],
            Heard(self.container.events().disconnected),
        )
        for _ in range(FREEZES):
            os.kill(client.call_tool("process").data["pid"], signal.SIGSTOP)
            for _ in range(3):
                with suppress(di_mcp.RequestTimeoutError):
                    client.ping(timeout=0.1)
            assert disconnected.next()[0] == "frozen"

    def fork(self):
        for _ in range(FORKS):
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
            self.tools.call("near_count")

    def stay_healthy(self, client):
        calls = 0
        while not self.over.is_set():
            assert self.tools.call(f"{client}_echo", {"text": str(calls)}, timeout=PATIENCE).text == str(
                calls
            )
            calls += 1
        return calls

    async def stay_healthy_async(self):
        calls = 0
        while not self.over.is_set():
            assert (await self.tools.aio.call("far_echo", {"text": str(calls)})).text == str(calls)
            calls += 1
        return calls


def test_healthy_clients_see_no_error(make, web, caplog):
    caplog.set_level(logging.INFO, "di_mcp.server")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    neighbours = Neighbours(make, web)
    with ThreadPoolExecutor(APPROVALS + 10) as pool:
        try:
            healthy = [pool.submit(neighbours.stay_healthy, client) for client in ("near", "far")]
            healthy.append(pool.submit(asyncio.run, neighbours.stay_healthy_async()))
            asking = [pool.submit(neighbours.tools.call, "asking_count") for _ in range(APPROVALS)]
            before = psutil.Process().memory_info().rss // 2**20
            neighbours.flood()
            troubles = (neighbours.hang_a_listing, neighbours.get_stuck, neighbours.freeze, neighbours.fork)
            for trouble in [pool.submit(each) for each in troubles]:
                trouble.result()
            after = psutil.Process().memory_info().rss // 2**20
        finally:
            neighbours.over.set()
            Path("over").touch()
    calls = [each.result() for each in healthy]
    print(f"\nHealthy calls: {calls}. MiB: {before}, then {after}.")
    assert min(calls) > 50
    assert {int(each.result().text) for each in asking} == set(range(1, APPROVALS + 1))
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []
    assert after < before + 100


@pytest.mark.anyio
async def test_healthy_tenants_see_no_error_beside_the_worst(make, web, caplog):
    async def stay_healthy(tenant, name):
        number = 0
        while not worst.done():
            number += 1
            assert (await tools.call(name, {"text": str(number)}, context={"tenant_id": tenant})).text == str(
                number
            )
            await asyncio.sleep(0.005)
        return number

    async def use_the_worst():
        with di_mcp.tool_context(tenant_id="worst"):
            for _ in range(ROUNDS_OF_THE_WORST):
                tools.invalidate_cache()
                await ModelTools(tools, "anthropic").definitions()
                await tools.search("find a record")
                calls = [
                    {"type": "tool_use", "id": name, "name": f"{name}_t0", "input": {}}
                    for name in servers["worst"]
                ]
                (message,) = await ModelTools(tools, "anthropic").run(calls, timeout=20)
                assert len(message["content"]) == len(calls)

    with greedy.running() as origin:
        good = {"crm": {"url": web("legacy").url}}
        servers = {"worst": greedy.worst_tenant(origin), "acme": good, "globex": good}
        tools = make(
            {"ours": {"url": web().url}}, tenant_clients=servers.get, tenants={"allow": "127.0.0.1"}
        ).tools()
        process = psutil.Process()
        before, worst = process.memory_info().rss // 2**20, asyncio.ensure_future(use_the_worst())
        healthy = [("acme", "crm_echo"), ("globex", "crm_echo"), ("acme", "ours_echo")]
        calls = await asyncio.gather(*(stay_healthy(*each) for each in healthy))
        await worst
        after, port = process.memory_info().rss // 2**20, int(origin.rpartition(":")[2])
        eventually(lambda: sum(each.raddr[1:] == (port,) for each in process.net_connections()) < 50)
    print(f"\nHealthy calls: {calls}. MiB: {before}, then {after}.")
    assert min(calls) > 50
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []
    assert after < before + 300  # That is the peak, with what the application was handed and has dropped.
