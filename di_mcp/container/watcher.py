"""Reloads a container when one of its files changes."""

import asyncio
import logging
import threading
from contextlib import suppress
from pathlib import Path

from di_mcp.container.reloader import Reloader
from di_mcp.errors import MCPError
from di_mcp.extras import needs_extra

with needs_extra("watch", "`watch: true`"):
    import watchfiles

logger = logging.getLogger("di_mcp.container")

# Events only hurry things up. The files are compared this often anyway, which covers network mounts,
# folders that are replaced, and a change before the watching began.
_COMPARE_EVERY_MS = 1000
_STOP_TIMEOUT = 5.0
_THREAD = "di-mcp-watch"

# watchfiles logs every change. In a log file beside the config, each such line would be the next change.
logging.getLogger("watchfiles.main").addFilter(lambda _: threading.current_thread().name != _THREAD)


class Watcher:
    """Watches folders, not files: editors and Kubernetes replace a file instead of writing to it."""

    def __init__(self, reloader: Reloader) -> None:
        self._reloader = reloader
        self._seen = self._fingerprint()

    async def run(self) -> None:
        stop = threading.Event()
        # Reloading reads files and imports users' modules, so it has a thread of its own.
        thread = threading.Thread(target=self._watch, args=(stop,), name=_THREAD, daemon=True)
        thread.start()
        try:
            await asyncio.Event().wait()
        finally:
            stop.set()
            thread.join(_STOP_TIMEOUT)  # The loop is ending, and has nothing else to do.

    def _watch(self, stop: threading.Event) -> None:
        with suppress(ReferenceError):  # The container was dropped.
            while not stop.is_set():
                self._watch_folders(self._folders(), stop)

    def _watch_folders(self, folders: set[Path], stop: threading.Event) -> None:
        try:
            for _ in watchfiles.watch(
                *folders,
                watch_filter=None,
                stop_event=stop,
                rust_timeout=_COMPARE_EVERY_MS,
                yield_on_timeout=True,
                recursive=False,
            ):
                self._reload_if_changed()
                if self._folders() != folders:
                    break
        except (OSError, RuntimeError) as error:
            logger.debug("No file events, so the files are compared instead: %s", error)
            if not stop.wait(_COMPARE_EVERY_MS / 1000):
                self._reload_if_changed()

    def _reload_if_changed(self) -> None:
        before, self._seen = self._seen, self._fingerprint()
        if self._seen == before:
            return
        try:
            self._reloader.reload()
        except MCPError as error:
            logger.error("The changed settings are invalid, so the old ones stay in force. %s", error)
        except Exception:
            logger.exception("Reloading failed, so the old settings stay in force")
        else:
            logger.info("Reloaded the settings")

    def _files(self) -> list[Path]:
        settings = self._reloader.current.settings
        env_files = [client.env_file for client in settings.clients.values() if client.env_file]
        uses_lock = settings.lock.mode != "off" or any(client.lazy for client in settings.clients.values())
        return [*settings.source_files, *env_files, *([settings.lock.path] if uses_lock else [])]

    def _folders(self) -> set[Path]:
        folders = {folder for file in self._files() for folder in (file.parent, file.resolve().parent)}
        return {folder for folder in folders if folder.is_dir()}

    def _fingerprint(self) -> dict[Path, object]:
        return {file: _identity(file) for file in self._files()}


def _identity(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
