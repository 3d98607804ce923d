"""`default_http_transport` as an httpx transport, against a server that writes its own bytes."""

import asyncio
import socket
import ssl
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest
import trustme

import di_mcp
from di_mcp.addresses import CHECK_ADDRESS

if sys.platform == "win32":
    from asyncio import run
else:
    from uvloop import run

pytestmark = pytest.mark.anyio

# More than the system's buffers take.
LARGE = 32 * 2**20


def reply(body):
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


async def read_request(reader):
    lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()[1:-1]
    headers = httpx.Headers([line.split(": ") for line in lines])
    return headers, await reader.readexactly(int(headers.get("content-length", 0)))


async def echo(reader, writer):
    while True:
        headers, body = await read_request(reader)
        writer.write(reply(b"%s %s" % (headers.get("host", "").encode(), body)))


@asynccontextmanager
async def client_of(serve):
    handlers = []

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            await serve(reader, writer)
        writer.transport.abort()

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    transport = di_mcp.default_http_transport(di_mcp.ClientSettings(url=url))
    async with await asyncio.start_server(handle, sock=listener), asyncio.timeout(20):
        try:
            async with httpx.AsyncClient(transport=transport, base_url=url, timeout=None) as client:
                yield client
        finally:
            for each in handlers:
                each.cancel()
            await asyncio.gather(*handlers)


@pytest.mark.parametrize(
    "headers",
    [{}, {"content-length": "2"}, {"content-length": "99"}, {"transfer-encoding": "chunked"}],
    ids=str,
)
async def test_a_request_that_was_built_by_hand_gets_its_host_and_its_true_length(headers):
    async with client_of(echo) as client:
        for _ in range(2):
            request = httpx.Request(
                "POST", client.base_url, headers=headers, stream=httpx.ByteStream(b"abcd")
            )
            assert (await client.send(request)).content == client.base_url.netloc + b" abcd"


@pytest.mark.parametrize(
    ("method", "headers"), [("GET /other", {}), ("GET", {"a": "b\r\nc: d"}), ("GET", {"a": "b\nc"})]
)
async def test_nothing_can_be_slipped_into_the_head(method, headers):
    async with client_of(echo) as client:
        with pytest.raises(ValueError, match="nothing was sent"):
            await client.request(method, "/", headers=headers)


async def test_a_reply_that_came_to_an_idle_connection_is_nobodys():
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        await echo(reader, writer)

    async with client_of(serve) as client, client_of(echo) as other:
        await client.post("/", content=b"first")
        writers[0].write(reply(b"first, again"))
        await other.get("/")  # By its end, the loop has read what was written before.
        assert (await client.post("/", content=b"second")).text.endswith(" second")


@pytest.mark.parametrize("is_answered", [False, True], ids=["cancelled", "answered early"])
async def test_the_rest_of_an_abandoned_request_is_not_sent(is_answered):
    begun, abandoned, received = asyncio.Event(), asyncio.Event(), asyncio.Future()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        if is_answered:
            writer.write(reply(b"too large"))
        begun.set()
        await abandoned.wait()
        received.set_result(len(await reader.read()))

    async with client_of(serve) as client:
        sending = asyncio.create_task(client.post("/", content=bytes(LARGE)))
        await begun.wait()
        if not is_answered:
            sending.cancel()
        await asyncio.wait([sending])
        abandoned.set()
        assert await received < LARGE
        assert not is_answered or sending.result().text == "too large"


@pytest.mark.parametrize(
    ("method", "answer", "body"),
    [
        ("POST", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\n\r\n" + reply(b"ok"), b"ok"),
        ("POST", b"HTTP/1.1 204 No Content\r\n\r\n", b""),
        ("HEAD", b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\n", b""),
        ("POST", b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nto the end", b"to the end"),
        ("POST", b"HTTP/1.1 200 OK\r\nconnection: close\r\ntransfer-encoding: identity\r\n\r\nall", b"all"),
        ("POST", reply(bytes(2**22)), bytes(2**22)),
    ],
    ids=["1xx", "204", "HEAD", "ended by closing", "not chunked", "large"],
)
async def test_each_kind_of_reply_leaves_the_pool_fit_for_the_next(method, answer, body):
    async def serve(reader, writer):
        while await read_request(reader):
            writer.write(answer)
            if b"connection: close" in answer:
                return

    async with client_of(serve) as client:
        for _ in range(3):
            assert (await client.request(method, "/")).content == body


async def test_a_server_that_ends_its_side_and_reads_no_more_fails_the_request():
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write_eof()
        await asyncio.Future()

    async with client_of(serve) as client:
        with pytest.raises(httpx.ReadError, match="disconnected"):
            await client.post("/", content=bytes(LARGE))


async def test_only_a_few_of_a_names_addresses_are_tried(monkeypatch):
    def refuse(host, address):
        tried.append(address)
        raise OSError("refused before any socket is opened")

    tried, found = [], socket.getaddrinfo("127.0.0.1", 80, type=socket.SOCK_STREAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *query: found * 1000)
    settings = di_mcp.ClientSettings(url="http://localhost")
    async with httpx.AsyncClient(transport=di_mcp.default_http_transport(settings)) as client:
        with pytest.raises(httpx.ConnectError):
            await client.post(settings.url, extensions={CHECK_ADDRESS: refuse})
    assert len(tried) == 4


@pytest.mark.parametrize(
    "tunnel",
    [
        None,
        b"HTTP/1.0 200 OK\r\ncontent-length: 0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nproxy-connection: close\r\ncontent-length: 0\r\n\r\n",
    ],
    ids=["direct", "old proxy", "closing proxy"],
)
def test_a_slow_reader_gets_the_whole_reply_of_a_tls_server_that_has_closed(tunnel):
    authority, context, body = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), bytes(2**21)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")

    def serve(listener):
        with listener.accept()[0] as plain:
            if tunnel:
                plain.recv(4096)
                plain.sendall(tunnel)
            with context.wrap_socket(plain, server_side=True) as secured:
                secured.recv(4096)
                secured.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + body)

    async def read(listener):
        place, received = f"127.0.0.1:{listener.getsockname()[1]}", b""
        proxy = tunnel and f"http://{place}"
        settings = di_mcp.ClientSettings(url=f"https://{place}", tls={"ca_bundle": "ca.pem"}, proxy=proxy)
        serving = asyncio.get_running_loop().run_in_executor(None, serve, listener)
        async with (
            httpx.AsyncClient(transport=di_mcp.default_http_transport(settings), timeout=20) as client,
            client.stream("POST", settings.url) as response,
        ):
            async for piece in response.aiter_raw():
                received += piece
                await asyncio.sleep(0.005)
        await serving
        return received

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        assert len(run(read(listener))) == len(body)
