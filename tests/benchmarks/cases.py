"""One measurement in a process of its own. Usage: python -m tests.benchmarks.cases NAME JSON-ARGUMENTS"""

import asyncio
import json
import sys
import time
import tracemalloc
from pathlib import Path

from tests.benchmarks import contenders
from tests.benchmarks.contenders import client_settings, container_of

HELLO = {"text": "hello"}
WARM_UP, DURATION = 0.3, 1.0


async def calls_per_second(contender, target, callers):
    async def caller(until):
        count = 0
        while time.perf_counter() < until:
            assert (await call(HELLO)).content[0].text == "hello"
            count += 1
        return count

    async with getattr(contenders, contender)(target) as call:
        for seconds in (WARM_UP, DURATION):
            started = time.perf_counter()
            total = sum(await asyncio.gather(*(caller(started + seconds) for _ in range(callers))))
            rate = total / (time.perf_counter() - started)
    return rate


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
        for seconds in (WARM_UP, DURATION):
            started = time.perf_counter()
            rate = sum(pool.map(caller, [started + seconds] * threads)) / (time.perf_counter() - started)
    return rate


async def cold_start(contender, launched):
    """Return the seconds from the launch of this interpreter to the first result, and its peak MiB."""
    async with getattr(contenders, contender)("stdio") as call:
        assert (await call(HELLO)).content[0].text == "hello"
        seconds = time.time() - launched
        # Not ru_maxrss, which a process inherits from its parent.
        return seconds, int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def cached_lookup():
    with container_of({"s": client_settings(tools=1000)}) as container:
        tools = container.tools()
        assert len(await tools.get_tool_callbacks()) == 1000
        started = time.perf_counter()
        for _ in range(50_000):
            await tools.get_tool_callbacks()
        return (time.perf_counter() - started) / 50_000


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


if __name__ == "__main__":
    print(json.dumps(asyncio.run(globals()[sys.argv[1]](**json.loads(sys.argv[2])))))
