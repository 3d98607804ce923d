"""The `di-mcp` command."""

import io
import sys


def main() -> None:
    _use_utf8_in_pipes()
    if sys.argv[1:] == ["demo-server"]:  # It needs none of the imports that take most of a start.
        from di_mcp.cli.demo.server import serve

        serve()
    else:
        from di_mcp.cli.app import app

        app(prog_name="di-mcp")


def _use_utf8_in_pipes() -> None:
    """Windows would use its legacy code page, and PowerShell may send a byte order mark first."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            if not stream.isatty():
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
