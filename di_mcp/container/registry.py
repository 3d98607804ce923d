"""Clients and toolsets by name."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from di_mcp.errors import UnknownNameError, did_you_mean, list_names

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """A read-only mapping that follows reloads, and explains an unknown name."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._items: dict[str, T] = {}
        self._disabled: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> T:
        try:
            return self._items[name]
        except KeyError:
            pass
        known = f"The {self._kind}s are: {list_names(self._items)}."
        if name in self._disabled:
            raise UnknownNameError(f"it is disabled. {known}", client=name, fix="Set `enabled: true`.")
        raise UnknownNameError(
            f"There is no {self._kind} {name!r}.{did_you_mean(str(name), self._items)} {known}"
        )

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return f"<{self._kind}s: {list_names(self._items)}>"

    def _replace(self, items: dict[str, T], disabled: frozenset[str] = frozenset()) -> None:
        self._items, self._disabled = items, disabled
