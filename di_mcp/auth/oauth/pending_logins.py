"""Logins between their beginning and their callback, kept in the token store so that any worker has them."""

import hmac
import time
from collections.abc import Callable
from contextlib import suppress

from di_mcp.auth.oauth.login_entries import KeyEntries, LoginEntries
from di_mcp.auth.oauth.record import LOGIN_LIFETIME, LoginDeadlines, PendingLogin, PendingLogins
from di_mcp.auth.oauth.store_entry import StoreEntry
from di_mcp.errors import AuthError, TokenStoreError

# The most unfinished logins of one user, and the most users with one at a client. The oldest are dropped.
_MAX_LOGINS = 10
_MAX_OWNERS = 5_000
# Each new login clears more than it adds, so abandoned ones dwindle.
_CLEARED_AT_ONCE = 8
_MAX_CLAIMS = 10


def unknown_login(client: str | None) -> AuthError:
    return AuthError(
        "the callback belongs to no login that this user has under way. It is forged, another user's, used "
        f"already or over {LOGIN_LIFETIME / 60:g} minutes old, or the client has changed. Nothing was sent.",
        client=client,
        fix="Start again with `logins.begin`.",
    )


class PendingLoginStore:
    """The unfinished logins of one user or tenant.

    A login ends only by success or by age, so that a forged callback cannot spoil the real one.
    """

    def __init__(self, client: str, entries: LoginEntries) -> None:
        self._client = client
        self._entries = entries

    async def add(self, login: PendingLogin) -> None:
        entry, owner_key = self._entries.own.pending(), self._entries.own_key
        await self._entries.add_to_index(owner_key)
        overdue = await self._note_deadline(entry.key, login.expires_at)
        await entry.change(lambda old: _as_entry([*_unexpired(old), login][-_MAX_LOGINS:], owner_key))
        for key, deadline in overdue.items():
            await self._clear(key, deadline)

    async def find(self, state: str) -> PendingLogin:
        return self._with_state(_unexpired(await self._entries.own.pending().load()), state)

    async def claim(self, state: str, code_digest: str) -> None:
        """Let one callback redeem this code. A server that sees a code twice revokes what it gave for it."""

        def claimed(login: PendingLogin) -> PendingLogin:
            if code_digest in login.claims:
                raise unknown_login(self._client)
            return login.model_copy(update={"claims": (*login.claims, code_digest)[-_MAX_CLAIMS:]})

        await self._change(state, claimed)

    async def unclaim(self, state: str, code_digest: str) -> None:
        """Allow the code to be tried again, after it brought no tokens."""

        def unclaimed(login: PendingLogin) -> PendingLogin:
            others = tuple(each for each in login.claims if each != code_digest)
            return login.model_copy(update={"claims": others})

        with suppress(AuthError):
            await self._change(state, unclaimed)

    async def end(self, state: str) -> None:
        """Remove the login. Raise if a logout, or another callback, has removed it meanwhile."""
        await self._change(state, lambda login: None)

    async def _change(self, state: str, function: Callable[[PendingLogin], PendingLogin | None]) -> None:
        def changed(old: PendingLogins | None) -> PendingLogins | None:
            logins = _unexpired(old)
            found = self._with_state(logins, state)
            kept = [new for each in logins if (new := function(each) if each is found else each)]
            return _as_entry(kept, self._entries.own_key)

        await self._entries.own.pending().change(changed)

    def _with_state(self, logins: list[PendingLogin], state: str) -> PendingLogin:
        for login in logins:
            if state.isascii() and hmac.compare_digest(login.state, state):
                return login
        raise unknown_login(self._client)

    async def _note_deadline(self, key: str, deadline: float) -> dict[str, float]:
        """Record when this entry expires, and return a few expired entries for the caller to clear.

        A store cannot list its keys, so abandoned logins can be found only in this way.
        """
        overdue: dict[str, float] = {}

        def noted(old: LoginDeadlines | None) -> LoginDeadlines:
            others = {each: end for each, end in (old.by_key if old else {}).items() if each != key}
            for oldest in list(others)[:_CLEARED_AT_ONCE]:
                if others[oldest] < time.time() or len(others) >= _MAX_OWNERS:
                    overdue[oldest] = others.pop(oldest)
            return LoginDeadlines(by_key=others | {key: deadline})

        await self._entries.shared.deadlines().change(noted)
        return overdue

    async def _clear(self, key: str, deadline: float) -> None:
        with suppress(TokenStoreError):  # Another user's entry must not cost this one's login.
            entry = StoreEntry(self._entries.access, key, PendingLogins)
            owner_key = stored.owner_key if (stored := await entry.load()) else None
            await entry.change(
                lambda old: _as_entry(
                    [each for each in _unexpired(old) if each.expires_at > deadline], owner_key
                )
            )
            if owner_key is not None:
                await KeyEntries(self._entries.access, owner_key).delete_if_unused()


def _unexpired(stored: PendingLogins | None) -> list[PendingLogin]:
    return [login for login in (stored.logins if stored else ()) if time.time() < login.expires_at]


def _as_entry(logins: list[PendingLogin], owner_key: str | None) -> PendingLogins | None:
    return PendingLogins(logins=tuple(logins), owner_key=owner_key) if logins else None
