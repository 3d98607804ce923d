import asyncio
import threading
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from dependency_injector import containers, providers
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from di_mcp import ClientClosedError, ConnectError, MCPContainer, MCPSettings, UsageError, health
from di_mcp.integrations.asgi import lifespan
from tests.support.helpers import eventually, is_running, journal, stdio

pytestmark = pytest.mark.anyio
REQUIRED = {"required": True}


async def test_it_wraps_the_applications_lifespan_under_a_real_server(make):
    container, seen = make({"srv": stdio() | REQUIRED}), []

    @asynccontextmanager
    async def own(app):
        seen.append(health(container).ready)
        yield {"greeting": "hello"}
        seen.append((await container.tools().call("srv_echo", {"text": "still open"})).text)

    async def view(request):
        process = await container.tools().call("srv_process")
        return JSONResponse([request.state.greeting, process.data["pid"]])

    app = Starlette(routes=[Route("/", view)], lifespan=lifespan(container, own))
    server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_config=None, ws="none"))
    serving = asyncio.create_task(server.serve())
    await asyncio.to_thread(eventually, lambda: server.started)
    port = server.servers[0].sockets[0].getsockname()[1]
    async with httpx.AsyncClient() as http:
        greeting, pid = (await http.get(f"http://127.0.0.1:{port}/")).json()
    server.should_exit = True
    await serving
    assert (greeting, seen) == ("hello", [True, "still open"])
    assert not is_running(pid)


async def test_the_loop_runs_while_a_server_starts_and_the_lifespan_can_run_twice(make, tmp_path):
    go = tmp_path / "go"
    container = make({"srv": stdio(wait_for_file=go) | REQUIRED | {"startup_timeout": 10}})
    asyncio.get_running_loop().call_later(0.1, go.touch)  # A blocked loop would never let it start.
    run = lifespan(container)
    for _ in range(2):
        async with run(None) as state:
            assert (state, health(container).ready) == (None, True)
        assert not health(container).ready


async def test_the_loop_runs_during_shutdown(make):
    container, loop, answered = make(), asyncio.get_running_loop(), threading.Event()

    class NeedsTheLoop:
        is_alive = False

        def start(self):
            pass

        def close(self):
            loop.call_soon_threadsafe(answered.set)
            self.was_answered = answered.wait(10)

    async with lifespan(container)(None):
        resource = container.managed().add(NeedsTheLoop())
    assert resource.was_answered


async def test_a_failed_start_shuts_down(make):
    container = make({"bad": {"command": "no-such-program", **REQUIRED}})
    with pytest.raises(ConnectError, match="no-such-program"):
        async with lifespan(container)(None):
            pytest.fail("it started")
    with pytest.raises(ClientClosedError):
        await container.tools().get_tool_callbacks()


async def test_a_failure_of_the_applications_lifespan_shuts_down(make, tmp_path):
    container = make({"srv": stdio(journal=tmp_path / "log") | REQUIRED})
    with pytest.raises(ZeroDivisionError):
        async with lifespan(container, lambda app: 1 / 0)(None):
            pytest.fail("it started")
    assert not is_running(journal(tmp_path / "log")[0]["pid"])


async def test_an_applications_resources_start_in_order_and_async_ones_on_the_loop():
    log, loop = [], asyncio.get_running_loop()

    async def pool(tools):
        log.append(("pool", asyncio.get_running_loop() is loop))
        yield "pool"
        log.append((await tools.call("srv_echo", {"text": "pool closed"})).text)

    def repository(pool):
        log.append(f"repository on {pool}")
        yield
        log.append("repository closed")

    def blocking():
        log.append(("blocking", threading.current_thread() is threading.main_thread()))
        yield
        raise RuntimeError("cannot close")

    class App(containers.DeclarativeContainer):
        mcp = providers.Container(
            MCPContainer, settings=providers.Object(MCPSettings(clients={"srv": stdio() | REQUIRED}))
        )
        own_pool = providers.Resource(pool, mcp.tools)
        own_repository = providers.Resource(repository, own_pool)
        own_blocking = providers.Resource(blocking)

    app = App()
    with pytest.raises(RuntimeError, match="cannot close"):
        async with lifespan(app)(None):
            pid = (await app.mcp.tools().call("srv_process")).data["pid"]
    assert log == [
        ("blocking", False),
        ("pool", True),
        "repository on pool",
        "repository closed",
        "pool closed",
    ]
    assert not is_running(pid)


def test_a_container_class_is_refused():
    with pytest.raises(UsageError, match="Pass an instance"):
        lifespan(MCPContainer)


async def test_a_start_that_is_cancelled_leaves_no_server(make, tmp_path):
    container = make(
        {
            "srv": stdio(
                journal=tmp_path / "log", results={"server/discover": "silence", "initialize": "silence"}
            )
            | REQUIRED
        }
    )
    starting = asyncio.create_task(lifespan(container)(None).__aenter__())
    [first, *_] = await asyncio.to_thread(eventually, lambda: journal(tmp_path / "log"))
    starting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await starting
    assert not is_running(first["pid"])
