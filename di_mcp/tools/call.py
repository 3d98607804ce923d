"""One call through a provider: lookup, interceptors, approval, metadata, the source, and the record."""

import inspect
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from mcp_types import Tool

from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.handle import ProgressCallback
from di_mcp.client.operations.paused import Resume
from di_mcp.config.models.sections import SearchSettings
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ApprovalRequiredError, ConfigError, MCPError, ToolError, UsageError, after_sending
from di_mcp.logs import about_caller
from di_mcp.redaction import LONGEST_QUOTED, redact
from di_mcp.runtime import Deadline, call_user
from di_mcp.tool_result import ToolResult
from di_mcp.tools.exposure import ExposedTool, ToolDefinition
from di_mcp.tools.handle import ProviderHandle
from di_mcp.tools.index import Wanted
from di_mcp.tools.interceptors import Pipeline, ToolCall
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
        wanted, given: The tool and the arguments, as the caller gave them.
        tool: What `find` has found.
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
        if meta is not None and not isinstance(meta, Mapping):
            raise UsageError(f"`meta` must be a mapping, not {type(meta).__name__}.")
        self.arguments: dict[str, Any] = {}
        self.approved = approved
        self._provider = provider
        self.wanted = wanted
        self.given = arguments
        self.context = current_context(context)
        self._meta = meta or {}
        self._deadline = Deadline(timeout)
        self.tool: ToolDefinition | None = None
        self._on_progress: ProgressCallback | None = None
        self._resume: Resume | None = None
        self._is_postponed = False
        self._record: ToolCall | None = None
        self._result: ToolResult | None = None

    def __enter__(self) -> Self:
        self._started, self._in_context = time.perf_counter(), AmbientContext(self.context)
        self._in_context.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if (signal := self._provider.pipeline.events.tool_called).receivers and not self._is_postponed:
                call, duration = self._record or self.as_asked(error), time.perf_counter() - self._started
                tenant = self.context.get(self._provider.tenant_key)
                signal.send(
                    call.client_name,
                    tenant=tenant,
                    call=call,
                    result=self._result,
                    error=error,
                    duration=duration,
                )
        finally:
            self._in_context.__exit__()

    async def find(self) -> ToolDefinition:
        """Return the tool that would really run, also behind `call_tool`."""
        if self.tool is None:
            wanted = self.wanted
            if wanted.client is None and wanted.name in META_TOOLS and self._provider.index().search:
                if wanted.name == SEARCH:
                    self.tool = META_TOOLS[SEARCH]
                else:
                    name, self.given = inner_call(self.given)
                    wanted = self.wanted = Wanted(name, None)
            tool = self.tool = self.tool or await self._provider.find(wanted, self.context, self._deadline)
            self.arguments = parse_arguments(self.given, tool.name, tool.client_name)
        return self.tool

    async def needs_approval(self) -> bool:
        """Tell whether the call still needs a person's yes. Nothing runs, and no `lazy` server is started."""
        tool = await self.find()
        if not isinstance(tool, ExposedTool) or self.approved is True:
            return False
        return tool.needs_approval or (await self._judged(tool, self._provider.pipeline)).needs_approval

    def postpone(self) -> None:
        """Send no `tool_called`, since the call will be made anew once a person has decided."""
        self._is_postponed = True

    async def run(
        self, on_progress: ProgressCallback | None = None, resume: Resume | None = None
    ) -> ToolResult:
        """Return the tool's result, or raise a `ToolError` if that is a failure."""
        tool, pipeline = await self.find(), self._provider.pipeline
        if resume is not None and not (
            isinstance(tool, ExposedTool) and tool.source.settings and not tool.is_added
        ):
            raise UsageError(f"The tool {tool.name!r} never pauses, so it cannot be resumed.")
        if not isinstance(tool, ExposedTool):
            self._result = await self._search()
            return self._result
        if tool.is_pinned:  # Every policy is to judge the live definition.
            if not pipeline.interceptors and tool.needs_approval and self.approved is not True:
                raise approval_required(tool)  # A call that nothing can approve starts no server.
            tool = self.tool = await self._provider.find(
                _original(tool), self.context, self._deadline, live=True
            )
        self._on_progress, self._resume = on_progress, resume
        call = self._record = await self._judged(tool, pipeline)
        if pipeline.interceptors:
            self._result = await self._intercepted(tool, pipeline, call)
        else:
            self._result = await self._send(tool, pipeline, self._deadline, call)
        if self._result.is_error:
            raise _tool_error(tool, self._result, call.context)
        return self._result

    def as_asked(self, error: BaseException | None) -> ToolCall:
        """Describe a call that no policy has seen, as far as it is known."""
        name, client = self.wanted
        arguments, tool = {}, self.tool
        with suppress(MCPError):
            arguments = parse_arguments(self.given, name, "")
        with suppress(Exception):  # A policy's fault may be what ended the call.
            tool = tool or self._provider.index(must_be_open=False).last_known(self.wanted, self.context)
        if tool is None:
            client = client or getattr(error, "client", None) or ""
            tool = ToolDefinition(str(name), client, Tool(name=str(name), input_schema={"type": "object"}))
        return self._tool_call(tool, arguments, None)

    async def _judged(
        self, tool: ExposedTool, pipeline: Pipeline, passed_on: ToolCall | None = None
    ) -> ToolCall:
        """Return a copy of the call as policies see it: with what will be sent, and its need of approval."""
        call = self._tool_call(tool, self.arguments, passed_on)
        if tool.override is not None:
            call.arguments = completed(
                call.arguments, tool.original, tool.override, call.context, tool.client_name
            )
        if (policy := pipeline.approval_policy) and not call.needs_approval:
            call.needs_approval = call.approved is not True and bool(await call_user(policy, call))
        return call

    async def _intercepted(self, judged: ExposedTool, first: Pipeline, call: ToolCall) -> ToolResult:
        """Run the interceptors. They may change the call, take long, or pass it on twice."""
        may_have_run = False

        async def send(passed_on: ToolCall) -> ToolResult:
            nonlocal may_have_run
            tool, pipeline, given = judged, self._provider.pipeline, self._deadline
            deadline = Deadline(passed_on.timeout, given.spent if passed_on.timeout == given.seconds else 0.0)
            with AmbientContext(passed_on.context):
                if tool.source.is_outdated:
                    tool = await self._provider.find(_original(tool), passed_on.context, deadline)
                call = self._record = await self._judged(tool, pipeline, passed_on)
                try:
                    result = await self._send(tool, pipeline, deadline, call)
                except BaseException as error:
                    may_have_run |= getattr(error, "may_have_run", True)
                    raise
            may_have_run = True
            return result

        try:
            return await first.intercept(call, send)
        except MCPError as error:
            if may_have_run and not error.may_have_run:  # An interceptor may raise any error after the run.
                raise after_sending(error.copy()) from error
            raise

    def _send(
        self, tool: ExposedTool, pipeline: Pipeline, deadline: Deadline, call: ToolCall
    ) -> Awaitable[ToolResult]:
        if deadline.seconds is None and tool.override is not None:
            deadline.seconds = tool.override.timeout
        if tool.validation is None:
            return self._deliver(tool, pipeline, deadline, call)
        return tool.validation(call, partial(self._deliver, tool, pipeline, deadline))

    async def _deliver(
        self, tool: ExposedTool, pipeline: Pipeline, deadline: Deadline, call: ToolCall
    ) -> ToolResult:
        if call.needs_approval and call.approved is not True:
            raise approval_required(tool)
        source = tool.source
        if isinstance(source, LocalSource):
            with about_caller(call.context, self._provider.tenant_key, source.name):
                return await source.call(tool.original_name, call.arguments, deadline)
        if tool.is_added:
            return await call_resource_tool(source.client, tool.original_name, call.arguments, deadline.left)
        # Whatever the operator's converter would send, a tenant's server gets only what its settings forward.
        converter = forward_allowed if source.belongs_to_tenant else pipeline.meta_converter
        converted: Any = converter(tool.info, call.tool, call.context)
        if type(converted) is not dict:
            converted = await _as_entries(converted, source.name)
        meta = {**source.settings.meta.static, **converted, **call.meta}
        return await source.client.call_tool(
            tool.original_name, call.arguments, meta, deadline, self._on_progress, self._resume
        )

    async def _search(self) -> ToolResult:
        """Run `search_tools`, without interceptors or a client's timeout."""
        index, deadline = self._provider.index(), self._deadline
        limit = (index.search or SearchSettings()).limit
        search = partial(self._provider.search, query_in(self.arguments), limit, self.context, deadline)
        return search_result(await index.within_deadline(search, SEARCH, (), deadline))

    def _tool_call(
        self, tool: ToolDefinition, arguments: dict[str, Any], passed_on: ToolCall | None
    ) -> ToolCall:
        return ToolCall(
            name=tool.name,
            client_name=tool.client_name,
            tool=tool.tool,
            needs_approval=tool.needs_approval,
            arguments=dict(passed_on.arguments if passed_on else arguments),
            context=dict(passed_on.context if passed_on else self.context),
            meta=dict(passed_on.meta if passed_on else self._meta),
            timeout=passed_on.timeout if passed_on else self._deadline.seconds,
            approved=passed_on.approved if passed_on else self.approved,
        )


def _original(tool: ExposedTool) -> Wanted:
    return Wanted(tool.original_name, tool.client_name)


def approval_required(tool: ToolDefinition) -> ApprovalRequiredError:
    return ApprovalRequiredError(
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
        text = redact(result.text[:LONGEST_QUOTED]) or "it gave no reason."
        quote = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
        return ToolError(f"the tool {tool.name!r} failed: {quote}", result=result, client=tool.client_name)
