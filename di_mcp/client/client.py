"""The async client."""

import enum
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import mcp_types as types
from pydantic import BaseModel

from di_mcp.client import results, skills
from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.connection.connection import Connection
from di_mcp.client.entry import EntryFactory
from di_mcp.client.handle import ClientHandle, ProgressCallback
from di_mcp.client.handlers import ConnectionInfo, Handlers
from di_mcp.client.operations import listing, raw
from di_mcp.client.operations.paused import resume_from
from di_mcp.client.protocol.session import Deliver
from di_mcp.client.skills import Skill, SkillFile, WantedFile
from di_mcp.client.spec import HTTPClientFactory, Shared, default_http_client
from di_mcp.client.streams import EventStream, listen
from di_mcp.config import ClientSettings
from di_mcp.config.keys import ClientKeys
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ClientClosedError, ConfigError, ContextError, UsageError
from di_mcp.events import MCPEvents
from di_mcp.runtime import Deadline, Runtime
from di_mcp.runtime.io import Lease
from di_mcp.tool_result import ToolResult
from di_mcp.transports.wire import Message

T = TypeVar("T")


class ClientState(enum.StrEnum):
    """Where a client is in its life. A crash does not change it; `is_alive` tells of that."""

    CREATED = "created"
    STARTED = "started"
    CLOSED = "closed"


class MCPClient:
    """One MCP server, usable from any task, loop or thread. It connects on first use.

    This is the protocol with no policy: original names, no filter, and failed tools as results.
    An operation's context fills the `${context:...}` values of the settings.

    Beside the errors that it lists, each operation may raise a `TransportError` if no usable answer comes,
    an `AuthError`, a `ContextError` if a value is missing, and a `ClientClosedError`.

    Args:
        name: Names the client in errors and signals, and prefixes its tools. By default the preset's name.
        settings: The client's settings. Or give their keys: `MCPClient(name="git", preset="git", path=".")`.
        events: The signals to send on.
        handlers: Answer the server's requests.
        http_client_factory: Makes the httpx client from the settings.
        **keys: The client's config keys, in place of `settings`.

    Raises:
        ConfigError: A key cannot be used, or both `settings` and keys were given.
    """

    def __init__(
        self,
        name: str | None = None,
        settings: ClientSettings | None = None,
        *,
        events: MCPEvents | None = None,
        handlers: Handlers | None = None,
        http_client_factory: HTTPClientFactory | None = None,
        _handle: ClientHandle | None = None,
        **keys: Unpack[ClientKeys],
    ) -> None:
        if _handle is None:
            settings = _settings_from(name, settings, keys)
            runtime = Runtime()
            factory = EntryFactory(
                runtime=runtime,
                shared=Shared(runtime),
                events=events or MCPEvents(),
                handlers=handlers or Handlers(),
                http_client_factory=http_client_factory or default_http_client,
            )
            entry = factory.build(name or settings.preset or "mcp", settings)
            _handle = ClientHandle(entry, factory.runtime, factory.events, None, Lease(runtime))
        self.handle = _handle
        self._entered = 0
        self._lock = threading.RLock()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # dependency-injector copies a provider's arguments, and a connection has no copy.

    def __repr__(self) -> str:
        return f"<MCPClient {self.name!r} {self.settings.transport} {self.state}>"

    @property
    def name(self) -> str:
        return self.handle.name

    @property
    def settings(self) -> ClientSettings:
        return self.handle.entry.options.settings

    @property
    def events(self) -> MCPEvents:
        return self.handle.events

    @property
    def state(self) -> ClientState:
        if not self.handle.is_open:
            return ClientState.CLOSED
        return ClientState.STARTED if self.handle.is_started else ClientState.CREATED

    @property
    def is_alive(self) -> bool:
        """Whether the process or the connection is up right now."""
        return self.handle.is_open and any(
            each.reconnector.is_alive for each in self.handle.entry.pool.connections
        )

    @property
    def info(self) -> ConnectionInfo | None:
        """What the server said of itself, or None before a connection. Per caller: the current one's."""
        with suppress(ClientClosedError, ContextError):
            if connection := self.handle.open_entry().pool.peek(current_context()):
                return connection.reconnector.info
        return None

    async def start(self, *, context: CallContext | None = None) -> None:
        """Connect now, also after a close. A per-caller client connects only if there is a caller.

        Args:
            context: Adds to the `tool_context`.

        Raises:
            ConnectError: The server could not be started or reached.
        """
        with AmbientContext(current_context(context)):
            await self.handle.start()

    async def close(self) -> None:
        """End the process or session, and drop the cached tools. Calls raise until the next `start`."""
        self.handle.begin_closing()
        await self.handle.wait_until_closed()

    async def __aenter__(self) -> Self:
        """Start the client. It closes when the last of those who entered it leaves."""
        with self._lock:
            self._entered += 1
        try:
            await self.start()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with self._lock:
            self._entered -= 1
            if self._entered:
                return
            self.handle.begin_closing()
        await self.handle.wait_until_closed()

    async def list_tools(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Tool]:
        """Ask the server for its tools, on all pages. Providers cache; this does not.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server refused the request.
        """
        return await self._run("tools/list", context, timeout, lambda each: each.tools.list_uncached())

    async def call_tool(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: CallContext | None = None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        on_progress: ProgressCallback | None = None,
        resume: str | None = None,
        answers: Mapping[str, Any] | None = None,
    ) -> ToolResult:
        """Call a tool by its original name. A tool that fails gives a result with `is_error`.

        Args:
            name: The tool's name on the server.
            arguments: A mapping or JSON text.
            context: Adds to the `tool_context`.
            meta: Entries for the request's `_meta`.
            timeout: Seconds, in place of the setting.
            on_progress: Called with `(progress, total, message)`.
            resume: The `state` of an `InputRequiredError`, to go on with that call.
            answers: With `resume`, an elicitation result for each key of the error's `questions`.

        Raises:
            ToolArgumentsError: The arguments are not a JSON object.
            InputRequiredError: The server has a question, and the client's `elicitation` is `pause`.
            ServerError: The server refused the call, perhaps for an unknown name.
            OutcomeUnknownError: No usable answer came in time, so the tool may have run.
        """
        with AmbientContext(current_context(context)):
            arguments = parse_arguments(arguments, name, self.name)
            return await self.handle.call_tool(
                name, arguments, meta, Deadline(timeout), on_progress, resume_from(resume, answers)
            )

    async def list_resources(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Resource]:
        """Return the server's resources.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server refused the request.
        """
        return await self._list(types.Resource, "resources/list", context, timeout)

    async def list_resource_templates(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.ResourceTemplate]:
        """Return the server's resource templates.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server refused the request.
        """
        return await self._list(types.ResourceTemplate, "resources/templates/list", context, timeout)

    async def read_resource(
        self, uri: str, *, context: CallContext | None = None, timeout: float | None = None
    ) -> types.ReadResourceResult:
        """Return a resource's contents.

        Args:
            uri: A listed one, or a template with its fields filled in.
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server has no such resource, or refused the request.
        """
        return results.parse_resource(
            await self._read("resources/read", {"uri": str(uri)}, context, timeout), str(uri), self.name
        )

    async def list_prompts(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[types.Prompt]:
        """Return the server's prompts.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server refused the request.
        """
        return await self._list(types.Prompt, "prompts/list", context, timeout)

    async def get_prompt(
        self,
        name: str,
        arguments: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> types.GetPromptResult:
        """Return a prompt's messages.

        Args:
            name: The prompt's name on the server.
            arguments: Values for the prompt's arguments.
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server has no such prompt, or refused the arguments.
        """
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
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            ServerError: The server refused the request.
        """
        params = {"ref": _as_message(ref), "argument": _as_message(argument)}
        if arguments:
            params["context"] = {"arguments": dict(arguments)}
        result = await self._read("completion/complete", params, context, timeout)
        return results.parse_whole(types.CompleteResult, result, self.name)

    async def list_skills(
        self, *, context: CallContext | None = None, timeout: float | None = None
    ) -> list[Skill]:
        """Return the entries of the server's skills. No file is fetched.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            SkillError: The server does not have the skills extension.
        """
        return await self._run("skills/list", context, timeout, skills.list_skills)

    async def get_skill(
        self, uri: str, *, context: CallContext | None = None, timeout: float | None = None
    ) -> Skill:
        """Return the current entry of the skill whose `SKILL.md` has that URI. It need not be listed.

        Args:
            uri: Exactly as the server writes it.
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            SkillError: The server lacks the skills extension, or sent another or a malformed entry.
            ServerError: The server has no such skill.
        """
        return await self._run("skills/get", context, timeout, partial(skills.get_skill, str(uri)))

    async def read_skill(
        self,
        skill: Skill | str,
        path: str = "SKILL.md",
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> SkillFile:
        """Fetch one file of a skill, and check it against the skill's entry.

        Args:
            skill: An entry, or the URI of one.
            path: From the skill's folder.
            context: Adds to the `tool_context`.
            timeout: Seconds for each request, in place of the setting.

        Raises:
            SkillVerificationError: The entry lacks the file, or its size, digest or frontmatter differs.
            SkillError: The server lacks the skills extension, or the skill is too large.
            UsageError: The entry is another client's.
        """
        if not isinstance(skill, Skill):
            skill = await self.get_skill(skill, context=context, timeout=timeout)
        if skill.client != self.name:
            raise UsageError(
                f"this skill is from the client {skill.client!r}.", client=self.name, fix="Read it there."
            )
        wanted = WantedFile(skill, str(path))
        sent = await self._run("resources/read", context, timeout, partial(skills.read_file, wanted.uri))
        return wanted.checked(results.parse_resource(sent, wanted.uri, self.name))

    async def ping(self, *, context: CallContext | None = None, timeout: float | None = None) -> None:
        """Return if the server answers, and raise if not.

        Args:
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            TransportError: No answer came.
        """
        await self._run("ping", context, timeout, Connection.ping)

    def listen(
        self, resources: Iterable[str] | str = (), *, context: CallContext | None = None
    ) -> EventStream:
        """Stream the list changes, and the updates of these resources. It goes on across reconnects.

        Args:
            resources: The URIs to watch.
            context: Adds to the `tool_context`.

        Raises:
            LimitError: While reading, if too many messages were left unread.
        """
        handle = self.handle
        uris = [resources] if isinstance(resources, str) else [str(uri) for uri in resources]
        return EventStream(
            handle, current_context(context), partial(listen, lambda: handle.connection().listened_to(), uris)
        )

    async def send(
        self,
        request: Mapping[str, Any] | BaseModel,
        headers: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
        timeout: float | None = None,
    ) -> dict[str, Any] | None:
        """Send a JSON-RPC message. Return the reply as it came, errors too; None for a notification.

        A notification that the server rejects is logged.

        Args:
            request: A request, a notification or a reply. Its `jsonrpc` member may be left out.
            headers: Further HTTP headers for this request.
            context: Adds to the `tool_context`.
            timeout: Seconds, in place of the setting.

        Raises:
            UsageError: It is not a JSON-RPC message.
        """
        message = self._envelope(request)
        return await self._run(
            str(message.get("method")),
            context,
            timeout,
            lambda each: raw.send(each.reconnector, message, headers),
        )

    def open_event_stream(
        self,
        request: Mapping[str, Any] | BaseModel | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        context: CallContext | None = None,
    ) -> EventStream:
        """Stream the server's messages: those that answer `request`, or with none, the body-less stream.

        Over stdio, a request's stream also has the log messages and list changes that arrive meanwhile.

        Args:
            request: A JSON-RPC request.
            headers: Further HTTP headers for this request.
            context: Adds to the `tool_context`.

        Raises:
            UsageError: It is not a JSON-RPC message.
            ServerError: Opening it met a JSON-RPC error, whatever the HTTP status.
            TransportError: Opening it met any other answer that is not an event stream.
        """
        message = None if request is None else self._envelope(request)

        async def stream(deliver: Deliver, on_open: Callable[[], object]) -> None:
            connection = self.handle.connection()
            with connection.listened_to() if message is None else connection.in_use() as reconnector:
                await raw.stream(reconnector, message, headers, deliver, on_open)

        return EventStream(self.handle, current_context(context), stream)

    async def _run(
        self,
        what: str,
        context: CallContext | None,
        timeout: float | None,
        work: Callable[[Connection], Awaitable[T]],
    ) -> T:
        with AmbientContext(current_context(context)):
            return await self.handle.run(what, Deadline(timeout), work)

    def _read(
        self, method: str, params: Message, context: CallContext | None, timeout: float | None
    ) -> Awaitable[Message]:
        return self._run(method, context, timeout, lambda each: each.read(method, params))

    async def _list(
        self, model: type[results.Model], method: str, context: CallContext | None, timeout: float | None
    ) -> list[results.Model]:
        pages = await self._run(
            method, context, timeout, lambda each: listing.list_all(each.reconnector, method)
        )
        with self.handle.logging_for(current_context(context)):
            return await results.parse_items(model, pages.items, self.name)

    def _envelope(self, request: Mapping[str, Any] | BaseModel) -> Message:
        message = _as_message(request) if isinstance(request, Mapping | BaseModel) else {}
        if not (isinstance(message.get("method"), str) or "result" in message or "error" in message):
            raise UsageError(
                "this is not a JSON-RPC message.",
                client=self.name,
                fix='Pass one such as {"id": 1, "method": "tools/list"}.',
            )
        return {"jsonrpc": "2.0", **message}


def _settings_from(
    name: str | None, settings: ClientSettings | None, keys: Mapping[str, Any]
) -> ClientSettings:
    if settings is not None and keys:
        raise ConfigError(
            "both `settings` and keys of it were given.", client=name, fix="Give one or the other."
        )
    try:
        return settings or ClientSettings(**keys)
    except ConfigError as error:
        raise ConfigError(error.reason, client=name, fix=error.fix) from None


def _as_message(value: Mapping[str, Any] | BaseModel) -> Message:
    return results.wire_form(value) if isinstance(value, BaseModel) else dict(value)
