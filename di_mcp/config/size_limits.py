"""The three limits of loading: a file's size, the depth of nesting, and the size after expansion.

They turn a wrong file or a runaway reference into a quick error. A tenant's input has limits of its own.
"""

from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.text import children

MAX_FILE_SIZE = 5 * 2**20
_MAX_DEPTH = 64
_MAX_VALUES = 200_000
_MAX_CHARACTERS = 16_000_000


class TooDeepError(InvalidError):
    """Something is nested past the limit. `what` starts the message."""

    def __init__(self, what: str = "is", *, line: int = 0) -> None:
        super().__init__(f"{what} nested more than {_MAX_DEPTH} levels deep.", line=line)


class ExpansionError(InvalidError):
    """Something expands past the limit. It ends the load, since each further key would fail too."""


def check_depth(depth: int, what: str = "is", *, line: int = 0) -> None:
    if depth > _MAX_DEPTH:
        raise TooDeepError(what, line=line)


class Expansion:
    """Counts what one step of loading is about to make, such as the copies that YAML aliases stand for.

    Args:
        what: Starts the error's message, as in "its aliases expand to".
        fix: The error's advice.
    """

    def __init__(self, what: str, fix: str) -> None:
        self._what = what
        self._fix = fix
        self._values = 0
        self._characters = 0

    def add(self, values: int = 0, characters: int = 0, *, line: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > _MAX_VALUES:
            limit = f"{_MAX_VALUES:,} values"
        elif self._characters > _MAX_CHARACTERS:
            limit = f"{_MAX_CHARACTERS:,} characters"
        else:
            return
        raise ExpansionError(f"{self._what} more than {limit}.", fix=self._fix, line=line)

    def add_copies(self, value: Any, times: int = 1, *, line: int = 0) -> None:
        """Count `times` copies of a value, with all the keys and values inside it."""
        characters = len(value) if isinstance(value, str) else 0
        if isinstance(value, dict):
            characters = sum(len(str(key)) for key in value)
        self.add(times, times * characters, line=line)
        for item in children(value):
            self.add_copies(item, times, line=line)
