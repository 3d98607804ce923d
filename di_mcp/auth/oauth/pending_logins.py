"""Logins between their beginning and their callback, kept in the token store so that any worker has them."""

import base64
import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from di_mcp.auth.oauth import jose
from di_mcp.auth.oauth.record import LOGIN_LIFETIME, LoginDeadlines, PendingLogin, PendingLogins
from di_mcp.auth.oauth.store_entry import StoreEntry
from di_mcp.auth.oauth.stored_login import KeyEntries, StoredLogin
from di_mcp.errors import AuthError, MCPError, TokenStoreError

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


def state_prefix(client: str) -> str:
    """Encode the client's name for the `state`, since all logins may come back to one address."""
    return base64.urlsafe_b64encode(client.encode()).decode().rstrip("=") + "."


def client_in_state(answer: dict[str, str]) -> str:
    """Return the client's name from a callback's `state`. It is unverified until the login is found."""
    label, dot, _ = answer.get("state", "").partition(".")
    with suppress(ValueError):
        if dot:
            return base64.urlsafe_b64decode(f"{label}==").decode()
    raise unknown_login(None)


class PendingLoginStore:
    """The unfinished logins of one user or tenant.

    A login ends only by success or by age, so that a forged callback cannot spoil the real one.
    """

    def __init__(self, stored: StoredLogin) -> None:
        self._stored = stored

    async def add(self, login: PendingLogin) -> None:
        entry, owner_key = self._stored.own.pending, self._stored.own.key
        # First, since only this makes room in a share that abandoned logins have filled.
        for key, deadline in (await self._note_deadline(entry.key, login.expires_at)).items():
            await self._clear(key, deadline)
        await self._stored.add_to_index(owner_key)
        await entry.change(lambda old: _as_entry([*_unexpired(old), login][-_MAX_LOGINS:], owner_key))

    async def find(self, state: str) -> PendingLogin:
        return self._with_state(_unexpired(await self._stored.own.pending.load()), state)

    @asynccontextmanager
    async def redeeming(self, state: str, code: str) -> AsyncIterator[None]:
        """Let one callback redeem this code. A server that sees a code twice revokes what it gave for it.

        If the block fails, the code may be tried again. Otherwise the login is removed, and it is an error
        if a logout or another callback has done that meanwhile.
        """
        digest = jose.digest(code)

        def claimed(login: PendingLogin) -> PendingLogin:
            if digest in login.claims:
                raise unknown_login(self._stored.client)
            return login.but(claims=(*login.claims, digest)[-_MAX_CLAIMS:])

        def unclaimed(login: PendingLogin) -> PendingLogin:
            return login.but(claims=tuple(each for each in login.claims if each != digest))

        await self._change(state, claimed)
        try:
            yield
        except MCPError:
            with suppress(AuthError):
                await self._change(state, unclaimed)
            raise
        await self._change(state, lambda login: None)

    async def _change(self, state: str, function: Callable[[PendingLogin], PendingLogin | None]) -> None:
        def changed(old: PendingLogins | None) -> PendingLogins | None:
            logins = _unexpired(old)
            found = self._with_state(logins, state)
            kept = [new for each in logins if (new := function(each) if each is found else each)]
            return _as_entry(kept, self._stored.own.key)

        await self._stored.own.pending.change(changed)

    def _with_state(self, logins: list[PendingLogin], state: str) -> PendingLogin:
        for login in logins:
            if state.isascii() and hmac.compare_digest(login.state, state):
                return login
        raise unknown_login(self._stored.client)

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

        await self._stored.shared.deadlines.change(noted)
        return overdue

    async def _clear(self, key: str, deadline: float) -> None:
        with suppress(TokenStoreError):  # Another user's entry must not cost this one's login.
            entry = StoreEntry(self._stored.own.access, key, PendingLogins)
            owner_key = stored.owner_key if (stored := await entry.load()) else None
            await entry.change(lambda old: _as_entry(_unexpired(old, deadline), owner_key))
            if owner_key is not None:
                await KeyEntries(self._stored.own.access, owner_key).delete_if_unused()


def _unexpired(stored: PendingLogins | None, even_at: float = 0.0) -> list[PendingLogin]:
    moment = max(time.time(), even_at)
    return [login for login in (stored.logins if stored else ()) if moment < login.expires_at]


def _as_entry(logins: list[PendingLogin], owner_key: str | None) -> PendingLogins | None:
    return PendingLogins(logins=tuple(logins), owner_key=owner_key) if logins else None
