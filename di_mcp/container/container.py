"""The dependency-injector container."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from dependency_injector import containers, providers

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.config import MCPSettings
from di_mcp.container import policies
from di_mcp.container.hub import Hub
from di_mcp.container.lifetime import Lifetime
from di_mcp.container.managed import ManagedResources
from di_mcp.container.stand_ins import StandIns
from di_mcp.errors import UsageError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.tools.provider import ToolCallbackProvider
from di_mcp.tools.sync import SyncToolCallbackProvider

Singleton = providers.ThreadSafeSingleton


def _publish(provider: providers.Provider[MCPSettings], settings: MCPSettings) -> None:
    given = provider.last_overriding
    if isinstance(given, providers.Object):
        given.set_provides(settings)
    else:
        provider.override(providers.Object(settings))


def _start(hub: Hub, lifetime: Lifetime) -> None:
    """Naming the lifetime makes dependency-injector reopen it first."""
    hub.start_required()


class MCPContainer(containers.DeclarativeContainer):
    """Clients, tool providers and their policies, from `MCPSettings`.

    `MCPContainer()` finds its config, and `MCPContainer(settings=...)` is given it. Override providers
    before first use. `init_resources()` connects the `required` clients; without it, each connects on
    first use. docs/injection.md lists the providers.
    """

    settings = Singleton(MCPSettings.load)
    events = Singleton(MCPEvents)

    _built: Singleton[policies.Built] = Singleton(dict)
    tool_filter = providers.Callable(policies.tool_filter, settings, _built)
    name_prefix_generator = providers.Callable(policies.name_prefix_generator, settings, _built)
    meta_converter = providers.Callable(policies.meta_converter, settings, _built)
    interceptors = providers.Callable(policies.interceptors, settings, _built)
    local_tools = providers.Callable(policies.local_tools, settings)
    http_client_factory = providers.Callable(policies.http_client_factory, settings, _built)
    handlers = providers.Callable(policies.handlers, settings, _built)

    _policies = providers.Factory(
        policies.Policies,
        tool_filter=tool_filter,
        name_prefix_generator=name_prefix_generator,
        meta_converter=meta_converter,
        interceptors=interceptors,
        local_tools=local_tools,
        http_client_factory=http_client_factory,
        handlers=handlers,
    )
    _lifetime = providers.Resource(Lifetime, Singleton(Runtime), Singleton(ManagedResources))
    # Resolving a Resource reopens it after a shutdown, so everything else goes through this one singleton.
    _opened = Singleton(lambda lifetime: lifetime, _lifetime)
    _stand_ins = Singleton(StandIns)
    _hub = Singleton(
        Hub,
        settings,
        events,
        _opened,
        _policies.provider,
        providers.Callable(_publish, settings.provider).provider,
        _stand_ins,
    )
    _startup = providers.Resource(_start, _hub, _lifetime)

    managed: Singleton[ManagedResources] = Singleton(attrgetter("managed"), _opened)
    clients: Singleton[Mapping[str, MCPClient]] = Singleton(attrgetter("clients"), _hub)
    sync_clients: Singleton[Mapping[str, SyncMCPClient]] = Singleton(attrgetter("sync_clients"), _hub)
    tools: Singleton[ToolCallbackProvider] = Singleton(attrgetter("tools"), _hub)
    sync_tools: Singleton[SyncToolCallbackProvider] = Singleton(attrgetter("sync_tools"), _hub)
    toolsets: Singleton[Mapping[str, ToolCallbackProvider]] = Singleton(attrgetter("toolsets"), _hub)
    sync_toolsets: Singleton[Mapping[str, SyncToolCallbackProvider]] = Singleton(
        attrgetter("sync_toolsets"), _hub
    )


def reload(container: Any) -> MCPSettings:
    """Read the settings again and apply what changed. It waits for no server.

    Added clients appear, removed ones close after their calls, and changed ones reconnect on next use.
    Providers and clients that were already injected follow along.

    Args:
        container: An `MCPContainer`, or an application's container that holds one.

    Raises:
        ConfigError: The new settings are invalid. Nothing has changed.
    """
    return only_hub(container).reload()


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


def only_hub(container: Any) -> Hub:
    hub: Hub = only_mcp_container(container).providers["_hub"]()
    return hub


def _mcp_containers_in(container: Any) -> list[containers.Container]:
    if isinstance(container, providers.Container):
        container = container.container
    if not isinstance(container, containers.Container):
        return []
    if "_hub" in container.providers:
        return [container]
    nested = [each for each in container.providers.values() if isinstance(each, providers.Container)]
    return [found for each in nested for found in _mcp_containers_in(each)]
