"""One call through a provider: lookup, interceptors, approval, metadata, the source, and the record."""

import inspect
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

from mcp_types import Tool

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.handle import ProgressCallback
from di_mcp.config.models.sections import SearchSettings
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ApprovalRequiredError, ConfigError, MCPError, ToolError, before_sending
from di_mcp.redaction import redact
from di_mcp.runtime import Deadline, call_user
from di_mcp.tool_result import ToolResult
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted
from di_mcp.tools.interceptors import ToolCall
from di_mcp.tools.overrides import completed
from di_mcp.tools.policies import forward_allowed
from di_mcp.tools.resource_tools import call_resource_tool
from di_mcp.tools.search.meta_tools import META_TOOLS, SEARCH, inner_call, query_in, search_result
from di_mcp.tools.sources import LocalSource

_QUOTED_CHARACTERS = 2000


class Call:
    """One call, from what the caller gave to its result.

    Use it as `with Call(...) as call: await call.run()`. The block has the call's context, and its end sends
    `tool_called`, however it ends. `find` alone runs nothing, and needs no block.

    Attributes:
        arguments: The caller's, as a dict once the tool is found. For `call_tool` they are the inner ones.
        approved: A person has said yes to it.
    """

    def __init__(
        self,
        provider: ProviderHandle,
        wanted: Wanted,
        arguments: Arguments,
        context: CallContext | None,
        meta: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        *,
        approved: bool = False,
    ) -> None:
        self.arguments: dict[str, Any] = {}
        self.approved = approved
        self._provider = provider
        self._wanted = wanted
        self._given = arguments
        self._context = current_context(context)
        self._meta = meta
        self._deadline = Deadline(timeout)
        self._tool: ToolDefinition | None = None
        self._record: ToolCall | None = None
        self._result: ToolResult | None = None

    def __enter__(self) -> Self:
        self._started, self._in_context = time.perf_counter(), AmbientContext(self._context)
        self._in_context.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if (signal := self._provider.pipeline.events.tool_called).receivers:
                call, duration = self._record or self._as_asked(error), time.perf_counter() - self._started
                signal.send(call.client_name, call=call, result=self._result, error=error, duration=duration)
        finally:
            self._in_context.__exit__()

    async def find(self) -> ToolDefinition:
        """Return the tool that would really run, also behind `call_tool`."""
        if self._tool is None:
            wanted = self._wanted
            if wanted.client is None and wanted.name in META_TOOLS and self._provider.index().search:
                if wanted.name == SEARCH:
                    self._tool = META_TOOLS[SEARCH]
                else:
                    name, self._given = inner_call(self._given)
                    wanted = self._wanted = Wanted(name, None)
            tool = self._tool = self._tool or await self._look_up(wanted, self._context, self._deadline)
            self.arguments = parse_arguments(self._given, tool.name, tool.client_name)
        return self._tool

    async def run(self, on_progress: ProgressCallback | None = None) -> ToolResult:
        """Return the tool's result, or raise a `ToolError` if that is a failure."""
        tool, pipeline = await self.find(), self._provider.pipeline
        if not isinstance(tool, ExposedTool):
            self._result = await self._search()
            return self._result
        if tool.is_pinned:  # Every policy is to judge the live definition.
            if not pipeline.interceptors:  # A call that nothing can approve starts no server.
                _check_approval(tool, approved=self.approved)
            tool = await self._look_up(_original(tool), self._context, self._deadline, live=True)
        call = self._record = self._tool_call(tool, self.arguments)
        _apply_override(tool, call)  # Already here, so that policies see what will be sent.
        if pipeline.interceptors or tool.validation:
            send = partial(self._send_intercepted, tool, on_progress)
            self._result = await pipeline.intercept(call, tool.validation, send)
        else:
            self._result = await self._send(tool, call, self._deadline, on_progress)
        if self._result.is_error:
            raise _tool_error(tool, self._result, call.context)
        return self._result

    async def _look_up(
        self, wanted: Wanted, context: CallContext, deadline: Deadline, *, live: bool = False
    ) -> ExposedTool:
        try:
            return await self._provider.find(wanted, context, deadline, live=live)
        except MCPError as error:
            if (explained := before_sending(error)) is error:
                raise
            raise explained from None

    async def _send_intercepted(
        self, tool: ExposedTool, on_progress: ProgressCallback | None, call: ToolCall
    ) -> ToolResult:
        """The interceptors may have changed the call, taken long, or be sending it more than once."""
        spent = self._deadline.spent if call.timeout == self._deadline.seconds else 0.0
        deadline = Deadline(call.timeout, spent)
        with AmbientContext(call.context):
            if tool.source.is_outdated:  # The newest rules decide.
                tool = await self._look_up(_original(tool), call.context, deadline)
            _apply_override(tool, call)
            self._record = replace(call, arguments=dict(call.arguments), context=dict(call.context))
            return await self._send(tool, call, deadline, on_progress)

    async def _send(
        self, tool: ExposedTool, call: ToolCall, deadline: Deadline, on_progress: ProgressCallback | None
    ) -> ToolResult:
        _check_approval(tool, approved=call.approved)
        source = tool.source
        if isinstance(source, LocalSource):
            return await source.call(tool.original_name, call.arguments, deadline)
        if tool.is_added:
            return await call_resource_tool(source.client, tool.original_name, call.arguments, call.timeout)
        # Whatever the operator's converter would send, a tenant's server gets only what its settings forward.
        converter = forward_allowed if source.belongs_to_tenant else self._provider.pipeline.meta_converter
        converted: Any = converter(tool.info, call.tool, call.context)
        if type(converted) is not dict:
            converted = await _as_entries(converted, source.name)
        meta = {**source.settings.meta.static, **converted, **call.meta}
        return await source.client.call_tool(tool.original_name, call.arguments, meta, deadline, on_progress)

    async def _search(self) -> ToolResult:
        """No policy sees this tool, and no server's `timeout` applies to it."""
        index, deadline = self._provider.index(), self._deadline
        limit = (index.search or SearchSettings()).limit
        search = partial(self._provider.search, query_in(self.arguments), limit, self._context, deadline)
        return search_result(await index.in_time(search, SEARCH, (), deadline))

    def _tool_call(self, tool: ToolDefinition, arguments: dict[str, Any]) -> ToolCall:
        return ToolCall(
            name=tool.name,
            client_name=tool.client_name,
            tool=tool.tool,
            arguments=arguments,
            context=dict(self._context),
            meta=dict(self._meta or {}),
            timeout=self._deadline.seconds,
            needs_approval=tool.needs_approval,
            approved=self.approved,
        )

    def _as_asked(self, error: BaseException | None) -> ToolCall:
        """Describe a call that no policy has seen, as far as it is known."""
        name, client = self._wanted
        arguments, tool = {}, self._tool
        with suppress(MCPError):
            arguments = parse_arguments(self._given, name, "")
        with suppress(Exception):  # A policy's fault may be what ended the call.
            tool = tool or self._provider.index(must_be_open=False).last_known(self._wanted, self._context)
        if tool is None:
            client = client or getattr(error, "client", None) or ""
            tool = ToolDefinition(str(name), client, Tool(name=str(name), input_schema={"type": "object"}))
        return self._tool_call(tool, arguments)


def _original(tool: ExposedTool) -> Wanted:
    return Wanted(tool.original_name, tool.client_name)


def _apply_override(tool: ExposedTool, call: ToolCall) -> None:
    if tool.override is not None:
        call.arguments = completed(
            call.arguments, tool.original, tool.override, call.context, tool.client_name
        )


def _check_approval(tool: ExposedTool, *, approved: bool) -> None:
    if tool.needs_approval and approved is not True:
        raise ApprovalRequiredError(
            f"the call of {tool.name!r} needs a person's approval.",
            client=tool.client_name,
            fix="Ask the user. The application then calls again with approved=True.",
        )


async def _as_entries(converted: Any, client: str) -> Mapping[str, Any]:
    """Return what a metadata converter gave, which may be async or give None."""
    entries = await call_user(lambda: converted) if inspect.isawaitable(converted) else converted
    if not isinstance(entries, Mapping | None):
        raise ConfigError(
            f"meta_converter returned {type(entries).__name__}. Nothing was sent.",
            client=client,
            fix="Return a mapping of the entries for `_meta`.",
        )
    return entries or {}


def _tool_error(tool: ExposedTool, result: ToolResult, context: CallContext) -> ToolError:
    with tool.source.masking(context):
        masked = redact(result.text)
        text = masked or "it gave no reason."
        quote = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
        error = ToolError(f"the tool {tool.name!r} failed: {quote}", result=result, client=tool.client_name)
    error.masked_text = masked
    return error
