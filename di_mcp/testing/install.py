"""Puts a fake's transports into a container, and lets those clients load without their variables."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from dependency_injector import providers

from di_mcp.auth.access import digests_of
from di_mcp.client.caller import Selection
from di_mcp.client.spec import NewTransportFactory
from di_mcp.config import MCPSettings
from di_mcp.config.models.client import ALL_SERVER_KEYS
from di_mcp.config.problems import Problem
from di_mcp.config.sources.environment import client_repair
from di_mcp.errors import UnknownNameError, did_you_mean, list_names

# A tenant, or None for the operator, and a client's name.
Target = tuple[str | None, str]
FAKE_URL = "https://fake.invalid/mcp"

# For each kind of client, what takes the place of a value that it cannot do without.
_PLACEHOLDERS = {
    "command": {"command": "fake"},
    "preset": {"preset": "filesystem", "path": "."},
    "url": {"url": FAKE_URL},
}


class _Fakes:
    """Overrides the provider of a container's transport factories."""

    def __init__(self) -> None:
        self.by_target: dict[Target, NewTransportFactory] = {}
        self.clients: set[str] = set()
        self._checked: set[str] = set()

    def __call__(self, settings: MCPSettings) -> Mapping[Target, NewTransportFactory]:
        for name in self.clients - self._checked:
            if name not in settings.clients:  # The test would talk to the real server.
                hint = did_you_mean(name, settings.clients)
                raise UnknownNameError(
                    f"There is no client {name!r} for the fake to replace.{hint}",
                    fix=f"Use one of: {list_names(settings.clients)}. For a tenant's client, pass `tenant`.",
                )
            self._checked.add(name)
        return dict(self.by_target)


def install(own: Mapping[str, Any], target: Target, transports: NewTransportFactory) -> Callable[[], None]:
    """Use the transports in the container that has these providers. One that is in use follows at once.

    Returns:
        What gives the client a fresh start, with no pause left from earlier failures.
    """
    provider, changed = own["_transport_factories"], own["_policies_changed"]()
    if not provider.overridden:
        provider.override(providers.Callable(_Fakes(), own["settings"]))
        if not changed.receivers:  # Only a container that is in use listens.
            _excuse_variables(own["settings"], provider.last_overriding.provides.clients)
    fakes, (tenant, client) = provider.last_overriding.provides, target
    fakes.by_target[target] = transports
    if tenant is None:
        fakes.clients.add(client)
    try:
        changed.send()
    except UnknownNameError:
        fakes.clients.remove(client)
        raise

    def start_afresh() -> None:
        if changed.receivers:
            deployment = own["_reloader"]().current
            values = {} if tenant is None else {deployment.settings.tenants.key: tenant}
            own["_runtime"]().call_if_running(
                partial(deployment.apply, Selection(digests_of(values), [client]))
            )

    return start_afresh


def _excuse_variables(settings: Any, faked: Collection[str]) -> None:
    """Make the settings load, whenever that happens, without the variables of the faked clients."""
    load = settings.last_overriding or providers.Callable(
        settings.provides, *settings.args, **settings.kwargs
    )
    if isinstance(load, providers.Object):
        return  # They are loaded already.

    def load_without_them() -> Any:
        with without_server_variables(faked):
            return load()

    # An override decides for itself how often it loads.
    settings.override(
        (providers.Callable if settings.overridden else providers.ThreadSafeSingleton)(load_without_them)
    )


@contextmanager
def without_server_variables(clients: Collection[str]) -> Iterator[None]:
    """Apply to each `MCPSettings.load()` inside the block, and to its reloads. `clients` may grow later."""
    token = client_repair.set(partial(_drop_unresolved, clients))
    try:
        yield
    finally:
        client_repair.reset(token)


def _drop_unresolved(
    clients: Collection[str], values: dict[str, Any], kind: str, problems: list[Problem]
) -> list[Problem]:
    excused = [each for each in problems if each.client in clients and each.path[2] in ALL_SERVER_KEYS]
    for problem in excused:
        key, *below = map(str, problem.path[2:])
        if key in ("headers", "env") and below:  # The other headers may make it a per-caller client.
            values[key].pop(below[0], None)
        elif key in _PLACEHOLDERS[kind]:
            values[key] = _PLACEHOLDERS[kind][key]
        else:
            values.pop(key, None)
    return [problem for problem in problems if problem not in excused]
