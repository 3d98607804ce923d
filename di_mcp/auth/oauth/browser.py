"""The loopback listener to which a browser brings a login's answer (RFC 8252)."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qs

import httpx

from di_mcp.config import is_loopback
from di_mcp.errors import AuthError, ConfigError
from di_mcp.runtime import TaskSet

_REQUEST_TIMEOUT = 10.0
# Takes the person to a URL, and does not block.
Show = Callable[[str], object]


class _CallbackListener:
    """Shows the login's address, and waits for the browser to come back with the answer.

    Attributes:
        redirect_uri: Where it listens.
    """

    def __init__(self, redirect_uri: str, show: Show) -> None:
        self.redirect_uri = redirect_uri
        self._show = show
        self._state: str | None = None
        self._callback: Future[str] = Future()  # `authorize` waits on another loop than the listener's.

    async def authorize(self, url: str) -> str:
        self._callback = Future()  # A refused scope leads to a second visit.
        self._state = httpx.URL(url).params["state"]
        self._show(url)
        return await asyncio.wrap_future(self._callback)

    async def receive(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
                head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _REQUEST_TIMEOUT)
                _, target, _ = head.decode().split(" ", 2)
                writer.write(b"HTTP/1.0 %s\r\ncontent-type: text/plain\r\n\r\n%s" % self._answer(target))
        finally:
            writer.close()

    def _answer(self, target: str) -> tuple[bytes, bytes]:
        # Any page or program on this machine can reach the port, and must not end the login.
        if parse_qs(target.partition("?")[2]).get("state") != [self._state] or self._callback.done():
            return b"404 Not Found", b"di-mcp is not waiting for this login."
        self._callback.set_result(target)
        return b"200 OK", b"di-mcp has the answer. Close this tab, and go back to the terminal."


@asynccontextmanager
async def listening(client: str, redirect_uri: str | None, show: Show) -> AsyncIterator[_CallbackListener]:
    """Listen at `redirect_uri`, or on a free port."""
    with _bind(client, redirect_uri) as bound:
        address = redirect_uri or f"http://127.0.0.1:{bound.getsockname()[1]}/callback"
        listener, requests = _CallbackListener(address, show), TaskSet()
        server = await asyncio.start_server(lambda *ends: requests.spawn(listener.receive(*ends)), sock=bound)
        try:
            yield listener
        finally:
            server.close()
            await requests.cancel()


def _bind(client: str, redirect_uri: str | None) -> socket.socket:
    if redirect_uri is None:
        return socket.create_server(("127.0.0.1", 0))
    url = httpx.URL(redirect_uri)
    if url.scheme != "http" or not is_loopback(url.host):
        raise ConfigError(
            f"`di-mcp login` cannot listen at {redirect_uri}.",
            client=client,
            fix="Set `auth.oauth.redirect_uri` to one such as http://127.0.0.1:8765/callback.",
        )
    try:
        family = socket.AF_INET6 if ":" in url.host else socket.AF_INET
        return socket.create_server((url.host, url.port or 80), family=family)
    except OSError as error:
        raise AuthError(
            f"cannot listen at {redirect_uri}: {error.strerror}",
            client=client,
            fix="Free the port, or change `auth.oauth.redirect_uri`.",
        ) from None
