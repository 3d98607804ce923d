"""The I/O loop on Windows."""

import asyncio
import signal
import sys

import pytest

from tests.support.helpers import stdio

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="It needs Windows.")

BEYOND_SELECT = 520


@pytest.mark.anyio
async def test_more_calls_at_once_than_select_takes(make, web):
    server = web()
    client = make({"srv": {"url": server.url, "timeout": 100}}).clients()["srv"]
    calls = []

    def all_have_arrived():
        return len(server.requests("tools/call")) == len(calls)

    while len(calls) < BEYOND_SELECT:  # In steps, or the server's backlog would overflow.
        calls += [asyncio.create_task(client.call_tool("wait")) for _ in range(40)]
        await asyncio.to_thread(server.wait_for, all_have_arrived)
    server.gate.set()
    assert {result.text for result in await asyncio.gather(*calls)} == {"released"}


def test_the_application_keeps_its_signals(connect):
    assert connect(stdio()).call_tool("count").text == "1"
    assert signal.set_wakeup_fd(-1) == -1
