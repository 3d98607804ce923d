"""Test code that uses MCP tools, with no process and no network. docs/testing.md has the pytest fixtures."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from di_mcp.testing.server import FakeServer
    from di_mcp.testing.transport import RecordedCall
else:  # pytest imports this package for the plugin in every project, so it loads nothing yet.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from di_mcp.testing import server

        return getattr(server, name)


__all__ = ["FakeServer", "RecordedCall"]
