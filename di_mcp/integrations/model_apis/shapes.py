"""Each model API's JSON for a tool, a call and a result."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

from di_mcp.integrations.images import Image
from di_mcp.integrations.limits import ANTHROPIC, BEDROCK, GEMINI, OPENAI, Limits
from di_mcp.integrations.replies import Reply

JSON = dict[str, Any]


class Call(NamedTuple):
    id: str | None
    name: str
    arguments: Any


class Shape(ABC):
    """How one model API writes tools, calls and results.

    Attributes:
        path: The members that lead from a whole response to its calls. A caller may start anywhere on it.
    """

    path: tuple[str, ...]
    limits: Limits

    @abstractmethod
    def definition(self, name: str, description: str, schema: JSON) -> JSON: ...

    @abstractmethod
    def read_call(self, item: Any) -> Call | None: ...

    @abstractmethod
    def result(self, call: Call, reply: Reply) -> JSON: ...

    @abstractmethod
    def block(self, part: str | Image) -> JSON: ...

    def tools(self, definitions: list[JSON]) -> list[JSON]:
        return definitions

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        """Return the messages that hold the results, and then the blocks that follow them."""
        return [*results, {"role": "user", "content": after}] if after else results

    def calls_in(self, value: Any) -> list[Call]:
        for key in self.path:
            if (inner := _member(value, key)) is not None:
                value = inner[0] if inner and key in ("choices", "candidates") else inner
        items = value if isinstance(value, list | tuple) else [value]
        return [call for item in items if (call := self.read_call(item)) is not None]

    def answer(self, calls: list[Call], replies: list[Reply], *, images_after: bool) -> list[JSON]:
        """Return the messages that answer the calls, with as many images as the API takes."""
        images_left = self.limits.most_images
        results, after = [], []
        for call, reply in zip(calls, replies, strict=True):
            if images_left is not None:
                reply = reply.with_marks(keep=images_left)
                images_left -= len(reply.images)
            if images_after and reply.images:
                after.append(self.block(f"The images in the result of {call.name}:"))
                after += map(self.block, reply.images)
                reply = reply.with_marks()
            results.append(self.result(call, reply))
        return self.messages(results, after)


class OpenAIChat(Shape):
    path = ("choices", "message", "tool_calls")
    limits = OPENAI

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def read_call(self, item: Any) -> Call | None:
        return _call(_member(item, "id"), _member(item, "function"), "arguments")

    def result(self, call: Call, reply: Reply) -> JSON:
        return {"role": "tool", "tool_call_id": call.id, "content": reply.flagged_text}

    def block(self, part: str | Image) -> JSON:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": part.data_url}}


class OpenAIResponses(Shape):
    path = ("output",)
    limits = OPENAI

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        # Strict mode would make every optional argument required.
        return {
            "type": "function",
            "name": name,
            "description": description,
            "parameters": schema,
            "strict": False,
        }

    def read_call(self, item: Any) -> Call | None:
        is_call = _member(item, "type") == "function_call"
        return _call(_member(item, "call_id"), item, "arguments") if is_call else None

    def result(self, call: Call, reply: Reply) -> JSON:
        output = list(map(self.block, reply.parts)) if reply.images else reply.flagged_text
        return {"type": "function_call_output", "call_id": call.id, "output": output}

    def block(self, part: str | Image) -> JSON:
        if isinstance(part, str):
            return {"type": "input_text", "text": part}
        return {"type": "input_image", "image_url": part.data_url}


class Anthropic(Shape):
    path = ("content",)
    limits = ANTHROPIC

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        return {"name": name, "description": description, "input_schema": schema}

    def read_call(self, item: Any) -> Call | None:
        return _call(_member(item, "id"), item, "input") if _member(item, "type") == "tool_use" else None

    def result(self, call: Call, reply: Reply) -> JSON:
        content = [self.block(part) for part in _not_blank(reply)] if reply.images else reply.text
        flag = {"is_error": True} if reply.failed else {}
        return {"type": "tool_result", "tool_use_id": call.id, "content": content, **flag}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        return [{"role": "user", "content": results + after}]

    def block(self, part: str | Image) -> JSON:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
        return {"type": "image", "source": source}


class Gemini(Shape):
    path = ("candidates", "content", "parts")
    limits = GEMINI

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        # `parameters` takes only a subset of JSON Schema, which most real tools exceed.
        return {"name": name, "description": description, "parameters_json_schema": schema}

    def tools(self, definitions: list[JSON]) -> list[JSON]:
        return [{"function_declarations": definitions}] if definitions else []

    def read_call(self, item: Any) -> Call | None:
        # As in the SDK's `response.function_calls`. A message may have a name too.
        is_bare = _member(item, "type") is None and _member(item, "role") is None
        call = _member(item, "function_call") or _member(item, "functionCall") or (is_bare and item)
        return _call(_member(call, "id"), call, "args")

    def result(self, call: Call, reply: Reply) -> JSON:
        response: JSON = {"name": call.name, "response": {"error" if reply.failed else "output": reply.text}}
        if call.id:
            response["id"] = call.id
        if reply.images:
            response["parts"] = list(map(self.block, reply.images))
        return {"function_response": response}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        # A turn of function responses may hold nothing else.
        return [{"role": "user", "parts": parts} for parts in (results, after) if parts]

    def block(self, part: str | Image) -> JSON:
        if isinstance(part, str):
            return {"text": part}
        return {"inline_data": {"mime_type": part.media_type, "data": part.base64}}


class Bedrock(Shape):
    path = ("output", "message", "content")
    limits = BEDROCK

    def definition(self, name: str, description: str, schema: JSON) -> JSON:
        described = {"description": description} if description else {}  # An empty one is refused.
        return {"toolSpec": {"name": name, **described, "inputSchema": {"json": schema}}}

    def read_call(self, item: Any) -> Call | None:
        use = _member(item, "toolUse")
        is_ours = _member(use, "type") != "server_tool_use"
        return _call(_member(use, "toolUseId"), use, "input") if is_ours else None

    def result(self, call: Call, reply: Reply) -> JSON:
        content = [self.block(part) for part in _not_blank(reply) or ["(no output)"]]
        flag = {"status": "error"} if reply.failed else {}
        return {"toolResult": {"toolUseId": call.id, "content": content, **flag}}

    def messages(self, results: list[JSON], after: list[JSON]) -> list[JSON]:
        return [{"role": "user", "content": results + after}]

    def block(self, part: str | Image) -> JSON:
        if isinstance(part, str):
            return {"text": part}
        return {"image": {"format": part.media_type.removeprefix("image/"), "source": {"bytes": part.data}}}


SHAPES: dict[str, Shape] = {
    "openai": OpenAIChat(),
    "openai-responses": OpenAIResponses(),
    "anthropic": Anthropic(),
    "gemini": Gemini(),
    "bedrock": Bedrock(),
}


def _member(value: Any, name: str) -> Any:
    """Read a member of a dict or of an SDK's object."""
    return value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)


def _call(call_id: str | None, function: Any, arguments_key: str) -> Call | None:
    name = _member(function, "name")
    return Call(call_id, name, _member(function, arguments_key)) if isinstance(name, str) else None


def _not_blank(reply: Reply) -> list[str | Image]:
    """Anthropic and Bedrock refuse a text block that is only white space."""
    return [part for part in reply.parts if str(part).strip()]
