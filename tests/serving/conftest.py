import json
import socket
import threading
from contextlib import asynccontextmanager

import httpx2
import pytest
import uvicorn
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from di_mcp import Handlers
from di_mcp.integrations.server import as_server, ask_host
from tests.serving.hosts import Command
from tests.support.helpers import PATIENCE


@pytest.fixture(params=["auto", "legacy"], ids=["modern", "handshake"])
def mode(request):
    return request.param


@pytest.fixture
def gateway(make):
    """Builds containers whose servers' questions go to the host."""
    return lambda clients=None, **keys: make(clients, handlers=Handlers(elicitation=ask_host), **keys)


def from_header(ctx):
    return json.loads(ctx.request.headers["x-caller"])


@pytest.fixture
def mount(make, mode):
    """Serves a provider on loopback. It gives `connect(caller, **options)`, for a host of that caller."""
    started = []

    def start(provider, context=from_header, **app_options):
        app = as_server(provider, context=context).streamable_http_app(**app_options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        started.append((server, threading.Thread(target=server.run, args=([listener],), daemon=True)))
        started[-1][1].start()

        @asynccontextmanager
        async def connect(caller, token="of-the-host", **options):
            headers = {"x-caller": json.dumps(caller), "authorization": f"Bearer {token}"}
            async with (
                httpx2.AsyncClient(headers=headers, timeout=PATIENCE, verify=False) as http,
                Client(streamable_http_client(url, http_client=http), mode=mode, **options) as client,
            ):
                yield client

        return connect

    yield start
    for server, thread in started:
        server.should_exit = True
        thread.join(PATIENCE)


@pytest.fixture
def command():
    started = []

    def start(*args, **options):
        started.append(Command(*map(str, args), **options))
        return started[-1]

    yield start
    for each in started:
        with each.process:
            each.process.kill()
