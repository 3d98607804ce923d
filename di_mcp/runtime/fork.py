"""`os.fork()` waits for a safe moment. The child then forgets every connection, and harms none."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Protocol

# How long a fork waits for other threads, which may in turn be waiting for the one that forks.
_LONGEST_WAIT = 5.0
_POLL_INTERVAL = 0.005


class Pausable(Protocol):
    def pause_until(self, resumed: threading.Event) -> threading.Event:
        """Stop between two pieces of work. The result is set once that has happened."""


_resets: "weakref.WeakKeyDictionary[object, Callable[[object], None]]" = weakref.WeakKeyDictionary()
# The child would inherit whatever these have half done: an import, a new process's pipes, a held lock.
paused_for_forks: set[Pausable] = set()
_forking = threading.local()


def after_fork(method: Callable[[], None]) -> None:
    """Have the child call this bound method, which replaces all that belongs to the parent's threads."""
    assert isinstance(method, MethodType)
    _resets[method.__self__] = method.__func__


def keep_forever(inherited: object) -> None:
    """Never finalise the object, not even at exit: its clean-up would act on the parent's connections."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _before() -> None:
    deadline, asked = time.monotonic() + _LONGEST_WAIT, set[Pausable]()
    resumed = _forking.resumed = threading.Event()
    while time.monotonic() < deadline:
        if threads := paused_for_forks - asked:
            asked |= threads
            for paused in [thread.pause_until(resumed) for thread in threads]:
                paused.wait(max(0, deadline - time.monotonic()))
        elif _another_thread_imports():
            time.sleep(_POLL_INTERVAL)
        else:
            break


def _another_thread_imports() -> bool:
    frames = sys._current_frames()  # noqa: SLF001
    del frames[threading.get_ident()]
    return any(map(_is_importing_for_us, frames.values()))


def _is_importing_for_us(frame: FrameType | None) -> bool:
    is_importing = is_ours = False
    while frame is not None:
        is_importing |= frame.f_code.co_filename.startswith("<frozen importlib")
        is_ours |= str(frame.f_globals.get("__name__")).partition(".")[0] == "di_mcp"
        frame = frame.f_back
    return is_importing and is_ours


def _in_parent() -> None:
    _forking.resumed.set()


def _in_child() -> None:
    paused_for_forks.clear()
    for owner, reset in list(_resets.items()):
        keep_forever(vars(owner).copy())
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
