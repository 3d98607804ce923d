"""What a model is told of a call, and of each failure that it can work around."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from di_mcp.errors import (
    ApprovalRequiredError,
    ClientClosedError,
    InputRequiredError,
    LimitError,
    LoginRequiredError,
    RateLimitedError,
    RequestTimeoutError,
    ServerError,
    StateLostError,
    ToolArgumentsError,
    ToolError,
    ToolNotFoundError,
    ToolRefusedError,
    TransportError,
)
from di_mcp.integrations.content import Media

logger = logging.getLogger("di_mcp.integrations")

NOT_APPROVED = "The call needs a person's approval, and did not get it. It did not run."
_MAY_HAVE_RUN = "may have run, so check before repeating it."
_CUT = re.compile(
    "length|token(s|_limit)|exceeded|incomplete|insufficient|error|abort|malformed"
    "|filter|refus|safety|guardrail|recitation|blocklist|prohibited|spii",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reply:
    """What a model is told of a call.

    Attributes:
        parts: Text, images and documents in the tool's order. No text is empty, and a failure has only text.
        data: The structured content, whole, for the application.
        reader: The fingerprint of the caller who may read on if it is cut, or None if it is not to be kept.
    """

    parts: tuple[str | Media, ...]
    failed: bool = False
    data: Any = None
    reader: dict[str, str] | None = None

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def text(self) -> str:
        return "\n".join(map(str, self.parts))

    @property
    def size(self) -> int:
        """How many characters the model gets, in whichever form."""
        return sum(len(str(part)) + 1 for part in self.parts) + len("Error: ")

    @property
    def flagged_text(self) -> str:
        """The text for an API that has no error flag."""
        return f"Error: {self.text}" if self.failed else self.text

    def with_marks(self, keeps: Callable[[Media], bool] = lambda media: False) -> "Reply":
        """Return the reply with a mark in place of each image and document that is not kept."""
        parts = (part if isinstance(part, str) or keeps(part) else str(part) for part in self.parts)
        return replace(self, parts=tuple(parts))


def failure(text: str) -> Reply:
    return Reply((text,), failed=True)


def is_cut(stop_reason: object) -> bool:
    """Tell whether this is some API's word for a cut or a refusal. Those for a normal end are too many."""
    return bool(_CUT.search(str(stop_reason)))


def not_finished(stop_reason: object) -> str:
    """Return what a model is told of a call in a response that was cut off or refused."""
    return (
        f"Your response ended early ({stop_reason}), so this call may be incomplete. It did not run. "
        "If it is still needed, make it again, in a shorter response."
    )


def failure_text(error: Exception) -> str | None:
    """Return what a model is told of a failure, or None if only the application can repair it."""
    if isinstance(error, ApprovalRequiredError):  # Its fix is for the application.
        return (
            f"The call lacks a person's approval. {outcome_of(error)}" if error.may_have_run else NOT_APPROVED
        )
    if isinstance(error, ToolNotFoundError):
        return error.text_for_model
    if isinstance(error, InputRequiredError):
        asked = " ".join(question.message for question in error.questions.values())
        return (
            f"The tool stopped to ask the user a question, and nobody could be asked. The question: {asked}"
        )
    if isinstance(error, LoginRequiredError):
        return f"The user has to log in to the server {error.client!r} to use this tool. {outcome_of(error)}"
    if isinstance(error, StateLostError | ToolArgumentsError | ToolError | ToolRefusedError):
        return " ".join(filter(None, (error.reason[:1].upper() + error.reason[1:], error.fix)))
    if isinstance(error, ServerError):
        # The fix has the addresses that the user must visit, if the server asks for that.
        told = f"The server answered with error {error.code}: {error.message}"
        more = outcome_of(error) if isinstance(error, TransportError) else error.fix
        return f"{told}\n{more}" if more else told
    if isinstance(error, TransportError) and not isinstance(error, ClientClosedError):
        # Its text is for the operator: it holds addresses, paths and the server's stderr.
        logger.warning("The model is told that a tool call failed. %s", error)
        return _transport_failure_text(error)
    return None


def outcome_of(error: BaseException) -> str:
    return f"The call {_MAY_HAVE_RUN}" if getattr(error, "may_have_run", True) else "The call did not run."


def _transport_failure_text(error: TransportError) -> str:
    if isinstance(error, RequestTimeoutError):
        return f"The call timed out. It {_MAY_HAVE_RUN if error.may_have_run else 'did not run.'}"
    if isinstance(error, RateLimitedError):
        when = f"in {math.ceil(error.retry_after)} seconds" if error.retry_after else "later"
        return f"The tool's server has had too many requests. {outcome_of(error)} Try again {when}."
    if not error.may_have_run:
        return "The tool's server is unavailable. The call did not run."
    if isinstance(error, LimitError):
        return "The result was too large. The call may have run."
    return f"The tool's server gave no usable answer. The call {_MAY_HAVE_RUN}"
