"""The Resource that opens and closes a container."""

from typing import Self

from di_mcp.container.managed import ManagedResources
from di_mcp.runtime import Runtime, run_blocking


class Lifetime:
    """Owns the runtime. Entering it does no I/O, since dependency-injector holds a global lock meanwhile.

    It is a context manager and not a generator, which would close when the container is collected.
    """

    def __init__(self, runtime: Runtime, managed: ManagedResources) -> None:
        self.runtime = runtime
        self.managed = managed

    def __enter__(self) -> Self:
        if self.runtime.closed:
            run_blocking(self.runtime.wait_until_closed())
        self.runtime.reopen()
        self.managed._closed = False
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.managed._closed = True
        try:
            self.managed.close()  # First, since they may still need the clients.
        finally:
            run_blocking(self.runtime.close())
