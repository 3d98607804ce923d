"""The async client."""

import enum
import threading
from collections.abc import Awaitable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import mcp_types as types
from pydantic import BaseModel

from di_mcp.client import results
from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.connection.link import Link
from di_mcp.client.connection.pool import LinkPool
from di_mcp.client.handlers import Handlers
from di_mcp.client.info import ConnectionInfo
from di_mcp.client.operations import listing, raw, rounds, tools
from di_mcp.client.operations.listen import listen
from di_mcp.client.progress import ProgressCallback, with_progress
from di_mcp.client.protocol.modern import MODERN_VERSION
from di_mcp.client.results import ToolResult
from di_mcp.client.scope import HTTPClientFactory, Scope
from di_mcp.client.streams import EventStream
from di_mcp.config import ClientSettings
from di_mcp.context import CallContext, current_context
from di_mcp.errors import ClientClosedError, ConfigError, UsageError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.transports.wire import Message
from di_mcp.version import __version__

_CLOSED = "the client is closed.", "Call start() to use it again."
_READ_AT_EACH_CALL = {"tools", "meta", "required", "timeout", "startup_timeout", "telemetry"}


class ClientState(enum.StrEnum):
    """Where a client is in its life. A crash does not change it; `is_alive` tells of that."""

    CREATED = "created"
    STARTED = "started"
    CLOSED = "closed"


class MCPClient:
    """One MCP server, usable from any task, loop or thread. It connects on first use.

    This is the protocol with no policy: original names, no filter, and failed tools as results.
    Every operation takes `context`, which fills the `${context:...}` values of headers.

    Args:
        name: Names the client in errors and signals, and prefixes its tools. By default the preset's name.
        settings: The client's settings. Or give their keys: `MCPClient(name="git", preset="git", path=".")`.
        events: The signals to send on.
        handlers: Answer the server's requests.
        http_client_factory: Makes the httpx client from the settings.
    """

    def __init__(
        self,
        name: str | None = None,
        settings: ClientSettings | None = None,
        *,
        events: MCPEvents | None = None,
        handlers: Handlers | None = None,
        http_client_factory: HTTPClientFactory | None = None,
        _runtime: Runtime | None = None,
        **keys: Any,
    ) -> None:
        if settings is not None and keys:
            raise ConfigError(
                "both `settings` and keys of it were given.", client=name, fix="Give one or the other."
            )
        try:
            settings = settings or ClientSettings(**keys)
        except ConfigError as error:
            raise ConfigError(error.reason, client=name, fix=error.fix) from None
        scope = Scope(
            name=name or settings.preset or "mcp",
            settings=settings,
            events=events or MCPEvents(),
            handlers=handlers or Handlers(),
            client_info={"name": "di-mcp", "version": __version__},
            http_client_factory=http_client_factory,
        )
        self._scope = scope
        self._owns_runtime = _runtime is None
        self._runtime = _runtime or Runtime()
        self._pool = LinkPool(scope, self._runtime)
        self._started = False
        self._entered = 0
        self._entering = threading.Lock()
        if not settings.enabled:
            self._pool.closed = "the client is disabled.", "Set `enabled: true`."

    def __repr__(self) -> str:
        return f"<MCPClient {self.name!r} {self.settings.transport} {self.state}>"

    @property
    def name(self) -> str:
        return self._scope.name

    @property
    def settings(self) -> ClientSettings:
        return self._scope.settings

    @property
    def events(self) -> MCPEvents:
        return self._scope.events

    @property
    def state(self) -> ClientState:
        if self._pool.closed or self._runtime.closed:
            return ClientState.CLOSED
        return ClientState.STARTED if self._started or self._pool.info else ClientState.CREATED

    @property
    def is_alive(self) -> bool:
        """Whether the process or the connection is up right now."""
        return not self._pool.closed and self._pool.is_alive

    @property
    def info(self) -> ConnectionInfo | None:
        """What the server said of itself, or None before a connection. Per caller: the current one's."""
        if not self.settings.context_keys:
            return None if self._runtime.closed else self._pool.info
        link = self._pool.find(current_context())
        return link.session.info if link and link.session else None

    async def start(self, *, context: CallContext | None = None) -> None:
        """Connect now, also after a close. A per-caller client connects only if there is a caller."""
        if self._pool.closed is _CLOSED:
            self._pool.closed = None
            if self._owns_runtime:
                self._runtime.reopen()
        self._pool.check_open()
        context = current_context(context)
        if self.settings.context_keys <= context.keys():
            await self._run("connecting", context, None, Link.connect)
        self._started = True

    async def close(self) -> None:
        """End the process or session, and drop the cached tools. Calls raise until the next `start`."""
        self._stop(self._pool.closed or _CLOSED)
        if self._owns_runtime:
            await self._runtime.close()
        elif self._runtime.is_running:
            try:
                await self._runtime.run(self._pool.close_links)
            except ClientClosedError:
                return  # The container is shutting down, and closes them itself.

    async def __aenter__(self) -> Self:
        """Start the client. It closes when the last of those who entered it leaves."""
        with self._entering:
            self._entered += 1
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._entering:
            self._entered -= 1
            is_last = not self._entered
        if is_last:
            await self.close()

    async def list_tools(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Tool]:
        """Ask the server for its tools, on all pages. Providers cache; this does not."""
        return (await self._run("tools/list", context, timeout, tools.list_tools)).tools  # type: ignore[no-any-return]

    async def call_tool(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: CallContext | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> ToolResult:
        """Call a tool by its original name. A tool that fails gives a result with `is_error`.

        Args:
            name: The tool's name on the server.
            arguments: A mapping or JSON text.
            context: Values for the headers.
            meta: Entries for the request's `_meta`.
            timeout: Seconds, in place of the setting.
            on_progress: Called with `(progress, total, message)`.
        """
        link = self._pool.link_for(current_context(context))
        arguments = parse_arguments(arguments, name, self.name)
        return await self._call(link, name, arguments, meta, timeout, on_progress)

    async def list_resources(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Resource]:
        """Return the server's resources."""
        return await self._list(types.Resource, "resources/list", context, timeout)

    async def list_resource_templates(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.ResourceTemplate]:
        """Return the server's resource templates."""
        return await self._list(types.ResourceTemplate, "resources/templates/list", context, timeout)

    async def read_resource(
        self, uri: str, *, context: CallContext | None = None, timeout: float | None = None
    ) -> types.ReadResourceResult:
        """Return a resource's contents."""
        return results.parse_resource(
            await self._read("resources/read", {"uri": str(uri)}, context, timeout), self.name
        )

    async def list_prompts(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Prompt]:
        """Return the server's prompts."""
        return await self._list(types.Prompt, "prompts/list", context, timeout)

    async def get_prompt(
        self,
        name: str,
        arguments: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> types.GetPromptResult:
        """Return a prompt's messages."""
        params = {"name": name, "arguments": dict(arguments or {})}
        return results.parse_prompt(await self._read("prompts/get", params, context, timeout), self.name)

    async def complete(
        self,
        ref: types.PromptReference | types.ResourceTemplateReference | Mapping[str, str],
        argument: Mapping[str, str],
        arguments: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> types.CompleteResult:
        """Suggest values for an argument of a prompt or a resource template.

        Args:
            ref: Such as `{"type": "ref/prompt", "name": "review"}`.
            argument: Its `name`, and the `value` typed so far.
            arguments: The values already chosen for the others.
            context: Values for the headers.
            timeout: Seconds, in place of the setting.
        """
        params = {"ref": _as_message(ref), "argument": _as_message(argument)}
        if arguments:
            params["context"] = {"arguments": dict(arguments)}
        result = await self._read("completion/complete", params, context, timeout)
        return results.parse_whole(types.CompleteResult, result, self.name)

    async def ping(self, *, context: CallContext | None = None, timeout: float | None = None) -> None:
        """Return if the server answers, and raise if not."""
        await self._run("ping", context, timeout, _ping)

    def listen(
        self, resources: Iterable[str] | str = (), *, context: CallContext | None = None
    ) -> EventStream:
        """Stream the list changes, and the updates of these resources. It goes on across reconnects."""
        context = current_context(context)
        uris = [resources] if isinstance(resources, str) else [str(uri) for uri in resources]
        return EventStream(self._pool, context, partial(listen, self._pool, context, uris))

    async def send(
        self,
        request: Mapping[str, Any] | BaseModel,
        headers: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any] | None:
        """Send a JSON-RPC message. Return the reply as it came, errors too; None for a notification."""
        message = self._envelope(request)
        reply: Message | None = await self._run(
            str(message.get("method")), context, timeout, raw.send, message, headers
        )
        return reply

    def open_event_stream(
        self,
        request: Mapping[str, Any] | BaseModel | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
    ) -> EventStream:
        """Stream the server's messages: those that answer `request`, or with none, the body-less stream."""
        context = current_context(context)
        message = None if request is None else self._envelope(request)
        return EventStream(
            self._pool, context, partial(raw.stream, self._pool.link_for(context), message, headers)
        )

    def _call(
        self,
        link: Link,
        name: str,
        arguments: dict[str, Any],
        meta: Mapping[str, Any] | None,
        timeout: float | None,
        on_progress: ProgressCallback | None,
    ) -> Awaitable[ToolResult]:
        params = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = dict(meta)
        work = (link.run, f"the call of {name!r}", timeout, tools.call_tool, params)
        if on_progress is None:
            return self._runtime.run(*work)
        return with_progress(self._runtime, on_progress, *work)

    def _reconfigure(self, new: Scope) -> None:
        """Follow a reload. Only a change to what the connection is made from ends it."""
        old = self._scope
        reconnect = old.client_info != new.client_info or (
            old.settings is not new.settings
            and any(
                getattr(old.settings, key) != getattr(new.settings, key)
                for key in ClientSettings.model_fields.keys() - _READ_AT_EACH_CALL
            )
        )
        vars(old).update(vars(new))
        if reconnect:
            self._pool.renew()

    def _stop(self, why: tuple[str, str] | None) -> None:
        """Refuse calls and let go of the links, which close once their calls have ended."""
        self._pool.closed = why
        self._started = False
        self._pool.renew()

    def _run(
        self, what: str, context: CallContext | None, timeout: float | None, *operation: Any
    ) -> Awaitable[Any]:
        return self._runtime.run(self._pool.link_for(current_context(context)).run, what, timeout, *operation)

    def _read(
        self, method: str, params: Message, context: CallContext | None, timeout: float | None
    ) -> Awaitable[Message]:
        return self._run(method, context, timeout, rounds.read, method, params)

    async def _list(
        self, model: type[results.Model], method: str, context: CallContext | None, timeout: float | None
    ) -> list[results.Model]:
        pages = await self._run(method, context, timeout, listing.list_all, method)
        return results.parse_items(model, pages.items, self.name)

    def _envelope(self, request: Mapping[str, Any] | BaseModel) -> Message:
        message = _as_message(request) if isinstance(request, Mapping | BaseModel) else {}
        if not (isinstance(message.get("method"), str) or "result" in message or "error" in message):
            raise UsageError(
                "this is not a JSON-RPC message.",
                client=self.name,
                fix='Pass one such as {"id": 1, "method": "tools/list"}.',
            )
        return {"jsonrpc": "2.0", **message}


async def _ping(link: Link) -> None:
    session = await link.connect()
    # The stateless era has no ping, and every server in it must answer this.
    await link.request("server/discover" if session.version == MODERN_VERSION else "ping", {}, True)


def _as_message(value: Mapping[str, Any] | BaseModel) -> Message:
    return results.wire_form(value) if isinstance(value, BaseModel) else dict(value)
