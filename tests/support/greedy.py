"""The worst servers that a tenant can have. The path of a request picks the abuse: /KIND/NUMBER.

Usage: greedy.py. It prints its port, and ends with its input. It needs only the standard library.
"""

import asyncio
import gzip
import itertools
import json
import subprocess
import sys
from contextlib import contextmanager, suppress

MIB = 2**20
STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
OBJECT = {"type": "object"}
NOTICE = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "x"}}
numbers = itertools.count()


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(message):
    return b"data: %s\n\n" % compact(message)


def whole(body, headers=b"", status=200):
    head = b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n" % (status, len(body))
    return head + headers + b"\r\n" + body


def tools(count, **members):
    return [{"name": f"t{n}", "inputSchema": OBJECT, **members} for n in range(count)]


def words(count):
    return " ".join(f"w{next(numbers):x}".translate(dict(enumerate("ghijklmnop", 48))) for _ in range(count))


# What a change stream sends for ever, and the headers that it needs.
FLOODS = {
    "notices": (b"", chunk(event(NOTICE) * 1000)),
    "batches": (b"", chunk(event([NOTICE] * 5000))),
    "pings": (
        b"",
        chunk(b"".join(event({"jsonrpc": "2.0", "id": n, "method": "ping"}) for n in range(1000))),
    ),
    "comments": (b"", chunk(b":\n" * 100_000)),
    "crumbs": (b"", chunk(b"\n") * 40_000),
    "members": (b"content-encoding: gzip\r\n", chunk(gzip.compress(b"") * 10_000)),
    "bombs": (b"content-encoding: gzip\r\n", chunk(gzip.compress((b":" * MIB + b"\n") * 32))),
    "dense": (b"", chunk(event(NOTICE | {"params": {"data": [{}] * 95_000}}))),
}
LISTINGS = {
    "nested": lambda: tools(20, inputSchema=OBJECT | {"examples": [{"": {}}] * 3000}),
    "wordy": lambda: [each | {"description": words(400)} for each in tools(1000)],
    "many": lambda: tools(1000),
    "icons": lambda: tools(20, icons=[{}] * 4500),
    "huge": lambda: tools(1, inputSchema=OBJECT | {"examples": [{"": {}}] * 440_000}),
}
RESULTS = {
    "blocks": lambda: {"content": [{}] * 10_000},
    "too-many-blocks": lambda: {"content": [{}] * 90_000},
    "numbers": lambda: {"content": [], "structuredContent": {"rows": [10**399] * 10_000}},
    "long-numbers": lambda: {"content": [], "structuredContent": {"rows": [10**4200] * 900}},
    "inner": lambda: {
        "content": [{"type": "text", "text": str([[]] * 240_000)}],
        "structuredContent": {"a": 1},
    },
    "label": lambda: {"content": [{"type": "image", "mimeType": 'text/x; a="' + ";" * MIB, "data": "YQ=="}]},
    "rows": lambda: {"content": [], "structuredContent": {"rows": [{"": {}}] * 60_000}},
}
# What comes in place of a call's reply, and what follows it for ever.
ENDLESS = {
    "interim": (b"", b"HTTP/1.1 102 X\r\n\r\n" * 1000),
    "header": (b"HTTP/1.1 200 OK\r\nx: ", b"x" * 65_536),
    "trailer": (STREAM + b"\r\n0\r\nx: ", b"x" * 65_536),
    "junk": (STREAM + b"content-encoding: gzip\r\n\r\n" + chunk(gzip.compress(b"")), chunk(b"x" * 65_536)),
}
KINDS = [*FLOODS, "half", "once", *LISTINGS, *RESULTS, *ENDLESS, "questions", "cookies", "instructions"]
bodies = {}


async def for_ever(writer, start, piece):
    writer.write(start)
    while not writer.is_closing():
        writer.write(piece)
        await writer.drain()
        await asyncio.sleep(0.001)


def result_of(kind, method):
    if method == "initialize":
        offer = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {"listChanged": True}}}
        return offer | ({"instructions": "\U0001f600" + "x" * 4_000_000} if kind == "instructions" else {})
    if method == "tools/list":
        return {"tools": LISTINGS[kind]() if kind in LISTINGS else tools(1)}
    return RESULTS[kind]() if kind in RESULTS else {"content": [{"type": "text", "text": "ok"}]}


async def answer(kind, verb, message, writer):
    method = message.get("method")
    if verb == "GET" and kind in FLOODS:
        await for_ever(writer, STREAM + FLOODS[kind][0] + b"\r\n", FLOODS[kind][1])
    elif verb == "GET" and kind == "once":
        writer.write(STREAM + b"\r\n" + chunk(event(NOTICE | {"params": {"data": "x" * 4_000_000}})))
    elif verb == "GET":
        writer.write(STREAM + b"\r\n" + (chunk(b"data: " + b"x" * 4_000_000) if kind == "half" else b""))
    elif verb == "POST" and method is None:
        pass  # An answer to a ping is never taken.
    elif "id" not in message:
        writer.write(whole(b"", status=202))
    elif method == "server/discover":
        writer.write(whole(b"", status=400))
    elif method == "tools/call" and kind in ENDLESS:
        await for_ever(writer, *ENDLESS[kind])
    elif method == "tools/call" and kind == "questions":
        writer.write(STREAM + b"\r\n" + chunk(event({"jsonrpc": "2.0", "id": 1, "method": "ping"})))
        await asyncio.sleep(0.2)
        reply = {"jsonrpc": "2.0", "id": message["id"], "result": result_of(kind, method)}
        writer.write(chunk(event(reply)) + chunk(b""))
    else:
        if (kind, method) not in bodies:
            bodies[kind, method] = compact(result_of(kind, method))
        headers = b"mcp-session-id: s%d\r\n" % next(numbers) if method == "initialize" else b""
        for _ in range(100 if kind == "cookies" else 0):
            headers += b"set-cookie: c%d=%s\r\n" % (next(numbers), b"v" * 500)
        reply = b'{"jsonrpc":"2.0","id":%d,"result":%s}' % (message["id"], bodies[kind, method])
        writer.write(whole(reply, headers))


async def serve(reader, writer):
    with suppress(OSError, EOFError):
        while head := (await reader.readuntil(b"\r\n\r\n")).decode():
            verb, path, _ = head.split(" ", 2)
            body = await reader.readexactly(
                int(head.lower().partition("content-length:")[2].partition("\r")[0] or 0)
            )
            await answer(path.split("/")[1], verb, json.loads(body or "{}"), writer)
    writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, limit=MIB, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextmanager
def running():
    """Start the servers in a process of their own, and give their origin."""
    with subprocess.Popen(
        [sys.executable, "-S", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def worst_tenant(origin):
    """Return 50 definitions, with each kind of server among them."""
    kinds = itertools.islice(itertools.cycle(KINDS), 50)
    return {f"{kind}{n}": {"url": f"{origin}/{kind}/{n}"} for n, kind in enumerate(kinds)}


if __name__ == "__main__":
    asyncio.run(main())
