"""How sync classes delegate: they run the async implementation in the calling thread."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextvars import copy_context
from typing import Any, Concatenate, ParamSpec, TypeVar

from di_mcp.errors import UsageError
from di_mcp.runtime.waiting import own_mailbox, this_thread

T = TypeVar("T")
P = ParamSpec("P")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run one of our own coroutines to its end in this thread, even inside a running loop."""
    if this_thread.role is not None:
        coroutine.close()
        raise UsageError(
            f"A blocking di_mcp call on di-mcp's own {this_thread.role} thread would deadlock.",
            fix="Use the async API in async code. From a signal receiver or an httpx hook, "
            "hand the work to a thread of your own.",
        )
    outer, held_up = this_thread.deadline, own_mailbox()
    try:
        this_thread.deadline = None
        if held_up:  # As in a notebook.
            held_up.is_blocked = True
        # In a copy, so that no exception from a signal can leave this call's context in the thread.
        copy_context().run(coroutine.send, None)
    except StopIteration as end:
        value: T = end.value
        return value
    finally:
        this_thread.deadline = outer
        if held_up:
            held_up.is_blocked = False
    coroutine.close()
    raise RuntimeError("A blocking call awaited something that needs an event loop.")


def iterate_blocking(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate over one of our own async generators in this thread."""
    try:
        while True:
            yield run_blocking(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        run_blocking(items.aclose())


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Make the blocking twin of an async method, for a class that keeps its async twin in `aio`."""
    name = method.__name__

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run_blocking(getattr(self.aio, name)(*args, **kwargs))
        return result

    return twin
