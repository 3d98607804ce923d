"""A client's connections: one for each caller."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial

from di_mcp.auth.access import TokenOwner, digests_of
from di_mcp.client.caller import Caller, CallerKey, Callers, Selection
from di_mcp.client.connection.connection import Connection, PoolParts
from di_mcp.client.connection.tool_cache import ListingTimes
from di_mcp.client.limits import Capacity, ClientLimits
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.sessions.factory import SessionFactory
from di_mcp.client.sessions.reconnector import longest_connect
from di_mcp.client.spec import ConnectionSpec
from di_mcp.context import CallContext
from di_mcp.events import MCPEvents
from di_mcp.redaction import SecretScope
from di_mcp.runtime import Deadline, LoopLocal, Pause, Runtime, TaskSet
from di_mcp.runtime.fork import after_fork

# Closing has shorter deadlines of its own; this one is for a user's hook that never returns.
_CLOSE_TIMEOUT = 20.0


class ConnectionPool:
    """One client's connections, one for each caller.

    Only the I/O loop changes it. `find`, `peek` and `connections` are safe on any thread.

    Args:
        of_tenants: For a tenant's client, the bounds on that tenant and on all tenants.
    """

    _factory: SessionFactory | None
    _by_caller: dict[CallerKey, Connection]
    _closing: dict[Connection, asyncio.Task[None]]

    def __init__(
        self,
        spec: ConnectionSpec,
        *,
        limits: ClientLimits,
        of_tenants: Sequence[LoopLocal[Capacity]],
        runtime: Runtime,
        events: MCPEvents,
    ) -> None:
        self.spec = spec
        self.callers = Callers(spec.name, spec.settings, spec.tenant, spec.tenant_key)
        self._tenant_digests = digests_of({spec.tenant.key: spec.tenant.text} if spec.tenant else {})
        self.limits = limits
        # A stranger's server must not learn the operator's secrets from what gets masked.
        self.secrets = SecretScope(None if spec.tenant else runtime.secrets)
        self.secrets.add(spec.settings.__secrets__())
        self._capacities = [limits.callers, *of_tenants]
        self._listing_times = ListingTimes()
        self._runtime = runtime
        self._events = events
        self._reset()
        after_fork(self._reset)

    @property
    def connections(self) -> list[Connection]:
        return list(self._by_caller.values())

    @property
    def is_empty(self) -> bool:
        return not (self._by_caller or self._closing)

    def peek(self, context: CallContext) -> Connection | None:
        return self._by_caller.get(self.callers.key_of(context))

    def pause_until_connected(self, deadline: Deadline, context: CallContext) -> Pause | None:
        """Stop the deadline's clock unless the caller is connected, since connecting has its own time."""
        if (connection := self.peek(context)) and connection.reconnector.session:
            return None
        return deadline.pause(longest_connect(self.spec.options().settings))

    def find(self, context: CallContext) -> Connection | None:
        """Like `peek`, and it counts as a use."""
        if connection := self._by_caller.get(self.callers.key_of(context)):
            connection.last_used = time.perf_counter()
        return connection

    def add(self, context: CallContext) -> Connection:
        """Make the connection of a caller that has none."""
        caller = Caller(self.callers, context, self.secrets, self._on_login_ended)
        changes = self._events.tools_changed.for_connection(self.spec.name, caller.subject.tenant)
        factory = self._factory = self._factory or SessionFactory(self.spec)
        capacities = [each.get() for each in self._capacities]
        parts = PoolParts(factory, self.callers, self.limits.slots.get(), capacities, self._listing_times)
        owner = SessionOwner(self.spec, self._events, changes, caller.values, caller.subject.tenant)
        evict = partial(self._retire, caller.key)
        connection = self._by_caller[caller.key] = Connection(owner, caller, parts, evict)
        self._runtime.register(self._shut_down)
        connection.join(capacities[0])
        return connection

    def retire(self) -> None:
        """Let go of the connections. Each closes once its calls have ended."""
        for key in list(self._by_caller):
            self._retire(key)
        self._factory = None

    def apply(self, selection: Selection) -> None:
        """Do to these callers' connections what the selection says."""
        is_for_others = any(
            selection.digests.get(key, own) != own for key, own in self._tenant_digests.items()
        )
        if is_for_others or (selection.clients is not None and self.spec.name not in selection.clients):
            return
        chosen = [each for each in self.connections if selection.matches(each.caller.digests)]
        if selection.action == "relist":
            for connection in chosen:
                connection.tools.invalidate()
            return
        released = self._release_states(selection) if selection.action == "release" else None
        for connection in chosen:
            is_released = released is not None and released.matches(connection.caller.digests)
            self._retire(connection.caller.key, releases_state=is_released)
        if selection.digests.keys() <= self._tenant_digests.keys():
            # All are released, as by a logout, which no token that they shared may outlive.
            self._factory = None

    def end_change_streams(self) -> None:
        for connection in self.connections:
            connection.reconnector.end_change_stream()

    def close_now(self) -> None:
        """Close the connections, whatever they are doing. The next caller gets a new one."""
        if self.spec.settings.stateful:  # Whoever closes a client on purpose needs no word of it.
            self.spec.shared.states.forget(self.spec.name, self._tenant_digests)
        self.retire()
        for connection in self._closing:
            connection.interrupt()

    async def wait_until_closed(self, timeout: float = _CLOSE_TIMEOUT) -> None:
        if self._closing:
            await asyncio.wait(self._closing.values(), timeout=timeout)

    def _release_states(self, selection: Selection) -> Selection | None:
        """Forget the state of those whom the selection surely means, and return a selection of them.

        Values with no tenant may have been meant for one tenant alone, so every tenant's caller is told.
        """
        keys, tenant_key = self.callers.state_keys, self.callers.tenant_key
        if not self.spec.settings.stateful:
            return None
        tenant = self._tenant_digests if not selection.digests else digests_of({tenant_key: ""})
        digests = {**tenant, **selection.digests}
        if not digests.keys() <= set(keys):
            return None
        self.spec.shared.states.release(self.spec.name, keys, digests, in_any_worker=not selection.is_relayed)
        return selection._replace(digests=digests)

    def _on_login_ended(self, login: TokenOwner) -> None:
        """Have every connection with this login, in every worker, find that out at its next lookup."""
        selection = Selection(digests_of(login.values), [self.spec.name], "relist")
        self.apply(selection)
        self.spec.shared.login_ended.send(selection)

    def _retire(self, key: CallerKey, *, releases_state: bool = False) -> None:
        connection = self._by_caller.pop(key)
        retiring = connection.retire(releases_state=releases_state)
        closing = self._closing[connection] = self._tasks.spawn(retiring)
        closing.add_done_callback(lambda _: self._forget(connection))

    def _forget(self, connection: Connection) -> None:
        del self._closing[connection]
        if self.is_empty:
            self._runtime.unregister(self._shut_down)
            self._factory = None

    async def _shut_down(self) -> None:
        self.retire()
        if grace := self.spec.options().shutdown_grace:
            await self.wait_until_closed(grace)
        self.close_now()
        await self.wait_until_closed()

    def _reset(self) -> None:
        self._factory = None
        self._by_caller, self._closing, self._tasks = {}, {}, TaskSet()
