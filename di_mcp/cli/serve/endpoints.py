"""Where `di-mcp serve` meets its hosts: on stdio, or on a loopback port."""

import asyncio
import hmac
import logging
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any, TypeVar

import anyio
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from di_mcp.errors import UsageError
from di_mcp.runtime.workers import DaemonExecutor

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"
_LONGEST_LINE = 64 * 1024 * 1024
# At the end, the results that are on their way get this long to reach the host.
_LAST_RESULTS_TIMEOUT = 1


class Stdio:
    """Takes stdin and stdout for good. What any other code prints, then or at exit, goes to stderr."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
        self._output = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n", closefd=False)
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        self._scope: anyio.CancelScope | None = None

    async def serve(self, server: Server[Any]) -> None:
        """Return when the host has gone, or after `stop`."""
        try:
            with anyio.CancelScope() as self._scope:
                async with stdio_server(_Pipe(self._input), _Pipe(self._output)) as (read, write):
                    await server.run(read, write, server.create_initialization_options())
                    self.stop()  # The host may never read what is left.
        except* (OSError, anyio.BrokenResourceError):  # On Windows, a broken pipe is EINVAL.
            pass

    def stop(self) -> None:
        if self._scope is not None:
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + _LAST_RESULTS_TIMEOUT)


class Loopback:
    """Takes the port at once, so that no server is started in vain. Each request must have the `token`."""

    def __init__(self, port: int, token: str | None) -> None:
        self._token = token
        try:
            self._socket = socket.create_server((_LOOPBACK, port))
        except OSError as error:
            raise UsageError(
                f"Cannot listen on port {port}: {str(error.strerror).partition(' (while')[0]}.",
                fix="End the program that uses it, or choose another with --port.",
            ) from None
        # asyncio sets this only on the sockets that it makes.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{_LOOPBACK}:{self._socket.getsockname()[1]}/mcp"
        self._web: uvicorn.Server | None = None

    async def serve(self, server: Server[Any]) -> None:
        app = server.streamable_http_app(host=_LOOPBACK)  # For this host the SDK checks Origin and Host.
        config = uvicorn.Config(
            app if self._token is None else _TokenCheck(app, self._token),
            log_config=None,
            access_log=False,  # It would show the token in the address.
            ws="none",
            timeout_graceful_shutdown=_LAST_RESULTS_TIMEOUT,
        )
        self._web = _WebServer(config)
        await self._web.serve([self._socket])

    def stop(self) -> None:
        # Hosts keep streams open, and uvicorn would log a traceback for each one that it ends.
        logging.getLogger("uvicorn.error").disabled = True
        if self._web is not None:
            self._web.should_exit = True


class _TokenCheck:
    """Loopback is open to every user of the machine, and the tools run with the owner's credentials."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._has_token(HTTPConnection(scope)):
            app = PlainTextResponse(
                "Use the address that `di-mcp serve` printed, or send its token as a bearer token.",
                status_code=401,
                headers={"WWW-Authenticate": 'Bearer realm="di-mcp serve"'},
            )
        await app(scope, receive, send)

    def _has_token(self, request: HTTPConnection) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        offered = [
            bearer.strip() if scheme.lower() == "bearer" else "",
            request.query_params.get("token", ""),
        ]
        return any(hmac.compare_digest(each.encode(), self._token) for each in offered)


class _Pipe(anyio.AsyncFile[str]):
    """Unlike anyio's own, it does not keep the process alive while the host is silent or does not read."""

    def __init__(self, file: IO[str]) -> None:
        super().__init__(file)
        self._thread = DaemonExecutor("di-mcp-stdio", 1)

    async def readline(self) -> str:
        return await self._in_thread(self.wrapped.readline, _LONGEST_LINE)

    async def write(self, b: Any) -> int:
        return await self._in_thread(self.wrapped.write, b)

    async def flush(self) -> None:
        await self._in_thread(self.wrapped.flush)

    async def _in_thread(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *args)


class _WebServer(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # The command lets calls finish first.
