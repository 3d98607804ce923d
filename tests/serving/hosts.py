"""What the tests do as a host."""

import json
import re
import subprocess
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import MCPError
from mcp_types import ElicitResult

from tests.support import warm
from tests.support.helpers import PATIENCE

FORM = {"type": "object", "properties": {"name": {"type": "string"}}}


async def listed(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def text_of(client, name, arguments=None, *, fails=False):
    result = await client.call_tool(name, arguments)
    assert result.is_error == fails, result
    return result.content[0].text


async def refusal_of(call):
    """Return the code and the message of the protocol error that the call must end in."""
    with pytest.raises(MCPError) as caught:
        await call
    return caught.value.code, caught.value.message


def question(message="Who?"):
    """Return the arguments that make the scriptable server's `ask` elicit."""
    return {"method": "elicitation/create", "params": {"message": message, "requestedSchema": FORM}}


class Person:
    """An elicitation callback that gives one answer, and keeps what it was asked."""

    def __init__(self, action="accept", **content):
        self.answer = ElicitResult(action=action, content=content or None)
        self.asked = []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        return self.answer


class Changes:
    """Counts what a host hears of changes. Give `on_message` to its client, and then call `listen`."""

    def __init__(self):
        self.count = 0
        self._heard = anyio.Semaphore(0)

    async def on_message(self, message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self.count += 1
            self._heard.release()

    @asynccontextmanager
    async def listen(self, client):
        if client.protocol_version == "2026-07-28":
            async with client.listen(tools_list_changed=True):
                yield
        else:
            yield

    async def next(self):
        with anyio.fail_after(PATIENCE):
            await self._heard.acquire()


class Command:
    """A running `di-mcp serve`, with pipes on all three streams."""

    def __init__(self, *args, cwd=None, python=None):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*(python or warm.python(warm.SERVERS)), "-m", "di_mcp", "serve", *args]
        self.process = subprocess.Popen(command, text=True, cwd=cwd, **pipes)

    def url(self):
        return next(found[0] for line in self.process.stderr if (found := re.search(r"http://\S+", line)))

    def ask(self, method, **params):
        self.send(method, **params)
        return self.receive()

    def send(self, method, **params):
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
            "progressToken": 1,
        }
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}
        print(json.dumps(message), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def end(self):
        """Wait for the exit with stdin as it is. Return the code, and the rest of stdout and stderr."""
        return self.process.wait(PATIENCE), self.process.stdout.read(), self.process.stderr.read()
