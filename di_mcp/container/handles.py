"""The objects that get injected. Each reads the current deployment, and so follows a reload."""

from collections.abc import Mapping

from di_mcp.client import MCPClient, SyncMCPClient
from di_mcp.client.handle import ClientHandle
from di_mcp.connections import Connections
from di_mcp.container.registry import Registry
from di_mcp.container.services import ContainerParts
from di_mcp.logins import Logins
from di_mcp.runtime.io import Lease
from di_mcp.tools.handle import ProviderHandle, ToolPolicies
from di_mcp.tools.provider import SyncToolCallbackProvider, ToolCallbackProvider


def clients(parts: ContainerParts, lease: Lease) -> Mapping[str, MCPClient]:
    reloader = parts.reloader
    return Registry(
        "client",
        lambda: reloader.current.entries,
        lambda name, entry: MCPClient(
            _handle=ClientHandle(entry, parts.runtime, parts.events, reloader, lease)
        ),
        lambda: reloader.current.settings.clients,
    )


def sync_clients(clients: Mapping[str, MCPClient], parts: ContainerParts) -> Mapping[str, SyncMCPClient]:
    return Registry(
        "client",
        lambda: clients,
        lambda name, client: SyncMCPClient(client) if isinstance(client, MCPClient) else client,
        lambda: parts.reloader.current.settings.clients,
    )


def tools(
    clients: Mapping[str, MCPClient], parts: ContainerParts, toolset: str | None = None
) -> ToolCallbackProvider:
    def policies() -> ToolPolicies:
        deployment = parts.reloader.current
        return deployment.tools if toolset is None else deployment.toolsets.get(toolset, deployment.no_tools)

    handle = ProviderHandle(clients.values, policies, parts.reloader, parts.runtime, parts.workers)
    return ToolCallbackProvider(_handle=handle)


def logins(clients: Mapping[str, MCPClient], parts: ContainerParts) -> Logins:
    return Logins(_provider=tools(clients, parts).handle, _deployment=lambda: parts.reloader.current)


def connections(clients: Mapping[str, MCPClient], parts: ContainerParts) -> Connections:
    return Connections(
        _provider=tools(clients, parts).handle,
        _settings=lambda: parts.reloader.current.settings,
        _runtime=parts.runtime,
    )


def toolsets(clients: Mapping[str, MCPClient], parts: ContainerParts) -> Mapping[str, ToolCallbackProvider]:
    return Registry(
        "toolset", lambda: parts.reloader.current.toolsets, lambda name, _: tools(clients, parts, name)
    )


def sync_toolsets(toolsets: Mapping[str, ToolCallbackProvider]) -> Mapping[str, SyncToolCallbackProvider]:
    return Registry("toolset", lambda: toolsets, lambda name, provider: SyncToolCallbackProvider(provider))
