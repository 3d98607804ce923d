"""Runs the calls of a turn side by side, until each has ended or waits for a person."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, Literal

from di_mcp.client.arguments import as_json
from di_mcp.client.caller import has_fingerprint
from di_mcp.client.operations.paused import PausedCall, resume_from
from di_mcp.context import CallContext
from di_mcp.errors import (
    ApprovalRequiredError,
    InputRequiredError,
    LoginRequiredError,
    MCPError,
    UsageError,
    list_names,
)
from di_mcp.integrations.adapter import ProviderAdapter
from di_mcp.integrations.cutting import RESULTS_IN_TURN, bounded, cut, shares
from di_mcp.integrations.model_apis.turn import StoredReply, Turn, TurnCall, WaitingCall
from di_mcp.integrations.replies import NOT_APPROVED, Reply, failure, outcome_of
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ExposedTool
from di_mcp.tools.index import Wanted
from di_mcp.transports import wire

TurnProgress = Callable[[str, float, float | None, str | None], Any]

_GIVEN_UP = {
    "approval": NOT_APPROVED,
    "question": "The user did not answer the tool's question, so the call was given up.",
    "login": "The user did not log in to the tool's server. The call did not run.",
}
_WAITS_FOR = (ApprovalRequiredError, InputRequiredError, LoginRequiredError)


class TurnRunner:
    """Takes a turn one stage further: its start, or one resumption. It changes the turn that it is given.

    Args:
        may_wait: Otherwise a call that would wait for a person is refused.
    """

    def __init__(
        self,
        adapter: ProviderAdapter,
        turn: Turn,
        context: CallContext,
        timeout: float | None,
        on_progress: TurnProgress | None,
        *,
        may_wait: bool,
    ) -> None:
        self._adapter = adapter
        self._turn = turn
        self._context = context
        self._timeout = timeout
        self._on_progress = on_progress
        self._may_wait = may_wait
        self._waiting = {each.id: each for each in turn.waiting}
        self._replies: dict[str, Reply] = {}
        self._errors: list[Exception] = []

    async def start(self) -> Turn:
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
                    policies = self._adapter.provider.handle.policies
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
                    call,
                    on_progress,
                    resume_from(entry.state, entry.answers),
                    _WAITS_FOR if self._may_wait else (),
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
        handle, arguments = self._adapter.provider.handle, deepcopy(entry.asked.arguments)
        return Call(handle, wanted, arguments, self._context, None, self._timeout, approved=entry.approved)

    def _store_outcomes(self) -> list[tuple[TurnCall, Reply, int]]:
        """Cut this stage's results to what is left of the turn's share. Each waiting call keeps its part.

        Returns:
            Each call that has ended, with its whole reply and its limit.
        """
        turn, calls = self._turn, self._turn.calls
        turn.waiting = [self._waiting[call.id] for call in calls if call.id in self._waiting]
        ended = [call for call in calls if call.reply is None and call.id not in self._waiting]
        replies = [self._replies.get(call.id) or failure("The call did not run.") for call in ended]
        most = self._adapter.provider.handle.policies.results.max_characters
        total = most * RESULTS_IN_TURN
        used = sum(call.reply.as_reply().size for call in calls if call.reply)
        reserved = len(turn.waiting) * min(most, total // max(len(calls), 1))
        limits = shares([reply.size for reply in replies], max(total - used - reserved, 0), most)
        outcomes = list(zip(ended, replies, limits, strict=True))
        for call, reply, limit in outcomes:
            call.reply = StoredReply.of(cut(reply, limit))
            call.asked, call.state, call.answers = call.asked._replace(arguments=None), None, None
        return outcomes
