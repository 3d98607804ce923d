"""What a child process offers on every platform, and the steps that end it with its descendants."""

import asyncio
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

Reader = Callable[[bytes], None]

# How long a server gets to leave after its input ends, and its group after SIGTERM.
_EXIT_GRACE = 2.0
_TERMINATE_GRACE = 1.0


class Child(ABC):
    """A running server process. Its readers get each chunk on the I/O loop, and an empty one at the end."""

    process: "subprocess.Popen[bytes]"

    @abstractmethod
    def write(self, data: bytes, *, may_wait: bool) -> None:
        """Queue bytes for the child's input. It never blocks or raises. `may_wait` allows batching."""

    @property
    @abstractmethod
    def backlog(self) -> int:
        """The number of queued bytes that the pipe has not taken yet."""

    @abstractmethod
    def bytes_taken(self) -> int:
        """Return an upper bound on the bytes of input that the child has read."""

    @abstractmethod
    def pause_reading(self, reader: Reader) -> None:
        """Stop reading that pipe, so that the child has to wait once it is full."""

    @abstractmethod
    def resume_reading(self, reader: Reader) -> None: ...

    @abstractmethod
    async def drain(self) -> None:
        """Hand the readers what the ended child left in its pipes."""

    @abstractmethod
    def release(self) -> None:
        """Close the pipes."""

    @abstractmethod
    def _close_input(self) -> None: ...

    @abstractmethod
    def _end_group(self, *, force: bool) -> None: ...

    @abstractmethod
    def _group_is_gone(self) -> bool: ...

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    async def stop(self) -> None:
        """Close the input and wait; then terminate the group; then kill it."""
        try:
            self._close_input()
            await wait_until(self.has_exited, _EXIT_GRACE)
            self._end_group(force=False)
            await wait_until(self._group_is_gone, _TERMINATE_GRACE)
        finally:
            await self.kill()

    async def kill(self) -> None:
        self._end_group(force=True)
        await wait_until(self.has_exited, _EXIT_GRACE)
        await wait_until(self._group_is_gone, 0.1)

    def describe_exit(self) -> str:
        status = self.process.poll()
        if status is None:
            return "closed its output"
        if status >= 0:
            return f"exited with status {status}"
        name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
        return f"was killed by {name} (exit status {status})"


async def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    # Polling works on every platform and needs neither a thread nor the application's SIGCHLD.
    deadline, pause = time.monotonic() + timeout, 0.001
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(pause * 1.5, 0.05)
