"""One MCP server as an object: lifecycle, reconnection and typed operations."""

from di_mcp.client.client import ClientState, MCPClient
from di_mcp.client.handlers import ConnectionInfo, Handlers
from di_mcp.client.streams import EventStream, SyncEventStream
from di_mcp.client.sync import SyncMCPClient

__all__ = [
    "ClientState",
    "ConnectionInfo",
    "EventStream",
    "Handlers",
    "MCPClient",
    "SyncEventStream",
    "SyncMCPClient",
]
