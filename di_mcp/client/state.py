"""Tells the caller of a `stateful` client that its state is not where its call has arrived."""

import asyncio
import hashlib
import json
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from di_mcp.errors import StateLostError
from di_mcp.runtime import Runtime

if TYPE_CHECKING:
    from di_mcp.client.state_claims import StateClaims

MAX_REMEMBERED = 100_000


class StateOwner(NamedTuple):
    """One caller of one client.

    Attributes:
        digests: Pairs of a context key and the digest of its value, sorted.
    """

    client: str
    digests: tuple[tuple[str, str], ...]

    @property
    def claim_key(self) -> str:
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()


class StatefulSession:
    """A session in which calls have built up state.

    Attributes:
        calls: How many ran in it, or may have.
        is_stale: Its caller was told that the state is lost, and must not find it again.
    """

    __slots__ = ("calls", "is_stale", "session")

    def __init__(self, session: object) -> None:
        self.session = weakref.ref(session)
        self.calls = 0
        self.is_stale = False


class States:
    """Remembers which session holds each caller's state. A container has one, which lives on its I/O loop.

    Args:
        redis_url: Where the workers note which of them holds it.
    """

    def __init__(self, runtime: Runtime, redis_url: str | None = None) -> None:
        self._runtime = runtime
        self._redis_url = redis_url
        self._claims: StateClaims | None = None
        self._holders: OrderedDict[StateOwner, StatefulSession] = OrderedDict()
        self._by_value: dict[tuple[str, str], set[StateOwner]] = {}

    def holder_of(self, owner: StateOwner) -> StatefulSession | None:
        return self._holders.get(owner)

    def keep(self, owner: StateOwner, holder: StatefulSession) -> None:
        for value in () if owner in self._holders else owner.digests:
            self._by_value.setdefault(value, set()).add(owner)
        self._holders[owner] = holder
        self._holders.move_to_end(owner)
        if len(self._holders) > MAX_REMEMBERED:
            self._remove(next(iter(self._holders)))

    def drop(self, owner: StateOwner) -> None:
        if owner in self._holders:
            self._remove(owner).is_stale = True

    async def claim(self, owner: StateOwner) -> Literal["here", "elsewhere", "lost"]:
        """Return where the state was until now, by what the workers have noted."""
        claims = self._open_claims()
        return "here" if claims is None else await claims.claim(owner.claim_key)

    def forget(self, client: str, digests: Mapping[str, str]) -> list[StateOwner]:
        """Forget the state of the client's callers who have these values, and return them."""
        wanted = set(digests.items())
        fewest = min(
            (self._by_value.get(value, ()) for value in wanted), key=len, default=self._holders.keys()
        )
        owners = [each for each in fewest if each.client == client and wanted.issubset(each.digests)]
        for owner in owners:
            self.drop(owner)
        return owners

    def release(
        self, client: str, keys: tuple[str, ...], digests: Mapping[str, str], *, in_any_worker: bool
    ) -> None:
        """Like `forget`, and give up the claims to that state. `keys` are all that name one caller."""
        if digests.keys() == set(keys):
            owners = [StateOwner(client, tuple(sorted(digests.items())))]
            self.drop(owners[0])
        else:
            owners = self.forget(client, digests)
        if owners and (claims := self._open_claims()):
            claims.give_up([owner.claim_key for owner in owners], in_any_worker=in_any_worker)

    def _remove(self, owner: StateOwner) -> StatefulSession:
        for value in owner.digests:
            self._by_value[value].remove(owner)
            if not self._by_value[value]:
                del self._by_value[value]
        return self._holders.pop(owner)

    def _open_claims(self) -> "StateClaims | None":
        if self._redis_url and (self._claims is None or self._claims.loop is not asyncio.get_running_loop()):
            from di_mcp.client.state_claims import StateClaims

            self._claims = StateClaims(self._redis_url)
            self._runtime.register(self._claims.close)
        return self._claims


class CallerState:
    """One connection's part in its caller's state.

    Attributes:
        is_released: The caller has let go of it, so the connection's last calls leave no trace.
    """

    def __init__(self, owner: StateOwner, states: States) -> None:
        self.is_released = False
        self._owner = owner
        self._states = states
        self._holder: StatefulSession | None = None

    async def claim(self) -> None:
        """Before a call, raise if another worker has served the caller since this one did."""
        place = "here" if self.is_released else await self._states.claim(self._owner)
        if place != "here":
            self._states.drop(self._owner)
        if place == "elsewhere":
            raise self._lost(
                "what earlier calls set up is in another worker, or ended with one.",
                "Start again: the next call finds a fresh one. Route each caller to one worker.",
            )

    def is_stale(self, session: object) -> bool:
        """Tell whether the session has state of which the caller was told that it is lost."""
        holder = self._holder
        return holder is not None and holder.is_stale and holder.session() is session and not self.is_released

    def enter(self, session: object) -> StatefulSession:
        """Count a call that is about to be sent on that session, or raise if the state is in another."""
        if self._holder is None or self._holder.session() is not session:
            self._holder = StatefulSession(session)
        if not self.is_released:
            known = self._states.holder_of(self._owner)
            if known is not None and known is not self._holder and known.calls:
                self._states.drop(self._owner)
                raise self._lost(
                    "its session or process has ended or was replaced, with all that earlier calls set up.",
                    "Start again: the next call finds a fresh one.",
                )
            self._states.keep(self._owner, self._holder)
        self._holder.calls += 1
        return self._holder

    def _lost(self, reason: str, fix: str) -> StateLostError:
        return StateLostError(f"{reason} This call was not sent.", client=self._owner.client, fix=fix)
