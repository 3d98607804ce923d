"""A fork at an awkward moment."""

import json

import pytest

from tests.support import warm
from tests.support.helpers import run_python, stdio

SET_UP = """
import json, os, sys, threading, warnings, di_mcp
warnings.simplefilter("ignore", DeprecationWarning)
container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients={"srv": json.loads(sys.argv[1])}))
tools = container.sync_tools()
"""
DURING_IMPORT = f"""{SET_UP}
importing = threading.Event()

class Slow:
    def find_spec(self, name, *_):
        if name.startswith(sys.argv[2]) and not importing.is_set():
            importing.set()
            threading.Event().wait(0.5)

sys.meta_path.insert(0, Slow())
threading.Thread(target=tools.get_tool_callbacks).start()
assert importing.wait(30)
if os.fork() == 0:
    print(tools.call("srv_echo", {{"text": "child"}}, timeout=20).text, flush=True)
    os._exit(0)
assert os.wait()[1] == 0
print(tools.call("srv_echo", {{"text": "parent"}}).text)
"""
WITH_IDLE_CHILD = f"""{SET_UP}
import httpx, psutil
if sys.argv[2] == "httpx":
    container.http_client_factory.override(lambda settings: httpx.AsyncClient())
tools.call("srv_echo")
container.sync_clients()["srv"].close()
container.sync_clients()["srv"].start()
tools.call("srv_echo")
files = [open(sys.executable, "rb") for _ in range(10)]  # Some take the numbers of closed sockets.
if os.fork() == 0:
    print(len(psutil.Process().net_connections("tcp")), all(file.read(1) for file in files), flush=True)
    os._exit(0)
os.wait()
print(len(psutil.Process().net_connections("tcp")) > 0, tools.call("srv_echo", {{"text": "works"}}).text)
"""


@pytest.mark.posix
@pytest.mark.parametrize("module", ["uvloop.", "httpx.", "httptools."])
def test_a_fork_during_the_first_connection_leaves_both_working(web, module):
    done = run_python(DURING_IMPORT, json.dumps({"url": web().url}), module, imported=warm.LIBRARY)
    assert done.stdout == "child\nparent\n"


@pytest.mark.parametrize("transport", ["default", "httpx"])
@pytest.mark.posix
def test_a_child_keeps_none_of_its_parents_sockets_and_all_its_files(web, transport):
    assert (
        run_python(WITH_IDLE_CHILD, json.dumps({"url": web().url}), transport, imported=warm.LIBRARY).stdout
        == "0 True\nTrue works\n"
    )


@pytest.mark.posix
def test_forks_while_processes_are_being_started_hold_up_nothing():
    script = f"""{SET_UP}
client, done = container.sync_clients()["srv"], threading.Event()

def restart():
    for _ in range(15):
        client.start()
        client.close()
    done.set()

threading.Thread(target=restart).start()
reading, writing = os.pipe()
for _ in range(150):
    if os.fork() == 0:  # It lives until the end, with whatever it has inherited.
        os.close(writing)
        os.read(reading, 1)
        os._exit(0)
    if done.wait(0.003):
        break
print(done.wait(60))
os.close(writing)
"""
    assert run_python(script, json.dumps(stdio()), imported=warm.LIBRARY).stdout == "True\n"
