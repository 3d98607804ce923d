"""Shows the log on stderr, masked like all other output."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from di_mcp.cli import output
from di_mcp.transports import wire_log

_logger = logging.getLogger("di_mcp")


def show(*, verbose: bool, trace: bool) -> None:
    handler = _StderrHandler()
    if not verbose:
        # The commands print these failures themselves.
        handler.addFilter(lambda record: not hasattr(record, "is_reported"))
    _logger.handlers = [handler]
    _logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    wire_log.logger.setLevel(logging.DEBUG if trace else logging.NOTSET)
    wire_log.WireLog.shows_all_content = trace


def show_everything() -> None:
    """For `serve`, which prints no failures itself. Its libraries' warnings are shown too."""
    handler = _StderrHandler()
    _logger.handlers = [handler]
    for library in ("mcp", "uvicorn"):
        logging.getLogger(library).addHandler(handler)


@contextmanager
def kept_from_service() -> Iterator[None]:
    """Keep the command's output and log as they are, whatever a service's module prints or sets up."""
    ours = [
        (each, each.level, list(each.handlers))
        for name, each in logging.root.manager.loggerDict.items()
        if name.partition(".")[0] == _logger.name and isinstance(each, logging.Logger)
    ]
    with redirect_stdout(sys.stderr):
        yield
    for each, level, handlers in ours:
        each.setLevel(level)
        # The service's own handlers must not get what `--trace` shows.
        each.handlers, each.disabled, each.propagate = handlers, False, each is not _logger


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record) if _logger.isEnabledFor(logging.DEBUG) else record.getMessage()
        if record.levelno < logging.WARNING:
            output.labelled(record.name, "dim", message)
        else:
            output.labelled(record.levelname.capitalize(), "yellow", message)
