"""A tool call that waits for a person's answers, as text with which any worker can go on."""

import base64
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from di_mcp.client.caller import has_fingerprint
from di_mcp.client.handlers import answer_in_wire_form, parse_question
from di_mcp.client.protocol.modern import MODERN_VERSION
from di_mcp.client.protocol.session import Session
from di_mcp.context import CallContext
from di_mcp.errors import InputRequiredError, StateLostError, UsageError, list_names
from di_mcp.transports.wire import Message


class Resume(NamedTuple):
    """What a caller gives to go on with a paused call: the error's `state`, and the person's answers."""

    state: str
    answers: Mapping[str, Any] | None


class PausedCall(BaseModel):
    """Where a call stands. It holds no credential, and nothing of the call's arguments.

    Attributes:
        caller: The digests of the context values that name its caller.
        result: The server's last answer, which has the questions and the server's own state.
        answered: The keys of a task's earlier questions.
        rounds: How many times the server had asked before.
    """

    model_config = ConfigDict(defer_build=True)

    version: Literal[1] = 1
    client: str
    tool: str
    caller: dict[str, str]
    result: Message
    answered: list[str] = []
    rounds: int = 0

    @classmethod
    def of(cls, state: object, client: str | None = None) -> Self:
        """Return the call that a `state` stands for, whoever's it is."""
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(str(state)))
        except ValueError:
            raise UsageError(
                "`resume` is not the state of a paused call, or is from a later di-mcp. Nothing was sent.",
                client=client,
                fix="Pass the `state` of the InputRequiredError, unchanged.",
            ) from None

    @classmethod
    def read(cls, state: object, client: str, tool: str, context: CallContext) -> Self:
        """Return the call that a `state` stands for, if it is this caller's call of this tool."""
        paused = cls.of(state, client)
        if (paused.client, paused.tool) != (client, tool) or not has_fingerprint(context, paused.caller):
            raise UsageError(
                "the paused call is of another tool, tenant or caller. Nothing was sent.",
                client=client,
                fix="Resume it with the name, the arguments and the context that it began with.",
            )
        return paused

    @property
    def questions(self) -> Message:
        """The parameters of each question for a person, by its key."""
        return questions_in(self.result.get("inputRequests", {}))

    def result_in(self, session: Session) -> Message:
        """Return the result to go on from. An older revision would take the next round for a new call."""
        if session.version != MODERN_VERSION:
            reason = "the server no longer speaks the revision in which it asked. Nothing was sent."
            raise StateLostError(reason, client=self.client, fix="Start the call again.")
        return self.result

    def as_error(self) -> InputRequiredError:
        return InputRequiredError(
            f"the tool {self.tool!r} has a question for the user, and waits for the answer.",
            questions={key: parse_question(params, self.client) for key, params in self.questions.items()},
            state=base64.urlsafe_b64encode(self.model_dump_json().encode()).decode(),
            client=self.client,
            fix="Ask the user, and call again with resume=error.state and the answers.",
        )

    def checked_answers(self, answers: object) -> Message:
        """Return the answers in wire form, or raise a UsageError unless there is one for each question."""
        questions = self.questions
        if not isinstance(answers, Mapping) or answers.keys() != questions.keys():
            raise UsageError(
                f"the answers must have exactly these keys: {list_names(questions)}. Nothing was sent.",
                client=self.client,
                fix='Give each a result such as {"action": "accept", "content": {...}}.',
            )
        return {key: answer_in_wire_form(answers[key], questions[key], self.client) for key in questions}


def questions_in(requests: Message) -> Message:
    return {
        key: asked.get("params")
        for key, asked in requests.items()
        if asked.get("method") == "elicitation/create"
    }


def resume_from(state: str | None, answers: Mapping[str, Any] | None) -> Resume | None:
    """Join a call's `resume` and `answers`. Answers alone would start the call afresh."""
    if state is None and answers is not None:
        raise UsageError("`answers` needs `resume`.", fix="Pass the `state` of the InputRequiredError too.")
    return None if state is None else Resume(state, answers)
