"""Writing a file that others may be reading."""

import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Windows refuses to replace a file that anyone has open, and to open one that is being replaced.
_BUSY_TIMEOUT = 5.0 if os.name == "nt" else 0.0
_BUSY_PAUSE = 0.005


def when_not_busy(use_file: Callable[[], T]) -> T:
    """Call the function, and again for a while if another program is using its file."""
    deadline = time.monotonic() + _BUSY_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return use_file()
        time.sleep(_BUSY_PAUSE)
    return use_file()


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    """Replace the file in one step. It keeps its mode, unless it is `private` to its owner."""
    target = path.resolve()  # Replacing a link would part it from the file that others read.
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    draft.touch(mode=0o600 if private else 0o666, exist_ok=False)
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and not private:
            shutil.copymode(target, draft)
        when_not_busy(lambda: draft.replace(target))
    finally:
        draft.unlink(missing_ok=True)
