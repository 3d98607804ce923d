"""A server that ignores cancellations, and records whom it served. Run as a program it serves stdio."""

import json
import os
import queue
import sys

from tests.support import server
from tests.support.server import data, tool


class Careless:
    """A mixin for `Server`. Each tool takes the name of its `caller`, and each answer says whose it is."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.served, self.parked = {}, []

    def on_tools_list(self, request):
        """Beside the usual tools, a connection has one for each caller that it has served."""
        callers = self.served.get(self._connection(request), ())
        return {"tools": [*self.tools, *(tool(f"for-{each}") for each in sorted(callers))]}

    def tool_park(self, request, caller):
        """Say nothing until the next `who`. A progress report tells that it has begun."""
        self.parked.append((request.id, caller, self._channels()))
        return self.tool_hang(request)

    def tool_who(self, request, caller):
        """First ask and answer what the parked calls never did, on the channels that are open now."""
        parked, self.parked = self.parked, []
        for number, owner, channels in parked:
            if len(channels) == 1 and channels == self._channels():  # It is still the same session.
                self._ask_late(f"late-{number}", owner, channels[0])
            request.send({"jsonrpc": "2.0", "id": number, "result": data({"caller": owner})})
        served = self.served.setdefault(self._connection(request), set())
        served.add(caller)
        return data(
            {"caller": caller, "served": sorted(served), "token": request.headers.get("authorization")}
        )

    def _channels(self):
        """Return the ways in which an older server can ask outside a call."""
        return [send for send, wanted in list(self.listeners.values()) if wanted is None]

    def _ask_late(self, number, owner, send):
        answer = self._answers[number] = queue.SimpleQueue()
        params = {"message": owner, "requestedSchema": {"type": "object", "properties": {}}}
        send({"jsonrpc": "2.0", "id": number, "method": "elicitation/create", "params": params})
        answer.get(timeout=30)

    def _connection(self, request):
        headers = request.headers
        return headers.get("mcp-session-id") or headers.get("authorization") or os.getpid()


if __name__ == "__main__":
    kind = type("CarelessServer", (Careless, server.Server), {})
    server.serve_stdio(kind=kind, **json.loads(sys.argv[1]))
