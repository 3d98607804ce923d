"""The stateless era, from 2026-07-28: every request says who asks and what it can do.

Its `Mcp-*` headers repeat parts of a request, for gateways that do not read bodies.
"""

import asyncio
import base64
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from di_mcp.client.protocol.owner import RESOURCE_UPDATED, SessionOwner
from di_mcp.client.protocol.session import Deliver, Session, next_id
from di_mcp.errors import ServerError
from di_mcp.schemas import DATA_KEYWORDS
from di_mcp.transports.base import Transport
from di_mcp.transports.wire import (
    INVALID_PARAMS,
    META_PREFIX,
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    Message,
    RequestId,
)

logger = logging.getLogger("di_mcp.client")

MODERN_VERSION = "2026-07-28"
_TASKS = META_PREFIX + "tasks"
SKILLS = META_PREFIX + "skills"
# Only these declare the extension. A server may offer fewer tools to a client that says it loads skills.
_SKILLS_METHODS = frozenset({"skills/list", "skills/get"})

Path = tuple[str, ...]
_NAME_PARAMETER = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)
_TOKEN = re.compile(r"[A-Za-z0-9!#$%&'*+\-.^_`|~]+")
_ANNOTATION = "x-mcp-header"
_HEADER_TYPES = ("string", "integer", "boolean")
_HOLD_NAMED_SCHEMAS = frozenset({"$defs", "definitions", "dependentSchemas", "patternProperties"})


class ModernSession(Session):
    ping_method = "server/discover"

    def __init__(self, owner: SessionOwner, transport: Transport) -> None:
        super().__init__(owner, transport, MODERN_VERSION)
        self.mirrors_arguments = self.http is not None
        self._meta = self._declaring(_TASKS)

    async def discover(self) -> list[str]:
        """Return the versions that the server speaks. If ours is among them, the session is ready."""
        try:
            result = await self.request("server/discover", {})
        except ServerError as error:
            if self.version not in versions_in(error):
                raise
            result = await self.request("server/discover", {})  # It asks for the version that it refused.
        versions = result.get("supportedVersions")
        if not isinstance(versions, list):
            return []
        if self.version in versions:
            meta = result.get("_meta")
            identity = meta.get(META_PREFIX + "serverInfo") if isinstance(meta, dict) else None
            self._describe(result, identity or result.get("serverInfo"))
        return versions

    def prepare_request(self, method: str, params: Message) -> tuple[Message, dict[str, str] | None]:
        meta = self._declaring(_TASKS, SKILLS) if method in _SKILLS_METHODS else self._meta
        if level := self.log_level():
            meta = {**meta, META_PREFIX + "logLevel": level}
        if "_meta" in params:
            meta = {**params["_meta"], **meta}
        headers = _routing_headers(self.version, method, params) if self.http else None
        return {**params, "_meta": meta}, headers

    def abandon(self, request_id: RequestId, method: str) -> None:
        # Over HTTP, closing the response is the cancellation. A probe may have met an older server.
        if self.http is None and method != "server/discover":
            self._send_cancellation(request_id)

    async def follow_changes(self, on_open: Callable[[], object]) -> bool:
        offered = {kind: getattr(self.info.capabilities, kind) for kind in ("tools", "prompts", "resources")}
        wanted = {
            f"{kind}ListChanged": True for kind, offer in offered.items() if offer and offer.list_changed
        }
        if not wanted:
            return False
        try:
            await self._listen(wanted, lambda notification: None, lambda granted: on_open())
        except ServerError as error:
            if error.code in (METHOD_NOT_FOUND, INVALID_PARAMS):
                return False
            raise
        return True

    async def subscribe(self, uris: Sequence[str], deliver: Deliver, on_open: Callable[[], object]) -> None:
        def check(granted: Message) -> None:
            if refused := set(uris).difference(granted.get("resourceSubscriptions") or ()):
                logger.warning("Client %r: the server will not report on %s", self.client, sorted(refused))
            on_open()

        await self._listen({"resourceSubscriptions": list(uris)}, deliver, check)

    def _declaring(self, *extensions: str) -> Message:
        capabilities = {**self.owner.spec.capabilities, "extensions": {name: {} for name in extensions}}
        if self.owner.spec.settings.elicitation == "pause":
            capabilities.setdefault("elicitation", {})
        return {
            META_PREFIX + "protocolVersion": self.version,
            META_PREFIX + "clientCapabilities": capabilities,
            META_PREFIX + "clientInfo": self.owner.spec.client_info,
        }

    async def _listen(self, wanted: Message, deliver: Deliver, on_granted: Deliver) -> None:
        request_id = next_id()
        params, headers = self.prepare_request("subscriptions/listen", {"notifications": wanted})
        request = {"jsonrpc": "2.0", "id": request_id, "method": "subscriptions/listen", "params": params}
        held = asyncio.ensure_future(self.transport.request(request, headers))

        def tap(message: Message) -> None:
            method, params = message["method"], message["params"]
            meta = params.get("_meta")
            owner = (
                meta.get(META_PREFIX + "subscriptionId", request_id) if isinstance(meta, dict) else request_id
            )
            if method == "notifications/cancelled" and params.get("requestId") == request_id:
                held.cancel()
            elif str(owner) != str(request_id):
                return
            elif method == "notifications/subscriptions/acknowledged":
                granted = params.get("notifications")
                on_granted(granted if isinstance(granted, dict) else wanted)
            elif method == RESOURCE_UPDATED:
                deliver(message)

        self.taps.add(tap)
        try:
            await asyncio.wait([held])
        finally:
            self.taps.discard(tap)
            if held.cancel():
                self.abandon(request_id, "subscriptions/listen")
            held.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not held.cancelled():
            self.unwrap(held.result(), "subscriptions/listen")

    def _on_request(self, request: Message) -> None:
        logger.debug("Client %r: ignored a request from the server, which this revision forbids", self.client)


def versions_in(error: ServerError) -> list[str]:
    """Return the versions that a refusal of ours offers instead."""
    supported = error.data.get("supported") if isinstance(error.data, dict) else None
    return supported if error.code == UNSUPPORTED_VERSION and isinstance(supported, list) else []


def _routing_headers(version: str, method: str, params: Mapping[str, Any]) -> dict[str, str]:
    headers = {"mcp-protocol-version": version, "mcp-method": method}
    name = params.get(_NAME_PARAMETER.get(method, ""))
    if name is not None:
        headers["mcp-name"] = _encode(name)
    return headers


def mirrored_arguments(schema: Mapping[str, Any]) -> dict[str, Path]:
    """Return each header that a schema asks for, with its argument's path, or raise ValueError."""
    found: dict[str, Path] = {}
    for path, node in _annotated(schema, ()):
        name = node[_ANNOTATION]
        if not (isinstance(name, str) and _TOKEN.fullmatch(name)):
            raise ValueError(f"{name!r} is not a header name")
        if not path:
            raise ValueError(f"{name!r} is not on a property that `properties` alone lead to")
        if node.get("type") not in _HEADER_TYPES:
            raise ValueError(f"{name!r} is not on a string, an integer or a boolean")
        if found.setdefault(f"mcp-param-{name.lower()}", path) != path:
            raise ValueError(f"{name!r} is used twice")
    return found


def argument_headers(mirrored: Mapping[str, Path], arguments: Mapping[str, Any]) -> dict[str, str]:
    headers = {}
    for header, path in mirrored.items():
        value: Any = arguments
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if value is not None:
            headers[header] = _encode(value)
    return headers


def _annotated(node: Any, path: Path | None) -> Iterator[tuple[Path | None, Mapping[str, Any]]]:
    """Yield every annotated subschema. The path is None below any keyword but `properties`."""
    if isinstance(node, list):
        for item in node:
            yield from _annotated(item, None)
    elif isinstance(node, dict):
        if _ANNOTATION in node:
            yield path, node
        for keyword, value in node.items():
            if keyword == "properties" and isinstance(value, dict):
                for name, child in value.items():
                    yield from _annotated(child, None if path is None else (*path, name))
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                yield from _annotated(list(value.values()), None)
            elif keyword not in DATA_KEYWORDS and isinstance(value, dict | list):
                yield from _annotated(value, None)


def _encode(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Of an enum member, the value and not the name.
    text = str.__str__(value) if isinstance(value, str) else str(value)
    looks_encoded = text.startswith("=?base64?") and text.endswith("?=")
    if text.isascii() and text.isprintable() and text == text.strip() and not looks_encoded:
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
