"""One model response's tool calls, as data that an application can store while some wait for a person."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from mcp_types import ElicitRequestParams
from pydantic import BaseModel, Field, field_validator

from di_mcp.errors import UsageError, list_names
from di_mcp.integrations.media import Media
from di_mcp.integrations.model_apis.shapes import SHAPES, ModelCall
from di_mcp.integrations.replies import Reply

VERSION = 1


@dataclass(frozen=True)
class PendingCall:
    """A call that needs a person's yes.

    Attributes:
        id: What `run` takes in `approved`.
        name: The tool that would run. For `call_tool` it is the inner one.
        arguments: The model's arguments for that tool.
    """

    id: str
    name: str
    arguments: dict[str, Any] = field(repr=False)


class WaitingCall(BaseModel):
    """A call that waits for a person.

    Attributes:
        id: The key of its answer in `resume`.
        name: The tool's exposed name. For `call_tool` it is the inner one.
        arguments: Those that would be sent, without the ones that `tools.overrides` hides.
        client: The tool's client. For a login, pass it to `logins.begin`.
        kind: An `approval` takes True. A `question` takes an elicitation result for each key of `questions`.
            A `login` takes True once the user has logged in. False gives any of them up.
        questions: The parameters of each of the server's questions.
    """

    id: str
    name: str
    arguments: dict[str, Any] = Field(repr=False)
    client: str
    kind: Literal["approval", "question", "login"]
    questions: dict[str, ElicitRequestParams] = {}


class StoredReply(BaseModel):
    """What the model is told of a finished call. A pair is a media type and base64."""

    parts: list[str | tuple[str, str]]
    failed: bool

    @classmethod
    def of(cls, reply: Reply) -> Self:
        parts = [part if isinstance(part, str) else (part.media_type, part.base64) for part in reply.parts]
        return cls(parts=parts, failed=reply.failed)

    def as_reply(self) -> Reply:
        parts = (
            each if isinstance(each, str) else Media(each[0], base64.b64decode(each[1]))
            for each in self.parts
        )
        return Reply(tuple(parts), self.failed)


class TurnCall(BaseModel):
    """How far one call has come.

    Attributes:
        id: Unique in the turn, even if the API's own is missing or repeated.
        asked: The call as the model made it.
        found: The client and the original name of the tool that it reached, which a resumed call keeps to.
        caller: The digests of the context values that name its caller at that client.
        state: Of the server's question, with the `answers` that have yet to reach it.
    """

    id: str
    asked: ModelCall
    found: tuple[str, str] | None = None
    caller: dict[str, str] = {}
    approved: bool = False
    state: str | None = None
    answers: dict[str, Any] | None = None
    reply: StoredReply | None = None


class Turn(BaseModel):
    """The tool calls of one model response, with their results so far. It holds no credential.

    Store `model_dump_json()` where the user cannot change it, and read it with `model_validate_json`.

    Attributes:
        waiting: The calls that wait for a person.
    """

    version: int = VERSION
    waiting: list[WaitingCall] = []
    api: str
    images_after: bool = Field(repr=False)
    tenant: dict[str, str] = Field(repr=False)
    calls: list[TurnCall] = Field(repr=False)
    notice: str | None = Field(default=None, repr=False)

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError("a later di-mcp stored this turn, so upgrade this worker")
        return version

    @property
    def messages(self) -> list[Any]:
        """The messages to add to the conversation. There are none if the model called nothing.

        Raises:
            UsageError: A call is still waiting.
        """
        if self.waiting:
            raise UsageError(
                f"The turn has no messages while calls wait: {list_names(each.id for each in self.waiting)}.",
                fix="Answer them with resume(), or give them up with False.",
            )
        shape = SHAPES[self.api]
        if not self.calls:
            return shape.messages([], [shape.block(self.notice)]) if self.notice else []
        answered = [(call.asked, call.reply.as_reply()) for call in self.calls if call.reply]
        return shape.answer(answered, images_after=self.images_after)
