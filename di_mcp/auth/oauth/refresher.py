"""Holds a login's tokens and renews them, once for all waiting requests and all workers."""

import logging
import shlex
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from di_mcp.auth.oauth.consent import load_authorize
from di_mcp.auth.oauth.discovery import Challenge
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.login_entries import LoginEntries
from di_mcp.auth.oauth.record import TokenRecord
from di_mcp.auth.oauth.refusals import blames_grant, is_client_unknown, is_definite, may_have_moved
from di_mcp.auth.oauth.stored_tokens import StoredTokens
from di_mcp.auth.oauth.unsaved import UnsavedTokens
from di_mcp.auth.oauth.urls import is_same_issuer
from di_mcp.auth.oauth.web import REQUEST_TIMEOUT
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

# How long a close waits for a refresh, whose answer may hold the only valid refresh token.
_CLOSE_TIMEOUT = REQUEST_TIMEOUT + 1
# A user's login is read again this often, for a worker that was not told of a logout.
_REREAD_AFTER = 60.0


class _RenewalNeed(NamedTuple):
    """Why tokens are renewed. With no `challenge`, the server has not refused them yet."""

    refused_token: str | None = None
    challenge: Challenge | None = None
    may_ask_person: bool = False

    @property
    def wants_more_scope(self) -> bool:
        return self.challenge is not None and self.challenge.wants_more_scope

    def is_met_by(self, record: TokenRecord | None) -> bool:
        return record is not None and record.access_token != self.refused_token and not record.is_due


class TokenRefresher:
    """Holds and renews one login's tokens. It first reads the store, where another worker may have new ones.

    Args:
        on_login_ended: Called when a login that was in use has expired or was revoked.

    Attributes:
        awaits_login: Whether `authorize` is waiting for a person.
    """

    def __init__(
        self,
        client: str,
        oauth: OAuthSettings,
        grants: Grants,
        entries: LoginEntries,
        unsaved: UnsavedTokens,
        on_login_ended: Callable[[], None],
    ) -> None:
        self.awaits_login = False
        self._client = client
        self._is_service = oauth.grant != "authorization_code"
        self._authorize = load_authorize(client, oauth)
        self._grants = grants
        self._has_credentials = oauth.has_credentials
        self._stored = StoredTokens(entries, unsaved)
        self._on_login_ended = on_login_ended
        self._was_logged_in = False
        self._is_shared = entries.owner.is_everyone
        self._record: TokenRecord | None = None
        self._secrets: Secrets | None = None  # They are masked for as long as this is held.
        self._read_at = 0.0  # When the store was last read, or 0 for never.
        self._tasks = TaskSet()
        self._renewal: SingleFlight[None] = SingleFlight(client, "its token was renewed", self._tasks)
        self._need = _RenewalNeed()
        self._failure: MCPError | None = None
        self._backoff = Backoff()

    async def current(self) -> TokenRecord | None:
        """Return the tokens to send, even expired ones if they could not be renewed.

        The server's refusal then leads to fresh metadata, whereas no token might pass as anonymous.
        """
        record = self._record
        is_urgent = record is not None and record.is_running_out
        if not self._read_at or (is_urgent and self._failure is None):
            with suppress(AuthError):
                await self._renew(_RenewalNeed())
        elif record and not is_urgent and (record.is_due or self._may_be_stale):
            self._renew_in_background()
        return self._record

    async def replace(self, refused: TokenRecord | None, challenge: Challenge) -> TokenRecord | None:
        """Return other tokens than those that the server refused."""
        # Background work, such as a change stream, never asks a person.
        may_ask = self._authorize is not None and has_caller()
        await self._renew(_RenewalNeed(refused.access_token if refused else None, challenge, may_ask))
        return self._record

    async def note_refused(self, record: TokenRecord, *, of_call: bool) -> None:
        """Note, for every worker and for `logins.status`, that no renewal helped against a refusal."""
        current = self._record
        if (
            current
            and current.access_token == record.access_token
            and not (self._is_service or current.is_ended)
        ):
            await self._hold_and_save(current.refused(of_call=of_call))

    async def note_accepted(self, record: TokenRecord) -> None:
        if record is self._record:
            await self._hold_and_save(record.model_copy(update={"refusals": None}))

    def raise_if_given_up(self) -> None:
        if self._record is not None and self._record.is_given_up:
            raise self._login_required(_RenewalNeed())

    async def close(self) -> None:
        is_renewing = self._renewal.is_running
        if not self.awaits_login:
            await self._tasks.wait(_CLOSE_TIMEOUT)
        await self._tasks.cancel()
        if is_renewing:  # At a shutdown, the container's own last attempt may have come before its end.
            with suppress(TokenStoreError):
                await self._stored.lock_and_save()

    async def _hold_and_save(self, record: TokenRecord) -> None:
        if record is not self._record:
            self._hold_new(record)
            with suppress(TokenStoreError):  # Saving goes on in the background.
                await self._stored.lock_and_save()

    @property
    def _may_be_stale(self) -> bool:
        return not self._is_shared and time.time() > self._read_at + _REREAD_AFTER

    def _renew_in_background(self) -> None:
        if not (self._renewal.is_running or self._backoff.remaining):
            self._need = _RenewalNeed()
            self._renewal.start(self._run_renewal)

    async def _renew(self, need: _RenewalNeed) -> None:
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
        if self._record and self._record.is_due:
            self._backoff.fail()
        else:
            self._backoff.reset()

    async def _obtain(self, need: _RenewalNeed) -> None:
        outage = await self._hold_stored(self._stored.read())
        self._read_at = time.time()
        if need.is_met_by(self._record):
            return
        if need.challenge is None and self._record is None:
            return
        plan = None
        if need.challenge is not None:
            if not (self._is_service or need.may_ask_person or self._can_refresh(need)):
                unused = None if outage or self._record else await self._stored.why_login_is_unused()
                raise outage or self._login_required(need, unused)
            plan = await self._grants.plan(need.challenge, self._record, to_refresh=self._can_refresh(need))
        if await self._renew_without_person(need, plan) or plan is None:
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
        self._hold_new(record, is_new_login=True)
        await self._renew_without_person(_RenewalNeed(), None)
        await self._hold_stored(self._stored.read())  # Reading adds the login to the index.

    async def _renew_without_person(self, need: _RenewalNeed, plan: TokenRecord | None) -> bool:
        """Take another worker's tokens or get new ones, under the lock. False if a login is needed."""
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._stored.locked())
            except TokenStoreError as error:
                # Without the lock, two workers may spend one refresh token. So that is the last resort.
                if need.challenge is None and self._record and not self._record.is_running_out:
                    return True
                if not isinstance(error, StoreDownError):
                    raise
                logger.warning("Going on without the token store. %s", error)
                return need.is_met_by(self._record) or await self._ask_server(need, plan)
            await self._hold_stored(self._stored.load())
            is_met = need.is_met_by(self._record) or await self._ask_server(need, plan)
            await self._save()
            return is_met and self._record is not None

    async def _ask_server(self, need: _RenewalNeed, plan: TokenRecord | None) -> bool:
        record = self._record
        if self._is_service:
            if wanted := plan or record:
                self._hold_new(await self._grants.for_service(wanted), is_new_login=True)
            return True
        if record is None or not self._can_refresh(need):
            return False
        if plan is not None:
            if not is_same_issuer(plan.authority.issuer, record.authority.issuer):
                return False
            record = record.model_copy(update={"authority": plan.authority})
        try:
            self._hold_new(await self._grants.refresh(record))
        except GrantRefusedError as refusal:
            # Without a plan, the address is the stored one. The server's 401 will lead to today's.
            if not is_definite(refusal) or (plan is None and may_have_moved(refusal)):
                raise
            if self._may_blame_settings(record, refusal):
                raise  # This worker's credentials may be what is wrong, and the others still need the login.
            logger.warning("%s", refusal)
            self._hold_new(record.ended(is_client_unknown=is_client_unknown(refusal)))
            return False
        return True

    def _may_blame_settings(self, record: TokenRecord, refusal: GrantRefusedError) -> bool:
        """Tell whether this worker's client credentials may have caused the refusal, and not the login."""
        may_lack_secret = record.registration is None and is_client_unknown(refusal)
        return (self._has_credentials or may_lack_secret) and not blames_grant(refusal)

    def _can_refresh(self, need: _RenewalNeed) -> bool:
        record = self._record
        if record is None or not record.refresh_token or need.wants_more_scope:
            return False
        # Once in a token's life it is tried again, in case the server was at fault.
        return not record.is_given_up or record.seconds_left <= 0

    async def _hold_stored(self, reading: Awaitable[TokenRecord | None]) -> StoreDownError | None:
        """Use the tokens that `reading` gives. If the store is down, use the newest in memory, and say so."""
        try:
            self._hold(await reading)
        except StoreDownError as outage:
            self._hold(self._stored.unsaved or self._record)
            return outage
        return None

    async def _save(self) -> None:
        try:
            self._hold(await self._stored.save() if self._stored.unsaved else self._record)
        except TokenStoreError as error:
            logger.warning("The new tokens are only in memory for now. %s", error)

    def _hold_new(self, record: TokenRecord, *, is_new_login: bool = False) -> None:
        self._stored.put(record, is_new_login=is_new_login)
        self._hold(record)

    def _hold(self, record: TokenRecord | None) -> None:
        # The previous ones too, since requests that carry them may still be under way.
        self._secrets = Secrets(value for each in (self._record, record) if each for value in each.secrets)
        was_logged_in = self._was_logged_in
        self._record, self._was_logged_in = record, record is not None and record.is_logged_in
        if was_logged_in and not (self._was_logged_in or self._is_service):
            self._on_login_ended()

    def _login_required(
        self, need: _RenewalNeed, unused: tuple[str, str] | None = None
    ) -> LoginRequiredError:
        absent = "nobody is logged in" if self._is_shared else "this user is not logged in"
        reason = absent if self._record is None else "the login has expired or was revoked"
        if self._record is not None and self._record.is_given_up and self._record.refresh_token:
            reason = "the server refuses the login's tokens (HTTP 401), even new ones"
        command = ["di-mcp", "login", self._client]
        if need.challenge is not None and need.challenge.wants_more_scope:
            reason = f"the login lacks the scope {' '.join(need.challenge.scopes)}"
            command += [word for scope in need.challenge.scopes for word in ("--scope", scope)]
        fix = f"Run `{shlex.join(command)}`."
        if not self._is_shared:
            fix = f"Send the user to the address that `logins.begin({self._client!r})` returns."
        why, remedy = unused or ("", "")
        return LoginRequiredError(
            f"{reason}. {why}".strip(), client=self._client, fix=f"{fix} {remedy}".strip()
        )
