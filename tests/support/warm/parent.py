"""Imports modules, then runs each stand-in's program in a fork, until its own input ends.

Its arguments are the path of a Unix socket, and the modules.
"""

import builtins
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from contextlib import suppress
from pathlib import Path

# An interpreter or a module reads these once, so a program that changes one gets a new interpreter.
READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "COVERAGE_", "OTEL_", "SSL_")
READ_AT_START += ("TERM", "COLUMNS", "LINES", "COLORTERM", "NO_COLOR", "FORCE_COLOR", "TTY_")


def build_models():
    """The settings put off building their models, so each program would do it when it first loads."""
    from di_mcp.config import ClientSettings, MCPSettings

    for model in (MCPSettings, MCPSettings.model_fields["defaults"].annotation, ClientSettings):
        model.model_rebuild()


def accept_in_a_fork(listener):
    """Return a stand-in's connection, in a new process each time."""
    while True:
        ready, _, _ = select.select([listener, sys.stdin], [], [])
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if sys.stdin in ready:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()


def watch_over(pid, connection):
    """Pass the stand-in's signals to the program, and the program's exit code back."""

    def pass_signals():
        with suppress(OSError):
            while number := connection.recv(1):
                os.kill(pid, number[0])
        os.kill(pid, signal.SIGKILL)  # The stand-in has been killed.

    threading.Thread(target=pass_signals, daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d" % code)
    os._exit(0)


def take_over(connection):
    """Return the stand-in's arguments, in a process that has its streams, folder and variables."""
    size, streams, _, _ = socket.recv_fds(connection, 8, 3)
    arguments, folder, variables = marshal.loads(connection.recv(int.from_bytes(size), socket.MSG_WAITALL))
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        watch_over(pid, connection)
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    changed = {name for name, _ in variables.items() ^ os.environ.items()}
    is_plain = arguments[0] in ("-c", "-m") or not arguments[0].startswith("-")
    if (
        not is_plain
        or any(map(os.isatty, range(3)))
        or any(name.startswith(READ_AT_START) for name in changed)
    ):
        os.execve(sys.executable, [sys.executable, *arguments], variables)
    os.environ.clear()
    os.environ.update(variables)
    return arguments


def run(first, *rest):
    """Do what the interpreter does with `-m`, `-c` or a script."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    if first == "-m":
        sys.argv[:] = [first, *rest[1:]]
        sys.path.insert(0, str(Path.cwd()))
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        sys.path.insert(0, "")
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv[:] = [first, *rest]
        sys.path.insert(0, str(Path(first).resolve().parent))
        main.__file__ = str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    del sys.path[0]
    for module in sys.argv[2:]:
        importlib.import_module(module)
    build_models()
    assert threading.active_count() == 1, "a fork would lose the threads that these modules have started"
    gc.freeze()  # Or each fork's collector would copy all that it has inherited.
    listener = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
    print("ready", flush=True)
    run(*take_over(accept_in_a_fork(listener)))
