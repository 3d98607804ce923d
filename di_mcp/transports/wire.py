"""JSON-RPC messages to bytes and back."""

import json
import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

Message = dict[str, Any]
RequestId = int | str
# What a server that does not echo ids writes in their place. No request goes out with one of these.
NO_IDS = (None, 0, "0", "")

# The depth at which pydantic-core's parser stops.
MAX_NESTING = 200
# Of a message that cannot be read, this many bytes at each end are searched for its id.
EDGE = 256

# Begins the protocol's own keys in `_meta`.
META_PREFIX = "io.modelcontextprotocol/"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022

_ID = rb'"id"\s*:\s*(-?\d{1,19}|"[^"\\]*")'
_VERSION = rb'"jsonrpc"\s*:\s*"2\.0"'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:" + _VERSION + rb"\s*,\s*)?" + _ID + rb"\s*,")
_ID_LAST = re.compile(_ID + rb"\s*(?:,\s*" + _VERSION + rb"\s*)?\}\s*$")
_IS_REPLY = re.compile(rb'\s*\{[^{]*"(?:result|error)"\s*:')


class TooDeepError(ValueError):
    """The JSON is nested deeper than `MAX_NESTING`."""


def encode(message: Mapping[str, Any]) -> bytes:
    """Return the message as one line of JSON, or raise ValueError."""
    data = to_json(message, fallback=_as_dict)
    if data.find(b"NaN") >= 0 or data.find(b"Infinity") >= 0:  # On bytes, `in` takes several times as long.
        try:
            from_json(data, allow_inf_nan=False)
        except ValueError:
            raise ValueError("NaN and Infinity do not exist in JSON") from None
    if data.find(b'"**********"') >= 0 and _holds_secret(message):  # It is what pydantic writes for one.
        raise ValueError("it holds a SecretStr, which is sent only if you unwrap it")
    return data


def decode(data: bytes) -> list[Message]:
    """Return the JSON-RPC messages in `data`, one or a batch, or raise ValueError."""
    try:
        value = from_json(data)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise TooDeepError from None
        value = _decode_leniently(data)
    if type(value) is dict and _is_message(value):
        return [value]
    if type(value) is list and value and all(type(item) is dict and _is_message(item) for item in value):
        return value
    raise ValueError("not a JSON-RPC message")


def is_damaged(cause: ValueError) -> bool:
    """Tell whether `decode` failed on the JSON itself. Sound JSON that is no message may be a heartbeat."""
    return isinstance(cause, json.JSONDecodeError | TooDeepError)


def looks_like_reply(head: bytes) -> bool:
    return _IS_REPLY.match(head) is not None


def sniff_id(head: bytes, tail: bytes) -> RequestId | None:
    """Find the id of a message that cannot be parsed, at its start or its end."""
    found = _ID_FIRST.match(head) or _ID_LAST.search(tail)
    if found is None:
        return None
    return found[1][1:-1].decode(errors="replace") if found[1].startswith(b'"') else int(found[1])


def _is_message(value: Message) -> bool:
    if "method" in value:
        if (method := value["method"]) is not None:
            return type(method) is str and ("jsonrpc" in value or "id" in value or "params" in value)
        del value["method"]  # Some servers write every member, used or not.
    if "result" in value or "error" in value:
        return "jsonrpc" in value or "id" in value
    return "jsonrpc" in value and "id" in value


def _decode_leniently(data: bytes) -> Any:
    """Accept what has a clear meaning: a BOM, broken UTF-8, raw tabs, half a surrogate pair."""
    try:
        value = json.loads(data.decode("utf-8-sig", errors="replace"), strict=False)
        # The round trip replaces lone surrogates, which pydantic rejects, and applies the depth limit.
        return from_json(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    except RecursionError:
        raise TooDeepError from None


def _holds_secret(value: object) -> bool:
    if isinstance(value, BaseModel):
        value = vars(value)
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_secret, value.values() if isinstance(value, Mapping) else value))
    return hasattr(value, "get_secret_value")


def _as_dict(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise ValueError(f"a value of type {type(value).__name__} cannot be written as JSON")
