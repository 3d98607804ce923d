"""The Flask and Celery examples under the real programs, which fork."""

import gc
import shutil
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.interop.programs import EXAMPLES, running
from tests.support.helpers import (
    PATIENCE,
    eventually,
    held_port,
    is_running,
    journal,
    stdio,
    write_config,
)

pytestmark = pytest.mark.interop


@pytest.fixture
def servers_called(tmp_path):
    """Points the example at the scriptable server. Gives the processes of it that have had a call."""
    log = tmp_path / "journal"
    write_config(clients={"demo": stdio(tools=["greet"], journal=log) | {"required": True}})
    return lambda method="tools/call": {entry["pid"] for entry in journal(log, method)}


def gunicorn(port):
    options = ["--preload", "--workers", "2", "--bind", f"127.0.0.1:{port}", "--no-control-socket"]
    return running("flask_app", "gunicorn", *options, "app:app")


def greeting(port):
    with suppress(httpx.ConnectError):
        response = httpx.get(f"http://127.0.0.1:{port}/greetings/world", timeout=PATIENCE)
        return response.raise_for_status().json()["greeting"]


def celery(redis_server, *options, **variables):
    quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    command = ["celery", "-A", "tasks", "worker", "--pool", "prefork", "--concurrency", "2", *quiet, *options]
    return running("celery_worker", *command, REDIS_URL=redis_server.url, **variables)


@pytest.fixture
def send_tasks(redis_server):
    from celery import Celery

    with Celery(broker=redis_server.url, backend=redis_server.url, set_as_current=False) as app:

        def send(*tenants):
            sent = [app.send_task("tasks.greet", [tenant, "world"]) for tenant in tenants]
            return [result.get(timeout=PATIENCE) for result in sent]

        yield send
        gc.collect()  # A result that is collected later would look for a Redis that has gone.
        app.backend.result_consumer.stop()
        app.backend.client.connection_pool.disconnect()


def owners(servers):
    return {psutil.Process(pid).ppid() for pid in servers}


def test_each_gunicorn_worker_has_its_own_server_and_leaves_the_masters_alone(servers_called):
    port = held_port()
    with gunicorn(port) as master:
        eventually(lambda: greeting(port) == "greet" and len(servers_called()) == 2)
        [masters_server] = servers_called("server/discover") - servers_called()
        assert owners([masters_server]) == {master.pid}
        workers = owners(servers_called())
        assert len(workers) == 2
        assert owners(workers) == {master.pid}

        leaving = min(servers_called())
        psutil.Process(leaving).parent().terminate()
        eventually(lambda: not is_running(leaving))
        eventually(lambda: greeting(port) == "greet" and len(servers_called()) == 3)
        assert all(map(is_running, {masters_server, *servers_called()} - {leaving}))


def test_a_gunicorn_worker_has_its_own_http_session(web):
    server, port = web("legacy", tools=["greet"]), held_port()
    write_config(clients={"demo": {"url": server.url, "required": True}})

    def sessions_called():
        headers = [request.headers for request in server.requests("tools/call")]
        return {value for each in headers for name, value in each.items() if name.lower() == "mcp-session-id"}

    with gunicorn(port):
        eventually(lambda: greeting(port) == "greet" and len(sessions_called()) == 2)
        assert len(server.requests("initialize")) == 3


def test_each_celery_process_has_its_own_server(redis_server, send_tasks, servers_called):
    with celery(redis_server) as main:
        eventually(lambda: send_tasks(*"abcd") == ["greet"] * 4 and len(servers_called()) == 2)
        workers = owners(servers_called())
        assert len(workers) == 2
        assert owners(workers) == {main.pid}


def test_a_recycled_celery_process_ends_its_http_session(redis_server, send_tasks, web):
    server = web("legacy", tools=["greet"])
    shutil.copy(EXAMPLES / "celery_worker/mcp.yaml", ".")
    with celery(redis_server, "--max-tasks-per-child", "1", DI_MCP_CLIENTS__DEMO__URL=server.url):
        assert send_tasks("acme", "globex") == ["greet", "greet"]
        assert {request.meta["tenant_id"] for request in server.requests("tools/call")} == {"acme", "globex"}
        assert len(server.requests("initialize")) == 2
        eventually(lambda: not server.sessions)
