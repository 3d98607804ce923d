"""100,000 calls from threads and tasks, while servers are killed at random."""

import asyncio
import gc
import json
import logging
import random
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

import di_mcp
from tests.support.helpers import ROOT, eventually, held_port, stdio

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

PHASES, CALLS_IN_PHASE, THREADS, TASKS = 10, 10_000, 6, 24
CALLS_BETWEEN_KILLS = 700
ANSWERED, UNKNOWN, UNDELIVERED = 1, 2, 3
WEB_SERVER = """
import sys, time
from tests.support.web import WebServer
WebServer("legacy", port=int(sys.argv[1]), journal=sys.argv[2])
time.sleep(600)
"""


class Soak:
    """Each call carries its own number, and every server writes what it receives to one journal."""

    def __init__(self, make, listening, journal):
        port = held_port()
        self._start_web = lambda: listening(
            [sys.executable, "-c", WEB_SERVER, str(port), journal], port, cwd=ROOT
        )
        self._web = self._start_web()
        self._random, self._killing = random.Random(1), threading.Lock()
        clients = {"modern": stdio(journal=journal), "legacy": stdio("legacy", journal=journal)}
        self.container = make(clients | {"web": {"url": f"http://127.0.0.1:{port}/mcp"}})
        self.outcomes = bytearray(PHASES * CALLS_IN_PHASE)
        self.kills = 0

    def run_phase(self, phase):
        numbers = iter(range(phase * CALLS_IN_PHASE, (phase + 1) * CALLS_IN_PHASE))

        async def from_tasks():
            await asyncio.gather(*(self._from_task(numbers) for _ in range(TASKS)))

        with ThreadPoolExecutor(THREADS + 1) as pool:
            threads = [pool.submit(self._from_thread, numbers) for _ in range(THREADS)]
            for work in [pool.submit(asyncio.run, from_tasks()), *threads]:
                work.result()

    def footprint(self):
        """Wait until every client has healed, and return MiB, descriptors, threads and objects."""
        for name in self.container.clients():
            eventually(lambda name=name: self._pid_of(name))
        gc.collect()
        process = psutil.Process()
        return (
            process.memory_info().rss // 2**20,
            process.num_fds(),
            process.num_threads(),
            len(gc.get_objects()),
        )

    def _from_thread(self, numbers):
        for number in numbers:
            if number % CALLS_BETWEEN_KILLS == 0:
                self._kill_one()
            try:
                self._judge(number, self.container.sync_tools().call(*self._call(number)))
            except di_mcp.MCPError as error:
                self._judge(number, error)

    async def _from_task(self, numbers):
        for number in numbers:
            if number % CALLS_BETWEEN_KILLS == 0:
                await asyncio.to_thread(self._kill_one)
            try:
                self._judge(number, await self.container.tools().call(*self._call(number)))
            except di_mcp.MCPError as error:
                self._judge(number, error)

    def _call(self, number):
        client = "web" if number % 10 == 0 else ("modern", "legacy")[number % 2]
        return f"{client}_echo", {"text": str(number)}

    def _judge(self, number, result):
        assert not isinstance(result, TimeoutError), "a call hung"
        if isinstance(result, di_mcp.OutcomeUnknownError):
            self.outcomes[number] = UNKNOWN
        elif isinstance(result, Exception):
            assert isinstance(result, di_mcp.ConnectError), result
            self.outcomes[number] = UNDELIVERED
        else:
            assert result.text == str(number), "a call got another's reply"
            self.outcomes[number] = ANSWERED

    def _pid_of(self, name):
        with suppress(di_mcp.ConnectError, di_mcp.OutcomeUnknownError):
            return self.container.sync_clients()[name].call_tool("process").data["pid"]

    def _kill_one(self):
        with self._killing:
            victim = self._random.choice(list(self.container.clients()))
            if victim == "web":
                self._web.kill()
                self._web.wait()
                self._web = self._start_web()
            elif pid := self._pid_of(victim):
                psutil.Process(pid).kill()
            else:
                return
            self.kills += 1


def test_no_hang_no_crossed_or_doubled_call_and_nothing_grows(make, listening, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "di_mcp")
    soak, footprints = Soak(make, listening, tmp_path / "journal"), []
    for phase in range(PHASES):
        soak.run_phase(phase)
        footprints.append(soak.footprint())
    soak.container.shutdown_resources()

    with (tmp_path / "journal").open() as lines:
        texts = (json.loads(line).get("params", {}).get("arguments", {}).get("text") for line in lines)
        received = Counter(map(int, filter(None, texts)))
    kinds = Counter(soak.outcomes)
    print(
        f"\n{soak.kills} kills: {kinds[ANSWERED]} answered, "
        f"{kinds[UNKNOWN]} unknown, {kinds[UNDELIVERED]} not sent"
    )
    print("MiB, descriptors, threads and objects after each phase:", *footprints)
    assert max(received.values()) == 1, "a call ran twice"
    misreported = [
        n for n, kind in enumerate(soak.outcomes) if kind != UNKNOWN and received[n] != (kind == ANSWERED)
    ]
    assert misreported == []
    assert caplog.records == []
    assert soak.kills > 100
    assert kinds[ANSWERED] > 0.85 * len(soak.outcomes)
    early, late = (map(max, zip(*part, strict=True)) for part in (footprints[1:4], footprints[-3:]))
    # Idle HTTP connections come and go, so descriptors may differ by one for each caller.
    for before, after, slack in zip(early, late, (10, THREADS + TASKS, 1, 5000), strict=True):
        assert after <= before + slack
