"""MCP clients for Python services."""
