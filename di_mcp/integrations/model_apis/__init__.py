"""Tools for a model API that you call yourself. No vendor's SDK is needed."""

import asyncio
import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, get_args

from di_mcp.client.handle import ProgressCallback
from di_mcp.context import CallContext
from di_mcp.errors import UsageError, did_you_mean, list_names
from di_mcp.integrations.adapter import ProviderAdapter, check_images_option
from di_mcp.integrations.model_apis.pending import PendingCall, approval_ids
from di_mcp.integrations.model_apis.shapes import SHAPES, Call, Shape
from di_mcp.integrations.offers import offers
from di_mcp.integrations.providers import AnyProvider, as_async
from di_mcp.runtime import blocking, call_user, run_blocking
from di_mcp.tools.callback import SyncToolCallback, ToolCallback

__all__ = ["ModelAPI", "ModelTools", "PendingCall", "SyncModelTools", "definitions_for"]

ModelAPI = Literal["openai", "openai-responses", "anthropic", "gemini", "bedrock"]
_Images = Literal["result", "message", "mark"]


# The lists hold Any, so that they fit the SDKs' TypedDict parameters without a cast.
def definitions_for(api: str, callbacks: Iterable[ToolCallback | SyncToolCallback]) -> list[Any]:
    """Return the `tools` of a request to that API, with copies of the schemas.

    What the API would refuse in a schema is repaired. `ModelTools.run` maps renamed arguments back.
    """
    shape = _shape_of(api)
    offered = offers(
        (each.aio if isinstance(each, SyncToolCallback) else each for each in callbacks), shape.limits
    )
    return shape.tools([shape.definition(each.name, each.description, schema) for each, schema in offered])


class ModelTools:
    """A provider's tools in one API's shapes: definitions out, the model's calls in, results out.

    Args:
        provider: An async or a sync provider.
        api: `openai` is Chat Completions, and `bedrock` is Converse.
        images: Where a tool's images go. For a model that takes none in a tool's `result`, `message`
            puts them after the results, and `mark` leaves only a mark.
    """

    def __init__(self, provider: AnyProvider, api: ModelAPI, *, images: _Images = "result") -> None:
        check_images_option(images, get_args(_Images))
        self._api = api
        self._shape = _shape_of(api)
        self._images = images
        self._adapter = ProviderAdapter(as_async(provider), self._shape.limits, keeps_images=images != "mark")

    async def definitions(self, *, context: CallContext | None = None) -> list[Any]:
        """Return the `tools` of a request. Ask before each one: the list is cached, and follows changes."""
        return definitions_for(self._api, await self._adapter.provider.get_tool_callbacks(context=context))

    async def pending(self, response: Any, *, context: CallContext | None = None) -> list[PendingCall]:
        """Return the calls in the response that need a person's approval. Nothing runs."""
        calls = self._calls_in(response)
        return [
            PendingCall(call_id, *request)
            for call, call_id in zip(calls, approval_ids(calls), strict=True)
            if (request := await self._adapter.approval_request(call.name, call.arguments, context))
        ]

    async def run(
        self,
        response: Any,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
        approved: Iterable[str] = (),
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """Run the model's tool calls concurrently, and return the messages to add to the conversation.

        The list is empty if the model called nothing. A failure that the model can work around becomes
        a failed result. Any other is raised, once all the calls have ended.

        Args:
            response: The response, its message, or a list of its calls: dicts or the SDK's objects.
            context: Adds to the `tool_context`.
            timeout: Seconds for each call, in place of its client's setting.
            approved: The ids of the `pending` calls that a person said yes to. The others are refused.
            on_progress: Called with `(progress, total, message)` for the reports of every call.
        """
        granted = None if isinstance(approved, str | bool) else list(approved)
        if granted is None or not all(isinstance(each, str) for each in granted):
            raise UsageError("`approved` takes a list of ids.", fix="Pass [call.id for call in pending].")
        calls = self._calls_in(response)
        reply = partial(self._adapter.reply, context=context, timeout=timeout, on_progress=on_progress)
        outcomes = await asyncio.gather(
            *(
                reply(call.name, call.arguments, approved=call_id in granted)
                for call, call_id in zip(calls, approval_ids(calls), strict=True)
            ),
            return_exceptions=True,
        )
        replies = []
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
            replies.append(outcome)
        if not calls:
            return []
        return self._shape.answer(calls, replies, images_after=self._images == "message")

    def _calls_in(self, response: Any) -> list[Call]:
        # "No calls" ends the user's loop, so a mistake must not look like it.
        is_stream = hasattr(response, "__next__") or hasattr(response, "__aiter__")
        if is_stream or isinstance(response, str | bytes) or inspect.isawaitable(response):
            raise UsageError(
                f"Expected a model's finished response, not {type(response).__name__}.",
                fix="Await the request, collect a stream into its final message, or parse the JSON.",
            )
        if calls := self._shape.calls_in(response):
            return calls
        for api, shape in SHAPES.items():
            if shape.calls_in(response):
                raise UsageError(
                    f"This response holds tool calls of {api!r}, not of {self._api!r}.",
                    fix=f"Pass {api!r} as the API.",
                )
        return []


class SyncModelTools:
    """The blocking twin of `ModelTools`. Its calls run concurrently too."""

    def __init__(self, provider: AnyProvider, api: ModelAPI, *, images: _Images = "result") -> None:
        self.aio = ModelTools(provider, api, images=images)

    definitions = blocking(ModelTools.definitions)
    pending = blocking(ModelTools.pending)

    def run(
        self,
        response: Any,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
        approved: Iterable[str] = (),
        on_progress: ProgressCallback | None = None,
    ) -> list[Any]:
        """See `ModelTools.run`."""
        # Calls side by side need a loop, which `call_user` lends.
        run = partial(
            self.aio.run,
            response,
            context=context,
            timeout=timeout,
            approved=approved,
            on_progress=on_progress,
        )
        messages: list[Any] = run_blocking(call_user(run))
        return messages


def _shape_of(api: str) -> Shape:
    if api not in SHAPES:
        raise UsageError(
            f"There is no model API {api!r}.{did_you_mean(str(api), SHAPES)}",
            fix=f"Use one of: {list_names(SHAPES)}.",
        )
    return SHAPES[api]
