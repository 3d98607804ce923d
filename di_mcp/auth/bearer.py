"""Bearer tokens from the settings, a file or a function, and the parts of their flow that OAuth reuses."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from pathlib import Path

import httpx
from pydantic import SecretStr

from di_mcp.errors import AuthError
from di_mcp.runtime import SingleFlight, TaskSet

# How many of the latest tokens are told apart.
_REMEMBERED = 256
HEADER_SAFE = re.compile(r"[!-~]+")
_LARGEST_CREDENTIAL = 65_536


class FixedBearer(httpx.Auth):
    """Sends one token that never changes. An endpoint may set `fixed_header` itself, which is faster."""

    def __init__(self, token: str) -> None:
        self.fixed_header = f"Bearer {bare_token(token)}"

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["authorization"] = self.fixed_header
        yield request


class RenewingAuth(httpx.Auth):
    """An auth whose renewals run in tasks of their own, so that no request's cancellation ends one."""

    async def aclose(self) -> None:
        """End the renewals. The HTTP client is still open."""


class _Token:
    """A token as it was sent.

    Attributes:
        replacement: The one new fetch for all the requests that were refused with this token.
    """

    def __init__(self, value: str, replacement: "SingleFlight[_Token]") -> None:
        self.header = f"Bearer {value}"
        self.replacement = replacement


class FetchedBearer(RenewingAuth):
    """Fetches the token on each request, and once more after a 401."""

    def __init__(self, client: str, fetch: Callable[[], Awaitable[str]]) -> None:
        self._client = client
        self._fetch = fetch
        self._tasks = TaskSet()
        # By value, since requests with different tokens must not share a renewal.
        self._tokens: OrderedDict[str, _Token] = OrderedDict()

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        token = await self._current()
        request.headers["authorization"] = token.header
        response = yield request
        if response.status_code == 401:
            await drop_body(response)
            if not token.replacement.has_started:
                token.replacement.start(self._current)
            request.headers["authorization"] = (await token.replacement.result()).header
            yield request

    async def aclose(self) -> None:
        await self._tasks.cancel()

    async def _current(self) -> _Token:
        value = await self._fetch()
        token = self._tokens.pop(value, None)
        if token is None or (token.replacement.has_started and not token.replacement.is_running):
            token = _Token(value, SingleFlight(self._client, "its token was renewed", self._tasks))
        self._tokens[value] = token
        if len(self._tokens) > _REMEMBERED:
            self._tokens.popitem(last=False)
        return token


def checked_token(value: object, key: str, client: str) -> str:
    """Return what the setting `key` gave, as a token that a header can carry."""
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if not isinstance(value, str):
        problem = f"a value of type {type(value).__name__}"
    elif HEADER_SAFE.fullmatch(token := bare_token(value)):
        return token
    else:
        problem = "text with a space, a line break or a character outside ASCII" if token else "no text"
    raise AuthError(
        f"`{key}` gave {problem}, not a token.", client=client, fix="Make it give the token alone, as text."
    )


def from_file(client: str, path: Path) -> RenewingAuth:
    """Return an auth that reads its token from the file for each request."""
    latest = ""

    async def read() -> str:
        nonlocal latest
        # A file that is rewritten in place is empty for a moment.
        latest = await read_credential(path, key="auth.token_file", client=client) or latest
        return checked_token(latest, "auth.token_file", client)

    return FetchedBearer(client, read)


def bare_token(token: str) -> str:
    return token.strip().removeprefix("Bearer ").lstrip()


async def drop_body(response: httpx.Response) -> None:
    """Discard a response's body before a retry. Otherwise httpx reads it, however long it is."""
    if not response.is_closed and isinstance(response.stream, httpx.AsyncByteStream):
        unread, response.stream = response.stream, httpx.ByteStream(b"")
        response.headers.pop("content-encoding", None)
        await unread.aclose()


async def read_credential(path: Path, *, key: str, client: str) -> str:
    """Return the text of the file that the setting `key` names."""

    def read() -> str:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_LARGEST_CREDENTIAL + 1)

    try:
        text = await asyncio.to_thread(read)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    else:
        if len(text) <= _LARGEST_CREDENTIAL:
            return text.strip()
        problem = "is too large to be a credential"
    raise AuthError(f"the file {path} {problem}.", client=client, fix=f"Check `{key}`.")
