"""Shows the log on stderr, masked like all other output."""

import logging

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


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = self.format(record) if _logger.isEnabledFor(logging.DEBUG) else record.getMessage()
        if record.levelno < logging.WARNING:
            output.labelled(record.name, "dim", message)
        else:
            output.labelled(record.levelname.capitalize(), "yellow", message)
