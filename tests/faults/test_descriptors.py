"""A process with few descriptors to spare."""

import json

import pytest

from tests.support import warm
from tests.support.helpers import run_python, stdio

pytestmark = pytest.mark.posix

SET_UP = """
import asyncio, json, os, resource, sys, di_mcp
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients=json.loads(sys.argv[1])))
tools = container.tools()
"""


def test_calls_wait_for_a_connection_and_leave_room_for_others(web):
    script = f"""{SET_UP}
async def main():
    began = asyncio.Semaphore(0)
    users = [{{"user": f"u{{n}}"}} for n in range(120)]
    for user in users:
        await tools.call("crowd_echo", context=user)
    note = lambda *_: began.release()
    calls = asyncio.gather(*(tools.call("crowd_wait", context=user, on_progress=note) for user in users * 2))
    for _ in range(8):
        await began.acquire()
    print((await tools.call("other_echo", {{"text": "remote"}})).text)
    print((await tools.call("local_echo", {{"text": "local"}})).text)
    await tools.call("other_release")
    print(*{{result.text for result in await calls}})

asyncio.run(main())
"""
    url = (server := web()).url
    clients = {"crowd": {"url": url, "per": "user"}, "other": {"url": url}, "local": stdio()}
    assert run_python(script, json.dumps(clients), imported=warm.LIBRARY).stdout.split() == [
        "remote",
        "local",
        "released",
    ]
    assert len({each.client_address for each in server.exchanges}) < 200  # Those that waited took used ones.


def test_with_none_left_each_error_names_the_limit(web):
    script = f"""{SET_UP}
clients = container.sync_clients()
clients["warm"].start()
clients["warm"].close()
held = []
try:
    while True:
        held.append(os.open(os.devnull, os.O_RDONLY))
except OSError:
    os.close(held.pop())
    os.close(held.pop())
for name in ("local", "remote"):
    try:
        clients[name].ping()
    except di_mcp.ConnectError as error:
        print(json.dumps(error.fix))
    if name == "local":  # It has given back the two that it took.
        held += [os.open(os.devnull, os.O_RDONLY) for _ in range(2)]
for each in held:
    os.close(each)
print(clients["local"].call_tool("count").text)
"""
    remote = {"url": web().url}
    clients = {"warm": remote, "remote": remote | {"startup_timeout": 0.5}, "local": stdio()}
    *fixes, count = run_python(script, json.dumps(clients), imported=warm.LIBRARY).stdout.splitlines()
    assert (["limit of 128 open files" in fix for fix in fixes], count) == ([True, True], "1")
