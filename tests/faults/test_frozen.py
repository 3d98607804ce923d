"""A process that is alive and answers nothing."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import di_mcp
from tests.support.helpers import Heard, eventually, is_running, journal, stdio

ERAS = pytest.mark.parametrize("era", ["modern", "legacy"])
# Long enough for a restart to have happened, with the shortened wait for the ping.
VERDICT = 2.5


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch):
    monkeypatch.setattr("di_mcp.transports.stdio.freeze.PING_SECONDS", 1)


def pid_of(client):
    return client.call_tool("process").data["pid"]


def let_time_out(client, times, tool="echo"):
    for _ in range(times):
        with pytest.raises(di_mcp.RequestTimeoutError):
            client.call_tool(tool, timeout=0.05)


@ERAS
@pytest.mark.posix
def test_it_is_restarted_and_a_call_that_it_never_read_goes_to_the_next(connect, era):
    client = connect(stdio(era))
    frozen, disconnected = pid_of(client), Heard(client.events.disconnected)
    os.kill(frozen, signal.SIGSTOP)
    let_time_out(client, 4)
    assert pid_of(client) != frozen
    assert "had stopped answering" in str(disconnected.next()[1]["error"])
    assert not is_running(frozen)


@pytest.mark.posix
def test_it_is_no_longer_alive_with_no_further_call(connect):
    client = connect(stdio())
    disconnected = Heard(client.events.disconnected)
    os.kill(pid_of(client), signal.SIGSTOP)
    let_time_out(client, 3)
    disconnected.next()
    assert not client.is_alive


@pytest.mark.parametrize("sent", ["before", "after"])
def test_one_that_is_busy_with_a_call_is_left_alone(connect, sent):
    client = connect(stdio("legacy", results={"ping": "silence"}, journal="log"))
    pid = pid_of(client)
    with ThreadPoolExecutor() as pool:
        let_time_out(client, 3 * (sent == "after"), "hang")
        long = pool.submit(client.call_tool, "busy", {"until": "go"})
        eventually(lambda: any(each["params"]["name"] == "busy" for each in journal("log", "tools/call")))
        let_time_out(client, 3 * (sent == "before"))
        wait([long], timeout=VERDICT)
        Path("go").touch()
        assert long.result().text == "done"
    assert pid_of(client) == pid


@ERAS
def test_one_that_answers_the_ping_is_left_alone(connect, era):
    client, lost = connect(stdio(era, journal="log")), threading.Event()
    pid, before = pid_of(client), len(journal("log"))
    client.events.disconnected.connect(lambda *_, **__: lost.set(), weak=False)
    let_time_out(client, 3, "hang")
    assert not lost.wait(VERDICT)
    assert {"modern": "server/discover", "legacy": "ping"}[era] in [
        each["method"] for each in journal("log")[before:]
    ]
    assert pid_of(client) == pid


@pytest.mark.anyio
async def test_calls_that_were_cancelled_cast_no_suspicion(make):
    client = make({"srv": stdio("legacy", results={"ping": "silence"}, journal="log")}).clients()["srv"]
    await client.start()
    for _ in range(5):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("hang"), 0.05)
    await client.call_tool("count")
    assert journal("log", "ping") == []
