"""The dependency-injector container."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self, cast

import blinker
from dependency_injector import containers, providers

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.config import MCPSettings
from di_mcp.connections import Connections, SyncConnections
from di_mcp.container import handles, policies
from di_mcp.container.lifetime import Lifetime, start_required
from di_mcp.container.managed import ManagedResources
from di_mcp.container.reloader import Reloader
from di_mcp.container.services import RelayedEvents, with_services
from di_mcp.container.settings_provider import SettingsProvider
from di_mcp.errors import UsageError
from di_mcp.events import MCPEvents
from di_mcp.logins import Logins, SyncLogins
from di_mcp.runtime.io import Lease
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider

Singleton = providers.ThreadSafeSingleton


class MCPContainer(containers.DeclarativeContainer):
    """Clients, tool providers and their policies, from `MCPSettings`.

    `MCPContainer()` finds its config, and `MCPContainer(settings=...)` is given it. Override providers
    before first use. `init_resources()` connects the `required` clients; without it, each connects on
    first use. docs/injection.md lists the providers.
    """

    settings: Singleton[MCPSettings] = SettingsProvider(MCPSettings.load)
    events: Singleton[MCPEvents] = Singleton(RelayedEvents)

    _built: Singleton[policies.Built] = Singleton(dict)
    tool_filter = providers.Callable(policies.tool_filter, settings, _built)
    caller_filter = providers.Callable(policies.caller_filter, settings, _built)
    tenant_clients = providers.Callable(policies.tenant_clients, settings, _built)
    approval_policy = providers.Callable(policies.approval_policy, settings, _built)
    embedder = providers.Callable(policies.embedder, settings, _built)
    name_prefix_generator = providers.Callable(policies.name_prefix_generator, settings, _built)
    meta_converter = providers.Callable(policies.meta_converter, settings, _built)
    interceptors = providers.Callable(policies.interceptors, settings, _built)
    local_tools = providers.Callable(policies.local_tools, settings)
    http_client_factory = providers.Callable(policies.http_client_factory, settings, _built)
    handlers = providers.Callable(policies.handlers, settings, _built)
    _transport_factories: providers.Factory[dict[Any, Any]] = providers.Factory(dict)

    _policies = providers.Factory(
        policies.Policies,
        tool_filter=tool_filter,
        name_prefix_generator=name_prefix_generator,
        meta_converter=meta_converter,
        interceptors=interceptors,
        local_tools=local_tools,
        http_client_factory=http_client_factory,
        tenants_http_client_factory=providers.Callable(
            policies.tenants_http_client_factory, settings, _built
        ),
        handlers=handlers,
        approval_policy=approval_policy,
        embedder=embedder,
        caller_filter=caller_filter,
        tenant_clients=tenant_clients,
        http_client_override=providers.Callable(attrgetter("last_overriding"), http_client_factory.provider),
        transport_factories=_transport_factories,
    )
    _policies_changed = Singleton(blinker.Signal)

    _lifetime = providers.Resource(lambda lifetime: lifetime, Singleton(Lifetime))
    # Resolving a Resource reopens it after a shutdown, so everything else goes through this one singleton.
    _opened = Singleton(lambda lifetime: lifetime, _lifetime)
    _runtime = Singleton(attrgetter("runtime"), _opened)
    managed: Singleton[ManagedResources] = Singleton(attrgetter("managed"), _opened)

    _reloader = Singleton(
        Reloader, settings.provider, _policies.provider, _policies_changed, _runtime, events
    )
    _parts = Singleton(with_services, _reloader, _runtime, events)
    events.add_args(_parts.provider)

    clients: Singleton[Mapping[str, MCPClient]] = Singleton(
        handles.clients, _parts, Singleton(Lease, _runtime)
    )
    sync_clients: Singleton[Mapping[str, SyncMCPClient]] = Singleton(handles.sync_clients, clients, _parts)
    tools: Singleton[ToolCallbackProvider] = Singleton(handles.tools, clients, _parts)
    sync_tools: Singleton[SyncToolCallbackProvider] = Singleton(SyncToolCallbackProvider, tools)
    toolsets: Singleton[Mapping[str, ToolCallbackProvider]] = Singleton(handles.toolsets, clients, _parts)
    sync_toolsets: Singleton[Mapping[str, SyncToolCallbackProvider]] = Singleton(
        handles.sync_toolsets, toolsets
    )
    logins: Singleton[Logins] = Singleton(handles.logins, clients, _parts)
    sync_logins: Singleton[SyncLogins] = Singleton(SyncLogins, logins)
    connections: Singleton[Connections] = Singleton(handles.connections, clients, _parts)
    sync_connections: Singleton[SyncConnections] = Singleton(SyncConnections, connections)

    _startup = providers.Resource(start_required, clients, _lifetime)

    @classmethod
    def nested(cls, **overrides: Any) -> Self:
        """Return `providers.Container(MCPContainer, **overrides)`, in a form that type checkers can follow.

        Assign it in the body of your own container: `mcp = MCPContainer.nested()`.

        Args:
            **overrides: Providers or values in place of the container's own, by name.
        """
        return cast(Self, providers.Container(cls, **overrides))  # It passes every attribute on.


def reload(container: Any) -> MCPSettings:
    """Read the settings again and apply what changed. It waits for no server.

    Added clients appear, removed ones close after their calls, and changed ones reconnect on next use.
    Providers and clients that were already injected follow along.

    Args:
        container: An `MCPContainer`, or an application's container that holds one.

    Raises:
        ConfigError: The new settings are invalid. Nothing has changed.
    """
    reloader: Reloader = only_mcp_container(container).providers["_reloader"]()
    return reloader.reload()


def mcp_containers_in(container: Any) -> list[containers.Container]:
    """Return an `MCPContainer` itself, or all that a container nests. No provider is resolved."""
    found = _mcp_containers_in(container)
    if not found:
        raise UsageError(
            f"{container!r} is no MCPContainer and holds none.", fix="Pass an instance of the container."
        )
    return found


def only_mcp_container(container: Any) -> containers.Container:
    found, *others = mcp_containers_in(container)
    if others:
        raise UsageError(
            "This container holds several MCPContainers.", fix="Pass the one you mean, such as app.mcp."
        )
    return found


def _mcp_containers_in(container: Any) -> list[containers.Container]:
    if isinstance(container, providers.Container):
        container = container.container
    if not isinstance(container, containers.Container):
        return []
    if "_reloader" in container.providers:
        return [container]
    nested = [each for each in container.providers.values() if isinstance(each, providers.Container)]
    return [found for each in nested for found in _mcp_containers_in(each)]
