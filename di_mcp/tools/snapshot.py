"""All of a provider's tools at one moment."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar

from di_mcp.tools.callback import SyncToolCallback, ToolCallback
from di_mcp.tools.view import View, check_unique

T = TypeVar("T")


class FrozenList(tuple[T, ...]):
    """A tuple that compares and concatenates with lists. Lookups share one, so they copy nothing."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and list(self) == list(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Sequence[Any]) -> list[Any]:  # type: ignore[override]
        return [*self, *other]

    def __radd__(self, other: Sequence[Any]) -> list[Any]:
        return [*other, *self]


class Snapshot:
    def __init__(self, views: list[View]) -> None:
        self.views = views
        self.callbacks: Sequence[ToolCallback] = FrozenList(each for view in views for each in view.callbacks)
        if len(views) > 1:  # Each view has checked itself.
            check_unique(self.callbacks)

    @cached_property
    def sync_callbacks(self) -> Sequence[SyncToolCallback]:
        return FrozenList(callback._sync for callback in self.callbacks)
