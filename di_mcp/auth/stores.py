"""Where OAuth tokens are kept. `import di_mcp` imports this, so it needs only the standard library."""

import copy
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakValueDictionary

from di_mcp.errors import TokenStoreError
from di_mcp.extras import needs_extra
from di_mcp.files import when_not_busy, write_atomically
from di_mcp.runtime.fork import after_fork

# Longer than any holder keeps the lock.
LOCK_TIMEOUT = 45.0
_FORMAT_VERSION = 1
_LARGEST_FILE = 16 * 2**20
# A file's time of change is only this exact, so a younger file may change again and keep it.
_CLOCK_STEP, _CLOCK_STEP_IN_WHOLE_SECONDS = 0.05, 2.0
# A lock file cannot be deleted safely. So keys share 65,536 of them, by that many digits of their digest.
_LOCK_DIGITS = 4
# In the file, an entry of a tenant's client says whose it is under this name.
_SHARE = "share"
# A tenant's entries may grow until they equal the room that is left. New ones stop well before that.
_ROOM_FOR_NEW_ENTRY = 3
# Between two saves of one tenant's, the file is left to others for this many times as long as a save takes.
_PAUSE_FACTOR = 4

_Records = dict[str, dict[str, Any]]


@runtime_checkable
class TokenStore(Protocol):
    """Keeps one JSON object for each key. The objects hold secrets; the keys do not.

    The methods are called on worker threads, so they may block. `save` and `delete` are called inside a
    `lock`, on the thread that took it. Whatever a method raises reaches the caller as a `TokenStoreError`.
    """

    def load(self, key: str) -> dict[str, Any] | None:
        """Return what was saved under a key, or None.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: The store cannot be read.
        """

    def save(self, key: str, record: dict[str, Any]) -> None:
        """Replace what is under a key.

        Args:
            key: The entry's name.
            record: A JSON object.

        Raises:
            TokenStoreError: The store is full, or cannot be written.
        """

    def delete(self, key: str) -> None:
        """Forget a key, if it is there.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: The store cannot be written.
        """

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Return a context manager that one user of the store at a time can enter, in any process.

        It is held while a token is refreshed, so it should not hold up other keys.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: The lock could not be taken in time.
        """


class MemoryTokenStore:
    """A `TokenStore` for the life of this process."""

    def __init__(self) -> None:
        self._records: _Records = {}
        self._locks: dict[str, threading.Lock] = {}
        after_fork(self._forget_locks)

    def load(self, key: str) -> dict[str, Any] | None:
        """Return a copy of what was saved under a key, or None.

        Args:
            key: The entry's name.
        """
        return copy.deepcopy(self._records.get(key))

    def save(self, key: str, record: dict[str, Any]) -> None:
        """Replace what is under a key.

        Args:
            key: The entry's name.
            record: A JSON object.
        """
        self._records[key] = copy.deepcopy(record)

    def delete(self, key: str) -> None:
        """Forget a key, if it is there.

        Args:
            key: The entry's name.
        """
        self._records.pop(key, None)

    @contextmanager
    def lock(self, key: str) -> Iterator[None]:
        """Keep other threads from taking the lock of this key.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: Another thread held it for too long.
        """
        lock = self._locks.setdefault(key, threading.Lock())
        if not lock.acquire(timeout=LOCK_TIMEOUT):
            raise TokenStoreError(f"the token store stayed locked for {LOCK_TIMEOUT:g} s.")
        try:
            yield
        finally:
            lock.release()

    def _forget_locks(self) -> None:
        self._locks = {}


class FileTokenStore:
    """A `TokenStore` in one JSON file that only its owner can read. Processes may share it.

    Args:
        path: The file. By default `di-mcp/tokens.json` in the user's state folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or _state_folder() / "di-mcp" / "tokens.json").expanduser().absolute()

    def __repr__(self) -> str:
        return f"FileTokenStore({str(self.path)!r})"

    def load(self, key: str) -> dict[str, Any] | None:
        """Return what was saved under a key, or None. The file is parsed again only if it has changed.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: The file cannot be read, is damaged, or is from a later release.
        """
        return copy.deepcopy(self._read().get(key))

    def save(self, key: str, record: dict[str, Any]) -> None:
        """Replace what is under a key.

        Args:
            key: The entry's name.
            record: A JSON object.

        Raises:
            TokenStoreError: The file or a tenant's share of it is full, or it cannot be read, locked or
                written. It stays as it was.
        """
        with self._turn_to_write(record.get(_SHARE)):
            earlier = self._read()
            records = earlier | {key: json.loads(json.dumps(record))}
            lines = self._lines_of(records)
            if _exceeds_share(key, earlier, records, lines):
                raise TokenStoreError(
                    "this tenant's logins have filled their share of the token file.",
                    fix="Log some users out, or have the operator set `redis_url` or a `token_store`.",
                )
            self._write(records, lines)

    def delete(self, key: str) -> None:
        """Forget a key, if it is there.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: The file cannot be read, locked or written. It stays as it was.
        """
        with self._turn_to_write(None):
            records = dict(self._read())
            if records.pop(key, None) is not None:
                self._write(records, self._lines_of(records))

    def lock(self, key: str) -> AbstractContextManager[object]:
        """Keep other threads and processes from taking the lock of this key. They can still use others.

        Args:
            key: The entry's name.

        Raises:
            TokenStoreError: Another held it for too long, or the file's folder cannot be written.
        """
        return self._locked(f"locks/{hashlib.sha256(key.encode()).hexdigest()[:_LOCK_DIGITS]}")

    @contextmanager
    def _turn_to_write(self, tenant: str | None) -> Iterator[None]:
        """Hold the file's lock. Each tenant has its own queue, since its servers set how often it saves."""
        queue = _known_of(self.path).queues.setdefault(tenant, _Queue())
        if not queue.lock.acquire(timeout=LOCK_TIMEOUT):
            raise self._error(f"stayed busy for {LOCK_TIMEOUT:g} s.", "Set `redis_url` or a `token_store`.")
        try:
            time.sleep(queue.pause)
            with self._locked("lock"):
                began = time.monotonic()
                try:
                    yield
                finally:
                    queue.pause = 0 if tenant is None else (time.monotonic() - began) * _PAUSE_FACTOR
        finally:
            queue.lock.release()

    @contextmanager
    def _locked(self, suffix: str) -> Iterator[None]:
        with needs_extra("oauth", "The token file"):
            from filelock import FileLock, Timeout

        lock_file = Path(f"{self.path.resolve()}.{suffix}")
        try:
            for folder in (self.path.parent, lock_file.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            held = FileLock(lock_file, mode=0o600).acquire(timeout=LOCK_TIMEOUT, poll_interval=0.01)
        except Timeout:
            raise self._error(f"stayed locked for {LOCK_TIMEOUT:g} s.", "Look for a stuck process.") from None
        except OSError as error:
            raise self._inaccessible("locked", error) from None
        with held:
            yield

    def _read(self) -> _Records:
        """Return the file's records. Others share them, so do not change them."""
        known, now = _known_of(self.path), time.time()
        last = known.version
        try:
            status = when_not_busy(self.path.stat)
            stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if last and last.stamp == stamp:
                return last.records
            with when_not_busy(lambda: self.path.open("rb")) as file:
                content = file.read(_LARGEST_FILE)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise self._inaccessible("read", error) from None
        records = last.records if last and last.content == content else self._parse(content)
        step = _CLOCK_STEP if status.st_mtime_ns % 10**9 else _CLOCK_STEP_IN_WHOLE_SECONDS
        known.version = _Version(content, records, stamp if now > status.st_mtime + step else None)
        return records

    def _parse(self, content: bytes) -> _Records:
        try:
            document = json.loads(content)
        except (ValueError, RecursionError):
            document = None
        match document:
            case {"version": int(version)} if version > _FORMAT_VERSION:
                raise self._error(f"has format {version}, which is from a later release.", "Upgrade di-mcp.")
            case {"version": 1, "tokens": dict(records)} if all(
                isinstance(r, dict) for r in records.values()
            ):
                return records
        raise self._error("is damaged, and was left as it is.", "Repair it, or delete it and log in again.")

    def _lines_of(self, records: _Records) -> dict[str, str]:
        """Return each entry's line in the file. One that is as this process last wrote it is reused."""
        written, lines = _known_of(self.path).written
        return {
            key: lines[key] if written.get(key) is record else _line(key, record)
            for key, record in records.items()
        }

    def _write(self, records: _Records, lines: dict[str, str]) -> None:
        body = ",\n".join(lines.values())
        text = f'{{"version": {_FORMAT_VERSION}, "tokens": {{\n{body}\n}}}}\n'
        if len(text) > _LARGEST_FILE:  # It could not be read again, and every login would be lost.
            raise self._error(
                f"is full, at {_LARGEST_FILE // 2**20} MiB.",
                "Set `redis_url`, or a `token_store` of your own.",
            )
        try:
            write_atomically(self.path, text, private=True)
        except OSError as error:
            raise self._inaccessible("written", error) from None
        known = _known_of(self.path)
        known.version, known.written = _Version(text.encode(), records, None), (records, lines)

    def _inaccessible(self, verb: str, error: OSError) -> TokenStoreError:
        return self._error(
            f"cannot be {verb}: {error.strerror}.",
            "Give this user access to it and to its folder, or set `auth.oauth.token_store_file`.",
        )

    def _error(self, problem: str, fix: str) -> TokenStoreError:
        return TokenStoreError(f"the token file {self.path} {problem}", fix=fix)


class _Version(NamedTuple):
    """A token file as it once was. It has a `stamp` only if any later change must alter that."""

    content: bytes
    records: _Records
    stamp: tuple[int, ...] | None


class _Queue:
    """The saves of one tenant, for as long as one is under way or waits."""

    def __init__(self) -> None:
        self.lock, self.pause = threading.Lock(), 0.0


@dataclass(eq=False)
class _Known:
    version: _Version | None = None
    written: tuple[_Records, dict[str, str]] = ({}, {})
    queues: WeakValueDictionary[str | None, _Queue] = field(default_factory=WeakValueDictionary)

    def __post_init__(self) -> None:
        after_fork(self._forget_queues)

    def _forget_queues(self) -> None:
        self.queues = WeakValueDictionary()


@functools.lru_cache(maxsize=8)
def _known_of(path: Path) -> _Known:
    """Return what this process knows of a file, for all the stores on it."""
    return _Known()


def share_label(store: TokenStore, tenant: str) -> dict[str, str]:
    """Return the fields that count an entry against a tenant's share. Only the token file has shares."""
    return {_SHARE: tenant} if isinstance(store, FileTokenStore) else {}


def _exceeds_share(key: str, earlier: _Records, records: _Records, lines: dict[str, str]) -> bool:
    if (tenant := records[key].get(_SHARE)) is None:
        return False
    # What does not grow is never refused, even if it only now gets its label.
    if key in earlier and len(lines[key]) <= len(_line(key, earlier[key] | {_SHARE: tenant})):
        return False
    taken = sum(len(lines[each]) for each, record in records.items() if record.get(_SHARE) == tenant)
    room = _LARGEST_FILE - sum(map(len, lines.values()))
    return taken * (1 if key in earlier else _ROOM_FOR_NEW_ENTRY) > room


def _line(key: str, record: dict[str, Any]) -> str:
    return f"  {json.dumps(key)}: {json.dumps(record)}"  # With `indent`, json would be several times slower.


def _state_folder() -> Path:
    named = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_STATE_HOME")
    return Path(named) if named else Path.home() / ".local" / "state"
