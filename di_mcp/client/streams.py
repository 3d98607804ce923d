"""Messages from a server, as something to iterate over."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self

from di_mcp.client.handle import ClientHandle
from di_mcp.client.protocol.session import Deliver
from di_mcp.context import AmbientContext, CallContext
from di_mcp.errors import LimitError, OutcomeUnknownError, RequestTimeoutError, UsageError
from di_mcp.runtime import Channel, Job, run_blocking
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
