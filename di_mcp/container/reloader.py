"""Reads a container's settings, and owns the one reference that a reload changes."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import blinker
from dependency_injector import providers

from di_mcp.client.entry import retire_left_over
from di_mcp.config import MCPSettings
from di_mcp.container.deployment import Deployment, build_deployment
from di_mcp.container.policies import Policies
from di_mcp.errors import ConfigError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.runtime.fork import after_fork

logger = logging.getLogger("di_mcp.container")


class SettingsProvider(providers.ThreadSafeSingleton[MCPSettings]):
    """A singleton that gives the latest reading of what it, or its override, would give."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._deploying = threading.local()
        self._used: weakref.WeakValueDictionary[int, MCPSettings] = weakref.WeakValueDictionary()
        self._given_and_read: tuple[MCPSettings, MCPSettings] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if candidate := getattr(self._deploying, "settings", None):
            return _checked(candidate)
        given, known = super().__call__(*args, **kwargs), self._given_and_read
        return known[1] if known and given is known[0] else given

    @contextmanager
    def next(self) -> Iterator[MCPSettings]:
        """Give the next settings: a new object as it is, and a used one as its files are now."""
        given = _checked(super().__call__())
        settings = given.reloaded() if id(given) in self._used else given
        with self.deploying(settings):
            yield settings
        self._used[id(given)], self._given_and_read = given, (given, settings)

    @contextmanager
    def deploying(self, settings: MCPSettings) -> Iterator[None]:
        """Give these to this thread alone, in which the policies' providers are asked."""
        self._deploying.settings = settings
        try:
            yield
        finally:
            self._deploying.settings = None


class Reloader:
    """Holds the current deployment, and replaces it. Building one starts nothing.

    Args:
        policies: Asks the container's policy providers.
        policies_changed: Has them asked again, for the same settings.

    Attributes:
        current: The deployment in force.
    """

    def __init__(
        self,
        settings: providers.Provider[MCPSettings],
        policies: Callable[[], Policies],
        policies_changed: blinker.Signal,
        runtime: Runtime,
        events: MCPEvents,
    ) -> None:
        self._settings = _as_settings_provider(settings)
        self._policies = policies
        self._runtime = runtime
        self._events = events
        self._build = partial(build_deployment, runtime=runtime, events=events, owner=self)
        with self._settings.next() as first:
            self.current: Deployment = self._build(first, policies(), None)
        self._reset_lock()
        after_fork(self._reset_lock)
        policies_changed.connect(self._on_policies_changed)

    def reload(self) -> MCPSettings:
        with self._lock:
            old = self.current
            with self._settings.next() as settings:
                if old.settings.clients and _is_blank_file(settings):
                    raise ConfigError(
                        "The config is empty.", fix="To remove every client, write `clients: {}`."
                    )
                self.current = self._build(settings, self._policies(), old)
            self._retire(old)
        if (settings.watch, settings.redis_url) != (old.settings.watch, old.settings.redis_url):
            logger.warning("A change of `watch` or `redis_url` takes effect at the next start of the process")
        return settings

    def _on_policies_changed(self, _sender: object) -> None:
        with self._lock:
            old = self.current
            with self._settings.deploying(old.settings):
                self.current = self._build(old.settings, self._policies(), old)
            self._retire(old)

    def _retire(self, old: Deployment) -> None:
        """Close the pools that were left over, and tell of the clients that changed."""
        new = self.current
        self._runtime.call_if_running(partial(retire_left_over, old, new))
        if old.tools.tenants and old.tools.tenants is not new.tools.tenants:
            self._runtime.call_if_running(old.tools.tenants.retire)
        for name in {**old.entries, **new.entries}:
            before, after = old.entries.get(name), new.entries.get(name)
            keeps_pool = before and after and before.pool is after.pool
            if not keeps_pool or old.settings.clients[name] != new.settings.clients[name]:
                self._events.tools_changed.send(name)
        self._events.reloaded.send()

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


def _is_blank_file(settings: MCPSettings) -> bool:
    """Most likely it is just being written."""
    return bool(settings.source_files) and settings.model_fields_set <= {"lock"}


def _as_settings_provider(provider: Any) -> SettingsProvider:
    """A subclass of the container may have declared a provider of its own. Ours stands in front of it."""
    if isinstance(provider, SettingsProvider):
        return provider
    ours = SettingsProvider()
    # dependency-injector has no public way to ask a provider that is overridden.
    ours.override(provider.last_overriding or providers.Callable(provider._provide, (), {}))  # noqa: SLF001
    provider.override(ours)
    return ours


def _checked(settings: object) -> MCPSettings:
    if not isinstance(settings, MCPSettings):
        raise ConfigError(
            f"settings must be an MCPSettings, not {type(settings).__name__}.", fix="Use MCPSettings.load()."
        )
    return settings
