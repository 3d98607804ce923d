"""What happens in the child after `os.fork()`: it forgets every connection, and harms none."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None:
        """Replace everything that belongs to the parent's threads."""


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def reset_after_fork(member: ForkAware) -> None:
    _aware.add(member)


def keep_forever(inherited: object) -> None:
    """Never finalise the object, not even at exit: its clean-up would act on the parent's connections."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _in_child() -> None:
    for member in list(_aware):
        keep_forever(vars(member).copy())
        member._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
