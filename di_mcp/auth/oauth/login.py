"""A login that a person asked for, whether or not the server would refuse a request without one."""

import base64
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from di_mcp.auth.oauth import consent, jose
from di_mcp.auth.oauth.challenge import Challenge
from di_mcp.auth.oauth.entries import Entries
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.pending import PendingLoginStore, unknown_login
from di_mcp.auth.oauth.record import StoredChallenge, TokenRecord
from di_mcp.auth.oauth.web import OAuthWeb
from di_mcp.errors import MCPError, TokenStoreError, UnreadableEntryError

logger = logging.getLogger("di_mcp.auth")


class Login:
    """One owner's login to one client.

    Args:
        fetch_challenge: Sends the MCP server a request with no token.
        on_change: Called when the stored tokens may have been replaced or deleted.
    """

    def __init__(
        self,
        web: OAuthWeb,
        grants: Grants,
        entries: Entries,
        fetch_challenge: Callable[[], Awaitable[Challenge]],
        on_change: Callable[[], None],
    ) -> None:
        self._web = web
        self._grants = grants
        self._entries = entries
        self._pending = PendingLoginStore(web.client, entries)
        self._fetch_challenge = fetch_challenge
        self._on_change = on_change

    async def begin(self, tenant: str | None) -> str:
        """Return the address to send the person to. `tenant` is the call's, whoever owns the client."""
        url, login = await self._grants.begin(await self._plan(()), _state_prefix(self._web.client))
        await self._pending.add(login.model_copy(update={"tenant": tenant}))
        return url

    async def finish(self, answer: consent.Answer, tenant: str | None) -> None:
        login = await self._pending.find(answer.get("state", ""))
        if tenant is not None and login.tenant not in (None, tenant):
            raise unknown_login(self._web.client)
        code = await self._grants.code_in(answer, login)
        await self._entries.tokens().load()  # If it cannot be replaced, the code stays unspent.
        await self._pending.claim(login.state, jose.digest(code))
        try:
            record = await self._grants.finish(login, code)
        except MCPError:
            await self._pending.unclaim(login.state, jose.digest(code))
            raise
        await self._pending.end(login.state)
        await self._keep(record)

    async def log_in(self, authorize: consent.Authorize, more_scopes: Sequence[str]) -> TokenRecord:
        """For a process that can wait for the person."""
        record = await self._grants.for_person(await self._plan(more_scopes), authorize)
        await self._keep(record)
        return record

    async def log_out(self) -> bool:
        """Return whether there were tokens. The store comes first: revoking may fail, or take long."""
        tokens, record, unreadable = self._entries.tokens(), None, None
        try:
            async with tokens.locked():  # It waits for a refresh, and so gets the tokens that count.
                try:
                    record = await tokens.load()
                except UnreadableEntryError as error:
                    unreadable = error
                await tokens.delete()
        finally:
            self._on_change()
        try:
            await self._delete_other_entries()
        finally:
            failure = unreadable or (await self._revoke(record) if record else None)
        if failure is not None:
            cause = "they could not be read" if failure is unreadable else failure.reason
            logger.warning("Client %r: the tokens were deleted, but not revoked: %s", self._web.client, cause)
        return record is not None or unreadable is not None

    async def _plan(self, more_scopes: Sequence[str]) -> TokenRecord:
        tokens = self._entries.tokens()
        # A store that cannot be used should fail before the person does the work.
        async with tokens.locked():
            earlier = await tokens.load()
        stored = await self._entries.challenge().load() or StoredChallenge()
        asked = await self._fetch_challenge()
        challenge = Challenge(
            asked.error, asked.scopes or stored.scopes, asked.resource_metadata or stored.resource_metadata
        )
        plan = await self._grants.plan(challenge, earlier)
        scopes = tuple(dict.fromkeys([*plan.scopes, *stored.missing_scopes, *more_scopes]))
        # Not with the old registration: a client that the server has dropped shows only in the browser.
        return plan.model_copy(update={"scopes": scopes, "registration": None})

    async def _keep(self, record: TokenRecord) -> None:
        await self._entries.tokens().change(lambda _: record)
        if not self._entries.owner.is_everyone:
            self._on_change()  # It may be another account, with other tools.
            with suppress(TokenStoreError):  # The login has worked.
                await self._entries.challenge().change(
                    lambda old: old if old and set(old.missing_scopes) - set(record.scopes) else None
                )

    async def _revoke(self, record: TokenRecord) -> MCPError | None:
        self._web.hide(*record.secrets)
        try:
            await self._grants.revoke(record)
        except MCPError as error:
            return error
        return None

    async def _delete_other_entries(self) -> None:
        """What all users share goes only if it cannot be read: after a lost key, nobody could log in."""
        entries = self._entries
        if entries.owner.is_everyone:
            return
        own = (entries.pending(), entries.challenge())
        shared = (entries.registration(), entries.deadlines())
        for entry in (*own, *shared):
            async with entry.locked():
                with suppress(UnreadableEntryError):
                    if await entry.load() is None or entry in shared:
                        continue
                await entry.delete()


def _state_prefix(client: str) -> str:
    """All logins may come back to one address, so the state says whose client it is."""
    return base64.urlsafe_b64encode(client.encode()).decode().rstrip("=") + "."


def client_named_in(answer: consent.Answer) -> str:
    """Return the name that `begin` put into the state. It is a stranger's word until the state is found."""
    label, dot, _ = answer.get("state", "").partition(".")
    with suppress(ValueError):
        if dot:
            return base64.urlsafe_b64decode(f"{label}==").decode()
    raise unknown_login(None)
