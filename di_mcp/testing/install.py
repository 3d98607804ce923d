"""Puts a fake's transports into a container."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dependency_injector import providers

from di_mcp.auth.access import digests_of
from di_mcp.client.caller import Selection
from di_mcp.client.spec import NewTransportFactory
from di_mcp.config import MCPSettings
from di_mcp.errors import UnknownNameError, did_you_mean, list_names
from di_mcp.testing.variables import excuse_variables

# A tenant, or None for the operator, and a client's name.
Target = tuple[str | None, str]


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
            excuse_variables(own["settings"], provider.last_overriding.provides.clients)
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
