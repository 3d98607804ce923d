"""The least that a server can be, so that the clients' own costs show.

It speaks 2026-07-28 on stdio and at /mcp. At /session it has a handshake, sessions and event streams.
/flood is like /session, with a change stream that never rests.

Usage: server.py stdio|http [number of tools] [seconds before its first answer]
"""

import json
import os
import sys
import threading
import time

COUNT = int(sys.argv[2]) if len(sys.argv) > 2 else 1
DELAY = float(sys.argv[3]) if len(sys.argv) > 3 else 0
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "size": {"type": "integer"}}}
TOOLS = [
    {"name": f"echo{n or ''}", "description": "Say it again.", "inputSchema": SCHEMA} for n in range(COUNT)
]
CACHEABLE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
RESULTS = {
    "server/discover": json.dumps(
        {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **CACHEABLE}
    ).encode(),
    "initialize": json.dumps(
        {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "least", "version": "1"},
        }
    ).encode(),
    "tools/list": json.dumps({"tools": TOOLS, **CACHEABLE}).encode(),
}


def answer(data, unknown="initialize"):
    request = json.loads(data)
    if "id" not in request or "method" not in request:
        return b""
    head = b'{"jsonrpc":"2.0","id":%s,' % json.dumps(request["id"]).encode()
    if request["method"] == "tools/call":
        arguments = request["params"]["arguments"]
        if "flood" in arguments:
            threading.Thread(target=flood, args=(arguments["flood"],), daemon=True).start()
        if "rows" in arguments:
            rows = b",".join([b'{"id":12345,"note":"%s"}' % (b"x" * 105)] * arguments["rows"])
            result = (
                b'{"content":[{"type":"text","text":"Found some."}],"structuredContent":{"rows":[%s]}}' % rows
            )
            return b'%s"result":%s}\n' % (head, result)
        text = b"x" * arguments["size"] if "size" in arguments else arguments["text"].encode()
        return b'%s"result":{"resultType":"complete","content":[{"type":"text","text":"%s"}]}}\n' % (
            head,
            text,
        )
    if request["method"] == "server/discover":
        time.sleep(DELAY)
    if request["method"] in RESULTS and request["method"] != unknown:
        return b'%s"result":%s}\n' % (head, RESULTS[request["method"]])
    return head + b'"error":{"code":-32601,"message":"Method not found"}}\n'


def serve_stdio():
    rest = b""
    while chunk := os.read(0, 65536):
        *lines, rest = (rest + chunk).split(b"\n")
        sys.stdout.buffer.write(b"".join(answer(line, unknown=None) for line in lines))
        sys.stdout.flush()


def flood_line(kind):
    message = {"jsonrpc": "2.0", "method": kind} | ({"id": 1} if kind == "ping" else {})
    return (
        json.dumps(message) if kind not in ("stderr", "noise") else "the database is away"
    ).encode() + b"\n"


def flood(kind):
    lines, stream = flood_line(kind) * 1000, sys.stderr if kind == "stderr" else sys.stdout
    while True:
        stream.buffer.write(lines)


def json_response(command, body):
    reply = answer(body) if body else b""
    status = b"200 OK" if reply else b"202 Accepted" if body else b"405 Method Not Allowed"
    return b"HTTP/1.1 %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
        status,
        len(reply),
        reply,
    )


def session_response(command, body):
    stream = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nmcp-session-id: the-session\r\n"
    stream += b"transfer-encoding: chunked\r\n\r\n"
    if command == b"GET":
        return stream
    if not (reply := answer(body, unknown="server/discover") if body else b""):
        return b"HTTP/1.1 %s\r\ncontent-length: 0\r\n\r\n" % (b"202 Accepted" if body else b"200 OK")
    event = b"event: message\ndata: %s\n" % reply
    return b"%s%x\r\n%s\r\n0\r\n\r\n" % (stream, len(event), event)


def serve_http():
    import asyncio

    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.buffer = transport, b""

        def data_received(self, data):
            self.buffer += data
            head, found, body = self.buffer.partition(b"\r\n\r\n")
            length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            if found and len(body) >= length:
                self.buffer = b""
                command, path, _ = head.split(b" ", 2)
                self.transport.write((json_response if path == b"/mcp" else session_response)(command, body))
                if (command, path) == (b"GET", b"/flood"):
                    self.flood()

        def flood(self):
            events = b"data: %s\n" % flood_line("notifications/message") * 1000
            if not self.transport.is_closing():
                if not self.transport.get_write_buffer_size():
                    self.transport.write(b"%x\r\n%s\r\n" % (len(events), events))
                asyncio.get_running_loop().call_later(0.001, self.flood)

    async def main():
        server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(main())


serve_stdio() if sys.argv[1] == "stdio" else serve_http()
