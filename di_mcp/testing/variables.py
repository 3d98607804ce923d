"""Lets clients whose server a test replaces load without the variables that only the server needs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from dependency_injector import providers

from di_mcp.config.models.client import ALL_SERVER_KEYS
from di_mcp.config.problems import Problem
from di_mcp.config.sources.environment import client_repair

FAKE_URL = "https://fake.invalid/mcp"

# For each kind of client, what takes the place of a value that it cannot do without.
_PLACEHOLDERS = {
    "command": {"command": "fake"},
    "preset": {"preset": "filesystem", "path": "."},
    "url": {"url": FAKE_URL},
}


def excuse_variables(settings: Any, faked: Collection[str]) -> None:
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
