"""Small tools that many tests share."""

import atexit
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import psutil

from tests.support import warm
from tests.support.web import hold_a_port

ROOT = Path(__file__).parents[2]
SERVER = Path(__file__).with_name("stdio_server.py")
PATIENCE = 30
# With the project's own settings, which are strict, the tests use the cache that `tox -e types` has filled.
MYPY = ["mypy", f"--config-file={ROOT}/pyproject.toml", f"--cache-dir={ROOT}/.mypy_cache"]


def stdio(era="modern", **options):
    """Return a client's settings for the scriptable server. `serve_stdio` and `Server` have the options."""
    if (
        len(tools := json.dumps(options.get("tools"), default=str)) > 10_000
    ):  # Windows' command line is short.
        handle, options["tools_file"] = tempfile.mkstemp(".json")
        atexit.register(os.remove, options["tools_file"])
        with os.fdopen(handle, "w") as file:
            file.write(tools)
        del options["tools"]
    return {
        "command": sys.executable,
        "args": ["-S", str(SERVER), json.dumps({"era": era, **options}, default=str)],
    }


def journal(path, method=None):
    """Return what the server processes with `journal=path` have received."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [entry for entry in map(json.loads, lines) if method in (None, entry.get("method"))]


def names(provider, **options):
    return [callback.name for callback in provider.get_tool_callbacks(**options)]


class Heard:
    """Records a signal. `next()` waits for the next sending, and returns its sender and keywords."""

    def __init__(self, signal):
        self.all = []
        self._queue = queue.SimpleQueue()
        signal.connect(self._receive, weak=False)

    def _receive(self, sender, **keywords):
        self.all.append((sender, keywords))
        self._queue.put((sender, keywords))

    def next(self):
        return self._queue.get(timeout=PATIENCE)


def eventually(check):
    """Return the first true value of `check()`. Only for states that no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not (value := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def held_port():
    """Return a port that is ours until the run ends. It refuses connections until we start a server on it."""
    holder = hold_a_port()
    atexit.register(holder.close)
    return holder.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_python(code, *args, imported=None, **options):
    """Run a script in a new process, and return its output. It must exit with 0.

    With `imported`, one of the sets of modules in `warm`, it starts sooner and has those already.
    """
    python = warm.python(imported) if imported else [sys.executable]
    done = subprocess.run(
        [*python, "-c", textwrap.dedent(code), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=100,
        **options,
    )
    assert done.returncode == 0, done.stderr
    return done


def cli(*args, **options):
    """Run the command line in the current folder."""
    python = warm.python(warm.SERVERS if "serve" in args else warm.COMMAND)
    return subprocess.run(
        [*python, "-m", "di_mcp", *map(str, args)],
        capture_output=True,
        encoding="utf-8",
        timeout=100,
        **({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options,
    )


def write_config(path="mcp.yaml", **settings):
    """Write settings as JSON, which is YAML too."""
    Path(path).write_text(json.dumps(settings, default=str))
    return Path(path).absolute()
