"""`di-mcp serve`: the process around the server that `di_mcp.integrations.server` builds."""
