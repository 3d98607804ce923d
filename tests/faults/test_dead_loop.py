"""An I/O loop that breaks."""

import json

from tests.support import warm
from tests.support.helpers import eventually, is_running, run_python, stdio

HOST = """
import asyncio, json, sys, di_mcp
container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients={"srv": json.loads(sys.argv[1])}))
client = container.sync_clients()["srv"]
print(client.call_tool("process").data["pid"])

def break_the_loop(*_, **__):
    def run_forever():
        raise OSError("no more polling")
    loop = asyncio.get_running_loop()
    loop.run_forever = run_forever
    loop.stop()

def attempt(call):
    try:
        call()
    except di_mcp.MCPError as error:
        print(json.dumps([type(error).__name__, error.may_have_run, str(error)]))

client.events.progress.connect(break_the_loop)
attempt(lambda: client.call_tool("hang"))
attempt(lambda: asyncio.run(client.aio.call_tool("count")))
container.shutdown_resources()
container.init_resources()
attempt(lambda: container.sync_clients()["srv"].call_tool("count"))
"""


def test_a_dead_io_thread_fails_the_call_under_way_and_every_later_one():
    done = run_python(HOST, json.dumps(stdio() | {"timeout": "1h"}), imported=warm.LIBRARY)
    pid, *errors = map(json.loads, done.stdout.splitlines())
    assert [error[:2] for error in errors] == [
        ["CallInterruptedError", True],
        ["ClientClosedError", False],
        ["ClientClosedError", False],
    ]
    for _, _, message in errors:
        assert message.startswith("Client 'srv': di-mcp's io thread has died of OSError('no more polling')")
        assert "Restart the process" in message
    assert "in run_forever" in done.stderr
    eventually(lambda: not is_running(pid))
