"""A child in a process group of its own, on non-blocking pipes.

A watchdog ends the children when this process dies without closing them: SIGKILL, `os._exit`, a crash.
"""

import asyncio
import fcntl
import logging
import os
import signal
import struct
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from di_mcp.runtime import in_empty_context
from di_mcp.runtime.fork import after_fork
from di_mcp.transports.stdio.child import Child, Reader
from di_mcp.transports.stdio.launch import Launch

assert sys.platform != "win32"

logger = logging.getLogger("di_mcp.transports")

# The size of a pipe's buffer.
_CHUNK = 65_536
_BATCH = 6_000
_READS_TO_DRAIN = 32

# Reads "+group" and "-group" lines. Its input ends only when we are gone.
_WATCHDOG_PROGRAM = """\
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


class PosixChild(Child):
    def __init__(
        self, launch: Launch, on_stdout: Reader, on_stderr: Reader, on_input_closed: Callable[[], None]
    ) -> None:
        (child_in, our_in), (our_out, child_out), (our_err, child_err) = _pipes(3)
        self._loop = asyncio.get_running_loop()
        self._input: int | None = our_in
        self._readers = {our_out: on_stdout, our_err: on_stderr}
        self._on_input_closed = on_input_closed
        self._queued = bytearray()
        self._is_pipe_full = False
        self._written = 0
        self._killed = False
        after_fork(self._abandon_pipes)
        try:
            self.process = subprocess.Popen(
                launch.argv,
                env=launch.env,
                cwd=launch.cwd,
                stdin=child_in,
                stdout=child_out,
                stderr=child_err,
                start_new_session=True,
            )
        except BaseException:
            self._abandon_pipes()
            raise
        finally:
            for fd in (child_in, child_out, child_err):
                os.close(fd)
        watchdog.watch(self.process.pid)
        os.set_blocking(our_in, False)
        for fd in self._readers:
            os.set_blocking(fd, False)
            in_empty_context(self._loop.add_reader, fd, self._read, fd)

    def write(self, data: bytes, *, may_wait: bool) -> None:
        self._queued += data
        if self._is_pipe_full:
            return
        if len(self._queued) >= _BATCH or not may_wait:  # The server can begin while we prepare the rest.
            self._flush()
        elif len(self._queued) == len(data):  # One system call for all that this turn of the loop sends.
            self._loop.call_soon(self._flush)

    @property
    def backlog(self) -> int:
        return len(self._queued)

    def bytes_taken(self) -> int:
        unread = 0
        if self._input is not None:
            with suppress(OSError):  # Linux answers on the writing end too; elsewhere this stays 0.
                (unread,) = struct.unpack("i", fcntl.ioctl(self._input, termios.FIONREAD, bytes(4)))
        return self._written - unread

    def pause_reading(self, reader: Reader) -> None:
        for fd in self._pipes_of(reader):
            self._loop.remove_reader(fd)

    def resume_reading(self, reader: Reader) -> None:
        for fd in self._pipes_of(reader):
            in_empty_context(self._loop.add_reader, fd, self._read, fd)

    async def drain(self) -> None:
        for fd in list(self._readers):
            for _ in range(_READS_TO_DRAIN):
                if fd not in self._readers or not self._read(fd):
                    break

    def release(self) -> None:
        self._close_input()
        for fd in list(self._readers):
            self._close_reader(fd)
        watchdog.forget(self.process.pid)

    def _pipes_of(self, reader: Reader) -> list[int]:
        return [fd for fd, each in self._readers.items() if each == reader]

    def _read(self, fd: int) -> bool:
        try:
            chunk = os.read(fd, _CHUNK)
        except BlockingIOError:
            return False
        (self._readers[fd] if chunk else self._close_reader(fd))(chunk)
        return bool(chunk)

    def _flush(self) -> None:
        if self._input is None or self._killed or not self._queued:
            return
        try:
            count = os.write(self._input, self._queued)
        except BlockingIOError:
            count = 0
        except OSError:
            self._loop.remove_writer(self._input)
            self._on_input_closed()
            return
        self._written += count
        del self._queued[:count]
        was_full, self._is_pipe_full = self._is_pipe_full, bool(self._queued)
        if self._is_pipe_full and not was_full:
            self._loop.add_writer(self._input, self._flush)
        elif was_full and not self._is_pipe_full:
            self._loop.remove_writer(self._input)

    def _close_reader(self, fd: int) -> Reader:
        reader = self._readers.pop(fd)
        self._loop.remove_reader(fd)
        os.close(fd)
        return reader

    def _close_input(self) -> None:
        if self._input is not None:
            fd, self._input = self._input, None
            self._loop.remove_writer(fd)
            os.close(fd)

    def _end_group(self, *, force: bool) -> None:
        if not self._killed:  # Afterwards the id may be another group's.
            self._killed = force
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL if force else signal.SIGTERM)

    def _group_is_gone(self) -> bool:
        self.process.poll()  # Until it is reaped, the leader counts as a member.
        try:
            os.killpg(self.process.pid, 0)
        except (ProcessLookupError, PermissionError):
            return True
        return False

    def _abandon_pipes(self) -> None:
        # A copy of the input in another process would keep the server from ever seeing its end.
        for fd in (*self._readers, self._input):
            if fd is not None:
                os.close(fd)
        self._readers, self._input, self._killed = {}, None, True


def _pipes(count: int) -> list[tuple[int, int]]:
    """Open all of them or none, since descriptors may be running out."""
    pipes = []
    with ExitStack() as undo:
        for _ in range(count):
            pipes.append(os.pipe())
            for fd in pipes[-1]:
                undo.callback(os.close, fd)
        undo.pop_all()
    return pipes


class _Watchdog:
    """A helper process that kills the servers' process groups if we die. It runs only while a server does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._reset()
        after_fork(self._reset)

    def watch(self, group: int) -> None:
        with self._lock:
            self._groups.add(group)
            self._process = self._process or _start_watchdog()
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


def _start_watchdog() -> "subprocess.Popen[bytes] | None":
    # In a frozen or embedding program, sys.executable would start the application again.
    if getattr(sys, "frozen", False) or not Path(sys.executable or "").name.lower().startswith(
        ("python", "pypy")
    ):
        return None
    try:
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG_PROGRAM],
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
