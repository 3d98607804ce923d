"""Credentials that someone else obtains: fixed ones, a token file and a token callable."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from pathlib import Path
from typing import Any

import httpx
from pydantic import SecretStr

from di_mcp.auth.flow import HEADER_SAFE, RenewingAuth, drop_body, read_credential
from di_mcp.errors import AuthError
from di_mcp.redaction import excerpt
from di_mcp.runtime import SingleFlight, TaskSet, call_user_repeatably

_CALLABLE_TIMEOUT = 30.0
# How many of the latest tokens are told apart.
_REMEMBERED = 256


class FixedBearer(httpx.Auth):
    """An endpoint may send `fixed_header` itself, and spare each request the flow."""

    def __init__(self, token: str) -> None:
        self.fixed_header = f"Bearer {_bare(token)}"

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["authorization"] = self.fixed_header
        yield request


class _Token:
    """A token as it was sent.

    Attributes:
        replacement: The one new fetch for all the requests that were refused with this token.
    """

    def __init__(self, value: str, replacement: "SingleFlight[_Token]") -> None:
        self.header = f"Bearer {value}"
        self.replacement = replacement


class _FetchedBearer(RenewingAuth):
    """Fetches the token on each request, and once more after a 401."""

    def __init__(self, client: str, key: str, fetch: Callable[[], Awaitable[object]]) -> None:
        self._client = client
        self._key = key
        self._fetch = fetch
        self._tasks = TaskSet()
        # By value, since a callable may give each user another token, and those must not share a renewal.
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
        value = self._checked(await self._fetch())
        token = self._tokens.pop(value, None)
        if token is None or (token.replacement.has_started and not token.replacement.is_running):
            token = _Token(value, SingleFlight(self._client, "its token was renewed", self._tasks))
        self._tokens[value] = token
        if len(self._tokens) > _REMEMBERED:
            self._tokens.popitem(last=False)
        return token

    def _checked(self, value: object) -> str:
        if isinstance(value, SecretStr):
            value = value.get_secret_value()
        if not isinstance(value, str):
            problem = f"a value of type {type(value).__name__}"
        elif HEADER_SAFE.fullmatch(token := _bare(value)):
            return token
        else:
            problem = "text with a space, a line break or a character outside ASCII" if token else "no text"
        raise AuthError(
            f"`{self._key}` gave {problem}, not a token.",
            client=self._client,
            fix="Make it give the token alone, as text.",
        )


def from_file(client: str, path: Path) -> RenewingAuth:
    latest = ""

    async def read() -> str:
        nonlocal latest
        # A file that is rewritten in place is empty for a moment.
        latest = await read_credential(path, key="auth.token_file", client=client) or latest
        return latest

    return _FetchedBearer(client, "auth.token_file", read)


def from_callable(client: str, function: Callable[[], Any]) -> RenewingAuth:
    async def call() -> object:
        deadline = asyncio.timeout(_CALLABLE_TIMEOUT)
        try:
            async with deadline:
                return await call_user_repeatably(function)
        except AuthError:
            raise
        except Exception as error:
            problem = f"failed with {type(error).__name__}: {excerpt(str(error))}"
        if deadline.expired():
            problem = f"gave no token within {_CALLABLE_TIMEOUT:g} s."
        raise AuthError(f"`auth.provider` {problem}", client=client, fix="Call it by hand to see why.")

    return _FetchedBearer(client, "auth.provider", call)


def _bare(token: str) -> str:
    return token.strip().removeprefix("Bearer ").lstrip()
