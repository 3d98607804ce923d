"""Printing: Rich on a terminal, plain text in a pipe. Foreign text is masked, and never markup or escapes."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from traceback import format_exception
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from di_mcp.client import MCPClient
from di_mcp.config import ClientSettings
from di_mcp.events import MCPEvents
from di_mcp.redaction import printable, redact, redact_data
from di_mcp.transports import wire_log

out = Console(soft_wrap=True, highlight=False, markup=False, emoji=False)
err = Console(stderr=True, soft_wrap=True, highlight=False, markup=False, emoji=False)

_logger = logging.getLogger("di_mcp")


def safe(value: object, style: str = "") -> Text:
    return Text(_safe_text(value), style)


def masked(value: Any, client: ClientSettings | None) -> Any:
    """Mask also the client's passwords that are only a word, which `text` and `data` leave."""
    return redact_data(value, client.__secrets__() if client else ())


def text(value: object, style: str = "") -> None:
    if out.is_terminal:
        out.print(safe(value, style))
    else:  # Rich would expand tabs, which a file that is piped on must keep.
        _write(_safe_text(value).removesuffix("\n"))


def data(value: Any) -> None:
    """Print JSON. It is ASCII, so no control character of a server's reaches the terminal."""
    document = json.dumps(redact_data(value), indent=2, default=str).replace("\x7f", "\\u007f")
    if out.is_terminal:
        out.print_json(document, ensure_ascii=True)
    else:
        _write(document)


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table, or in a pipe one line of tab-separated cells for each row."""
    if not rows:
        note("There is nothing to list.")
        return
    if not out.is_terminal:
        for row in rows:
            _write("\t".join(" ".join(safe(cell).plain.split()) for cell in row))
        return
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, header in enumerate(headers):
        grid.add_column(header, style="" if index else "cyan", overflow="fold", no_wrap=not index)
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else safe(cell) for cell in row))
    out.print(grid, soft_wrap=False)


def summary(description: str | None) -> str:
    """Return the first sentence. Servers write whole paragraphs, which --json has."""
    line = (description or "").strip().partition("\n")[0]
    sentence, stop, _ = line.partition(". ")
    return sentence + stop.strip()


def note(message: object) -> None:
    err.print(_message(message, "dim"))


def error(message: object) -> None:
    _labelled("Error", "bold red", message)


def traceback(cause: BaseException) -> None:
    err.print(_message("".join(format_exception(cause))))


@contextmanager
def starting(clients: Iterable[MCPClient], events: MCPEvents) -> Iterator[None]:
    """Show which servers are still starting, on a terminal."""
    waiting = dict.fromkeys(client.name for client in clients)
    if not (err.is_terminal and waiting):
        yield
        return

    def on_connected(name: str, **_: object) -> None:
        waiting.pop(name, None)
        status.update(safe(f"Waiting for {', '.join(waiting)}" if waiting else "Waiting for the answer"))

    with (
        err.status(safe(f"Starting {', '.join(waiting)}")) as status,
        events.connected.connected_to(on_connected),
    ):
        yield


def show_log(*, verbose: bool, trace: bool) -> None:
    """Show the log on stderr, masked like all other output."""
    handler = _StderrHandler()
    if not verbose:
        # The commands print these failures themselves.
        handler.addFilter(lambda record: not hasattr(record, "is_reported"))
    _logger.handlers = [handler]
    _logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    wire_log.logger.setLevel(logging.DEBUG if trace else logging.NOTSET)
    wire_log.WireLog.shows_all_content = trace


def show_whole_log() -> None:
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
            _labelled(record.name, "dim", message)
        else:
            _labelled(record.levelname.capitalize(), "yellow", message)


def _labelled(label: str, style: str, message: object) -> None:
    err.print(Text.assemble((f"{printable(label)}: ", style), _message(message)))


def _safe_text(value: object) -> str:
    return printable(redact_data(str(value)).replace("\r\n", "\n"))


def _message(value: object, style: str = "") -> Text:
    """Unlike data, a message also hides what only may be a secret."""
    return safe(redact(str(value)), style)


def _write(line: str) -> None:
    print(line, flush=True)
