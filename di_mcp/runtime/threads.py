"""An event loop in a daemon thread of its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any, Literal

from di_mcp.errors import ClientClosedError
from di_mcp.runtime.jobs import Job
from di_mcp.runtime.waiting import Mailbox, Waiter, this_thread

# How long cancelled tasks get to unwind when the loop stops.
_UNWIND_TIMEOUT = 5.0
# Threads for users' blocking functions. They start on demand.
_WORKER_THREADS = 64


class LoopThread:
    """Runs jobs from its construction until `stop`. It is never started again."""

    def __init__(self, role: Literal["io", "helper"]) -> None:
        self.jobs: set[Job[Any]] = set()
        self._role = role
        self._mailbox = Mailbox(_new_loop() if role == "io" else asyncio.new_event_loop())
        self._stopped: Waiter | None = None
        self._thread = threading.Thread(
            target=Context().run, args=(self._main,), name=f"di-mcp-{role}", daemon=True
        )
        self._thread.start()

    def start_job(self, job: Job[Any]) -> None:
        job.send_to(self._mailbox, self.jobs)
        if self._stopped is not None:
            job.fail(_shut_down())

    async def stop(self) -> None:
        self._stopped = Waiter()
        self._mailbox.post(self._mailbox.loop.stop)
        if self._thread is not threading.current_thread():
            await self._stopped
            self._thread.join()

    def _main(self) -> None:
        this_thread.role = self._role
        this_thread.mailbox = self._mailbox
        loop = self._mailbox.loop
        loop.set_default_executor(ThreadPoolExecutor(_WORKER_THREADS, f"di-mcp-{self._role}-worker"))
        try:
            while self._stopped is None:
                with suppress(
                    SystemExit, KeyboardInterrupt
                ):  # From a user's hook; others still need the loop.
                    loop.run_forever()
            for job in self.jobs.copy():
                job.fail(_shut_down())
            _unwind(loop)
        finally:
            try:
                loop.close()
            finally:  # Closing raises where a ResourceWarning is an error, and `stop` must still return.
                if self._stopped is not None:
                    self._stopped.wake()


def _unwind(loop: asyncio.AbstractEventLoop) -> None:
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks, timeout=_UNWIND_TIMEOUT))
    loop.run_until_complete(loop.shutdown_asyncgens())


def _shut_down() -> ClientClosedError:
    return ClientClosedError("di-mcp was shut down while the call was under way.")


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()  # Not from the policy, which belongs to the application.
    return uvloop.new_event_loop()
