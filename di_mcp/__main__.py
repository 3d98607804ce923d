"""`python -m di_mcp`."""

from di_mcp.cli import main

main()
