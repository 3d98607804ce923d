"""Shows our requests to the mocks and tracers that patch httpx's own transport, or httpcore's pool under it.

Such a request goes through the patched methods. Where they would open a connection, ours sends it.
"""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from types import FunctionType
from typing import Any

import httpx

Send = Callable[[httpx.Request], Awaitable[httpx.Response]]


def are_installed() -> bool:
    if _is_patched(httpx.AsyncHTTPTransport, "httpx."):
        return True
    pool = getattr(sys.modules.get("httpcore"), "AsyncConnectionPool", None)
    return pool is not None and _is_patched(pool, "httpcore.")


async def send_through(request: httpx.Request, send: Send) -> httpx.Response:
    import httpcore

    has_baggage = "baggage" in request.headers

    async def send_as_patched(patched: httpcore.Request) -> httpcore.Response:
        # A tracer adds the application's baggage, which no setting allows to leave.
        headers = [each for each in patched.headers if has_baggage or each[0].lower() != b"baggage"]
        own = httpx.Request(
            request.method,
            request.url,
            headers=headers,
            stream=httpx.ByteStream(await request.aread()),
            extensions=request.extensions,
        )
        response = await send(own)
        return httpcore.Response(response.status_code, headers=response.headers.raw, content=_Body(response))

    pool = httpcore.AsyncConnectionPool()
    pool.create_connection = lambda origin: _OneRequest(send_as_patched)  # type: ignore[method-assign, assignment, return-value]
    transport = httpx.AsyncHTTPTransport.__new__(
        httpx.AsyncHTTPTransport
    )  # Its constructor loads certificates.
    transport._pool = pool  # noqa: SLF001
    await request.aread()
    return await transport.handle_async_request(request)


def _is_patched(kind: type, package: str) -> bool:
    method = vars(kind)["handle_async_request"]
    return type(method) is not FunctionType or not method.__globals__.get("__name__", "").startswith(package)


class _OneRequest:
    """A connection, as httpcore's pool sees it, that is used once."""

    def __init__(self, send: Callable[[Any], Awaitable[Any]]) -> None:
        self.handle_async_request = send

    def is_closed(self) -> bool:
        return True


class _Body:
    def __init__(self, response: httpx.Response) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._stream = response.stream
        self.aclose = response.aclose

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)
