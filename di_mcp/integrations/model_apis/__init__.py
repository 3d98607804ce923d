"""Tools for a model API that you call yourself. No vendor's SDK is needed."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

from di_mcp.client.caller import fingerprint_of
from di_mcp.client.handle import ProgressCallback
from di_mcp.context import CallContext, current_context
from di_mcp.errors import UsageError, did_you_mean, list_names
from di_mcp.integrations.adapter import ProviderAdapter, check_images_option
from di_mcp.integrations.limits import ModelAPI
from di_mcp.integrations.model_apis.runner import TurnProgress, TurnRunner
from di_mcp.integrations.model_apis.shapes import SHAPES, ModelCall, Response, Shape
from di_mcp.integrations.model_apis.turn import PendingCall, StoredReply, Turn, TurnCall, WaitingCall
from di_mcp.integrations.offers import Offer, offers
from di_mcp.integrations.providers import AnyProvider, as_async
from di_mcp.integrations.replies import not_finished
from di_mcp.runtime import blocking, call_user, run_blocking
from di_mcp.tools.callback import SyncToolCallback, ToolCallback

__all__ = [
    "ModelAPI",
    "ModelTools",
    "PendingCall",
    "SyncModelTools",
    "Turn",
    "WaitingCall",
    "definitions_for",
]

T = TypeVar("T")
P = ParamSpec("P")
_Images = Literal["result", "message", "mark"]

# With these reasons for stopping, an API leaves out the call that the model tried to make.
_MALFORMED_CALL = ("malformed_function_call", "malformed_tool_use")


# The lists hold Any, so that they fit the SDKs' TypedDict parameters without a cast.
def definitions_for(api: str, callbacks: Iterable[ToolCallback | SyncToolCallback]) -> list[Any]:
    """Return the `tools` of a request to that API, sorted by name, with copies of the schemas.

    What the API would refuse in a schema is repaired. `ModelTools.run` maps renamed arguments back.

    Args:
        api: `openai`, `openai-responses`, `anthropic`, `gemini`, `gemini-interactions` or `bedrock`.
        callbacks: The tools, from an async or a sync provider.

    Raises:
        UsageError: There is no such API.
    """
    shape = _shape_of(api)
    tools = [getattr(each, "aio", each) for each in callbacks]
    return _definitions(shape, run_blocking(offers(tools, shape.limits)))


class ModelTools:
    """A provider's tools in one API's shapes: definitions out, the model's calls in, results out.

    Args:
        provider: An async or a sync provider.
        api: `openai` is Chat Completions, and `bedrock` is Converse.
        images: Where a tool's images and documents go. For a model that takes none in a tool's `result`,
            `message` puts them after the results, and `mark` leaves only a mark.

    Raises:
        UsageError: `provider` is no provider, or `api` or `images` is unknown.
    """

    def __init__(self, provider: AnyProvider, api: ModelAPI, *, images: _Images = "result") -> None:
        check_images_option(images, get_args(_Images))
        self._api = api
        self._shape = _shape_of(api)
        self._images = images
        self._adapter = ProviderAdapter(as_async(provider), self._shape.limits, keeps_images=images != "mark")

    async def definitions(self, *, context: CallContext | None = None) -> list[Any]:
        """Return the `tools` of a request. Ask before each one: the list is cached, and follows changes.

        Args:
            context: Adds to the `tool_context`.

        Raises:
            MCPError: The failure of a `required` client.
        """
        return _definitions(self._shape, await self._adapter.offers(context))

    async def pending(self, response: Any, *, context: CallContext | None = None) -> list[PendingCall]:
        """Return the calls in the response that need a person's approval. Nothing runs.

        Args:
            response: The response, its message, or a list of its calls: dicts or the SDK's objects.
            context: Adds to the `tool_context`.

        Raises:
            UsageError: The response is not a whole one of this API.
        """
        return [
            PendingCall(call.id, *request)
            for call in self._turn_of(response).calls
            if call.reply is None
            and (
                request := await self._adapter.approval_request(
                    call.asked.name, call.asked.arguments, context
                )
            )
        ]

    async def start(
        self,
        response: Any,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
        on_progress: TurnProgress | None = None,
    ) -> Turn:
        """Run the model's tool calls concurrently, as far as they can go without a person.

        A call that needs approval, an answer or a login is in the turn's `waiting`. A failure that the model
        can work around becomes a failed result, and so does a call that the model did not finish.

        Args:
            response: The response, its message, or a list of its calls: dicts or the SDK's objects.
            context: Adds to the `tool_context`.
            timeout: Seconds for each call, in place of its client's setting.
            on_progress: Called with `(call's id, progress, total, message)`.

        Raises:
            UsageError: The response is not a whole one of this API.
            MCPError: A failure that only the application can repair. Its `turn` has every call's result.
        """
        values = current_context(context)
        turn = self._turn_of(response)
        turn.tenant = fingerprint_of(values, [self._adapter.provider.handle.tenant_key])
        return await TurnRunner(self._adapter, turn, values, timeout, on_progress, may_wait=True).start()

    async def resume(
        self,
        turn: Turn,
        answers: Mapping[str, Any],
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
        on_progress: TurnProgress | None = None,
    ) -> Turn:
        """Go on with some of a turn's waiting calls, in any worker, and return the turn as it then is.

        Args:
            turn: It is not changed. Resuming one turn twice would run its waiting calls twice.
            answers: By the id of a `WaitingCall`, what its `kind` takes. A finished call never runs again.
            context: Adds to the `tool_context`.
            timeout: Seconds for each call, in place of its client's setting.
            on_progress: Called with `(call's id, progress, total, message)`.

        Raises:
            UsageError: An answer does not fit, or the turn is another tenant's or caller's. Nothing has run.
            MCPError: A failure that only the application can repair. Its `turn` has every call's result.
        """
        if not (isinstance(turn, Turn) and isinstance(answers, Mapping)):
            raise UsageError(
                "resume() takes a Turn, and a mapping from calls' ids to answers.",
                fix="Read a stored turn with Turn.model_validate_json().",
            )
        if turn.api != self._api:
            raise UsageError(f"The turn is of {turn.api!r}, not of {self._api!r}.", fix="Use that API.")
        copy, values = turn.model_copy(deep=True), current_context(context)
        return await TurnRunner(self._adapter, copy, values, timeout, on_progress, may_wait=True).resume(
            answers
        )

    async def run(
        self,
        response: Any,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
        approved: Iterable[str] = (),
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """Like `start`, but refuse each call that would wait, and return the turn's `messages`.

        Args:
            response: The response, its message, or a list of its calls: dicts or the SDK's objects.
            context: Adds to the `tool_context`.
            timeout: Seconds for each call, in place of its client's setting.
            approved: The ids of the `pending` calls that a person said yes to.
            on_progress: Called with `(progress, total, message)` for the reports of every call.

        Raises:
            UsageError: The response is not a whole one of this API, or `approved` is not a list of ids.
            MCPError: A failure that only the application can repair. Its `turn` has every call's result.
        """
        granted = None if isinstance(approved, str | bool) else list(approved)
        if granted is None or not all(isinstance(each, str) for each in granted):
            raise UsageError("`approved` takes a list of ids.", fix="Pass [call.id for call in pending].")
        turn, values = self._turn_of(response), current_context(context)
        for call in turn.calls:
            call.approved = call.id in granted
        report = None if on_progress is None else lambda _, *progress: call_user(on_progress, *progress)
        return (
            await TurnRunner(self._adapter, turn, values, timeout, report, may_wait=False).start()
        ).messages

    def _turn_of(self, given: Any) -> Turn:
        """Return a turn in which nothing has run. Calls that the model did not finish have their results."""
        response, calls = self._read(given), []
        for call, call_id in zip(response.calls, _unique_ids(response.calls), strict=True):
            asked = call._replace(id=call.id or (call_id if self._shape.needs_ids else None))
            reply = None
            if response.cut_by or call.is_unfinished:
                asked = asked._replace(arguments=None)
                reply = StoredReply(parts=[not_finished(response.cut_by or "incomplete")], failed=True)
            calls.append(TurnCall.model_construct(id=call_id, asked=asked, reply=reply))
        is_malformed = (response.cut_by or "").lower() in _MALFORMED_CALL
        return Turn(
            api=self._api,
            images_after=self._images == "message",
            tenant={},
            calls=calls,
            notice="Your tool call was malformed, and did not run. Write it again." if is_malformed else None,
        )

    def _read(self, given: Any) -> Response:
        # "No calls" ends the user's loop, so a mistake must not look like it.
        response = self._shape.read(given)
        if response is not None and response.calls:
            return response
        for api, shape in SHAPES.items():
            if api != self._api and shape.calls_in(given):
                raise UsageError(
                    f"This response holds tool calls of {api!r}, not of {self._api!r}.",
                    fix=f"Pass {api!r} as the API.",
                )
        if response is None:
            raise UsageError(
                f"This {type(given).__name__} is not a model's finished response of {self._api!r}.",
                fix="Pass the whole response. Await the request, collect a stream into its final message, "
                "or parse the JSON. Check that the request did not fail.",
            )
        return response


def _on_a_loop(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """Like `blocking`, for a method whose calls run side by side. `call_user` lends it a loop."""

    @wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = run_blocking(call_user(partial(getattr(self.aio, method.__name__), *args, **kwargs)))
        return result

    return twin


class SyncModelTools:
    """The blocking twin of `ModelTools`. Its calls run concurrently too."""

    def __init__(self, provider: AnyProvider, api: ModelAPI, *, images: _Images = "result") -> None:
        self.aio = ModelTools(provider, api, images=images)

    definitions = blocking(ModelTools.definitions)
    pending = blocking(ModelTools.pending)

    start = _on_a_loop(ModelTools.start)
    resume = _on_a_loop(ModelTools.resume)
    run = _on_a_loop(ModelTools.run)


def _definitions(shape: Shape, offered: list[Offer]) -> list[Any]:
    return shape.tools([shape.definition(each.name, each.description, schema) for each, schema in offered])


def _unique_ids(calls: list[ModelCall]) -> list[str]:
    """Return each call's id. One that is missing or repeated is made from the call and its place."""
    uses, ids = Counter(call.id for call in calls), []
    for place, call in enumerate(calls):
        if call.id and uses[call.id] == 1:
            ids.append(call.id)
        else:
            text = json.dumps([call.name, call.arguments or {}], sort_keys=True, default=str)
            ids.append(f"call-{place}-{hashlib.sha256(text.encode()).hexdigest()[:32]}")
    return ids


def _shape_of(api: str) -> Shape:
    if api not in SHAPES:
        raise UsageError(
            f"There is no model API {api!r}.{did_you_mean(str(api), SHAPES)}",
            fix=f"Use one of: {list_names(SHAPES)}.",
        )
    return SHAPES[api]
