"""Turns settings into objects."""

from di_mcp.container.container import MCPContainer, reload
from di_mcp.container.health import ClientHealth, Health, health
from di_mcp.container.lifetime import ManagedResource, ManagedResources

__all__ = [
    "ClientHealth",
    "Health",
    "MCPContainer",
    "ManagedResource",
    "ManagedResources",
    "health",
    "reload",
]
