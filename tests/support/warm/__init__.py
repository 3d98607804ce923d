"""Starts Python programs without importing the heavy modules anew, which takes most of a short run.

`python()` gives a command to use in place of `sys.executable`. It starts a stand-in, which hands its
arguments, streams, folder and variables to a parent that has done the imports. The parent forks, and the
stand-in passes signals on and ends as the fork does.

A test about imports, or one that looks at the process by its id, needs `sys.executable` itself.
"""

import atexit
import functools
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path

from tests.support.warm.parent import READ_AT_START

LIBRARY = ("di_mcp.api",)
COMMAND = (*LIBRARY, "di_mcp.cli.app", "httptools", "httpx", "jsonschema", "uvloop")
SERVERS = (*COMMAND, "mcp.server.mcpserver", "uvicorn")
_FORKED_FROM = {COMMAND: LIBRARY, SERVERS: COMMAND}

_HERE = Path(__file__).parent
_VARIABLES = dict(os.environ)  # As they are before any test changes them.
_parents, _starting = ExitStack(), threading.RLock()
atexit.register(_parents.close)
for _name in {"COLUMNS", "LINES"} - os.environ.keys():
    os.unsetenv(_name)  # pytest imports readline, which sets them for children without telling `os.environ`.


def python(modules=COMMAND):
    """Return the start of a command line, for an interpreter that has imported those modules."""
    if sys.platform != "linux":  # Windows cannot fork, and macOS's own libraries do not survive it.
        return (sys.executable,)
    with _starting:
        return (sys.executable, "-I", "-S", str(_HERE / "stand_in.py"), _address_of_parent(modules))


@functools.cache
def _address_of_parent(modules):
    address = Path(_parents.enter_context(tempfile.TemporaryDirectory()), "socket")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    start = python(_FORKED_FROM[modules]) if modules in _FORKED_FROM else [sys.executable]
    command = [*start, _HERE / "parent.py", address, *modules]
    parent = subprocess.Popen(command, cwd=address.parent, env=_VARIABLES, start_new_session=True, **pipes)
    said = _parents.enter_context(parent).stdout.readline()
    assert said == b"ready\n", (said + parent.communicate()[0]).decode()
    return str(address)


def server(*args):
    """Return a client's settings for a Python server on the official SDK."""
    command, *options = python(SERVERS)
    same = {name: value for name, value in _VARIABLES.items() if name.startswith(READ_AT_START)}
    return {"command": command, "args": [*options, *map(str, args)], "env": same}
