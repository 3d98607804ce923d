"""The blinker signals of one container."""

import inspect
import itertools
import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import blinker

from di_mcp.errors import UsageError

logger = logging.getLogger("di_mcp.events")
Receiver = TypeVar("Receiver", bound=Callable[..., Any])


class Signal(blinker.Signal):
    """A signal whose receivers cannot stop each other, or the sender."""

    def connect(self, receiver: Receiver, *args: Any, **options: Any) -> Receiver:
        if inspect.iscoroutinefunction(receiver):
            raise UsageError(
                f"The signal receiver {receiver!r} is async, and signals are sent synchronously.",
                fix="Connect a plain function that hands over with asyncio.run_coroutine_threadsafe().",
            )
        return super().connect(receiver, *args, **options)

    def send(self, sender: Any = None, /, **kwargs: Any) -> list[tuple[Callable[..., Any], Any]]:
        results = []
        for receiver in () if self.is_muted else self.receivers_for(sender):
            try:
                results.append((receiver, receiver(sender, **_taken_by(receiver, kwargs))))
            except Exception:
                logger.exception("The signal receiver %r failed for %r", receiver, sender)
        return results

    async def send_async(self, sender: Any = None, /, **kwargs: Any) -> list[tuple[Callable[..., Any], Any]]:
        return self.send(sender, **{key: value for key, value in kwargs.items() if key != "_sync_wrapper"})


class ClientSignal(Signal):
    """A signal about a client. It always carries `tenant`, also if the application sends it."""

    def send(self, sender: Any = None, /, **kwargs: Any) -> list[tuple[Callable[..., Any], Any]]:
        kwargs.setdefault("tenant", None)
        return super().send(sender, **kwargs)


class ChangeSignal(ClientSignal):
    """A signal that stamps its senders, which is what caches compare.

    Receivers run in no defined order. Stamping comes before all of them, so that whoever hears of a
    change already finds the cache stale.
    """

    def __init__(self) -> None:
        super().__init__()
        self._clock = itertools.count(1)
        self._stamps: dict[str | None, int] = {}

    def send(self, sender: Any = None, /, **kwargs: Any) -> list[tuple[Callable[..., Any], Any]]:
        name = getattr(sender, "name", sender)
        self._stamps[name if isinstance(name, str) else None] = next(self._clock)
        return super().send(sender, **kwargs)

    def for_connection(self, client: str, tenant: object) -> "ConnectionChanges":
        return ConnectionChanges(client, self._stamps, partial(super().send, tenant=tenant))


class ConnectionChanges:
    """A change signal as one connection sees it. What it sends is heard by all, and outdates only its own."""

    def __init__(
        self, client: str, stamps: Mapping[str | None, int], notify: Callable[[str], object]
    ) -> None:
        self._client = client
        self._stamps = stamps
        self._notify = notify
        self._sent = 0

    def send(self) -> None:
        self._sent += 1
        self._notify(self._client)

    def stamp(self) -> int:
        """Return a number that grows with each change of this connection, of its client, or of all."""
        return self._stamps.get(self._client, 0) + self._stamps.get(None, 0) + self._sent


class MCPEvents:
    """One container's signals.

    Except for `tenant_changed` and `reloaded`, the sender is the client's name, and each carries `tenant`.
    A receiver gets the keywords that it takes.

    Receivers run where the signal is sent, usually on the I/O thread, and must not block. blinker
    holds them weakly unless they are connected with `weak=False`.

    Attributes:
        tools_changed: The client's tools may have changed. Sending it invalidates the cache.
        prompts_changed: The client's prompts may have changed.
        resources_changed: The client's list of resources may have changed.
        resource_updated: A resource that is listened to changed. Carries `uri`.
        connected: A connection is ready. Carries `info`.
        disconnected: A connection ended. Carries `error`, which is None after a close on purpose.
        log: The server logged. Carries `level`, `logger` and `data`.
        progress: A request advanced. Carries `token`, `progress`, `total` and `message`.
        tool_called: A provider's call ended. Carries `call`, `result`, `error` and `duration`.
        tenant_changed: Send it with a tenant as the sender, to have `tenant_clients` asked again.
        reloaded: New settings or policies are in force.
    """

    def __init__(self) -> None:
        self.tools_changed = ChangeSignal()
        self.prompts_changed = ClientSignal()
        self.resources_changed = ClientSignal()
        self.resource_updated = ClientSignal()
        self.connected = ClientSignal()
        self.disconnected = ClientSignal()
        self.log = ClientSignal()
        self.progress = ClientSignal()
        self.tool_called = ClientSignal()
        self.tenant_changed = Signal()
        self.reloaded = Signal()


def _taken_by(receiver: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    if code := getattr(receiver, "__code__", None):  # `inspect.signature` would take as long as a call.
        takes_all = code.co_flags & inspect.CO_VARKEYWORDS
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    else:
        names = inspect.signature(receiver, follow_wrapped=False).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in names.values())
    return keywords if takes_all else {key: value for key, value in keywords.items() if key in names}
