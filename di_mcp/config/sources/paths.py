"""Makes the paths in the settings absolute, and looks for what they name."""

import os
from pathlib import Path, PureWindowsPath

from di_mcp.config.problems import InvalidError
from di_mcp.config.size_limits import check_depth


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
        raise InvalidError(
            f"cannot be read: {error.strerror}.", fix="Check the path and its permissions."
        ) from None


def _without_steps_up(path: Path) -> Path:
    kept: list[str] = []
    for part in path.parts:
        if part == ".." and _can_go_up(kept):
            kept.pop()
        else:
            kept.append(part)
    return Path(*kept)


def _can_go_up(parts: list[str]) -> bool:
    # Going up from a symlink leads elsewhere, so that `..` has to stay.
    # Unlike Path.is_symlink, islink does not raise for a name that is too long.
    return len(parts) > 1 and ".." not in parts and not os.path.islink(Path(*parts))  # noqa: PTH114
