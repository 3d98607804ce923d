"""The dependency-injector container."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self, cast

import blinker
from dependency_injector import containers, providers

from di_mcp.client import Handlers, MCPClient, SyncMCPClient
from di_mcp.client.spec import HTTPClientFactory
from di_mcp.config import MCPSettings
from di_mcp.connections import Connections, SyncConnections
from di_mcp.container import handles, policies
from di_mcp.container.handles import Handles, RelayedEvents
from di_mcp.container.lifetime import Lifetime, ManagedResources, start_required
from di_mcp.container.policies import named
from di_mcp.container.reloader import Reloader, SettingsProvider
from di_mcp.errors import UsageError
from di_mcp.events import MCPEvents
from di_mcp.logins import Logins, SyncLogins
from di_mcp.tools.interceptors import ApprovalPolicy
from di_mcp.tools.policies import CallerFilter, MetaConverter, NamePrefixGenerator, ToolFilter
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider
from di_mcp.tools.search.meaning import Embedder
from di_mcp.tools.tenants import TenantLookup

Singleton = providers.ThreadSafeSingleton
Policy = providers.Callable


class MCPContainer(containers.DeclarativeContainer):
    """Clients, tool providers and their policies, from `MCPSettings`.

    `MCPContainer()` finds its config, and `MCPContainer(settings=...)` is given it. Override providers
    before first use. `init_resources()` connects the `required` clients; without it, each connects on
    first use. docs/injection.md lists the providers.
    """

    settings: Singleton[MCPSettings] = SettingsProvider(MCPSettings.load)
    events: Singleton[MCPEvents] = Singleton(RelayedEvents)

    _built: Singleton[policies.Built] = Singleton(dict)
    tool_filter: Policy[ToolFilter] = Policy(named, settings, _built, "tool_filter")
    caller_filter: Policy[CallerFilter | None] = Policy(named, settings, _built, "caller_filter")
    tenant_clients: Policy[TenantLookup | None] = Policy(named, settings, _built, "tenant_clients")
    approval_policy: Policy[ApprovalPolicy | None] = Policy(named, settings, _built, "approval_policy")
    embedder: Policy[Embedder | None] = Policy(named, settings, _built, "embedder")
    name_prefix_generator: Policy[NamePrefixGenerator] = Policy(
        named, settings, _built, "name_prefix_generator"
    )
    meta_converter: Policy[MetaConverter] = Policy(named, settings, _built, "meta_converter")
    interceptors = Policy(policies.interceptors, settings, _built)
    local_tools = Policy(policies.local_tools, settings)
    http_client_factory: Policy[HTTPClientFactory] = Policy(named, settings, _built, "http_client_factory")
    handlers: Policy[Handlers] = Policy(named, settings, _built, "handlers")
    _transport_factories: providers.Factory[dict[Any, Any]] = providers.Factory(dict)

    _policies = providers.Factory(
        policies.Policies,
        tool_filter=tool_filter,
        name_prefix_generator=name_prefix_generator,
        meta_converter=meta_converter,
        interceptors=interceptors,
        local_tools=local_tools,
        http_client_factory=http_client_factory,
        tenants_http_client_factory=Policy(named, settings, _built, "tenants.http_client_factory"),
        handlers=handlers,
        approval_policy=approval_policy,
        embedder=embedder,
        caller_filter=caller_filter,
        tenant_clients=tenant_clients,
        http_client_override=Policy(policies.mark_of_override, http_client_factory.provider, _built),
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
    _handles = Singleton(Handles, _reloader, _opened, events)
    events.add_args(_handles.provider)

    clients: Singleton[Mapping[str, MCPClient]] = Singleton(Handles.clients, _handles)
    sync_clients: Singleton[Mapping[str, SyncMCPClient]] = Singleton(Handles.sync_clients, _handles, clients)
    tools: Singleton[ToolCallbackProvider] = Singleton(Handles.tools, _handles, clients)
    sync_tools: Singleton[SyncToolCallbackProvider] = Singleton(SyncToolCallbackProvider, tools)
    toolsets: Singleton[Mapping[str, ToolCallbackProvider]] = Singleton(Handles.toolsets, _handles, clients)
    sync_toolsets: Singleton[Mapping[str, SyncToolCallbackProvider]] = Singleton(
        handles.sync_toolsets, toolsets
    )
    logins: Singleton[Logins] = Singleton(Handles.logins, _handles, clients)
    sync_logins: Singleton[SyncLogins] = Singleton(SyncLogins, logins)
    connections: Singleton[Connections] = Singleton(Handles.connections, _handles, clients)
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
