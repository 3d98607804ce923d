"""The `di-mcp` command."""

import sys


def main() -> None:
    if sys.argv[1:] == ["demo-server"]:  # It needs none of the imports that take most of a start.
        from di_mcp.cli.demo.server import serve

        serve()
    else:
        from di_mcp.cli.app import app

        app(prog_name="di-mcp")
