"""What a model is told about a call: the content that it can take, and the failures that it survives."""

import json
import logging
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mcp_types as types

from di_mcp.errors import (
    ApprovalRequiredError,
    ClientClosedError,
    LimitError,
    MCPError,
    RequestTimeoutError,
    ServerError,
    StateLostError,
    ToolArgumentsError,
    ToolError,
    ToolNotFoundError,
    ToolRefusedError,
    TransportError,
)
from di_mcp.integrations.images import Image, image_in
from di_mcp.integrations.limits import Limits
from di_mcp.redaction import redact
from di_mcp.tool_result import ToolResult, block_text

logger = logging.getLogger("di_mcp.integrations")

NOT_APPROVED = "The call needs a person's approval, and did not get it. It did not run."


@dataclass(frozen=True)
class Reply:
    """What a model is told of a call.

    Attributes:
        parts: Text and images in the tool's order. No text is empty, and a failure has no images.
        data: The structured content, for the application.
    """

    parts: tuple[str | Image, ...]
    failed: bool = False
    data: Any = None

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def text(self) -> str:
        return "\n".join(map(str, self.parts))

    @property
    def flagged_text(self) -> str:
        """The text for an API that has no error flag."""
        return f"Error: {self.text}" if self.failed else self.text

    def with_marks(self, keep: int = 0) -> "Reply":
        """Return the reply with a mark in place of each image but the first `keep`."""
        places = [index for index, part in enumerate(self.parts) if isinstance(part, Image)]
        marked = set(places[keep:])
        parts = (str(part) if index in marked else part for index, part in enumerate(self.parts))
        return replace(self, parts=tuple(parts))


async def reply_to(call: Awaitable[ToolResult], limits: Limits) -> Reply:
    """Await a call, and turn a failure that the model can work around into its reply.

    What only the application can repair is raised: settings, credentials, the lock, a missing context
    value, a closed container, and any bug in a policy.
    """
    try:
        result = await call
    except MCPError as error:
        if (text := failure_text(error)) is None:
            raise
        return Reply((text,), failed=True)
    return Reply(tuple(filter(None, _parts(result, limits))), data=result.data)


def failure_text(error: Exception) -> str | None:
    """Return what a model is told of a failure, or None if only the application can repair it."""
    if isinstance(error, ToolError):
        text = redact(error.result.text) if error.masked_text is None else error.masked_text
        return text or "The tool failed and gave no reason."
    if isinstance(error, ApprovalRequiredError):  # Its fix is for the application.
        return NOT_APPROVED
    if isinstance(error, StateLostError | ToolArgumentsError | ToolNotFoundError | ToolRefusedError):
        return " ".join(filter(None, (error.reason[:1].upper() + error.reason[1:], error.fix)))
    if isinstance(error, ServerError):
        # The fix has the addresses that the user must visit, if the server asks for that.
        told = f"The server answered with error {error.code}: {error.message}"
        return f"{told}\n{error.fix}" if error.fix else told
    if isinstance(error, TransportError) and not isinstance(error, ClientClosedError):
        # Its text is for the operator: it holds addresses, paths and the server's stderr.
        logger.warning("The model is told that a tool call failed. %s", error)
        return _transport_failure_text(error)
    return None


def _transport_failure_text(error: TransportError) -> str:
    if not error.may_have_run:
        cause = (
            "The call timed out"
            if isinstance(error, RequestTimeoutError)
            else "The tool's server is unavailable"
        )
        return f"{cause}. The call did not run."
    if isinstance(error, RequestTimeoutError):
        return "The call timed out. It may have run, so check before repeating it."
    if isinstance(error, LimitError):
        return "The result was too large. The call may have run."
    return "The tool's server gave no usable answer. The call may have run, so check before repeating it."


def _parts(result: ToolResult, limits: Limits) -> Iterator[str | Image]:
    for block in result.content:
        yield image_in(block, limits) or block_text(block)
    yield ToolResult(content=[], unknown_content=result.unknown_content).text
    has_text = any(isinstance(block, types.TextContent) and block.text for block in result.content)
    if result.data is not None and not has_text:
        yield json.dumps(result.data, ensure_ascii=False)
