"""The logger `di_mcp.wire`, which has a line at DEBUG for each message to or from a server."""

import logging
import time
from collections.abc import Callable

from pydantic_core import to_json

from di_mcp.redaction import excerpt, printable, redact
from di_mcp.transports.wire import Message

logger = logging.getLogger("di_mcp.wire")

_SHOWN_CHARACTERS = 32_768


class WireLog:
    """Logs one connection's messages. Its owner calls it only while the logger is enabled.

    Attributes:
        shows_all_content: Set for the whole process by the command line's `--trace`.
        shows_content: Tells whether this client's lines have the message itself.
    """

    shows_all_content = False

    def __init__(self, client: str) -> None:
        self.shows_content: Callable[[], bool] = bool
        self.sent_requests: dict[object, tuple[str, float]] = {}
        self._client = client

    def sent(self, message: Message, data: bytes) -> None:
        if "method" in message and "id" in message:
            self.sent_requests[message["id"]] = message["method"], time.perf_counter()
        self._log("->", message.get("method", "answer"), message, data, "")

    def received(self, message: Message, request_id: object) -> None:
        what, timing = message.get("method") or ("error" if message.get("error") else "result"), ""
        if "method" not in message and (request := self.sent_requests.get(request_id)):
            what, timing = f"{request[0]} {what}", f" in {(time.perf_counter() - request[1]) * 1000:.1f} ms"
        self._log("<-", what, message, to_json(message), timing)

    def _log(self, direction: str, what: object, message: Message, data: bytes, timing: str) -> None:
        line = excerpt(f"{what} id={message['id']}" if "id" in message else str(what), 200)
        content = ""
        if self.shows_all_content or self.shows_content():
            content = " " + printable(redact(data.decode())[:_SHOWN_CHARACTERS])
        logger.debug(
            "Client %r %s %s %d bytes%s%s", self._client, direction, line, len(data), timing, content
        )
