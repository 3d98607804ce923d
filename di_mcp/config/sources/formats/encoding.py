"""Reads a text file however an editor saved it."""

import io
import json
from pathlib import Path

from di_mcp.config.problems import InvalidError
from di_mcp.config.size_limits import MAX_FILE_SIZE, check_file_size


def read_text(path: Path) -> str:
    """Return a file's text, from UTF-8, UTF-16 or UTF-32, with no BOM and with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise InvalidError("no such file.", fix="Create it, or correct the path.") from None
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot be read: {getattr(error, 'strerror', None) or 'not a path'}.") from None
    check_file_size(len(data))
    try:
        # Windows PowerShell saves UTF-16, and Notepad a BOM, which a tool that saves it again may double.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Out here, because the decoding error holds the whole file.
    raise InvalidError("is not UTF-8 or UTF-16 text.", fix="Save it as UTF-8.", line=line)
