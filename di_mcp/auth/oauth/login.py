"""Logs a person in on request, without waiting for the server to refuse a call."""

import base64
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from di_mcp.auth.oauth import consent, jose
from di_mcp.auth.oauth.discovery import Challenge
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.pending_logins import PendingLoginStore, unknown_login
from di_mcp.auth.oauth.record import StoredChallenge, TokenRecord
from di_mcp.auth.oauth.stored_tokens import StoredTokens
from di_mcp.errors import MCPError, TokenStoreError


class Login:
    """Runs a login to one client, for one user or tenant, and stores its tokens.

    Args:
        fetch_challenge: Sends the MCP server a request with no token.
        on_change: Called when the stored tokens have been replaced.
    """

    def __init__(
        self,
        client: str,
        grants: Grants,
        entries: LoginEntries,
        tokens: StoredTokens,
        fetch_challenge: Callable[[], Awaitable[Challenge]],
        on_change: Callable[[], None],
    ) -> None:
        self._client = client
        self._tokens = tokens
        self._grants = grants
        self._entries = entries
        self._pending = PendingLoginStore(client, entries)
        self._fetch_challenge = fetch_challenge
        self._on_change = on_change

    async def begin(self, tenant: str | None) -> str:
        """Return the address to send the person to. `tenant` is the call's, whoever owns the client."""
        url, login = await self._grants.begin(await self._plan(()), _state_prefix(self._client))
        await self._pending.add(login.model_copy(update={"tenant": tenant}))
        return url

    async def finish(self, answer: consent.CallbackQuery, tenant: str | None) -> None:
        """Redeem the code that the browser came back with, and store the tokens."""
        login = await self._pending.find(answer.get("state", ""))
        if tenant is not None and login.tenant not in (None, tenant):
            raise unknown_login(self._client)
        code = await self._grants.code_from(answer, login)
        await self._tokens.read()  # If it cannot be replaced, the code stays unspent.
        await self._pending.claim(login.state, jose.digest(code))
        try:
            record = await self._grants.finish(login, code)
        except MCPError:
            await self._pending.unclaim(login.state, jose.digest(code))
            raise
        await self._pending.end(login.state)
        await self._keep(record)

    async def log_in(self, authorize: consent.Authorize, more_scopes: Sequence[str]) -> TokenRecord:
        """Do the whole login in this process, which waits for the person."""
        record = await self._grants.for_person(await self._plan(more_scopes), authorize)
        await self._keep(record)
        return record

    async def _plan(self, more_scopes: Sequence[str]) -> TokenRecord:
        await self._tokens.read()
        # A store that cannot be used should fail before the person does the work.
        async with self._tokens.locked():
            earlier = await self._tokens.load()
        stored = await self._entries.own.challenge().load() or StoredChallenge()
        asked = await self._fetch_challenge()
        challenge = Challenge(
            asked.error, asked.scopes or stored.scopes, asked.resource_metadata or stored.resource_metadata
        )
        plan = await self._grants.plan(challenge, earlier)
        scopes = tuple(dict.fromkeys([*plan.scopes, *stored.missing_scopes, *more_scopes]))
        # Not with the old registration: a client that the server has dropped shows only in the browser.
        return plan.model_copy(update={"scopes": scopes, "registration": None})

    async def _keep(self, record: TokenRecord) -> None:
        key = self._tokens.key
        await self._entries.add_to_index(key)
        await self._entries.tokens(key).change(lambda _: record)
        if not self._entries.owner.is_everyone:
            self._on_change()  # It may be another account, with other tools.
            with suppress(TokenStoreError):  # The login has worked.
                # Again, since `logins.forget` may have come in between.
                await self._entries.add_to_index(key)
                await self._entries.own.challenge().change(
                    lambda old: old if old and set(old.missing_scopes) - set(record.scopes) else None
                )


def _state_prefix(client: str) -> str:
    """Encode the client's name for the `state`, since all logins may come back to one address."""
    return base64.urlsafe_b64encode(client.encode()).decode().rstrip("=") + "."


def client_in_state(answer: consent.CallbackQuery) -> str:
    """Return the client's name from a callback's `state`. It is unverified until the login is found."""
    label, dot, _ = answer.get("state", "").partition(".")
    with suppress(ValueError):
        if dot:
            return base64.urlsafe_b64decode(f"{label}==").decode()
    raise unknown_login(None)
