"""A subscription that outlives the connections it runs on."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from di_mcp.client.protocol.owner import LIST_CHANGES, RESOURCE_UPDATED
from di_mcp.client.protocol.session import Deliver
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.sessions.session_check import mark_for_check
from di_mcp.errors import ClientClosedError, ConnectError, MCPError, ServerError, TransportError
from di_mcp.runtime import Backoff
from di_mcp.transports.wire import Message


async def listen(
    current: Callable[[], AbstractContextManager[Reconnector]],
    uris: Sequence[str],
    deliver: Deliver,
    on_open: Callable[[], object],
) -> None:
    """Deliver list changes and these resources' updates until the client is closed."""
    was_open = False

    def opened() -> None:
        nonlocal was_open
        if not was_open:
            was_open = True
            on_open()
            return
        # Nothing is replayed after a gap, so anything may have changed.
        for method, params in [
            *((name, {}) for name in LIST_CHANGES),
            *((RESOURCE_UPDATED, {"uri": uri}) for uri in uris),
        ]:
            deliver({"jsonrpc": "2.0", "method": method, "params": params})

    backoff = Backoff()
    while True:
        started = time.monotonic()
        try:
            listened = current()
        except ClientClosedError:
            return
        try:
            with listened as reconnector:
                await _listen_once(reconnector, uris, deliver, opened, in_background=was_open)
        except ClientClosedError:
            pass  # Perhaps only this connection was, by a reload or an eviction.
        except (TransportError, ServerError) as error:
            if not was_open or (isinstance(error, ServerError) and (error.status or 0) < 500):
                raise
        await asyncio.sleep(backoff.pause_after(time.monotonic() - started))


async def _listen_once(
    reconnector: Reconnector,
    uris: Sequence[str],
    deliver: Deliver,
    on_open: Callable[[], object],
    *,
    in_background: bool,
) -> None:
    def tap(message: Message) -> None:
        if message["method"] in LIST_CHANGES:
            deliver(message)

    session = await reconnector.checked(in_background=in_background)
    session.taps.add(tap)
    try:
        with session.gap.connected_to(lambda _: on_open()):
            if uris:
                await session.subscribe(uris, deliver, on_open)
            else:
                on_open()
                await session.ended.wait()
    except ConnectError as error:
        reconnector.lose(session, error)
        raise
    except MCPError as error:
        mark_for_check(session, error)
        raise
    finally:
        session.taps.discard(tap)
