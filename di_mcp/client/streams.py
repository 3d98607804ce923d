"""Messages from a server as something to iterate over, and subscriptions that outlive a connection."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from di_mcp.client.handle import ClientHandle
from di_mcp.client.protocol.owner import LIST_CHANGES, RESOURCE_UPDATED
from di_mcp.client.protocol.session import Deliver
from di_mcp.client.sessions.reconnector import Reconnector
from di_mcp.client.sessions.session_check import mark_for_check
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import (
    ClientClosedError,
    ConnectError,
    LimitError,
    MCPError,
    OutcomeUnknownError,
    RequestTimeoutError,
    ServerError,
    TransportError,
    UsageError,
)
from di_mcp.runtime import Backoff, Channel, Job, run_blocking
from di_mcp.transports.wire import Message

MAX_QUEUED = 10_000
Source = Callable[[Deliver, Callable[[], object]], Awaitable[None]]
_OPENED: Message = {}


class EventStream:
    """JSON-RPC messages as dicts. `async with` (or `await`) opens it, and `async for` reads it."""

    def __init__(self, client: ClientHandle, context: CallContext, source: Source) -> None:
        self._client = client
        self._context = context
        self._source = source
        self._channel: Channel[Message] = Channel(MAX_QUEUED)
        self._job: Job[None] | None = None
        self._ended = False
        self._process = os.getpid()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._job is None:
            client, channel = self._client, self._channel
            client.open_entry()
            with AmbientContext(self._context):
                self._job = client.runtime.submit(_pump, client, self._source, channel, on_done=channel.close)
            try:
                await anext(self, None)  # The mark that it is open, or the error.
            except BaseException:
                self._job.cancel()
                raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if self._process != os.getpid():
            raise UsageError(
                "this stream belongs to the parent process.",
                client=self._client.name,
                fix="Open another.",
            )
        if self._job is None:
            await self
        message = await anext(self._channel, None)
        if message is not None:
            return message
        ended, self._ended = self._ended, True
        if not ended and self._job is not None:
            self._job.result()
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """End the stream, and drop what was not read."""
        if self._job is not None and self._process == os.getpid():
            self._ended = True
            self._job.cancel()
            async for _ in self._channel:
                pass

    def __del__(self) -> None:
        if self._job is not None and self._process == os.getpid():
            self._job.cancel()


class SyncEventStream:
    """The blocking twin of `EventStream`: `with` opens it, and `for` reads it."""

    def __init__(self, stream: EventStream) -> None:
        self._stream = stream

    def __enter__(self) -> Self:
        run_blocking(self._stream.__aenter__())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return run_blocking(self._stream.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        """End the stream, and drop what was not read. Another thread may call it."""
        run_blocking(self._stream.aclose())


async def _pump(client: ClientHandle, source: Source, channel: Channel[Message]) -> None:
    await client.connect()
    seconds = client.entry.options.settings.timeout
    overflowed = is_open = False
    deadline = asyncio.timeout(seconds)

    def on_open() -> None:
        nonlocal is_open
        if not is_open and not deadline.expired():
            is_open = True
            deadline.reschedule(None)
            channel.put(_OPENED)

    def deliver(message: Message) -> None:
        nonlocal overflowed
        on_open()  # A message may overtake the acknowledgement.
        if not overflowed and not channel.put(message):
            overflowed = True
            deadline.reschedule(0)

    try:
        async with deadline:
            await source(deliver, on_open)
    except TimeoutError:
        if not deadline.expired():
            raise
        if not overflowed:
            pending = ", while a login was pending" if client.connection().reconnector.awaits_login else ""
            raise RequestTimeoutError(
                f"the stream did not open within {seconds:g} s{pending}.", client=client.name
            ) from None
    except OutcomeUnknownError:
        client.open_entry()  # A close is the better explanation.
        raise
    if overflowed:
        raise LimitError(
            f"the stream was ended because {MAX_QUEUED} messages were waiting to be read.",
            client=client.name,
            fix="Read it faster, or hand its messages to a queue of your own.",
        )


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
