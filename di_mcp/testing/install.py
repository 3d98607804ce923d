"""Puts a stand-in into a container."""

from collections.abc import Callable, Collection
from typing import Any

from dependency_injector import providers

from di_mcp.client.scope import StandIn
from di_mcp.config.faked import faked_clients
from di_mcp.container.container import only_mcp_container
from di_mcp.container.stand_ins import StandIns


def install(container: Any, client: str, stand_in: StandIn) -> Callable[[], None]:
    """Return a function that gives the client a fresh start, with no pause left from earlier failures."""
    own = only_mcp_container(container).providers
    stand_ins: StandIns = own["_stand_ins"]()
    if stand_ins.on_add is None and not stand_ins.by_client:
        _excuse_variables(own["settings"], stand_ins.by_client.keys())
    stand_ins.add(client, stand_in)
    return lambda: stand_ins.add(client, stand_ins.by_client[client])


def _excuse_variables(settings: Any, faked: Collection[str]) -> None:
    """Make the settings load, whenever that happens, without the variables of the faked clients."""
    load = settings.last_overriding or providers.Callable(
        settings.provides, *settings.args, **settings.kwargs
    )
    if isinstance(load, providers.Object):
        return  # They are loaded already.

    def load_without_them() -> Any:
        token = faked_clients.set(faked)
        try:
            return load()
        finally:
            faked_clients.reset(token)

    settings.override(providers.ThreadSafeSingleton(load_without_them))
