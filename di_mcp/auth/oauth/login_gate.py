"""Fails requests early while a new login is required."""

import logging
from functools import partial

from di_mcp.auth.oauth.discovery import Challenge
from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.record import StoredChallenge, TokenRecord
from di_mcp.auth.oauth.refresher import TokenRefresher
from di_mcp.auth.oauth.signer import TokenSource
from di_mcp.errors import LoginRequiredError, TokenStoreError
from di_mcp.runtime import Backoff

logger = logging.getLogger("di_mcp.auth")

_MAX_MISSING_SCOPES = 100


class LoginGate(TokenSource):
    """Hands out the refresher's tokens. Once a login is required, requests fail unsent for a while.

    There is no pause if the server still accepts the caller's other requests.
    """

    def __init__(self, refresher: TokenRefresher, entries: LoginEntries) -> None:
        self._refresher = refresher
        self._entries = entries
        self._was_served = self._was_served_without_token = False
        self._refusal: tuple[TokenRecord | None, Challenge] | None = None
        self._pause = Backoff()

    @property
    def awaits_login(self) -> bool:
        return self._refresher.awaits_login

    async def current(self) -> TokenRecord | None:
        if self._refusal is None or not self._pause.remaining:
            return await self._refresher.current()
        record = await self._refresher.replace(*self._refusal)  # It asks the store for a new login.
        self._end_pause()
        return record

    async def replace(
        self, refused: TokenRecord | None, challenge: Challenge, *, of_call: bool
    ) -> TokenRecord | None:
        try:
            record = await self._refresher.replace(refused, challenge)
        except LoginRequiredError:
            if refused is not None and not challenge.wants_more_scope:
                await self._refresher.note_refused(refused, of_call=of_call)
            if challenge.wants_more_scope:
                serves_others = self._was_served
            else:
                serves_others = refused is None and self._was_served_without_token
            if not (serves_others or self._pause.remaining):
                self._refusal = refused, challenge
                self._pause.fail()
            if serves_others or challenge.wants_more_scope:
                await self._keep_for_next_login(challenge)
            raise
        self._end_pause()
        return record

    async def note_served(self, record: TokenRecord | None, *, of_call: bool) -> None:
        self._was_served, self._was_served_without_token = True, record is None
        if self._refusal is not None and record is not None:
            self._end_pause()
        if record and record.refusals and (of_call or not record.refusals.of_call):
            await self._refresher.note_accepted(record)

    async def note_refused(self, record: TokenRecord, *, of_call: bool) -> None:
        await self._refresher.note_refused(record, of_call=of_call)
        self._refresher.raise_if_given_up()

    async def close(self) -> None:
        await self._refresher.close()

    def _end_pause(self) -> None:
        self._refusal = None
        self._pause.reset()

    async def _keep_for_next_login(self, challenge: Challenge) -> None:
        """Store what the server asked for, since the next login may begin in another worker."""
        try:
            if not self._entries.owner.is_everyone:
                await self._entries.own.challenge().change(partial(_with_challenge, challenge))
        except TokenStoreError as error:
            logger.warning("The next login may not ask for what the server wants. %s", error)


def _with_challenge(challenge: Challenge, earlier: StoredChallenge | None) -> StoredChallenge:
    earlier = earlier or StoredChallenge()
    missing = [*earlier.missing_scopes, *(challenge.scopes if challenge.wants_more_scope else ())]
    return StoredChallenge(
        resource_metadata=challenge.resource_metadata or earlier.resource_metadata,
        scopes=earlier.scopes if challenge.wants_more_scope else challenge.scopes,
        missing_scopes=tuple(dict.fromkeys(missing))[-_MAX_MISSING_SCOPES:],
    )
