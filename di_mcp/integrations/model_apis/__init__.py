"""Tools for a model API that you call yourself. No vendor's SDK is needed."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial, wraps
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, get_args

from di_mcp.client.handle import ProgressCallback
from di_mcp.context import CallContext
from di_mcp.errors import UsageError
from di_mcp.integrations.adapter import AnyProvider, ProviderAdapter, check_images_option
from di_mcp.integrations.limits import ModelAPI
from di_mcp.integrations.model_apis.shapes import Shape, shape_of
from di_mcp.integrations.model_apis.turn import (
    PendingCall,
    Turn,
    TurnProgress,
    TurnRunner,
    WaitingCall,
    new_turn,
)
from di_mcp.integrations.offers import Offer, offers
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
    shape = shape_of(api)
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
        self._shape = shape_of(api)
        self._images = images
        self._adapter = ProviderAdapter(
            provider, None, "mark" if images == "mark" else "result", self._shape.limits
        )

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
        found = []
        for call in self._turn_of(response).calls:
            name, arguments = call.asked.name, call.asked.arguments
            if not call.reply and (request := await self._adapter.approval_request(name, arguments, context)):
                found.append(PendingCall(call.id, **request))
        return found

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
        return await TurnRunner(self._adapter, self._turn_of(response), context, timeout, on_progress).start()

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
        copy = turn.model_copy(deep=True)
        return await TurnRunner(self._adapter, copy, context, timeout, on_progress).resume(answers)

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
        turn = self._turn_of(response)
        for call in turn.calls:
            call.approved = call.id in granted
        report = None if on_progress is None else lambda _, *progress: call_user(on_progress, *progress)
        await TurnRunner(self._adapter, turn, context, timeout, report, may_wait=False).start()
        return turn.messages

    def _turn_of(self, response: Any) -> Turn:
        return new_turn(self._api, response, images_after=self._images == "message")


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
