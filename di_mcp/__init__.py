"""MCP clients for Python services: declared in config, injected, overridden by the environment.

What this module exports, `di_mcp.integrations` and `di_mcp.testing` are the public API. Every other
module is private, whatever its name.

<!-- PYTEST_DONT_REWRITE: or pytest warns when it starts in a process that has imported us. -->
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from di_mcp.api import *  # noqa: F403
else:
    # pytest imports this package for its plugin in every project, so the API is loaded on first use.
    def __getattr__(name: str) -> object:
        is_exported = not name.startswith("_") or name in ("__all__", "__version__")
        if is_exported and "__all__" not in globals():
            api = import_module("di_mcp.api")
            globals().update({each: getattr(api, each) for each in api.__all__}, __all__=api.__all__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
