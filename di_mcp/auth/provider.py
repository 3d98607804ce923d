"""Credentials from the application's own code, `auth.provider`.

Without `per`, a client's callers share a session and a tool list. Code that signs as the caller would show
one user's to the next, so such code is refused.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import httpx

from di_mcp.auth.bearer import FetchedBearer, checked_token
from di_mcp.context import (
    NAMES_A_REQUEST,
    CallContext,
    WatchedContext,
    application_variables,
    current_context,
    with_only,
)
from di_mcp.errors import AuthError, ConfigError
from di_mcp.redaction import excerpt
from di_mcp.runtime import call_user_repeatably

_CALLABLE_TIMEOUT = 30.0
# After this many new tokens in a row, a callable is taken to make one at each call.
_MAX_UNDECIDED = 3


def from_provider(client: str, provider: object, values: CallContext, *, has_per: bool) -> httpx.Auth:
    """Return the auth of one connection, whose calls all have these context values."""
    allowed = _AllowedContext(client, values, has_per)
    if isinstance(provider, httpx.Auth):
        return _WatchedAuth(provider, allowed)
    if callable(provider):
        return FetchedBearer(client, _TokenCallable(provider, allowed).token)
    raise ConfigError(
        f"auth.provider is of type {type(provider).__name__}.",
        client=client,
        fix="Name a callable that returns a token, or an httpx.Auth object.",
    )


class _AllowedContext(NamedTuple):
    """Knows on which context values the credentials of one connection may depend."""

    client: str
    values: CallContext
    has_per: bool

    def context(self) -> WatchedContext:
        """Return the call's context. Background work gets the values that all the connection's calls have."""
        return WatchedContext({**self.values, **current_context()})

    def undeclared(self, keys: Iterable[str]) -> list[str]:
        if self.has_per:
            return []
        return sorted(key for key in keys if key not in self.values and not NAMES_A_REQUEST.match(key))

    def refusal(self, read: set[str]) -> AuthError:
        keys = self.undeclared(read)
        return AuthError(
            "what `auth.provider` gives depends on who is calling, but without `per` all callers share one "
            "session and one tool list. Nothing was sent.",
            client=self.client,
            fix=f"Set `per` to the context key that names the user{f', such as {keys[0]}' if keys else ''}. "
            "If all callers share one identity, have the provider give it outside a request too.",
        )


class _TokenCallable:
    """Gets tokens from the application's function, and refuses one that depends on the caller.

    To tell, it compares each new token with the one that the function gives outside any request.
    """

    def __init__(self, function: Callable[[], Any], allowed: _AllowedContext) -> None:
        self._function = function
        self._allowed = allowed
        self._shared_token: str | None = None
        self._undecided = 0

    async def token(self) -> str:
        allowed, context = self._allowed, self._allowed.context()
        with context:
            token = await self._call()
        if allowed.has_per or token == self._shared_token:
            return token
        may_differ = allowed.undeclared(context) or application_variables(copy_context())
        if may_differ and await self._is_callers_own(token, context):
            raise allowed.refusal(context.read)
        return token

    async def _is_callers_own(self, token: str, context: WatchedContext) -> bool:
        if self._undecided < _MAX_UNDECIDED:
            try:
                without_caller = await asyncio.create_task(
                    self._call(), context=with_only(self._allowed.values, copy_context())
                )
            except AuthError:
                return True
            if without_caller == token:
                self._shared_token, self._undecided = token, 0
                return False
            with context:
                if await self._call() == token:  # Otherwise it may just have been renewed.
                    return True
            self._undecided += 1
        return bool(self._allowed.undeclared(context.read))

    async def _call(self) -> str:
        client, deadline = self._allowed.client, asyncio.timeout(_CALLABLE_TIMEOUT)
        try:
            async with deadline:
                return checked_token(await call_user_repeatably(self._function), "auth.provider", client)
        except AuthError:
            raise
        except Exception as error:
            problem = f"failed with {type(error).__name__}: {excerpt(str(error))}"
        if deadline.expired():
            problem = f"gave no token within {_CALLABLE_TIMEOUT:g} s."
        raise AuthError(f"`auth.provider` {problem}", client=client, fix="Call it by hand to see why.")


class _WatchedAuth(httpx.Auth):
    """Runs the application's `httpx.Auth`, and refuses a request if it read the caller's context values.

    Comparing results would not do, since a signature differs for each request.
    """

    def __init__(self, auth: httpx.Auth, allowed: _AllowedContext) -> None:
        self._auth = auth
        self._allowed = allowed

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        context = self._allowed.context()
        response: Any = None
        async with aclosing(self._auth.async_auth_flow(request)) as flow:
            with suppress(StopAsyncIteration):
                while True:
                    with context:
                        request = await flow.asend(response)
                    if self._allowed.undeclared(context.read):
                        raise self._allowed.refusal(context.read)
                    response = yield request
