"""The loop that does all I/O. It knows its sockets, so that a forked child can let go of them."""

import asyncio
import os
import socket
import sys
from typing import TYPE_CHECKING, Any

from di_mcp.runtime.fork import after_fork

if sys.platform == "win32":  # Its selector loop fails beyond 512 sockets.
    from asyncio import ProactorEventLoop as Loop
elif TYPE_CHECKING:
    from asyncio import SelectorEventLoop as Loop
else:
    try:
        from uvloop import Loop
    except ImportError:  # Not from the policy, which belongs to the application.
        from asyncio import SelectorEventLoop as Loop


class IOLoop(Loop):
    """Whichever library connects on it, a user's httpx transport too, comes through these methods."""

    def __init__(self) -> None:
        super().__init__()
        self._opened = _Sockets()

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        self._opened.add(sock)
        await super().sock_connect(sock, address)

    async def create_connection(self, *args: Any, **options: Any) -> Any:
        return self._note(*await super().create_connection(*args, **options))

    async def create_unix_connection(self, *args: Any, **options: Any) -> Any:
        return self._note(*await super().create_unix_connection(*args, **options))

    def _note(self, transport: asyncio.BaseTransport, protocol: Any) -> Any:
        self._opened.add(transport.get_extra_info("socket"))
        return transport, protocol


class _Sockets:
    def __init__(self) -> None:
        # A closed socket stays until its number is used again, and has none itself.
        self._by_number: dict[int, socket.socket] = {}
        after_fork(self._let_go)

    def add(self, opened: socket.socket | None) -> None:
        if opened is not None:
            self._by_number[opened.fileno()] = opened

    def _let_go(self) -> None:
        """While a child holds a copy, the parent's close or cancellation never reaches the server."""
        numbers = {each.fileno() for each in self._by_number.values()} - {-1}
        self._by_number = {}
        for number in numbers:
            os.close(number)
        if numbers:  # They stay taken, so that no object that still has one can harm a new file.
            nothing = os.open(os.devnull, os.O_RDWR)
            for number in numbers - {nothing}:
                os.dup2(nothing, number, inheritable=False)
            if nothing not in numbers:
                os.close(nothing)
