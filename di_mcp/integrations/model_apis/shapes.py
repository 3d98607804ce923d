"""Each model API's JSON for a tool, a response, a call and a result."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from di_mcp.errors import UsageError, did_you_mean, list_names
from di_mcp.integrations.content import Media, within_count
from di_mcp.integrations.limits import ANTHROPIC, BEDROCK, GEMINI, OPENAI, Limits
from di_mcp.integrations.replies import Reply, is_cut

JSON = dict[str, Any]

# A response may hold several answers. The first counts.
_ALTERNATIVES = ("choices", "candidates")
_FILE_NAME = "document.pdf"


class ModelCall(NamedTuple):
    """A tool call as the model made it.

    Attributes:
        is_unfinished: The call itself says that it was cut off.
        echo: Members that its result has to repeat.
    """

    id: str | None
    name: str
    arguments: Any
    is_unfinished: bool = False
    echo: JSON | None = None


class Response(NamedTuple):
    """A model's whole response.

    Attributes:
        cut_by: Why the model did not finish it, in the API's word, or None if it did.
    """

    calls: list[ModelCall]
    cut_by: str | None


class Shape(ABC):
    """How one model API writes tools, calls and results.

    Attributes:
        path: The members that lead from a whole response to its calls. A caller may start anywhere on it.
        stop_keys: The members on that path which say why the model stopped.
        finished: Their values for a response that the model finished. Any other means a cut or a refusal.
        not_ended: Their values for a response that is still being made, or has failed.
        needs_ids: Each result must have an id, even if its call had none.
        has_none_for_no_calls: Its SDK gives None in place of an empty list of calls.
        schema_key: The member of a tool's definition that has its schema.
        text_type: The `type` of a block of text, if blocks have one.
    """

    path: tuple[str, ...]
    limits: Limits
    stop_keys: tuple[str, ...]
    finished: tuple[str, ...]
    not_ended: tuple[str, ...] = ()
    needs_ids = True
    has_none_for_no_calls = False
    schema_key = "parameters"
    text_type: str | None = "text"

    @abstractmethod
    def read_call(self, item: Any) -> ModelCall | None: ...

    @abstractmethod
    def result(self, call: ModelCall, reply: Reply) -> JSON: ...

    @abstractmethod
    def media_block(self, media: Media) -> JSON: ...

    def block(self, part: str | Media) -> JSON:
        if isinstance(part, Media):
            return self.media_block(part)
        return {"type": self.text_type, "text": part} if self.text_type else {"text": part}

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        return {"name": name, "description": description, self.schema_key: schema}

    def tools(self, definitions: list[JSON]) -> list[JSON]:
        return definitions

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        """Return the messages that hold the results, and then the blocks that follow them."""
        return [*results, {"role": "user", "content": after}] if after else results

    def is_item(self, item: Any) -> bool:
        """Tell whether this may stand beside the calls. A call in another API's form may not."""
        kind = _member(item, "type")
        return (
            isinstance(kind, str) and kind != "function_call" and _member(item, "role") in (None, "assistant")
        )

    def read(self, value: Any) -> Response | None:
        """Return None for anything but a whole response of this API, its message, or a list of its calls."""
        if value is None and self.has_none_for_no_calls:
            return Response([], None)
        passed, last_key = self._follow_path(value)
        stop, end = self.stop_reason(passed), passed[-1]
        if stop in self.not_ended or not all(map(self.is_ended, passed)):
            return None
        if isinstance(end, list | tuple):
            is_known = all(self.read_call(item) or self.is_item(item) for item in end)
            if not is_known or last_key not in (None, self.path[-1]):
                return None
        elif self.read_call(end) is None and not (
            stop
            or last_key == "message"
            or _member(end, "role") in ("assistant", "model")
            or (isinstance(end, str) and last_key == "content" and _member(passed[-2], "role") != "user")
        ):
            return None
        return Response(self.calls_in(value), None if stop is None or self.is_finished(stop) else stop)

    def calls_in(self, value: Any) -> list[ModelCall]:
        """Return the calls of this API that the value holds, be it whole or not."""
        end = self._follow_path(value)[0][-1]
        return self.calls_among(list(end) if isinstance(end, list | tuple) else [end])

    def calls_among(self, items: list[Any]) -> list[ModelCall]:
        return [call for item in items if (call := self.read_call(item)) is not None]

    def stop_reason(self, passed: list[Any]) -> str | None:
        found = (_member(each, key) for each in passed for key in self.stop_keys)
        return next((str(getattr(each, "value", each)) for each in found if each), None)

    def is_finished(self, stop: str) -> bool:
        return stop in self.finished

    def is_ended(self, part: Any) -> bool:
        """Tell whether nothing shows this part of a response to be from a stream that is under way."""
        return True

    def answer(self, answered: list[tuple[ModelCall, Reply]], *, images_after: bool) -> list[JSON]:
        """Return the messages that answer the calls, with as many images and documents as the API takes."""
        keeps = within_count([each for _, reply in answered for each in reply.media], self.limits)
        results, after = [], []
        for call, whole in answered:
            reply = whole.with_marks(keeps)
            if images_after and reply.media:
                kinds = "images" if all(each.is_image for each in reply.media) else "files"
                after.append(self.block(f"The {kinds} in the result of {call.name}:"))
                after += self.blocks(reply.media, call)
                reply = reply.with_marks()
            results.append(self.result(call, reply))
        return self.messages(results, after)

    def blocks(self, parts: Sequence[str | Media], call: ModelCall) -> list[JSON]:
        return [self.block(part) for part in parts]

    def _follow_path(self, value: Any) -> tuple[list[Any], str | None]:
        """Return each part of a response on the way to its calls, and the last member that led on."""
        passed, last_key = [value], None
        for key in self.path:
            if (inner := _member(passed[-1], key)) is not None and (inner or key not in _ALTERNATIVES):
                passed.append(inner[0] if key in _ALTERNATIVES and isinstance(inner, list) else inner)
                last_key = key
        return passed, last_key


class OpenAIChat(Shape):
    path = ("choices", "message", "tool_calls")
    limits = OPENAI
    stop_keys = ("finish_reason", "done_reason")
    has_none_for_no_calls = True

    def stop_reason(self, passed: list[Any]) -> str | None:
        return "refusal" if any(_member(each, "refusal") for each in passed) else super().stop_reason(passed)

    def is_finished(self, stop: str) -> bool:
        return not is_cut(stop)  # Many servers speak this API, each with its own words for a normal end.

    def is_ended(self, part: Any) -> bool:
        # Some servers never give a reason. But without one, blank arguments may be ones that never came.
        if _is_null(part, "finish_reason") and not all(call.arguments for call in self.calls_in(part)):
            return False
        is_chunk = _member(part, "delta") is not None and _member(part, "message") is None
        return not (is_chunk or _member(part, "done") is False or _member(part, "function_call"))

    def is_item(self, item: Any) -> bool:
        return bool(_member(item, "type") == "custom")

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        return {"type": "function", "function": super().definition(name, description, schema)}

    def read_call(self, item: Any) -> ModelCall | None:
        return _call(_member(item, "id"), _member(item, "function"), "arguments")

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        return {"role": "tool", "tool_call_id": call.id, "content": reply.flagged_text}

    def media_block(self, media: Media) -> JSON:
        if not media.is_image:
            return {"type": "file", "file": {"filename": _FILE_NAME, "file_data": media.data_url}}
        return {"type": "image_url", "image_url": {"url": media.data_url}}


class OpenAIResponses(Shape):
    path = ("output",)
    limits = OPENAI
    stop_keys, finished = ("status",), ("completed",)
    not_ended = ("queued", "in_progress", "failed", "cancelled")
    text_type = "input_text"

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        # Strict mode would make every optional argument required.
        return {"type": "function", **super().definition(name, description, schema), "strict": False}

    def read_call(self, item: Any) -> ModelCall | None:
        is_call = _member(item, "type") == "function_call" and _member(item, "call_id") is not None
        if not is_call or (call := _call(_member(item, "call_id"), item, "arguments")) is None:
            return None
        caller = _member(item, "caller")  # A program that made the call.
        return call._replace(
            is_unfinished=_member(item, "status") not in (None, "completed"),
            echo={"caller": to_jsonable_python(caller, exclude_none=True)} if caller else None,
        )

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        output = list(map(self.block, reply.parts)) if reply.media else reply.flagged_text
        return {"type": "function_call_output", "call_id": call.id, "output": output, **(call.echo or {})}

    def media_block(self, media: Media) -> JSON:
        if not media.is_image:
            return {"type": "input_file", "filename": _FILE_NAME, "file_data": media.data_url}
        return {"type": "input_image", "image_url": media.data_url}


class Anthropic(Shape):
    path = ("content",)
    limits = ANTHROPIC
    stop_keys, finished = ("stop_reason",), ("tool_use", "end_turn", "pause_turn")
    schema_key = "input_schema"

    def is_ended(self, part: Any) -> bool:
        # The SDK closes a stream's JSON as it goes, so its arguments always look whole.
        return not _is_null(part, "stop_reason")

    def read_call(self, item: Any) -> ModelCall | None:
        return _call(_member(item, "id"), item, "input") if _member(item, "type") == "tool_use" else None

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        content = [self.block(part) for part in _not_blank(reply)] if reply.media else reply.text
        flag = {"is_error": True} if reply.failed else {}
        return {"type": "tool_result", "tool_use_id": call.id, "content": content, **flag}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        return [{"role": "user", "content": results + after}]

    def media_block(self, media: Media) -> JSON:
        source = {"type": "base64", "media_type": media.media_type, "data": media.base64}
        return {"type": "image" if media.is_image else "document", "source": source}


class Gemini(Shape):
    path = ("candidates", "content", "parts")
    limits = GEMINI
    stop_keys, finished = ("finish_reason", "finishReason"), ("STOP", "FINISH_REASON_UNSPECIFIED")
    needs_ids = False
    has_none_for_no_calls = True
    schema_key = (
        "parameters_json_schema"  # `parameters` takes a subset of JSON Schema, which most tools exceed.
    )
    text_type = None

    def stop_reason(self, passed: list[Any]) -> str | None:
        feedback = _member(passed[0], "prompt_feedback") or _member(passed[0], "promptFeedback")
        is_blocked = _member(feedback, "block_reason") or _member(feedback, "blockReason")
        return "refusal" if is_blocked else super().stop_reason(passed)

    def is_item(self, item: Any) -> bool:
        is_object = isinstance(item, Mapping) or hasattr(item, "function_call")
        return is_object and not any(_member(item, key) for key in ("role", "type", "toolUse", "function"))

    def tools(self, definitions: list[JSON]) -> list[JSON]:
        return [{"function_declarations": definitions}] if definitions else []

    def read_call(self, item: Any) -> ModelCall | None:
        # As in the SDK's `response.function_calls`. A message may have a name too.
        is_bare = _member(item, "type") is None and _member(item, "role") is None
        call = _member(item, "function_call") or _member(item, "functionCall") or (is_bare and item)
        found = _call(_member(call, "id"), call, "args")
        is_partial = any(
            _member(call, key) for key in ("will_continue", "willContinue", "partial_args", "partialArgs")
        )
        return found and found._replace(is_unfinished=is_partial)

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        response: JSON = {"name": call.name, "response": {"error" if reply.failed else "output": reply.text}}
        if call.id:
            response["id"] = call.id
        if reply.media:
            response["parts"] = list(map(self.block, reply.media))
        return {"function_response": response}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        # A turn of function responses may hold nothing else.
        return [{"role": "user", "parts": parts} for parts in (results, after) if parts]

    def media_block(self, media: Media) -> JSON:
        return {"inline_data": {"mime_type": media.media_type, "data": media.base64}}


class GeminiInteractions(Shape):
    path = ("steps",)
    limits = GEMINI
    stop_keys, finished = ("status",), ("requires_action", "completed", "idle")
    not_ended = ("queued", "in_progress", "failed", "cancelled")

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        return {"type": "function", **super().definition(name, description, schema)}

    def read_call(self, item: Any) -> ModelCall | None:
        is_call = _member(item, "type") == "function_call" and _member(item, "call_id") is None
        return _call(_member(item, "id"), item, "arguments") if is_call else None

    def calls_among(self, items: list[Any]) -> list[ModelCall]:
        # An interaction that is fetched again has its earlier steps too.
        answered = {_member(item, "call_id") for item in items if _member(item, "type") == "function_result"}
        return [call for call in super().calls_among(items) if call.id not in answered]

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        content = self.blocks(reply.parts, call) if reply.media else reply.text
        flag = {"is_error": True} if reply.failed else {}
        return {"type": "function_result", "call_id": call.id, "name": call.name, "result": content, **flag}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        return [*results, {"type": "user_input", "content": after}] if after else results

    def media_block(self, media: Media) -> JSON:
        kind = "image" if media.is_image else "document"
        return {"type": kind, "mime_type": media.media_type, "data": media.base64}


class Bedrock(Shape):
    path = ("output", "message", "content")
    limits = BEDROCK
    stop_keys, finished = ("stopReason",), ("tool_use", "end_turn")
    text_type = None

    def is_item(self, item: Any) -> bool:
        return isinstance(item, Mapping) and len(item) == 1 and "role" not in item

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        described = {"description": description} if description else {}  # An empty one is refused.
        return {"toolSpec": {"name": name, **described, "inputSchema": {"json": schema}}}

    def read_call(self, item: Any) -> ModelCall | None:
        use = _member(item, "toolUse")
        is_ours = _member(use, "type") != "server_tool_use"
        return _call(_member(use, "toolUseId"), use, "input") if is_ours else None

    def result(self, call: ModelCall, reply: Reply) -> JSON:
        # Only some models take the `status` of a result, so the text says that it failed.
        parts = [reply.flagged_text] if reply.failed else _not_blank(reply) or ["(no output)"]
        return {"toolResult": {"toolUseId": call.id, "content": self.blocks(parts, call)}}

    def blocks(self, parts: Sequence[str | Media], call: ModelCall) -> list[JSON]:
        blocks = []
        for place, part in enumerate(parts):
            if isinstance(part, str) or part.is_image:
                blocks.append(self.block(part))
            else:  # A document needs text beside it, and a name that no other in the conversation has.
                name = f"document {hashlib.sha256(f'{call.id} {place}'.encode()).hexdigest()[:12]}"
                document = {"format": "pdf", "name": name, "source": {"bytes": part.data}}
                blocks += [self.block(str(part)), {"document": document}]
        return blocks

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        return [{"role": "user", "content": results + after}]

    def media_block(self, media: Media) -> JSON:
        return {"image": {"format": media.media_type.removeprefix("image/"), "source": {"bytes": media.data}}}


SHAPES: dict[str, Shape] = {
    "openai": OpenAIChat(),
    "openai-responses": OpenAIResponses(),
    "anthropic": Anthropic(),
    "gemini": Gemini(),
    "gemini-interactions": GeminiInteractions(),
    "bedrock": Bedrock(),
}


def shape_of(api: str) -> Shape:
    if api not in SHAPES:
        raise UsageError(
            f"There is no model API {api!r}.{did_you_mean(str(api), SHAPES)}",
            fix=f"Use one of: {list_names(SHAPES)}.",
        )
    return SHAPES[api]


def read_response(api: str, given: Any) -> Response:
    """Return a whole response, or raise. Having no calls ends the user's loop, which no mistake may do."""
    response = SHAPES[api].read(given)
    if response is not None and response.calls:
        return response
    for other, shape in SHAPES.items():
        if other != api and shape.calls_in(given):
            raise UsageError(
                f"This response holds tool calls of {other!r}, not of {api!r}.",
                fix=f"Pass {other!r} as the API.",
            )
    if response is None:
        raise UsageError(
            f"This {type(given).__name__} is not a model's finished response of {api!r}.",
            fix="Pass the whole response. Await the request, collect a stream into its final message, "
            "or parse the JSON. Check that the request did not fail.",
        )
    return response


def _member(value: Any, name: str) -> Any:
    """Read a member of a dict or of an SDK's object."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _is_null(value: Any, name: str) -> bool:
    """Tell whether the member is there, and has no value."""
    given = value if isinstance(value, Mapping) else getattr(value, "model_fields_set", ())
    return name in given and _member(value, name) is None


def _call(call_id: str | None, function: Any, arguments_key: str) -> ModelCall | None:
    name = _member(function, "name")
    return ModelCall(call_id, name, _member(function, arguments_key)) if isinstance(name, str) else None


def _not_blank(reply: Reply) -> list[str | Media]:
    """Anthropic and Bedrock refuse a text block that is only white space."""
    return [part for part in reply.parts if str(part).strip()]
