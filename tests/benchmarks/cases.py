"""One measurement in a process of its own. Usage: python -m tests.benchmarks.cases NAME JSON-ARGUMENTS"""

import asyncio
import json
import logging
import os
import sys
import time
import tracemalloc
from pathlib import Path
from statistics import median

from tests.benchmarks import contenders
from tests.benchmarks.contenders import client_settings, container_of

HELLO = {"text": "hello"}
TURN = 0.25


def turns():
    """Yield each time that it is this process's turn, which a line on its input says."""
    while sys.stdin.readline():
        yield time.perf_counter()


def report(calls, started):
    print(calls / (time.perf_counter() - started), flush=True)


async def calls_per_second(contender, target, callers, **options):
    async def caller(until):
        count = 0
        while time.perf_counter() < until:
            block = (await call(HELLO)).content[0]
            assert (block["text"] if contender == "aiomcp" else block.text) == "hello"
            count += 1
        return count

    async with getattr(contenders, contender)(target, **options) as call:
        for started in turns():
            report(sum(await asyncio.gather(*(caller(started + TURN) for _ in range(callers)))), started)


async def sync_calls_per_second(target, threads):
    from concurrent.futures import ThreadPoolExecutor

    def caller(until):
        count = 0
        while time.perf_counter() < until:
            assert tools.call("s_echo", HELLO).content[0].text == "hello"
            count += 1
        return count

    with container_of({"s": client_settings(target)}) as container, ThreadPoolExecutor(threads) as pool:
        tools = container.sync_tools()
        tools.get_tool_callbacks()
        for started in turns():
            report(sum(pool.map(caller, [started + TURN] * threads)), started)


async def cold_start(contender, launched):
    """Return the seconds from the launch of this interpreter to the first result, and its peak MiB."""
    async with getattr(contenders, contender)("stdio") as call:
        assert (await call(HELLO)).content[0].text == "hello"
        seconds = time.time() - launched
        # Not ru_maxrss, which a process inherits from its parent.
        return seconds, status("VmHWM") / 1024


async def cached_lookup():
    with container_of({"s": client_settings(tools=1000)}) as container:
        tools = container.tools()
        assert len(await tools.get_tool_callbacks()) == 1000
        started = time.perf_counter()
        for _ in range(50_000):
            await tools.get_tool_callbacks()
        return (time.perf_counter() - started) / 50_000


async def bounding(arguments):
    """Return the seconds to receive a result, and the further ones until a model's message is ready."""
    from di_mcp.integrations.model_apis import ModelTools

    with container_of({"s": client_settings()}) as container:
        tools, received = ModelTools(container.tools(), "anthropic"), []
        container.events().tool_called.connect(
            lambda *_, **__: received.append(time.perf_counter()), weak=False
        )
        await tools.definitions()
        started = time.perf_counter()
        messages = await tools.run([{"type": "tool_use", "id": "1", "name": "s_echo", "input": arguments}])
        ended = time.perf_counter()
        assert "characters were cut here" in messages[0]["content"][0]["content"]
        return received[0] - started, ended - received[0]


async def large_result(contender, target, size):
    async with getattr(contenders, contender)(target) as call:
        started = time.perf_counter()
        assert len((await call({"size": size})).content[0].text) == size
        return time.perf_counter() - started


async def discovery(clients=1, tools=1, delay=0, size=0, trace=False):
    """Return the seconds (with `trace`, peak bytes) to connect and list, or to fetch `size` bytes."""
    with container_of({"s": client_settings()}) as warm:  # So that imports count in neither size.
        await warm.tools().call("s_echo", HELLO)
    if trace:
        tracemalloc.start()
    started = time.perf_counter()
    with container_of(
        {f"s{n}": client_settings(tools=tools, delay=delay) for n in range(clients)}
    ) as container:
        assert len(await container.tools().get_tool_callbacks()) == clients * tools
        if size:
            started = time.perf_counter()
            assert len((await container.tools().call("s0_echo", {"size": size})).text) == size
        return tracemalloc.get_traced_memory()[1] if trace else time.perf_counter() - started


def tenants_container(target, own=None, **tenants):
    def two_clients(tenant):
        return {name: {"url": target, "auth": {"bearer": f"token-of-{tenant}"}} for name in ("crm", "wiki")}

    return container_of(
        own or {"s": {"url": target}}, tenant_clients=two_clients, tenants={"allow": "127.0.0.1", **tenants}
    )


async def use_tenant(tools, tenant):
    for name in ("crm_echo", "wiki_echo"):
        assert (await tools.call(name, HELLO, context={"tenant_id": tenant})).text == "hello"


async def many_tenants(target, count):
    """Return the most descriptors, threads and MiB that were seen, and the seconds for each tenant."""
    descriptors = threads = 0
    started = time.perf_counter()
    with tenants_container(target) as container:
        for tenant in range(count):
            await use_tenant(container.tools(), tenant)
            descriptors = max(descriptors, count_descriptors())
            threads = max(threads, status("Threads"))
        return descriptors, threads, status("VmHWM") / 1024, (time.perf_counter() - started) / count


async def adding_a_tenant(target, among):
    """Return the seconds for a new tenant's first calls. Either way, they have to evict two connections."""
    with tenants_container(target, max_connections=100) as container:
        for tenant in range(among):
            await use_tenant(container.tools(), tenant)
        started = time.perf_counter()
        for tenant in range(among, among + 100):
            await use_tenant(container.tools(), tenant)
        return (time.perf_counter() - started) / 100


async def rates_by_kind(target, callers):
    """Return the rates of a plain client, a `per` client and, over HTTP, a tenant's, in short turns."""
    context = {"tenant_id": "acme", "user_id": "u1", "token": "a-users-token"}
    plain = client_settings(target)
    if target == "stdio":
        own, names = {"s": plain, "per": plain | {"per": "user_id"}}, ["s_echo", "per_echo"]
    else:
        per = plain | {"per": "user_id", "auth": {"bearer": "${context:token}"}}
        own, names = (
            {"s": plain | {"auth": {"bearer": "a-token"}}, "per": per},
            ["s_echo", "per_echo", "crm_echo"],
        )

    async def caller(name):
        for _ in range(256 // callers):
            assert (await tools.call(name, HELLO, context=context)).content[0].text == "hello"

    seconds = {name: [] for name in names}
    with tenants_container(target, own) as container:
        tools = container.tools()
        for name in names * 15:
            started = time.perf_counter()
            await asyncio.gather(*(caller(name) for _ in range(callers)))
            seconds[name].append(time.perf_counter() - started)
    return [256 / median(seconds[name]) for name in names]


async def beside_a_flood(kind):
    """Return the median and the 99th percentile of one client's calls, while another's server floods."""
    logging.basicConfig(level=logging.INFO, filename=os.devnull)
    is_remote = str(kind).startswith("http")
    noisy = client_settings(kind if is_remote else "stdio") | {"protocol": "2025-11-25"}
    with container_of({"s": client_settings(), "noisy": noisy}) as container:
        tools, seconds = container.tools(), []
        await tools.get_tool_callbacks()
        if kind and not is_remote:
            await tools.call("noisy_echo", {**HELLO, "flood": kind})
        until = time.perf_counter() + 2
        while (started := time.perf_counter()) < until:
            assert (await tools.call("s_echo", HELLO)).text == "hello"
            seconds.append(time.perf_counter() - started)
            await asyncio.sleep(0.002)
    return median(seconds), sorted(seconds)[len(seconds) * 99 // 100]


async def beside_a_tenant(target, only=None):
    """Return the MiB and the descriptors that the worst tenant keeps, and a neighbour's times meanwhile."""
    import ctypes
    import gc

    from di_mcp import tool_context
    from di_mcp.integrations.model_apis import ModelTools
    from tests.support import greedy

    async def neighbour():
        while True:
            started = time.perf_counter()
            await asyncio.sleep(0.002)  # Counted too, since it shows how long this loop is held.
            assert (await tools.call("s_echo", HELLO)).text == "hello"
            seconds.append(time.perf_counter() - started - 0.002)

    async def call(name):
        asked = {"type": "tool_use", "id": "1", "name": f"{name}_t0", "input": {}}
        await ModelTools(tools, "anthropic").run([asked], timeout=20)

    logging.disable(logging.WARNING)
    with greedy.running() as origin:
        servers = (
            {f"x{n}": {"url": f"{origin}/{only}/{n}"} for n in range(50)}
            if only
            else greedy.worst_tenant(origin)
        )
        keys = {"tenant_clients": lambda tenant: servers, "tenants": {"allow": "127.0.0.1"}}
        with container_of({"s": {"url": target}}, **keys) as container:
            tools, seconds = container.tools(), []
            await ModelTools(tools, "anthropic").definitions()
            await tools.search("echo")
            memory, descriptors = status("VmRSS"), count_descriptors()
            calling = asyncio.create_task(neighbour())
            with tool_context(tenant_id="worst"):
                await ModelTools(tools, "anthropic").definitions()
                await tools.search("find a record")
                await asyncio.gather(*map(call, servers))
            await asyncio.sleep(3)
            assert not calling.done()
            calling.cancel()
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)  # Or what was only passing through would count as kept.
            kept, seconds = (status("VmRSS") - memory) / 1024, sorted(seconds)
            return kept, count_descriptors() - descriptors, seconds[len(seconds) * 99 // 100], seconds[-1]


async def reconnecting(target, callers):
    """Return the seconds until that many callers have connected at once, and a neighbour's longest call."""
    clients = {"s": {"url": target}, "own": {"url": target, "per": "user_id", "max_callers": callers}}
    with container_of(clients) as container:
        tools, longest = container.tools(), 0
        await tools.call("s_echo", HELLO)
        began = time.perf_counter()
        everyone = asyncio.gather(
            *(tools.call("own_echo", HELLO, context={"user_id": n}) for n in range(callers))
        )
        while not everyone.done():
            started = time.perf_counter()
            await tools.call("s_echo", HELLO)
            longest = max(longest, time.perf_counter() - started)
        await everyone
        return time.perf_counter() - began, longest


def count_descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def status(key):
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](**json.loads(sys.argv[2])))))
