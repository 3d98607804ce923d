"""Acts for a user: trades the token with which they called the application for one that the server takes."""

from collections import OrderedDict
from functools import partial
from typing import Any

from di_mcp.auth.access import AuthCaller
from di_mcp.auth.bearer import bare_token
from di_mcp.auth.oauth.discovery import Challenge
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.record import TokenRecord
from di_mcp.auth.oauth.signer import OAuthSigner
from di_mcp.auth.oauth.web import OAuthWeb
from di_mcp.errors import ExchangeError
from di_mcp.runtime import Backoff, SingleFlight, TaskSet, has_caller

# While a user's token rotates, calls with the old one and with the new one overlap.
_TOKENS_PER_CONNECTION = 8


class _Exchange:
    """What one token of one user is traded for. One trade serves all the requests that wait for it.

    Attributes:
        record: The result of the latest trade that worked.
        holders: How many connections use it.
    """

    def __init__(self, client: str, grants: Grants, user_token: str, earlier: TokenRecord | None) -> None:
        self.record: TokenRecord | None = None
        self.holders = 0
        self.tasks = TaskSet()
        self._grants = grants
        self._user_token = user_token
        self._earlier = earlier  # Only to spare a search for the authorization server. It is never sent.
        self._trade: SingleFlight[TokenRecord] = SingleFlight(client, "a token was exchanged", self.tasks)
        self._challenge: Challenge | None = None
        self._failure: ExchangeError | None = None
        self._backoff = Backoff()

    async def current(self) -> TokenRecord:
        record = self.record
        if record is None or record.is_running_out:
            return await self.replace(record, None)
        if record.is_due and not (self._trade.is_running or self._failure_stands):
            self._start(None)
        return record

    async def replace(self, old: TokenRecord | None, challenge: Challenge | None) -> TokenRecord:
        while self._trade.is_running and self._challenge != challenge:
            await self._trade.wait()
        if not self._trade.is_running:
            if self.record is not None and self.record is not old:
                return self.record
            if self._failure is not None and self._failure_stands:
                raise self._failure.copy()
            self._start(challenge)
        return await self._trade.result()

    @property
    def _failure_stands(self) -> bool:
        """Background work, such as a change stream, would try an expired token for ever."""
        is_hopeless = self._failure is not None and self._failure.fault == "user_token" and not has_caller()
        return is_hopeless or self._backoff.remaining > 0

    def _start(self, challenge: Challenge | None) -> None:
        self._challenge = challenge
        self._trade.start(partial(self._obtain, challenge))

    async def _obtain(self, challenge: Challenge | None) -> TokenRecord:
        try:
            self.record = await self._grants.for_user(self._user_token, challenge, self._earlier)
        except ExchangeError as error:
            if not (challenge and challenge.wants_more_scope):  # That must not hold up other calls.
                self._failure = error.copy()
                self._backoff.fail()
            raise
        self._earlier, self._failure = self.record, None
        self._backoff.reset()
        return self.record


class ExchangedTokens(OAuthSigner):
    """Signs each request of one connection with what the user's token of that very call was traded for.

    There is always such a token or an error, so no request goes out with other credentials, or with none.

    Args:
        shared: The exchanges of all the client's connections, by their user and that user's token.
    """

    def __init__(self, web: OAuthWeb, caller: AuthCaller, shared: dict[Any, Any]) -> None:
        super().__init__()
        assert web.oauth.assertion is not None
        self._client = web.client
        self._assertion = web.oauth.assertion
        self._grants = Grants(web)
        self._caller = caller
        self._shared: dict[tuple[str | None, str], _Exchange] = shared
        self._held: OrderedDict[str, _Exchange] = OrderedDict()

    async def _current(self) -> TokenRecord:
        return await self._exchange().current()

    async def _replace(self, old: TokenRecord | None, challenge: Challenge, *, of_call: bool) -> TokenRecord:
        return await self._exchange().replace(old, challenge)

    async def aclose(self) -> None:
        for exchange in list(map(self._let_go, list(self._held))):
            if not exchange.holders:
                await exchange.tasks.cancel()

    def _exchange(self) -> _Exchange:
        token = bare_token(self._assertion.render(self._caller.call_values()))
        if token not in self._held:
            key = self._caller.login.user, token
            if key not in self._shared:
                earlier = next((each.record for each in reversed(self._held.values()) if each.record), None)
                self._shared[key] = _Exchange(self._client, self._grants, token, earlier)
            idle = [each for each, exchange in self._held.items() if not exchange.tasks]
            for oldest in idle[: 1 - _TOKENS_PER_CONNECTION]:
                self._let_go(oldest)
            self._held[token] = self._shared[key]
            self._held[token].holders += 1
        self._held.move_to_end(token)
        return self._held[token]

    def _let_go(self, token: str) -> _Exchange:
        exchange = self._held.pop(token)
        exchange.holders -= 1
        if not exchange.holders:
            del self._shared[self._caller.login.user, token]
        return exchange
