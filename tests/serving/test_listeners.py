"""What hosts that listen for changes can cost a server, and that they do not hold up its end."""

import asyncio
import json
import signal
import subprocess
from contextlib import asynccontextmanager
from itertools import islice

import anyio
import httpx
import pytest
from mcp.server.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS

from di_mcp.integrations.server import as_server, changes
from di_mcp.tools.sources import ServerSource
from tests.serving.hosts import Changes, listed
from tests.support import warm
from tests.support.helpers import PATIENCE, eventually, stdio

pytestmark = pytest.mark.anyio
ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}
HEADERS = {"mcp-protocol-version": "2026-07-28", "mcp-method": "subscriptions/listen"}


def listen_request(caller=None, **wanted):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "caller": caller or {},
    }
    params = {"notifications": {"toolsListChanged": True, **wanted}, "_meta": meta}
    return {"jsonrpc": "2.0", "id": 7, "method": "subscriptions/listen", "params": params}


class Stream:
    """A host's request to an ASGI application. Nothing is buffered: a message waits until it is read."""

    def __init__(self, app, request):
        self._incoming, self._outgoing = asyncio.Queue(), asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": json.dumps(request).encode()})
        headers = HEADERS | {"host": "localhost:1", "accept": "*/*", "content-type": "application/json"}
        scope = {"type": "http", "method": "POST", "path": "/mcp", "query_string": b""}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        self._task = asyncio.create_task(app(scope, self._incoming.get, self._send))

    async def _send(self, message):
        if b"{" in (body := message.get("body", b"")):
            self._outgoing.put_nowait(json.loads(body[body.index(b"{") :]))
            await self._outgoing.join()

    @property
    def has_message(self):
        return not self._outgoing.empty()

    async def read(self):
        message = await asyncio.wait_for(self._outgoing.get(), PATIENCE)
        self._outgoing.task_done()
        return message

    async def leave(self):
        self._incoming.put_nowait({"type": "http.disconnect"})
        await self._task


@asynccontextmanager
async def serving(container):
    """Gives `listen(caller, **wanted)`, which returns a stream and its first message."""
    server = as_server(container.tools(), context=lambda ctx: ctx.meta["caller"])
    app, streams = server.streamable_http_app(), []

    async def listen(caller, **wanted):
        streams.append(stream := Stream(app, listen_request(caller, **wanted)))
        return stream, await stream.read()

    async with server.session_manager.run():
        try:
            yield listen
        finally:
            for stream in streams:
                await stream.leave()


@pytest.fixture
def with_tenants(make, web):
    """Each tenant has a server of its own, under the same name."""
    return make(tenant_clients=lambda tenant: {"crm": {"url": web().url}}, tenants={"allow": ["127.0.0.1"]})


async def test_only_changes_of_tools_are_promised_and_a_large_request_is_not_kept(make):
    async with serving(make()) as listen:
        _, opening = await listen({}, promptsListChanged=True, resourceSubscriptions=["note://one"])
        granted = {"toolsListChanged": True}
        assert opening["params"] == {"notifications": granted, "_meta": {SUBSCRIPTION_ID_META_KEY: 7}}
        _, refusal = await listen({}, resourceSubscriptions=["note://one"] * 10_000)
        assert refusal["error"]["code"] == INVALID_PARAMS


@pytest.mark.parametrize(
    "greedy",
    [[ACME | {"user_id": number} for number in range(3)], [{"user_id": "bob"}] * 3],
    ids=["one tenant's users", "one user"],
)
async def test_one_tenant_or_user_cannot_take_all_places(make, monkeypatch, greedy):
    monkeypatch.setattr(changes, "MAX_LISTENERS_OF_ONE", 2)
    monkeypatch.setattr(changes, "MAX_LISTENERS", 3)
    async with serving(make()) as listen:
        opened = [await listen(caller) for caller in (*greedy, GLOBEX, {"user_id": "ann"})]
        codes = [first.get("error", {}).get("code") for _, first in opened]
        assert codes == [None, None, INTERNAL_ERROR, None, INTERNAL_ERROR]
        await opened[0][0].leave()
        assert "error" not in (await listen(greedy[2]))[1]


async def test_a_host_that_has_left_is_forgotten(make, mount, monkeypatch):
    asked = []
    monkeypatch.setattr(changes.Listener, "note_change", lambda listener: asked.append(listener))
    container = make({"s": stdio()})

    def count_listeners():
        asked.clear()
        container.events().reloaded.send()
        return len(asked)

    async with mount(container.tools())({}) as host, Changes().listen(host):
        await listed(host)
        assert count_listeners() == 1
    await anyio.to_thread.run_sync(eventually, lambda: count_listeners() == 0)


async def test_notices_do_not_pile_up_for_a_stuck_host_and_others_get_theirs(with_tenants, monkeypatch):
    monkeypatch.setattr(changes, "_PAUSE_FOR_EACH", 0)
    changed = with_tenants.events().tenant_changed
    async with serving(with_tenants) as listen:
        (stuck, _), (reading, _) = await listen(ACME), await listen(ACME)
        for _ in range(50):
            changed.send("acme")
            assert (await reading.read())["method"] == "notifications/tools/list_changed"
        notices = 0
        while stuck.has_message:
            await stuck.read()
            notices += 1
            marker, _ = await listen(
                GLOBEX
            )  # Notices go out in turn, so any further one comes before its own.
            changed.send("globex")
            await marker.read()
            await marker.leave()
        assert 1 <= notices <= 4  # One at each step between the listener and the socket.


async def test_a_tenants_endless_changes_cost_little_and_concern_no_other(with_tenants, monkeypatch):
    looks, cached, tools = [], ServerSource.cached, with_tenants.tools()
    for caller in (ACME, GLOBEX):
        await tools.get_tool_callbacks(context=caller)
    monkeypatch.setattr(ServerSource, "cached", lambda *args: looks.append(args[1]) or cached(*args))
    async with serving(with_tenants) as listen:
        (acme, _), (globex, _) = await listen(ACME), await listen(GLOBEX)
        await tools.call("crm_add_tool", {"name": "new"}, context=ACME)
        await acme.read()
        assert GLOBEX not in looks
        looks.clear()
        for _ in range(1000):
            with_tenants.events().tools_changed.send("crm", tenant="acme")
        await acme.read()
        assert (looks, globex.has_message) == ([ACME], False)


async def test_notices_to_many_hosts_leave_the_loop_to_other_requests(with_tenants, monkeypatch):
    monkeypatch.setattr(changes, "_PAUSE_BETWEEN_HOSTS", 10 * PATIENCE)
    async with serving(with_tenants) as listen:
        first, *others = [(await listen(ACME))[0] for _ in range(5)]
        with_tenants.events().tenant_changed.send("acme")
        await first.read()
        assert "error" not in (await listen(GLOBEX))[1]
        assert not any(each.has_message for each in others)


# It serves its tools at /mcp, and is a client of another MCP server of its own, at /own/mcp.
APPLICATION = """
import contextlib, socket, uvicorn
from fastapi import FastAPI
from mcp.server import MCPServer
from di_mcp import MCPContainer, MCPSettings
from di_mcp.integrations.asgi import lifespan
from di_mcp.integrations.server import as_server

listener = socket.create_server(("127.0.0.1", 0))
origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
container = MCPContainer(settings=MCPSettings(clients={"own": {"url": f"{origin}/own/mcp"}}))
own, gateway = MCPServer("own"), as_server(container.tools())
own.add_tool(lambda: "hello", name="greet")

@contextlib.asynccontextmanager
async def both(app):
    async with own.session_manager.run(), gateway.session_manager.run():
        yield

app = FastAPI(lifespan=lifespan(container, both))

@app.get("/greet")
async def greet():
    return (await container.tools().call("own_greet")).text

app.mount("/own", own.streamable_http_app())
app.mount("/", gateway.streamable_http_app())
print(origin, flush=True)
uvicorn.Server(uvicorn.Config(app, ws="none", access_log=False)).run([listener])
"""


@pytest.mark.posix
def test_uvicorn_stops_although_a_host_and_the_application_itself_are_listening():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*warm.python(warm.SERVERS), "-c", APPLICATION], **pipes) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().strip(), timeout=PATIENCE) as http:
                assert http.get("/greet").json() == "hello"
                with http.stream("POST", "/mcp", json=listen_request(), headers=HEADERS) as stream:
                    process.send_signal(signal.SIGTERM)
                    # Bounded, since the server's pings would keep a stream that never ends alive.
                    *_, last = (line for line in islice(stream.iter_lines(), 8) if line.startswith("data:"))
            assert json.loads(last.removeprefix("data:"))["result"]["_meta"][SUBSCRIPTION_ID_META_KEY] == 7
            assert "Application shutdown complete" in process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
