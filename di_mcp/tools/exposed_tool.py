"""One exposed tool, and the way of a call to it: interceptors, validation, metadata, the source, and back."""

import inspect
import time
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.arguments import Arguments, parse_arguments
from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.progress import ProgressCallback
from di_mcp.config import ToolOverride
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ApprovalRequiredError, ToolError
from di_mcp.redaction import redact
from di_mcp.runtime import Channel, Job, call_user
from di_mcp.tool_result import ToolResult
from di_mcp.tools.call_lookup import CallLookup
from di_mcp.tools.callback import FindOriginal, ToolCallback
from di_mcp.tools.overrides import completed, visible
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.policies.interceptors import Interceptor, ToolCall
from di_mcp.tools.policies.meta import MetaConverter, forward_allowed, forward_nothing
from di_mcp.tools.sources.base import Run, ToolSource

_QUOTED_CHARACTERS = 2000


@dataclass(eq=False, kw_only=True)
class ExposedTool:
    """One tool of one source.

    Attributes:
        original: The server's definition, which the lock pins.
        callback: The name and the definition that we offer.
        find: Gives a client's tool, by its original name, as the provider has it now.
        is_pinned: It comes from the lock file, and its server has not been asked.
        is_added: It is ours, and not the server's.
    """

    source: ToolSource
    info: ConnectionInfo
    original: Tool
    callback: ToolCallback
    pipeline: Pipeline
    find: FindOriginal["ExposedTool"]
    run: Run
    override: ToolOverride | None = None
    is_pinned: bool = False
    is_added: bool = False

    async def invoke(
        self,
        arguments: Arguments,
        context: CallContext | None,
        meta: Mapping[str, Any] | None,
        timeout: float | None,
        on_progress: ProgressCallback | None,
        *,
        approved: bool,
    ) -> ToolResult:
        if context:
            with AmbientContext(current_context(context)):
                return await self.invoke(arguments, None, meta, timeout, on_progress, approved=approved)
        if self.is_pinned:  # Every policy is to judge the live definition.
            live = await self._live(timeout, approved=approved)
            return await live.invoke(arguments, None, meta, timeout, on_progress, approved=approved)
        callback = self.callback
        arguments = parse_arguments(arguments, callback.name, callback.client_name)
        if self._goes_as_given and not self.pipeline.events.tool_called.receivers:
            result = await self.run(self.original.name, arguments, meta, timeout, on_progress)
            if result.is_error:
                raise self._tool_error(result, current_context())
            return result
        call = ToolCall(
            name=callback.name,
            client_name=callback.client_name,
            tool=callback.tool,
            arguments=arguments,
            context=dict(current_context()),
            meta=dict(meta or {}),
            timeout=timeout,
            needs_approval=callback.needs_approval,
            approved=approved,
        )
        return await self._through_policies(call, on_progress)

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as they would be sent, without the hidden ones."""
        return arguments if self.override is None else visible(arguments, self.original, self.override)

    def send(self, call: ToolCall, on_progress: ProgressCallback | None) -> Awaitable[ToolResult]:
        """Add what the settings add, and hand the call to the source. `_goes_as_given` mirrors this."""
        if self.callback.needs_approval:
            self._check_approval(approved=call.approved)
        if self.override is not None:
            call.arguments = self._completed(call, self.override)
        converted: Any = self._meta_converter(self.info, call.tool, call.context)
        if type(converted) is not dict and inspect.isawaitable(converted):
            return self._send_once_converted(call, converted, on_progress)
        return self._send_with(call, converted, on_progress)

    @cached_property
    def _goes_as_given(self) -> bool:
        """Whether no policy would see or change a call, which then needs no `ToolCall`."""
        meta = self.info.settings.meta if self.info.settings else None
        adds_meta = self._meta_converter not in (forward_allowed, forward_nothing) or (
            meta is not None and (meta.forward or meta.static)
        )
        is_checked = self.pipeline.interceptors or self._validation or self.callback.needs_approval
        return not (adds_meta or is_checked or self.override)

    @cached_property
    def _meta_converter(self) -> MetaConverter:
        if self.info.settings is None:
            return forward_nothing
        # Whatever the operator's converter would send, a tenant's server gets only what its settings forward.
        return self.pipeline.meta_converter if self.info.tenant is None else forward_allowed

    @cached_property
    def _validation(self) -> Interceptor | None:
        if self.info.settings is None or not self.info.settings.tools.validate_:
            return None
        from di_mcp.tools.policies.validation import SchemaValidation

        arguments = self.override.arguments if self.override else {}
        return SchemaValidation(
            {name for name in arguments if arguments[name].is_hidden}, self.source.masking
        )

    async def _through_policies(self, call: ToolCall, on_progress: ProgressCallback | None) -> ToolResult:
        started = time.perf_counter()
        result = None
        try:
            if self.override is not None:  # Here too, so that policies see what will be sent.
                call.arguments = self._completed(call, self.override)
            if self.pipeline.interceptors or self._validation:
                send = partial(self._send_intercepted, on_progress)
                result = await self.pipeline.intercept(call, self._validation, send)
            else:
                result = await self.send(call, on_progress)
            if result.is_error:
                raise self._tool_error(result, call.context)
        except BaseException as error:
            self.pipeline.announce(call, result, error, started)
            raise
        self.pipeline.announce(call, result, None, started)
        return result

    async def _send_intercepted(self, on_progress: ProgressCallback | None, call: ToolCall) -> ToolResult:
        tool = self
        with AmbientContext(call.context):  # An interceptor may have changed it.
            if self.source.is_outdated:  # The newest rules decide.
                tool = await self.find(self.original.name, call.context, call.timeout, self.source.name)
            return await tool.send(call, on_progress)

    def _completed(self, call: ToolCall, override: ToolOverride) -> dict[str, Any]:
        return completed(call.arguments, self.original, override, call.context, call.client_name)

    async def _live(self, timeout: float | None, *, approved: bool) -> "ExposedTool":
        if not self.pipeline.interceptors:  # A call that nothing can approve starts no server.
            self._check_approval(approved=approved)
        lookup = CallLookup(lambda: [self.source], current_context(), timeout)
        return await lookup.wait(self.callback.name, self._ask_server)

    async def _ask_server(self) -> "ExposedTool":
        done: Channel[Job[Fetched]] = Channel(1)
        job = self.source.fetch(current_context(), done.put, wait_for_retry=True)
        try:
            failure = (await anext(done)).result().failure
        finally:
            job.cancel()
        if failure:
            raise failure.copy()
        tool = await self.find(self.original.name, current_context(), None, self.source.name)
        return replace(tool, is_pinned=False)

    def _check_approval(self, *, approved: bool) -> None:
        if self.callback.needs_approval and approved is not True:
            raise ApprovalRequiredError(
                f"the call of {self.callback.name!r} needs a person's approval.",
                client=self.callback.client_name,
                fix="Ask the user. The application then calls again with approved=True.",
            )

    def _send_with(
        self, call: ToolCall, converted: Mapping[str, Any] | None, on_progress: ProgressCallback | None
    ) -> Awaitable[ToolResult]:
        settings, meta = self.info.settings, call.meta
        if settings is not None and (converted or settings.meta.static):
            meta = {**settings.meta.static, **(converted or {}), **meta}
        return self.run(call.tool.name, call.arguments, meta, call.timeout, on_progress)

    async def _send_once_converted(
        self, call: ToolCall, converting: Awaitable[Any], on_progress: ProgressCallback | None
    ) -> ToolResult:
        return await self._send_with(call, await call_user(lambda: converting), on_progress)

    def _tool_error(self, result: ToolResult, context: CallContext) -> ToolError:
        with self.source.masking(context):
            masked = redact(result.text)
            text = masked or "it gave no reason."
            quote = text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
            error = ToolError(
                f"the tool {self.callback.name!r} failed: {quote}", result=result, client=self.source.name
            )
        error.masked_text = masked
        return error
