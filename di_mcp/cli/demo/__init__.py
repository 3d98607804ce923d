"""`di-mcp demo`, and the small server that it runs."""
