"""A child in a Windows job, with a thread on each pipe. The job ends with our process, however that ends."""

import asyncio
import ctypes
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from di_mcp.redaction import background_context
from di_mcp.transports.stdio.child import Child, Reader, wait_until
from di_mcp.transports.stdio.launch import Launch

assert sys.platform == "win32"

_CHUNK = 65_536
_EXTENDED_LIMIT_INFORMATION = 9
_KILL_ON_JOB_CLOSE = 0x2000
_SET_QUOTA_AND_TERMINATE = 0x0101

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = _kernel32.OpenProcess.restype = ctypes.c_void_p


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only the flags are set."""

    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("process_limit", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class WindowsChild(Child):
    def __init__(
        self, launch: Launch, on_stdout: Reader, on_stderr: Reader, on_input_closed: Callable[[], None]
    ) -> None:
        self.process = subprocess.Popen(
            launch.argv,
            env=launch.env,
            cwd=launch.cwd,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            creationflags=subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP,
        )
        self._job: ctypes.c_void_p | None = _job_around(self.process.pid)
        self._loop = asyncio.get_running_loop()
        self._context = background_context()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued = self._taken = 0
        self._may_read = {on_stdout: threading.Event(), on_stderr: threading.Event()}
        for reader in self._may_read:
            self.resume_reading(reader)
        self._readers = [
            _start(self._read, self.process.stdout, on_stdout),
            _start(self._read, self.process.stderr, on_stderr),
        ]
        _start(self._write, self.process.stdin, on_input_closed)

    def write(self, data: bytes, *, may_wait: bool) -> None:
        self._queued += len(data)
        self._outbox.put(data)

    @property
    def backlog(self) -> int:
        return self._queued - self._taken

    def bytes_taken(self) -> int:
        return self._taken

    def pause_reading(self, reader: Reader) -> None:
        self._may_read[reader].clear()

    def resume_reading(self, reader: Reader) -> None:
        self._may_read[reader].set()

    async def drain(self) -> None:
        await wait_until(lambda: not any(reader.is_alive() for reader in self._readers), 0.5)

    def release(self) -> None:
        self._close_input()
        if self._job is not None:
            _kernel32.CloseHandle(self._job)
            self._job = None

    def _read(self, pipe: IO[bytes], reader: Reader) -> None:
        with pipe, suppress(OSError):
            while chunk := pipe.read(_CHUNK):
                self._on_loop(reader, chunk)
                self._may_read[reader].wait(5)
        self._on_loop(reader, b"")

    def _write(self, pipe: IO[bytes], on_closed: Callable[[], None]) -> None:
        try:
            with pipe:
                while (data := self._outbox.get()) is not None:
                    # The line's end goes apart, so that a failure before it proves the message unread.
                    for piece in (data[:-1], data[-1:]):
                        self._taken += len(piece)
                        while piece:
                            piece = piece[pipe.write(piece) :]
        except OSError:
            self._taken -= 1  # At least the last byte of a failed write was never read.
            self._on_loop(on_closed)

    def _on_loop(self, callback: Callable[..., None], *args: bytes) -> None:
        """Run the callback and wait for it, so that a fast child cannot fill the loop's queue."""
        done = threading.Event()
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, *args, context=self._context.copy())
            self._loop.call_soon_threadsafe(done.set)
            done.wait(5)

    def _close_input(self) -> None:
        self._outbox.put(None)

    def _end_group(self, *, force: bool) -> None:
        if self._job is None or not _kernel32.TerminateJobObject(self._job, 1):
            self.process.kill()

    def _group_is_gone(self) -> bool:
        return self.has_exited()


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="di-mcp-pipe", daemon=True)
    thread.start()
    return thread


def _job_around(pid: int) -> ctypes.c_void_p | None:
    job = ctypes.c_void_p(_kernel32.CreateJobObjectW(None, None))
    process = ctypes.c_void_p(_kernel32.OpenProcess(_SET_QUOTA_AND_TERMINATE, 0, pid))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    _kernel32.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    assigned = _kernel32.AssignProcessToJobObject(job, process)
    _kernel32.CloseHandle(process)
    if not assigned:
        _kernel32.CloseHandle(job)
    return job if assigned else None
