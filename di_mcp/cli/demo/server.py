"""A small MCP server on stdio, for the demo and for starter configs."""

import json
import os
import sys
from typing import Any

Message = dict[str, Any]
_PREFIX = "io.modelcontextprotocol/"


def _tool(name: str, description: str, /, *, read_only: bool = True, **parameters: str) -> Message:
    schema = {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in parameters.items()},
        "required": list(parameters),
    }
    return {
        "name": name,
        "description": description,
        "inputSchema": schema,
        "annotations": {"readOnlyHint": read_only},
    }


class DemoServer:
    def __init__(self) -> None:
        self._subscription: object = None
        self._tools = [
            _tool("greet", "Greet somebody, on behalf of the caller's tenant.", name="string"),
            _tool("add", "Add two numbers.", a="number", b="number"),
            _tool("learn", "Teach the server to multiply, which adds a tool.", read_only=False),
        ]

    def handle(self, request: Message) -> None:
        method, params = request.get("method"), request.get("params") or {}
        if "id" not in request:
            return
        if method == "server/discover":
            identity = {_PREFIX + "serverInfo": {"name": "di-mcp-demo", "version": "1"}}
            offer = {
                "supportedVersions": ["2026-07-28"],
                "capabilities": {"tools": {"listChanged": True}},
                "_meta": identity,
            }
            _reply(request, offer | {"ttlMs": 0, "cacheScope": "public"})
        elif method == "subscriptions/listen":
            self._subscription = request["id"]
            self._notify("subscriptions/acknowledged", notifications={"toolsListChanged": True})
        elif method == "tools/list":
            _reply(request, {"tools": self._tools, "ttlMs": 0, "cacheScope": "public"})
        elif method == "tools/call" and any(tool["name"] == params.get("name") for tool in self._tools):
            _reply(
                request, self._call(params["name"], params.get("arguments") or {}, params.get("_meta") or {})
            )
        elif method == "tools/call":
            _send({"id": request["id"], "error": {"code": -32602, "message": "Unknown tool"}})
        else:
            _send({"id": request["id"], "error": {"code": -32601, "message": "Method not found"}})

    def _call(self, name: str, arguments: Message, meta: Message) -> Message:
        try:
            if name == "greet":
                tenant = f" (tenant: {meta['tenant_id']})" if "tenant_id" in meta else ""
                text = f"{os.environ.get('GREETING', 'Hello')}, {arguments['name']}!{tenant}"
            elif name == "learn":
                text = self._learn()
            else:
                a, b = float(arguments["a"]), float(arguments["b"])
                text = f"{a + b if name == 'add' else a * b:.15g}"
        except (KeyError, TypeError, ValueError) as error:
            return {
                "content": [{"type": "text", "text": f"Missing or wrong argument: {error}"}],
                "isError": True,
            }
        return {"content": [{"type": "text", "text": text}]}

    def _learn(self) -> str:
        if self._tools[-1]["name"] != "multiply":
            self._tools.append(_tool("multiply", "Multiply two numbers.", a="number", b="number"))
            if self._subscription is not None:
                self._notify("tools/list_changed")
        return "The server can multiply now."

    def _notify(self, what: str, **params: Any) -> None:
        _send(
            {
                "method": f"notifications/{what}",
                "params": {**params, "_meta": {_PREFIX + "subscriptionId": self._subscription}},
            }
        )


def serve() -> None:
    """Run the demo server on stdin and stdout."""
    server = DemoServer()
    for line in sys.stdin.buffer:
        server.handle(json.loads(line))


def _reply(request: Message, result: Message) -> None:
    _send({"id": request["id"], "result": {"resultType": "complete", **result}})


def _send(message: Message) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
