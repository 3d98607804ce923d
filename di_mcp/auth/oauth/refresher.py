"""Holds a login's tokens and renews them, once for all waiting requests and all workers."""

import logging
import shlex
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple

from di_mcp.auth.oauth.consent import Consent, load_authorize
from di_mcp.auth.oauth.discovery import Challenge
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.record import StoredChallenge, TokenRecord
from di_mcp.auth.oauth.refusals import ends_login, is_client_unknown
from di_mcp.auth.oauth.signer import OAuthSigner
from di_mcp.auth.oauth.stored_login import StoredLogin
from di_mcp.auth.oauth.web import REQUEST_TIMEOUT, OAuthWeb, is_same_issuer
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
_MAX_MISSING_SCOPES = 100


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


class LoginSigner(OAuthSigner):
    """Signs requests with one login's tokens. To renew them it first reads the store, for another worker's.

    Once a login is required, requests fail unsent for a while, unless the server still accepts others.

    Args:
        on_login_ended: Called when a login that was in use has expired or was revoked.

    Attributes:
        awaits_login: Whether `authorize` is waiting for a person. A timeout's message says so.
    """

    def __init__(self, web: OAuthWeb, stored: StoredLogin, on_login_ended: Callable[[], None]) -> None:
        super().__init__()
        self.awaits_login = False
        self._web = web
        self._is_service = web.oauth.grant != "authorization_code"
        self._authorize = load_authorize(web.client, web.oauth)
        self._grants = Grants(web)
        self._stored = stored
        self._on_login_ended = on_login_ended
        self._was_logged_in = self._was_served_without_token = False
        self._is_shared = stored.owner.is_everyone
        self._record: TokenRecord | None = None
        self._secrets: Secrets | None = None  # They are masked for as long as this is held.
        self._read_at = 0.0  # When the store was last read, or 0 for never.
        self._tasks = TaskSet()
        self._renewal: SingleFlight[None] = SingleFlight(web.client, "its token was renewed", self._tasks)
        self._need = _RenewalNeed()
        self._failure: MCPError | None = None
        self._backoff = Backoff()
        self._refusal: tuple[TokenRecord | None, Challenge] | None = None  # The one that began the pause.
        self._pause = Backoff()

    async def aclose(self) -> None:
        is_renewing = self._renewal.is_running
        if not self.awaits_login:
            await self._tasks.wait(_CLOSE_TIMEOUT)
        await self._tasks.cancel()
        if is_renewing:  # At a shutdown, the container's own last attempt may have come before its end.
            with suppress(TokenStoreError):
                await self._stored.lock_and_save()

    async def _current(self) -> TokenRecord | None:
        """Return the tokens to send, even expired ones if they could not be renewed.

        The server's refusal then leads to fresh metadata, whereas no token might pass as anonymous.
        """
        record = self._record
        is_urgent = record is not None and record.is_running_out
        if self._refusal is not None and self._pause.remaining:
            await self._renew_refused(*self._refusal)  # It asks the store for a new login.
        elif not self._read_at or (is_urgent and self._failure is None):
            with suppress(AuthError):
                await self._meet(_RenewalNeed())
        elif record and not is_urgent:
            self._renew_ahead(record)
        return self._record

    async def _replace(
        self, old: TokenRecord | None, challenge: Challenge, *, of_call: bool
    ) -> TokenRecord | None:
        try:
            await self._renew_refused(old, challenge)
        except LoginRequiredError:
            if old is not None and not challenge.wants_more_scope:
                await self._count_refusal(old, of_call=of_call)
            if challenge.wants_more_scope:
                serves_others = self._was_served
            else:
                serves_others = old is None and self._was_served_without_token
            if not (serves_others or self._pause.remaining):
                self._refusal = old, challenge
                self._pause.fail()
            if (serves_others or challenge.wants_more_scope) and not self._is_shared:
                await self._keep_for_next_login(challenge)
            raise
        return self._record

    async def _note_served(self, record: TokenRecord | None, *, of_call: bool) -> None:
        self._was_served_without_token = record is None
        if self._refusal is not None and record is not None:
            self._end_pause()
        if record and record is self._record and record.refusals and (of_call or not record.refusals.of_call):
            await self._hold_and_save(record.but(refusals=None))

    async def _note_refused(self, record: TokenRecord, *, of_call: bool) -> None:
        await self._count_refusal(record, of_call=of_call)
        if self._record is not None and self._record.is_given_up:
            raise self._login_required(_RenewalNeed())

    async def _renew_refused(self, refused: TokenRecord | None, challenge: Challenge) -> None:
        # Background work, such as a change stream, never asks a person.
        may_ask = self._authorize is not None and has_caller()
        await self._meet(_RenewalNeed(refused.access_token if refused else None, challenge, may_ask))
        self._end_pause()

    def _end_pause(self) -> None:
        self._refusal = None
        self._pause.reset()

    async def _count_refusal(self, record: TokenRecord, *, of_call: bool) -> None:
        """Note, for every worker and for `logins.status`, that no renewal helped against a refusal."""
        held = self._record
        if held and held.access_token == record.access_token and not (self._is_service or held.is_ended):
            await self._hold_and_save(held.refused(of_call=of_call))

    async def _keep_for_next_login(self, challenge: Challenge) -> None:
        """Store what the server asked for, since the next login may begin in another worker."""
        try:
            await self._stored.own.challenge.change(partial(_with_challenge, challenge))
        except TokenStoreError as error:
            logger.warning("The next login may not ask for what the server wants. %s", error)

    async def _hold_and_save(self, record: TokenRecord) -> None:
        if record is not self._record:
            self._hold_new(record)
            with suppress(TokenStoreError):  # Saving goes on in the background.
                await self._stored.lock_and_save()

    def _renew_ahead(self, record: TokenRecord) -> None:
        may_be_stale = not self._is_shared and time.time() > self._read_at + _REREAD_AFTER
        if (record.is_due or may_be_stale) and not (self._renewal.is_running or self._backoff.remaining):
            self._need = _RenewalNeed()
            self._renewal.start(self._run_renewal)

    async def _meet(self, need: _RenewalNeed) -> None:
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
        if need.is_met_by(self._record) or (need.challenge is None and self._record is None):
            return
        plan = None
        if need.challenge is not None:
            if not (self._is_service or need.may_ask_person or self._can_refresh(need)):
                unused = None if outage or self._record else await self._stored.why_unused()
                raise outage or self._login_required(need, unused)
            plan = await self._grants.plan(need.challenge, self._record, to_refresh=self._can_refresh(need))
        if await self._renew_without_person(need, plan) or plan is None:
            return
        if self._authorize is None or not need.may_ask_person:
            raise self._login_required(need)
        if self._record is not None and self._record.is_ended:  # Its client may be gone too.
            plan = plan.but(registration=None)
        self.awaits_login = True
        try:
            record = await Consent(self._web, self._stored).log_in(plan, self._authorize)
        finally:
            self.awaits_login = False
        self._hold_new(record, is_new_login=True)
        await self._renew_without_person(_RenewalNeed(), None)
        await self._hold_stored(self._stored.read())  # Reading adds the login to the index.

    async def _renew_without_person(self, need: _RenewalNeed, plan: TokenRecord | None) -> bool:
        """Take another worker's tokens or get new ones, under the lock. False if a login is needed."""
        async with AsyncExitStack() as stack:
            try:
                await stack.enter_async_context(self._stored.tokens.locked())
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
            record = record.but(authority=plan.authority)
        try:
            self._hold_new(await self._grants.refresh(record))
        except GrantRefusedError as refusal:
            is_unknown = is_client_unknown(refusal)
            doubts_client = self._web.oauth.has_credentials or (is_unknown and record.registration is None)
            # Without a plan, the address is the stored one. The server's 401 will lead to today's.
            if not ends_login(refusal, doubts_address=plan is None, doubts_client=doubts_client):
                raise
            logger.warning("%s", refusal)
            self._hold_new(record.ended(is_client_unknown=is_unknown))
            return False
        return True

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

    def _login_required(self, need: _RenewalNeed, unused: tuple[str, str] | None = None) -> AuthError:
        client = self._web.client
        absent = "nobody is logged in" if self._is_shared else "this user is not logged in"
        reason = absent if self._record is None else "the login has expired or was revoked"
        if self._record is not None and self._record.is_given_up and self._record.refresh_token:
            reason = "the server refuses the login's tokens (HTTP 401), even new ones"
        command = ["di-mcp", "login", client]
        if need.challenge is not None and need.challenge.wants_more_scope:
            reason = f"the login lacks the scope {' '.join(need.challenge.scopes)}"
            command += [word for scope in need.challenge.scopes for word in ("--scope", scope)]
        fix = f"Run `{shlex.join(command)}`."
        if not self._is_shared:
            fix = f"Send the user to the address that `logins.begin({client!r})` returns."
        why, remedy = unused or ("", "")
        return LoginRequiredError(f"{reason}. {why}".strip(), client=client, fix=f"{fix} {remedy}".strip())


def _with_challenge(challenge: Challenge, earlier: StoredChallenge | None) -> StoredChallenge:
    earlier = earlier or StoredChallenge()
    missing = [*earlier.missing_scopes, *(challenge.scopes if challenge.wants_more_scope else ())]
    return StoredChallenge(
        resource_metadata=challenge.resource_metadata or earlier.resource_metadata,
        scopes=earlier.scopes if challenge.wants_more_scope else challenge.scopes,
        missing_scopes=tuple(dict.fromkeys(missing))[-_MAX_MISSING_SCOPES:],
    )
