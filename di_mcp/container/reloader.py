"""Owns the one reference that a reload changes."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import blinker
from dependency_injector import providers

from di_mcp.client.entry import retire_left_over
from di_mcp.config import MCPSettings
from di_mcp.container.deployment import Deployment, build_deployment
from di_mcp.container.policies import Policies
from di_mcp.container.settings_provider import as_settings_provider
from di_mcp.errors import ConfigError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.runtime.fork import after_fork

logger = logging.getLogger("di_mcp.container")


class Reloader:
    """Building one starts nothing.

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
        self._settings = as_settings_provider(settings)
        self._policies = policies
        self._runtime = runtime
        self._events = events
        self._build = partial(build_deployment, runtime=runtime, events=events, owner=self)
        with self._settings.next() as first:
            self.current: Deployment = self._build(first, policies(), None)
        self._lock = threading.RLock()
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
