"""The timeout of one request, from the moment that its caller asks."""

import time

from di_mcp.client.entry import ClientEntry
from di_mcp.client.timeouts import blocked, longest_start, seconds_left
from di_mcp.errors import RequestTimeoutError
from di_mcp.runtime import Runtime, Timeout


class RequestTimeout(Timeout):
    """With no `seconds`, it is the client's `timeout`."""

    __slots__ = ("_entry", "_runtime")

    def __init__(self, what: str, seconds: float | None, entry: ClientEntry, runtime: Runtime) -> None:
        if seconds is None:
            seconds = left = entry.options.settings.timeout
        else:
            seconds, left = seconds_left(seconds, entry.name)
        Timeout.__init__(self, what, seconds, left)
        self._entry = entry
        self._runtime = runtime

    def overdue_error(self) -> RequestTimeoutError | None:
        entry = self._entry
        # A first start has its own time, also while the loop has yet to get to it.
        is_starting = not (self.is_paused or any(each.server.session for each in entry.pool.connections))
        if time.monotonic() < self.due + (longest_start(entry.options.settings) if is_starting else 0):
            return None
        return blocked(entry.name, self, self._runtime.where_is_loop())
