"""One model response's tool calls: how they are run, and the data that is stored while some wait."""

import asyncio
import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

from mcp_types import ElicitRequestParams
from pydantic import BaseModel, Field, field_validator

from di_mcp.client.arguments import as_json
from di_mcp.client.caller import fingerprint_of, has_fingerprint
from di_mcp.client.operations.paused import PausedCall, resume_from
from di_mcp.context import CallContext, current_context
from di_mcp.errors import (
    ApprovalRequiredError,
    InputRequiredError,
    LoginRequiredError,
    MCPError,
    UsageError,
    list_names,
)
from di_mcp.integrations.adapter import ProviderAdapter
from di_mcp.integrations.content import Media
from di_mcp.integrations.cutting import RESULTS_IN_TURN, TurnShare, bounded, cut
from di_mcp.integrations.model_apis.shapes import SHAPES, ModelCall, read_response
from di_mcp.integrations.replies import NOT_APPROVED, Reply, failure, not_finished, outcome_of
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.index import Wanted
from di_mcp.transports import wire

VERSION = 1

TurnProgress = Callable[[str, float, float | None, str | None], Any]

# With these reasons for stopping, an API leaves out the call that the model tried to make.
_MALFORMED_CALL = ("malformed_function_call", "malformed_tool_use")
_GIVEN_UP = {
    "approval": NOT_APPROVED,
    "question": "The user did not answer the tool's question, so the call was given up.",
    "login": "The user did not log in to the tool's server. The call did not run.",
}
_WAITS_FOR = (ApprovalRequiredError, InputRequiredError, LoginRequiredError)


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


def new_turn(api: str, given: Any, *, images_after: bool) -> Turn:
    """Return a turn in which nothing has run. Calls that the model did not finish have their results."""
    response, calls = read_response(api, given), []
    uses = Counter(call.id for call in response.calls)
    for place, asked in enumerate(response.calls):
        call_id, reply = asked.id, None
        if not call_id or uses[call_id] > 1:  # It gets one that is made from the call and its place.
            text = json.dumps([asked.name, asked.arguments or {}], sort_keys=True, default=str)
            call_id = f"call-{place}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
        asked = asked._replace(id=asked.id or (call_id if SHAPES[api].needs_ids else None))
        if response.cut_by or asked.is_unfinished:
            asked = asked._replace(arguments=None)
            reply = StoredReply(parts=[not_finished(response.cut_by or "incomplete")], failed=True)
        calls.append(TurnCall.model_construct(id=call_id, asked=asked, reply=reply))
    is_malformed = (response.cut_by or "").lower() in _MALFORMED_CALL
    notice = "Your tool call was malformed, and did not run. Write it again." if is_malformed else None
    return Turn(api=api, images_after=images_after, tenant={}, calls=calls, notice=notice)


class TurnRunner:
    """Takes a turn one stage further: its start, or one resumption. It changes the turn that it is given.

    Args:
        may_wait: Otherwise a call that would wait for a person is refused.
    """

    def __init__(
        self,
        adapter: ProviderAdapter,
        turn: Turn,
        context: CallContext | None,
        timeout: float | None,
        on_progress: TurnProgress | None,
        *,
        may_wait: bool = True,
    ) -> None:
        self._adapter = adapter
        self._turn = turn
        self._context = current_context(context)
        self._timeout = timeout
        self._on_progress = on_progress
        self._waits_for = _WAITS_FOR if may_wait else ()
        self._waiting = {each.id: each for each in turn.waiting}
        self._replies: dict[str, Reply] = {}
        self._errors: list[Exception] = []

    async def start(self) -> Turn:
        if self._waits_for:  # No other turn is ever resumed.
            self._turn.tenant = fingerprint_of(self._context, [self._adapter.handle.tenant_key])
        return await self._run_all([call for call in self._turn.calls if call.reply is None])

    async def resume(self, answers: Mapping[str, Any]) -> Turn:
        """All the answers are checked before any call goes on."""
        if not has_fingerprint(self._context, self._turn.tenant):
            raise UsageError("The turn is another tenant's.", fix="Resume it with the context that began it.")
        calls = {call.id: call for call in self._turn.calls}
        if unknown := answers.keys() - calls.keys():
            raise UsageError(
                f"The turn has no call {list_names(map(repr, unknown))}.",
                fix=f"Answer those that wait: {list_names(self._waiting)}.",
            )
        answered = [call for call in calls.values() if call.id in answers and call.id in self._waiting]
        for call in answered:
            self._take_answer(call, self._waiting[call.id], answers[call.id])
        for call in answered:
            waiting = self._waiting.pop(call.id)
            if answers[call.id] is False:
                self._replies[call.id] = failure(_GIVEN_UP[waiting.kind])
                if waiting.kind == "approval":
                    self._adapter.record_refusal(self._call_for(call))
        return await self._run_all([call for call in answered if call.id not in self._replies])

    def _take_answer(self, call: TurnCall, waiting: WaitingCall, answer: object) -> None:
        if not has_fingerprint(self._context, call.caller):
            raise UsageError(
                f"the call {call.id!r} is another caller's.",
                client=waiting.client,
                fix="Use the context that began it. If only a token differs, name the user in `per`.",
            )
        if answer is False:
            return
        if waiting.kind == "question" and call.found:
            call.answers = PausedCall.read(call.state, *call.found, self._context).checked_answers(answer)
        elif answer is not True:
            raise UsageError(f"The {waiting.kind} of the call {call.id!r} takes True or False as its answer.")
        elif waiting.kind == "approval":
            call.approved = True

    async def _run_all(self, calls: list[TurnCall]) -> Turn:
        """An error that only the application can repair is raised once all have ended, and has the turn."""
        try:
            try:
                await asyncio.gather(*map(self._run, calls), return_exceptions=True)
            finally:
                ended = self._store_outcomes()  # It does not wait, so a cancellation cannot stop it.
            for call, reply, limit in ended:
                if reply.reader is not None and reply.size > limit:
                    policies = self._adapter.handle.policies
                    call.reply = StoredReply.of(await bounded(reply, limit, policies, self._context))
            if self._errors:
                raise self._errors[0]
        except BaseException as error:
            with suppress(AttributeError):
                error.turn = self._turn  # type: ignore[attr-defined]
            raise
        return self._turn

    async def _run(self, entry: TurnCall) -> None:
        call = self._call_for(entry)
        on_progress = self._on_progress and partial(self._on_progress, entry.id)
        try:
            try:
                self._replies[entry.id] = await self._adapter.whole_reply(
                    call, on_progress, resume_from(entry.state, entry.answers), self._waits_for
                )
            except _WAITS_FOR as error:
                await self._wait(entry, call, error)
        except BaseException as error:
            self._replies[entry.id] = failure(f"The call failed in the application. {outcome_of(error)}")
            if not isinstance(error, Exception):
                raise
            self._errors.append(error)

    async def _wait(self, entry: TurnCall, call: Call, error: MCPError) -> None:
        asked = call.as_asked(error)
        arguments = asked.arguments
        try:  # Or the turn could not be stored, or would come back with other arguments.
            wire.encode(arguments)
        except ValueError:
            self._replies[entry.id] = failure("The arguments are not valid JSON. The call did not run.")
            return
        kind: Literal["approval", "question", "login"] = "login"
        questions = {}
        if isinstance(error, InputRequiredError):
            kind, questions, entry.state, entry.answers = "question", error.questions, error.state, None
        elif isinstance(error, ApprovalRequiredError):
            kind = "approval"
        if isinstance(call.tool, ExposedTool):
            entry.found = call.tool.client_name, call.tool.original_name
            entry.asked = entry.asked._replace(arguments=as_json(call.given))
            arguments = call.tool.shown(entry.asked.arguments)
        entry.caller = await self._adapter.caller_at(asked.client_name, self._context)
        self._waiting[entry.id] = WaitingCall(
            id=entry.id,
            name=asked.name,
            arguments=as_json(arguments),
            client=asked.client_name,
            kind=kind,
            questions=questions,
        )

    def _call_for(self, entry: TurnCall) -> Call:
        wanted = Wanted(entry.found[1], entry.found[0]) if entry.found else Wanted(entry.asked.name, None)
        handle, arguments = self._adapter.handle, deepcopy(entry.asked.arguments)
        return Call(handle, wanted, arguments, self._context, None, self._timeout, approved=entry.approved)

    def _store_outcomes(self) -> list[tuple[TurnCall, Reply, int]]:
        """Cut this stage's results to what is left of the turn's share. Each waiting call keeps its part.

        Returns:
            Each call that has ended, with its whole reply and its limit.
        """
        turn, calls = self._turn, self._turn.calls
        turn.waiting = [self._waiting[call.id] for call in calls if call.id in self._waiting]
        ended = [call for call in calls if call.reply is None and call.id not in self._waiting]
        most = self._adapter.handle.policies.results.max_characters
        used = sum(call.reply.as_reply().size for call in calls if call.reply)
        reserved = len(turn.waiting) * min(most, most * RESULTS_IN_TURN // max(len(calls), 1))
        share, outcomes = TurnShare(len(ended), used + reserved), []
        replies = [(call, self._replies.get(call.id) or failure("The call did not run.")) for call in ended]
        for call, reply in sorted(
            replies, key=lambda each: each[1].size
        ):  # Small ones leave more for the rest.
            limit = share.take(reply.size, most)
            call.reply = StoredReply.of(cut(reply, limit))
            call.asked, call.state, call.answers = call.asked._replace(arguments=None), None, None
            outcomes.append((call, reply, limit))
        return outcomes
