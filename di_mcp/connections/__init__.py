"""The state of each of a caller's servers, for a settings page and for whoever is on call."""

from di_mcp.connections.connections import Connections, SyncConnections
from di_mcp.connections.status import ConnectionStatus, ToolStatus

__all__ = ["ConnectionStatus", "Connections", "SyncConnections", "ToolStatus"]
