"""Holds a client's tokens and renews them: once for all waiters, and once for all who share the store."""

import logging
import shlex
import time
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from di_mcp.auth.oauth.challenge import Challenge
from di_mcp.auth.oauth.consent import load_authorize
from di_mcp.auth.oauth.entries import Entries
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.record import TokenRecord
from di_mcp.auth.oauth.refusals import is_client_unknown, may_have_moved
from di_mcp.auth.oauth.urls import is_same_issuer
from di_mcp.config import OAuthSettings
from di_mcp.errors import (
    AuthError,
    GrantRefusedError,
    LoginRequiredError,
    MCPError,
    StoreDownError,
    TokenStoreError,
)
from di_mcp.redaction import Secrets
from di_mcp.runtime import Backoff, SingleFlight, TaskSet, has_caller

logger = logging.getLogger("di_mcp.auth")

# With less left than this, a request waits for the new token and does not race the old one's end.
_LAST_SECONDS = 5.0
# How long a close waits for a refresh, whose answer may hold the only valid refresh token.
_CLOSE_TIMEOUT = 10.0
# A user's login is read again this often, for a worker that was not told of a logout.
_REREAD_AFTER = 60.0


class _Need(NamedTuple):
    """Why tokens are renewed. Without a challenge, it is ahead of any refusal."""

    refused_token: str | None = None
    challenge: Challenge | None = None
    may_ask_person: bool = False

    @property
    def wants_more_scope(self) -> bool:
        return self.challenge is not None and self.challenge.wants_more_scope

    def is_met_by(self, record: TokenRecord | None) -> bool:
        return record is not None and record.access_token != self.refused_token and not record.is_due


class TokenRefresher:
    """One owner's tokens. Each renewal first reads the store, where another worker may have put new ones.

    Attributes:
        awaits_login: Whether `authorize` is waiting for a person.
    """

    def __init__(self, client: str, oauth: OAuthSettings, grants: Grants, entries: Entries) -> None:
        self.awaits_login = False
        self._client = client
        self._is_service = oauth.grant != "authorization_code"
        self._authorize = load_authorize(client, oauth)
        self._grants = grants
        self._stored_token = entries.tokens()
        self._is_shared = entries.owner.is_everyone
        self._record: TokenRecord | None = None
        self._secrets: Secrets | None = None  # They are masked for as long as this is held.
        self._read_at = 0.0  # When the store was last read, or 0 for never.
        self._is_unsaved = False
        # The store had this login, so its absence there means a logout.
        self._was_stored = False
        self._tasks = TaskSet()
        self._renewal: SingleFlight[None] = SingleFlight(client, "its token was renewed", self._tasks)
        self._need = _Need()
        self._failure: MCPError | None = None
        self._backoff = Backoff()

    async def current(self) -> TokenRecord | None:
        """Return the tokens to send, even expired ones if they could not be renewed.

        The server's refusal then leads to fresh metadata, whereas no token might pass as anonymous.
        """
        record = self._record
        is_urgent = record is not None and record.is_due and record.seconds_left < _LAST_SECONDS
        if not self._read_at or (is_urgent and self._failure is None):
            with suppress(AuthError):
                await self._renew(_Need())
        elif record and not is_urgent and (record.is_due or self._is_unsaved or self._may_be_stale):
            self._renew_in_background()
        return self._record

    async def replace(self, refused: TokenRecord | None, challenge: Challenge) -> TokenRecord | None:
        """Return other tokens than those that the server refused."""
        # Background work, such as a change stream, never asks a person.
        may_ask = self._authorize is not None and has_caller()
        await self._renew(_Need(refused.access_token if refused else None, challenge, may_ask))
        return self._record

    async def close(self) -> None:
        if not self.awaits_login:
            await self._tasks.wait(_CLOSE_TIMEOUT)
        await self._tasks.cancel()

    @property
    def _may_be_stale(self) -> bool:
        return not self._is_shared and time.time() > self._read_at + _REREAD_AFTER

    def _renew_in_background(self) -> None:
        if not (self._renewal.is_running or self._backoff.remaining):
            self._need = _Need()
            self._renewal.start(self._run_renewal)

    async def _renew(self, need: _Need) -> None:
        while self._renewal.is_running and self._need != need:
            await self._renewal.wait()
        if not self._renewal.is_running:
            if need.is_met_by(self._record):
                return
            if self._failure is not None and self._backoff.remaining:
                raise self._failure.copy()
            self._need = need
            self._renewal.start(self._run_renewal)
        await self._renewal.result()

    async def _run_renewal(self) -> None:
        try:
            await self._obtain(self._need)
        except MCPError as error:
            # A new login should count at once, and a refused scope should not hold up other calls.
            is_lasting = not (isinstance(error, LoginRequiredError) or self._need.wants_more_scope)
            self._failure = error.copy() if is_lasting else None
            self._backoff.fail()
            raise
        self._failure = None
        if self._is_unsaved or (self._record and self._record.is_due):
            self._backoff.fail()
        else:
            self._backoff.reset()

    async def _obtain(self, need: _Need) -> None:
        outage = await self._read_store()
        self._read_at = time.time()
        if need.is_met_by(self._record) and not self._is_unsaved:
            return
        if need.challenge is None and self._record is None:
            return
        plan = None
        if need.challenge is not None:
            if not (self._is_service or need.may_ask_person or self._can_refresh(need)):
                raise outage or self._login_required(need)
            plan = await self._grants.plan(need.challenge, self._record, to_refresh=self._can_refresh(need))
        if await self._renew_unattended(need, plan) or plan is None:
            return
        if self._authorize is None or not need.may_ask_person:
            raise self._login_required(need)
        if self._record is not None and self._record.is_ended:  # Its client may be gone too.
            plan = plan.model_copy(update={"registration": None})
        self.awaits_login = True
        try:
            record = await self._grants.for_person(plan, self._authorize)
        finally:
            self.awaits_login = False
        self._hold(record, is_unsaved=True)
        self._was_stored = False
        await self._renew_unattended(_Need(), None)

    async def _renew_unattended(self, need: _Need, plan: TokenRecord | None) -> bool:
        """Under the store's lock, take another worker's tokens or get new ones. False means a login."""
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._stored_token.locked())
            except TokenStoreError as error:
                # Without the lock, two workers may spend one refresh token. So that is the last resort.
                if need.challenge is None and self._record and self._record.seconds_left > _LAST_SECONDS:
                    return True
                if not isinstance(error, StoreDownError):
                    raise
                logger.warning("Going on without the token store. %s", error)
                return need.is_met_by(self._record) or await self._ask_server(need, plan)
            await self._read_store()
            is_met = need.is_met_by(self._record) or await self._ask_server(need, plan)
            await self._save()
            return is_met and self._record is not None

    async def _ask_server(self, need: _Need, plan: TokenRecord | None) -> bool:
        record = self._record
        if self._is_service:
            if wanted := plan or record:
                self._hold(await self._grants.for_service(wanted), is_unsaved=True)
            return True
        if record is None or not self._can_refresh(need):
            return False
        if plan is not None:
            if not is_same_issuer(plan.authority.issuer, record.authority.issuer):
                return False
            record = record.model_copy(update={"authority": plan.authority})
        try:
            self._hold(await self._grants.refresh(record), is_unsaved=True)
        except GrantRefusedError as refusal:
            # Without a plan, the address is the stored one. The server's 401 will lead to today's.
            if not refusal.is_definite or (plan is None and may_have_moved(refusal)):
                raise
            logger.warning("%s", refusal)
            self._hold(record.ended(is_client_unknown=is_client_unknown(refusal)), is_unsaved=True)
            return False
        return True

    def _can_refresh(self, need: _Need) -> bool:
        return bool(self._record and self._record.refresh_token) and not need.wants_more_scope

    async def _read_store(self) -> StoreDownError | None:
        """Take what the store has, unless ours is newer and only waits to be saved."""
        try:
            stored = await self._stored_token.load()
        except StoreDownError as outage:
            if self._is_shared:  # The store may come back empty, and the whole service needs this login.
                self._was_stored = False
            return outage
        ours = self._record if self._is_unsaved else None
        is_logged_out = stored is None and self._was_stored and not self._is_service
        if ours is None or is_logged_out or (stored is not None and stored.obtained_at > ours.obtained_at):
            self._hold(stored, is_unsaved=False)
            self._was_stored = stored is not None
        return None

    async def _save(self) -> None:
        try:
            # A lock may have lapsed while the server answered, and a logout come in between.
            if self._is_unsaved and (outage := await self._read_store()):
                raise outage
            if self._is_unsaved and self._record is not None:
                await self._stored_token.save(self._record)
                self._is_unsaved, self._was_stored = False, True
        except TokenStoreError as error:
            logger.warning("The new tokens are only in memory for now. %s", error)

    def _hold(self, record: TokenRecord | None, *, is_unsaved: bool) -> None:
        # The previous ones too, since requests that carry them may still be under way.
        self._secrets = Secrets(value for each in (self._record, record) if each for value in each.secrets)
        self._record, self._is_unsaved = record, is_unsaved

    def _login_required(self, need: _Need) -> LoginRequiredError:
        absent = "nobody is logged in" if self._is_shared else "this user is not logged in"
        reason = absent if self._record is None else "the login has expired or was revoked"
        command = ["di-mcp", "login", self._client]
        if need.challenge is not None and need.challenge.wants_more_scope:
            reason = f"the login lacks the scope {' '.join(need.challenge.scopes)}"
            command += [word for scope in need.challenge.scopes for word in ("--scope", scope)]
        fix = f"Run `{shlex.join(command)}`."
        if not self._is_shared:
            fix = f"Send the user to the address that `logins.begin({self._client!r})` returns."
        return LoginRequiredError(f"{reason}.", client=self._client, fix=fix)
