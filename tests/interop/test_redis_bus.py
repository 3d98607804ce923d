"""Invalidation across processes, on a real Redis."""

import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import redis

from di_mcp import MCPSettings, StateLostError
from tests.integrations.test_results import ACME, GLOBEX, SMALL, Reader, log
from tests.support.helpers import Heard, cli, eventually, names, run_python, stdio, write_config
from tests.support.server import tool

pytestmark = pytest.mark.interop

WORKER = """
import di_mcp, sys
container = di_mcp.MCPContainer()
container.events().tools_changed.connect(lambda name: print("changed", name, flush=True), weak=False)
for line in sys.stdin:
    print(*(each.name for each in container.sync_tools().get_tool_callbacks()), flush=True)
"""


def listeners(redis_server):
    with redis.Redis.from_url(redis_server.url) as connection:
        return connection.pubsub_numsub("di-mcp:0:tools-changed")[0][1]


def test_every_worker_hears_the_command_and_invalidate_cache(web, redis_server):
    silent, other = web(tools=["old"]), web(tools=["x"])
    write_config(clients={"s": {"url": silent.url}, "o": {"url": other.url}}, redis_url=redis_server.url)

    def listed():
        for worker in workers:
            print(file=worker.stdin, flush=True)
        return {worker.stdout.readline() for worker in workers}

    with ExitStack() as stack:
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [
            stack.enter_context(subprocess.Popen([sys.executable, "-c", WORKER], **options)) for _ in range(3)
        ]
        assert listed() == {"s_old o_x\n"}
        eventually(lambda: listeners(redis_server) == 3)
        silent.tools = [tool("new")]
        assert listed() == {"s_old o_x\n"}
        assert cli("invalidate", "s").stdout == "Told 3 processes.\n"
        assert {worker.stdout.readline() for worker in workers} == {"changed s\n"}
        assert listed() == {"s_new o_x\n"}
        silent.tools = [tool("newer")]
        run_python("import di_mcp; di_mcp.MCPContainer().tools().invalidate_cache('s')")
        assert {worker.stdout.readline() for worker in workers} == {"changed s\n"}
        assert listed() == {"s_newer o_x\n"}
    assert len(other.requests("tools/list")) == 3


def test_calls_go_on_while_redis_is_down_and_its_return_invalidates(make, web, redis_server, caplog):
    server = web(tools=["old"])
    write_config(clients={"s": {"url": server.url}}, redis_url=redis_server.url)
    container = make(settings=MCPSettings.load())
    tools = container.sync_tools()
    assert names(tools) == ["s_old"]
    eventually(lambda: listeners(redis_server))
    redis_server.stop()
    eventually(lambda: "Redis is down" in caplog.text)
    tools.invalidate_cache()
    assert tools.call("s_old").text == "old"
    done = cli("invalidate")
    assert (done.returncode, "Redis cannot be reached" in done.stderr) == (1, True)
    heard, server.tools = Heard(container.events().tools_changed), [tool("missed")]
    redis_server.start()
    heard.next()
    assert names(tools) == ["s_missed"]


def test_a_script_that_only_sends_tenant_changed_is_heard(make, redis_server):
    write_config(clients={"s": stdio()}, redis_url=redis_server.url)
    container = make(settings=MCPSettings.load())
    names(container.sync_tools())
    eventually(lambda: listeners(redis_server))
    heard = Heard(container.events().tenant_changed)
    run_python("import di_mcp; di_mcp.MCPContainer().events().tenant_changed.send('acme')")
    assert heard.next()[0] == "acme"


def test_a_stateful_caller_who_reaches_another_worker_is_told(make, redis_server):
    clients = {"s": stdio() | {"per": "chat", "stateful": True}}
    here, there = (make(clients, redis_url=redis_server.url).sync_tools() for _ in range(2))
    acme, globex = ({"tenant_id": tenant, "chat": "1"} for tenant in ("acme", "globex"))
    assert [here.call("s_count", context=acme).text for _ in range(2)] == ["1", "2"]
    assert there.call("s_count", context=globex).text == "1"
    with pytest.raises(StateLostError, match="not sent"):
        there.call("s_count", context=acme)
    assert there.call("s_count", context=acme).text == "1"
    with pytest.raises(StateLostError):  # The first worker's state is out of date.
        here.call("s_count", context=acme)
    assert here.call("s_count", context=acme).text == "1"
    there.release(**acme)
    assert [there.call("s_count", context=each).text for each in (acme, globex)] == ["1", "2"]


def test_a_tenants_change_and_a_release_reach_every_worker_once(make, web, redis_server):
    server, database = web("legacy", tools=["a"]), {}
    settings = MCPSettings(
        clients={"own": {"url": server.url, "per": "chat", "stateful": True}},
        tenant_clients=lambda tenant: database,
        tenants={"allow": "127.0.0.1"},
        redis_url=redis_server.url,
    )
    here, there = make(settings=settings), make(settings=settings)
    context = {"tenant_id": 7, "chat": "PLANTED"}
    assert names(here.sync_tools(), context=context | {"chat": "other"}) == ["own_a"]
    assert there.sync_tools().call("own_a", context=context).text == "a"
    assert names(there.sync_tools(), context=context) == ["own_a"]
    eventually(lambda: listeners(redis_server) == 2)
    heard = [Heard(each.events().tenant_changed) for each in (here, there)]
    with (
        redis.Redis.from_url(redis_server.url) as connection,
        connection.pubsub(ignore_subscribe_messages=True) as tap,
    ):
        tap.psubscribe("*")
        tap.get_message(timeout=30)
        database["crm"] = {"url": server.url}
        here.events().tenant_changed.send(7)
        assert heard[1].next()[0] == "7"
        eventually(lambda: names(there.sync_tools(), context=context) == ["own_a", "crm_a"])
        assert len(server.sessions) == 3
        here.sync_tools().release(tenant_id=7, chat="PLANTED")
        server.wait_for(lambda: len(server.sessions) == 2)
        assert there.sync_tools().call("own_a", context=context).text == "a"
        messages = [tap.get_message(timeout=30) for _ in range(2)]
    assert [each["channel"] for each in messages] == [b"di-mcp:0:tenant-changed", b"di-mcp:0:released"]
    assert ("PLANTED" in str(messages), len(heard[0].all)) == (False, 1)


def test_invalidations_wait_on_one_connection_while_redis_is_frozen(make, web, redis_server):
    container = make({"s": {"url": web(tools=["a"]).url}}, redis_url=redis_server.url)
    other = make({"s": {"url": web(tools=["a"]).url}}, redis_url=redis_server.url)
    assert names(container.sync_tools()) == names(other.sync_tools()) == ["s_a"]
    eventually(lambda: listeners(redis_server) == 2)
    heard = Heard(other.events().tenant_changed)
    with redis_server.frozen():
        for tenant in range(300):
            container.sync_tools().invalidate_cache()
            container.events().tenant_changed.send(tenant)
        container.sync_clients()["s"].ping()
        sockets = [
            each for each in psutil.Process().net_connections() if each.raddr[1:] == (redis_server.port,)
        ]
    assert len(sockets) <= 3
    assert [heard.next()[0] for _ in range(300)] == [str(tenant) for tenant in range(300)]


def test_a_kept_result_opens_in_another_worker_until_it_is_forgotten(make, redis_server):
    keys = {"local_tools": [log], "results": SMALL | {"keep": "1h"}, "redis_url": redis_server.url}
    here, there = Reader(make(**keys)), Reader(make(**keys))
    ours, theirs = here.keep(), here.keep(context=GLOBEX)
    assert "line 01500" in there.call("read_result", id=ours, find="line 01500")
    assert not there.can_read(ours, GLOBEX)
    there.container.sync_logins().forget(tenant_id=ACME["tenant_id"])
    assert (here.can_read(ours), here.can_read(theirs, GLOBEX)) == (False, True)
    with redis.Redis.from_url(redis_server.url) as connection:
        assert [0 < connection.ttl(key) <= 3601 for key in connection.scan_iter()] == [True] * 2
    redis_server.stop()
    assert "Ask the tool for less" in here.call("log")
