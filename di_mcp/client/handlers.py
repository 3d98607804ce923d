"""Answers what a server asks of the client: input from a person, a model's reply, folders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mcp_types as types
from mcp_types import Implementation, ServerCapabilities
from pydantic import BaseModel, ValidationError

from di_mcp.client.results import wire_form
from di_mcp.config import ClientSettings
from di_mcp.errors import NotOfferedError, ProtocolError, UsageError
from di_mcp.extras import check_function
from di_mcp.runtime import call_user


@dataclass(frozen=True)
class ConnectionInfo:
    """A client and the server at its other end.

    Attributes:
        name: The client's name in the config.
        server_info: The name and version that the server claims. Do not base security on it.
        capabilities: What the server offers.
        instructions: The server's advice for a model.
        protocol_version: The revision in use.
        settings: The client's settings. None for local tools.
        header_keys: The context keys that some client's headers or variables use. They are credentials.
        tenant: Whose client it is, or None for the operator's.
    """

    name: str
    server_info: Implementation | None = None
    capabilities: ServerCapabilities = field(default_factory=ServerCapabilities)
    instructions: str | None = None
    protocol_version: str = ""
    settings: ClientSettings | None = field(default=None, repr=False)
    header_keys: frozenset[str] = field(default=frozenset(), repr=False)
    tenant: Any = None


_RELATED_TASK = "io.modelcontextprotocol/related-task"


@dataclass(frozen=True, kw_only=True)
class Handlers:
    """Functions, sync or async, that answer a server. Only those that are set are advertised.

    Attributes:
        elicitation: `(info, params) -> ElicitResult`, or the same as a dict. The defaults of the form's
            schema fill the fields that an accepted answer leaves out.
        sampling: `(info, params) -> CreateMessageResult`, or the same as a dict.
        roots: Paths or `Root` objects, or `(info) ->` such a list.
        url_elicitation: The elicitation handler also takes requests to open a URL.
        sampling_tools: The sampling handler also takes requests that carry tools.
    """

    elicitation: Callable[[ConnectionInfo, Any], Any] | None = None
    sampling: Callable[[ConnectionInfo, types.CreateMessageRequestParams], Any] | None = None
    roots: Sequence[types.Root | Path | str] | Callable[[ConnectionInfo], Any] | None = None
    url_elicitation: bool = False
    sampling_tools: bool = False

    def __post_init__(self) -> None:
        for key in ("elicitation", "sampling"):
            if (handler := getattr(self, key)) is not None:
                check_function(f"The {key} handler", handler, "info", "params")
        if callable(self.roots):
            check_function("The roots handler", self.roots, "info")


def capabilities_of(handlers: Handlers) -> dict[str, Any]:
    offered: dict[str, Any] = {}
    if handlers.elicitation is not None:
        # Empty means forms alone, and older Java servers refuse the longer spelling.
        offered["elicitation"] = {"form": {}, "url": {}} if handlers.url_elicitation else {}
    if handlers.sampling is not None:
        offered["sampling"] = {"tools": {}} if handlers.sampling_tools else {}
    if handlers.roots is not None:
        offered["roots"] = {}
    return offered


async def answer(handlers: Handlers, info: ConnectionInfo, method: object, params: Any) -> dict[str, Any]:
    """Return the result of a server's request in wire form. What a handler raises is passed on."""
    params = params if isinstance(params, dict) else {}
    result = await _ask(handlers, info, method, params)
    if isinstance(meta := params.get("_meta"), dict) and _RELATED_TASK in meta:
        result["_meta"] = {**result.get("_meta", {}), _RELATED_TASK: meta[_RELATED_TASK]}
    return result


async def _ask(
    handlers: Handlers, info: ConnectionInfo, method: object, params: dict[str, Any]
) -> dict[str, Any]:
    wants_url = params.get("mode") == "url"
    if (
        method == "elicitation/create"
        and handlers.elicitation
        and (handlers.url_elicitation or not wants_url)
    ):
        reply = await call_user(handlers.elicitation, info, parse_question(params, info.name))
        return answer_in_wire_form(reply, params, info.name)
    if (
        method == "sampling/createMessage"
        and handlers.sampling
        and (handlers.sampling_tools or not params.get("tools"))
    ):
        reply = await call_user(
            handlers.sampling, info, _parse(types.CreateMessageRequestParams, params, info.name)
        )
        return _dump(types.CreateMessageResultWithTools, reply, info.name)
    if method == "roots/list" and handlers.roots is not None:
        roots = await call_user(handlers.roots, info) if callable(handlers.roots) else handlers.roots
        listed = (
            roots if isinstance(roots, types.ListRootsResult) else {"roots": [_root(root) for root in roots]}
        )
        return _dump(types.ListRootsResult, listed, info.name)
    raise NotOfferedError(
        f"the server asked for {method!r}, which no handler takes.",
        client=info.name,
        fix="Set one with the container's `handlers` provider.",
    )


def parse_question(params: Any, client: str) -> types.ElicitRequestParams:
    wants_url = isinstance(params, dict) and params.get("mode") == "url"
    model = types.ElicitRequestURLParams if wants_url else types.ElicitRequestFormParams
    question: types.ElicitRequestParams = _parse(model, params, client)
    return question


def answer_in_wire_form(reply: Any, question: dict[str, Any], client: str) -> dict[str, Any]:
    """Check a person's answer, and fill the fields that it leaves out with the form's defaults."""
    return _with_defaults(_dump(types.ElicitResult, reply, client), question.get("requestedSchema"))


def _parse(model: type[BaseModel], params: dict[str, Any], client: str) -> Any:
    try:
        return model.model_validate(params)
    except ValidationError as error:
        raise ProtocolError(f"the server's request is malformed: {_first(error)}", client=client) from None


def _dump(model: type[BaseModel], reply: Any, client: str) -> dict[str, Any]:
    try:
        checked = model.model_validate(reply.model_dump() if isinstance(reply, BaseModel) else reply)
    except ValidationError as error:
        raise UsageError(f"the answer is no {model.__name__}: {_first(error)}", client=client) from None
    return wire_form(checked)


def _first(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".lstrip(": ")


def _with_defaults(result: dict[str, Any], schema: Any) -> dict[str, Any]:
    fields = schema.get("properties") if isinstance(schema, dict) else None
    if result["action"] == "accept" and isinstance(fields, dict):
        defaults = {
            name: spec["default"]
            for name, spec in fields.items()
            if isinstance(spec, dict) and "default" in spec
        }
        result["content"] = defaults | result.get("content", {})
    return result


def _root(root: Any) -> Any:
    if isinstance(root, Path | str):
        return {"uri": root if str(root).startswith("file://") else Path(root).resolve().as_uri()}
    return root
