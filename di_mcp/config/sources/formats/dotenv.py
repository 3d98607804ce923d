""".env files. Values are taken as they are: a password may hold `${`."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dotenv.parser import parse_stream

from di_mcp.config.problems import InvalidError, logger
from di_mcp.config.sources.filesystem import read_text
from di_mcp.config.sources.formats import windows_paths

_DOUBLE_QUOTED = re.compile(r'[^=]*=\s*"([^"]*)"\s*(#.*)?\s*$')


class Assignment(NamedTuple):
    name: str
    value: str
    line: int


def read_dotenv(path: Path, *, strict_prefix: str | None = None) -> Iterator[Assignment]:
    """Yield a file's assignments.

    Other tools share the file, so a bad or repeated line is an error only under `strict_prefix`.
    """
    seen: dict[str, int] = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        text = binding.original.string.lstrip()
        line = binding.original.line + binding.original.string.removesuffix(text).count("\n")
        ours = strict_prefix is not None and text.removeprefix("export ").upper().startswith(strict_prefix)
        if binding.key is not None and binding.value is not None:
            if ours and seen.setdefault(binding.key, line) != line:
                cause = f"{binding.key} is given twice, first on line {seen[binding.key]}."
                raise InvalidError(cause, fix="Keep one.", line=line)
            pasted = _pasted_path(text, binding.key, f"{path}:{line}")
            yield Assignment(binding.key, pasted or binding.value, line)
        elif ours:
            raise InvalidError("is not NAME=value.", fix="Look for a missing = or quote.", line=line)
        elif binding.error:
            logger.warning("%s:%d: skipped a line that is not NAME=value.", path, line)


def _pasted_path(assignment: str, name: str, where: str) -> str | None:
    r"""Return a value from Windows Explorer's "Copy as path", in whose quotes dotenv reads \t as a tab."""
    typed = found[1] if (found := _DOUBLE_QUOTED.match(assignment)) else ""
    if windows_paths.is_path(typed, name):
        return typed
    if windows_paths.may_be_path(typed):
        logger.warning("%s: %s %s", where, name, windows_paths.AMBIGUOUS)
    return None
