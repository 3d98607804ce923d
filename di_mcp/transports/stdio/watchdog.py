"""Ends our servers when this process dies without closing them: SIGKILL, `os._exit`, a crash."""

import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from di_mcp.runtime.fork import after_fork

logger = logging.getLogger("di_mcp.transports")

# Reads "+group" and "-group" lines. Its input ends only when we are gone.
_PROGRAM = """\
# di-mcp watchdog
import os, sys, time
groups = set()
for line in sys.stdin.buffer:
    (groups.add if line[:1] == b"+" else groups.discard)(int(line[1:]))
for signal in (0, 15) + (0,) * 10 + (9,):
    time.sleep(0.1)
    for group in list(groups):
        try:
            os.killpg(group, signal)
        except OSError:
            groups.discard(group)
    if not groups:
        break
"""


class _Watchdog:
    """A helper process that kills the servers' process groups if we die. It runs only while a server does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._reset()
        after_fork(self._reset)

    def watch(self, group: int) -> None:
        with self._lock:
            self._groups.add(group)
            self._process = self._process or _start()
            self._tell(f"+{group}\n")

    def forget(self, group: int) -> None:
        with self._lock:
            self._groups.discard(group)
            self._tell(f"-{group}\n")
            if not self._groups and self._process is not None:
                with self._process as process:
                    self._process = None
                    process.kill()

    def _tell(self, line: str) -> None:
        if self._process is not None and self._process.stdin is not None:
            with suppress(OSError):
                self._process.stdin.write(line.encode())

    def _reset(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._process = None
        self._lock = threading.Lock()
        self._groups: set[int] = set()


def _start() -> "subprocess.Popen[bytes] | None":
    # In a frozen or embedding program, sys.executable would start the application again.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith(
        ("python", "pypy")
    ):
        return None
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM],
            bufsize=0,
            cwd="/",
            env={name: value for name, value in os.environ.items() if name.endswith("LIBRARY_PATH")},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        logger.warning("Servers may outlive a crash of this process: the watchdog did not start (%s)", error)
        return None


watchdog = _Watchdog()
