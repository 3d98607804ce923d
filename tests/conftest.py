import gc
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from di_mcp import MCPContainer, MCPSettings
from tests.support import warm
from tests.support.helpers import accepts, eventually, held_port, stdio
from tests.support.web import WebServer

WAYS = ["stdio-modern", "stdio-legacy", "http-modern", "http-legacy", "sse-legacy"]


def pytest_ignore_collect(collection_path, config):
    """These tests import packages that are slow to load, or that only their own environment has."""
    for name in ("interop", "model"):
        if collection_path == config.rootpath / "tests" / name and config.getoption("markexpr") != name:
            return True
    return None


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("It needs POSIX.")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Many tests wait for a timeout, so it takes more workers than cores to keep the cores busy."""
    return (yield) + (0 if config.getoption("markexpr") == "interop" else 2)


def pytest_configure(config):
    """Keep a worker and its children on one core. Waking a thread on another core is slow."""
    if sys.platform == "linux" and (worker := getattr(config, "workerinput", None)):
        cores = sorted(os.sched_getaffinity(0))
        if worker["workercount"] > len(cores):
            os.sched_setaffinity(0, [cores[int(worker["workerid"].removeprefix("gw")) % len(cores)]])


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Workers take turns at each file, so that only the first compiles it and what it imports."""
    if not (isinstance(collector, pytest.Module) and hasattr(collector.config, "workerinput")):
        return (yield)
    from filelock import FileLock

    run_folder = Path(collector.config.getoption("basetemp")).parent
    with FileLock(run_folder / f"{collector.nodeid.replace('/', '.')}.lock"):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports many modules. The garbage collector would go through them all again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(10_000, 3, 3)  # Most of what a test makes is gone by then.
        gc.enable()


@pytest.fixture(autouse=True)
def _own_folder_and_variables(tmp_path, monkeypatch):
    """No test sees the developer's config, overrides or proxy."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.upper().startswith("DI_MCP_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def web():
    """Starts `WebServer`s, and stops them after the containers have closed."""
    started = []

    def start(era="modern", **options):
        started.append(WebServer(era, **options))
        return started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def make(web):
    """Builds containers from `clients` and other top-level settings, and shuts them down."""
    built = []

    def build(clients=None, *, settings=None, **keys):
        built.append(MCPContainer(settings=settings or MCPSettings(clients=clients or {}, **keys)))
        return built[-1]

    yield build
    for container in built:
        container.shutdown_resources()


@pytest.fixture
def connect(make):
    """Gives the sync client of a container with one client, named "srv"."""
    return lambda settings, **keys: make({"srv": settings | keys}).sync_clients()["srv"]


@pytest.fixture(params=WAYS)
def way(request, web):
    """The settings of a client on the scriptable server, over each transport and era in turn."""
    transport, era = request.param.split("-")
    if transport == "stdio":
        return stdio(era)
    server = web(era)
    return {"url": server.url if transport == "http" else f"{server.origin}/sse"}


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    """The start of a PATH on which `python`, `di-mcp` and `mcp-server-git` have done their imports."""
    folder, installed = tmp_path_factory.mktemp("programs"), Path(sys.executable).parent
    python, command = shlex.join(warm.python(warm.SERVERS)), shlex.quote(str(installed / "di-mcp"))
    git = warm.server(installed / "mcp-server-git")
    scripts = {
        "python": f'exec {python} "$@"',
        # The demo server has no imports to speak of.
        "di-mcp": f'[ "$1" = demo-server ] && exec {command} "$@"\nexec {python} {command} "$@"',
        "mcp-server-git": "exec env "
        + shlex.join([*map("=".join, git["env"].items()), git["command"], *git["args"]])
        + ' "$@"',
    }
    for name, script in scripts.items() if sys.platform == "linux" else ():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    return f"{folder}{os.pathsep}{installed}"


class RedisServer:
    def __init__(self, folder):
        self.port, self.folder = held_port(), folder
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def start(self):
        program = shutil.which("redis-server")
        assert program, "redis-server is not installed"
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(self.folder)]
        self._process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
        eventually(lambda: accepts(self.port))

    @contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture
def redis_server(tmp_path):
    """A real Redis on loopback, for tests marked `interop`."""
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def listening():
    """Starts a program that listens on the given port, and ends it afterwards."""
    started = []

    def start(command, port, **options):
        started.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, **options))
        eventually(lambda: accepts(port))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
