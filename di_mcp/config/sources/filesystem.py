"""Makes the paths in the settings absolute, and reads text files however an editor saved them."""

import io
import json
import os
from pathlib import Path, PureWindowsPath

from di_mcp.config.problems import InvalidError
from di_mcp.config.tree import check_depth

_MAX_FILE_SIZE = 5 * 2**20


def absolute(text: str | Path, folder: Path | None) -> Path:
    """Return a path as seen from `folder`, with `~` expanded and symlinks kept."""
    path = Path(text)
    check_depth(path.parts.count(".."), "is a path whose `..` parts are")
    if path.parts[:1] == ("~",):
        return path.expanduser()
    if folder is None or PureWindowsPath(text).is_absolute():
        return path
    return _without_steps_up(folder / path) if ".." in (*folder.parts, *path.parts) else folder / path


def exists(path: Path) -> bool:
    """Like `Path.exists`, with our error for a closed folder or a name that is too long."""
    try:
        return path.exists()
    except OSError as error:
        fix = "Check the path and its permissions."
        raise InvalidError(f"cannot be read: {error.strerror}.", fix=fix) from None


def _without_steps_up(path: Path) -> Path:
    kept: list[str] = []
    for part in path.parts:
        # Going up from a symlink leads elsewhere. Unlike Path.is_symlink, islink never raises.
        if part == ".." and len(kept) > 1 and ".." not in kept and not os.path.islink(Path(*kept)):  # noqa: PTH114
            kept.pop()
        else:
            kept.append(part)
    return Path(*kept)


def read_text(path: Path) -> str:
    """Return a file's text, from UTF-8, UTF-16 or UTF-32, with no BOM and with plain line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_SIZE + 1)
    except FileNotFoundError:
        raise InvalidError("no such file.", fix="Create it, or correct the path.") from None
    except (OSError, ValueError) as error:
        raise InvalidError(f"cannot be read: {getattr(error, 'strerror', None) or 'not a path'}.") from None
    if len(data) > _MAX_FILE_SIZE:
        fix = "Check that this is the right file, or split it."
        raise InvalidError(f"is larger than {_MAX_FILE_SIZE // 2**20} MiB.", fix=fix)
    try:
        # Windows PowerShell saves UTF-16, and Notepad a BOM, which a tool that saves it again may double.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # Out here, because the decoding error holds the whole file.
    raise InvalidError("is not UTF-8 or UTF-16 text.", fix="Save it as UTF-8.", line=line)
