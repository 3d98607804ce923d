"""Shell-style patterns, as the settings use them for tool names and context keys."""

import fnmatch
import functools
import re
from collections.abc import Callable


def is_exact(pattern: str) -> bool:
    return not any(char in pattern for char in "*?[")


@functools.lru_cache(maxsize=4096)
def matcher(patterns: tuple[str, ...]) -> Callable[[str], bool]:
    """Return a case-sensitive test for all the patterns. A name always matches itself."""
    exact = frozenset(patterns)
    globs = [fnmatch.translate(pattern) for pattern in patterns if not is_exact(pattern)]
    if not globs:
        return exact.__contains__
    match = re.compile("|".join(globs)).match
    return lambda name: name in exact or match(name) is not None
