"""A provider's tools for LangChain: a fixed list, or middleware that follows changes."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

from pydantic import PrivateAttr

from di_mcp.client.operations.paused import PausedCall, Resume
from di_mcp.client.results import wire_form
from di_mcp.errors import DuplicateToolNameError, InputRequiredError, UsageError
from di_mcp.extras import needs_extra
from di_mcp.integrations.adapter import AnyProvider, ContextReader, FrameworkImages, ProviderAdapter
from di_mcp.integrations.content import Media
from di_mcp.integrations.cutting import TurnShare
from di_mcp.integrations.offers import Offer
from di_mcp.integrations.replies import NOT_APPROVED, is_cut, not_finished
from di_mcp.runtime import run_blocking
from di_mcp.tools.call import Call
from di_mcp.tools.exposure import ToolDefinition
from di_mcp.tools.index import Wanted

with needs_extra("langchain", "di_mcp.integrations.langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
    from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
    from langchain_core.tools import BaseTool, ToolException
    from langgraph.errors import GraphInterrupt
    from langgraph.func import task
    from langgraph.runtime import get_runtime
    from langgraph.types import interrupt

__all__ = ["load_tools", "load_tools_sync", "middleware"]

# Where the model classes put their API's reason for stopping.
_STOP_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")

# What the middleware knows of one call, as keywords for `ProviderAdapter.reply`.


class _Step(TypedDict, total=False):
    """What the middleware knows of one call."""

    approved: bool
    share: TurnShare
    can_ask: bool
    resume: Resume


_numbers = itertools.count(1)


async def load_tools(
    provider: AnyProvider, *, context: ContextReader | None = None, images: FrameworkImages = "result"
) -> list[BaseTool]:
    """Return the tools as they are now. Each works with `invoke` and with `ainvoke`.

    A call that needs approval is refused: only `middleware` can ask for it.

    Args:
        provider: An async or a sync provider.
        context: Turns the run's `context` into call context. Without it, one that is a mapping is used.
        images: `mark` leaves only a mark of an image, for a model that takes none in a tool's result.

    Raises:
        UsageError: `provider` is no provider, or `images` is unknown.
        MCPError: The failure of a `required` client.
    """
    adapter = ProviderAdapter(provider, context, images)
    return [_Tool.of(offer, adapter) for offer in await adapter.offers(None)]


def load_tools_sync(
    provider: AnyProvider, *, context: ContextReader | None = None, images: FrameworkImages = "result"
) -> list[BaseTool]:
    """The blocking twin of `load_tools`."""
    return run_blocking(load_tools(provider, context=context, images=images))


def middleware(
    provider: AnyProvider,
    *,
    context: ContextReader | None = None,
    images: FrameworkImages = "result",
    instructions: bool = False,
) -> AgentMiddleware[Any, Any]:
    """Return middleware for `create_agent` that offers the provider's current tools at each step.

    It interrupts the run before a call that needs approval.

    Args:
        provider: An async or a sync provider.
        context: Turns the run's `context` into call context. Without it, one that is a mapping is used.
        images: `mark` leaves only a mark of an image, for a model that takes none in a tool's result.
        instructions: Add the servers' instructions to the system message.

    Raises:
        UsageError: `provider` is no provider, or `images` is unknown.
    """
    return _LiveTools(ProviderAdapter(provider, context, images), instructions=instructions)


class _Tool(BaseTool):
    """Not a StructuredTool, which loses arguments named `config` or `run_manager`, and fails on `self`."""

    _callback: ToolDefinition = PrivateAttr()
    _adapter: ProviderAdapter = PrivateAttr()
    _step: _Step = PrivateAttr()

    @classmethod
    def of(cls, offer: Offer, adapter: ProviderAdapter, **step: Unpack[_Step]) -> BaseTool:
        callback, schema = offer
        hints = callback.tool.annotations
        tool = cls(
            name=callback.name,
            description=callback.description,
            args_schema=schema,
            metadata=wire_form(hints) if hints else None,
            response_format="content_and_artifact",
            handle_tool_error=True,
        )
        tool._callback, tool._adapter, tool._step = callback, adapter, step
        return tool

    def _run(self, /, *text: str, **arguments: Any) -> tuple[Any, Any]:
        return run_blocking(self._arun(*text, **arguments))

    async def _arun(self, /, *text: str, **arguments: Any) -> tuple[Any, Any]:
        context = self._adapter.context_of(_run_context())
        # By name, an approved call reaches the same tool that the person was asked about.
        tool = self._callback.name if self._step.get("approved") else self._callback
        reply = await self._adapter.reply(tool, text[0] if text else arguments, context, **self._step)
        if reply.failed:
            raise ToolException(reply.text)
        content = list(map(_block, reply.parts)) if reply.media else reply.text
        return content, None if reply.data is None else {"structured_content": reply.data}


class _LiveTools(AgentMiddleware[Any, Any]):
    def __init__(self, adapter: ProviderAdapter, *, instructions: bool) -> None:
        self._adds_instructions = instructions
        self._adapter = adapter
        self._name = f"di_mcp_{next(_numbers)}"  # An agent refuses two middlewares of one name.

    @property
    def name(self) -> str:
        return self._name

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        return handler(run_blocking(self._with_tools(request)))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        return await handler(await self._with_tools(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        prepared = run_blocking(self._prepare(request))
        if not isinstance(prepared, tuple):
            return prepared or handler(request)
        offer, step = prepared

        def one_round() -> Any:
            try:
                return handler(request.override(tool=_Tool.of(offer, self._adapter, **step)))
            except InputRequiredError as error:
                return self._adapter.question_request(offer.callback.name, error)

        # A resumed run starts this method again. What a task returned then comes from the checkpoint.
        while isinstance(outcome := task(one_round)().result() if step["can_ask"] else one_round(), dict):
            step["resume"] = _ask_questions(outcome)
        return outcome

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        prepared = await self._prepare(request)
        if not isinstance(prepared, tuple):
            return prepared or await handler(request)
        offer, step = prepared

        async def one_round() -> Any:
            try:
                return await handler(request.override(tool=_Tool.of(offer, self._adapter, **step)))
            except InputRequiredError as error:
                return self._adapter.question_request(offer.callback.name, error)

        while isinstance(outcome := await (task(one_round)() if step["can_ask"] else one_round()), dict):
            step["resume"] = _ask_questions(outcome)
        return outcome

    async def _with_tools(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        context = self._adapter.context_of(request.runtime.context)
        offered = await self._adapter.offers(context)
        taken = {tool.name for tool in request.tools if isinstance(tool, BaseTool)}
        for callback, _ in offered:
            if callback.name in taken:
                raise DuplicateToolNameError(
                    f"the agent already has a tool named {callback.name!r}.",
                    client=callback.client_name,
                    fix="Give the agent each tool once, or change the client's `tools.prefix`.",
                )
        if self._adds_instructions and (text := await self._adapter.instructions(context)):
            request = request.override(system_message=_appended(request.system_message, text))
        tools = [_Tool.of(offer, self._adapter) for offer in offered]
        return request.override(tools=[*request.tools, *tools])

    async def _prepare(self, request: ToolCallRequest) -> tuple[Offer, _Step] | ToolMessage | None:
        """Return how to run the call, its result if it is not to run, or None if the tool is not ours."""
        call, context = request.tool_call, self._adapter.context_of(request.runtime.context)
        if request.tool is not None or not (found := await self._adapter.offers(context, call["name"])):
            return None
        failed = partial(ToolMessage, name=call["name"], tool_call_id=call["id"], status="error")
        messages = reversed(request.state["messages"])
        response = next((each for each in messages if getattr(each, "tool_calls", None)), AIMessage(""))
        if cut_by := next(filter(is_cut, map(response.response_metadata.get, _STOP_KEYS)), None):
            return failed(not_finished(cut_by))
        handle = self._adapter.handle
        approval = await self._adapter.approval_request(call["name"], call["args"], context)
        if handle.pipeline.approval_policy is not None:
            approval = await _as_first_judged(approval)
        # Here each call is a task of its own. Inside a tool, a resumed run could repeat other calls.
        if approval is not None and (decision := _ask(**approval))["type"] == "reject":
            self._adapter.record_refusal(Call(handle, Wanted(call["name"], None), call["args"], context))
            return failed(decision.get("message") or NOT_APPROVED)
        share, can_ask = TurnShare(len(response.tool_calls)), await self._adapter.may_pause(context)
        return found[0], {"approved": approval is not None, "share": share, "can_ask": can_ask}


async def _as_first_judged(request: dict[str, Any] | None) -> dict[str, Any] | None:
    """In a resumed run, return the request from the checkpoint. A policy's new verdict must not undo a no."""

    def approval_request() -> dict[str, Any] | None:
        return request

    future = task(approval_request)()
    return (await future if asyncio.isfuture(future) else future.result()) or request


def _ask_questions(paused: dict[str, Any]) -> Resume:
    """Interrupt the run with the server's questions, and return the answers that it is resumed with."""
    request, call = {"name": paused["name"], "questions": paused["questions"]}, PausedCall.of(paused["state"])
    while True:
        try:
            return Resume(paused["state"], call.checked_answers(interrupt(request)))
        except UsageError as error:  # Each resumed run gets this answer again, so raising would be for good.
            request = {**request, "error": str(error)}


def _appended(message: SystemMessage | None, text: str) -> SystemMessage:
    message = message or SystemMessage("")
    content: str | list[Any]
    if isinstance(message.content, str):
        content = "\n\n".join(filter(None, (message.content, text)))
    else:
        content = [*message.content, {"type": "text", "text": text}]
    return message.model_copy(update={"content": content})


def _ask(name: str, arguments: dict[str, Any]) -> Mapping[str, Any]:
    """Interrupt the run, with the request and the answer of LangChain's `HumanInTheLoopMiddleware`."""
    action = {"name": name, "args": arguments, "description": "This call needs approval."}
    review = {"action_name": name, "allowed_decisions": ["approve", "reject"]}
    for attempt in itertools.count():  # A resumed run gets the answers that did not fit again.
        try:
            match interrupt({"action_requests": [action], "review_configs": [review]}):
                case {"decisions": [{"type": "approve" | "reject"} as decision]}:
                    return dict(decision)
        except GraphInterrupt:
            if attempt:
                break
            raise
    raise UsageError(
        f"The answer about the call of {name!r} is neither a yes nor a no.",
        fix='Resume with {"decisions": [{"type": "approve"}]}, or with "reject".',
    )


def _run_context() -> Any:
    try:
        runtime = get_runtime()
    except (KeyError, RuntimeError):  # The tool was invoked outside a graph.
        return None
    return getattr(runtime, "context", None)


def _block(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image" if part.is_image else "file", "base64": part.base64, "mime_type": part.media_type}
