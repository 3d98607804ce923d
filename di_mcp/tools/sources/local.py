"""The application's own functions as a source of tools."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from di_mcp.client import ConnectionInfo
from di_mcp.client.connection.tool_cache import Fetched
from di_mcp.client.operations.tools import Listing
from di_mcp.client.progress import ProgressCallback
from di_mcp.client.timeouts import seconds_left
from di_mcp.context import CallContext
from di_mcp.errors import DuplicateToolNameError, RequestTimeoutError
from di_mcp.redaction import SecretScope
from di_mcp.runtime import Job, OverdueError, Timeout, call_user, within
from di_mcp.tool_result import ToolResult
from di_mcp.tools.local_tool import LOCAL, LocalTool
from di_mcp.tools.policies.names import NamePrefixGenerator, unprefixed_name

_DEFAULT_TIMEOUT = 60.0


class LocalSource:
    name = LOCAL
    settings = pinned = None
    is_required = is_tenants = is_outdated = False

    def __init__(self, functions: Iterable[Callable[..., Any] | LocalTool], secrets: SecretScope) -> None:
        self._secrets = secrets
        self._tools: dict[str, LocalTool] = {}
        for function in functions:
            local = function if isinstance(function, LocalTool) else LocalTool(function)
            if self._tools.setdefault(local.tool.name, local) is not local:
                raise DuplicateToolNameError(
                    f"Two local tools are named {local.tool.name!r}.",
                    fix="Rename one with LocalTool(function, name=...).",
                )
        self._listing = Listing(ConnectionInfo(LOCAL), [local.tool for local in self._tools.values()])

    def cached(self, context: CallContext) -> Listing:
        return self._listing

    def last(self, context: CallContext) -> Fetched:
        return Fetched(self._listing, None)

    def added_tools(self) -> tuple[()]:
        return ()

    def may_expose(self, name: str, generator: NamePrefixGenerator) -> bool:
        return any(unprefixed_name(self._listing.info, tool) == name for tool in self._listing.tools)

    def fetch(
        self, context: CallContext, on_done: Callable[[Job[Fetched]], object], *, wait_for_retry: bool
    ) -> Job[Fetched]:
        raise AssertionError("Local tools are always fresh.")

    def masking(self, context: CallContext) -> AbstractContextManager[object]:
        return self._secrets.entered()

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        meta: Mapping[str, Any] | None,
        seconds: float | None,
        on_progress: ProgressCallback | None,
    ) -> ToolResult:
        whole, left = seconds_left(_DEFAULT_TIMEOUT if seconds is None else seconds, LOCAL)
        timeout = Timeout(f"the call of {name!r}", whole, left)
        try:
            with self._secrets.entered():
                result: ToolResult = await within(timeout, call_user(self._tools[name].run, arguments))
        except OverdueError:
            raise RequestTimeoutError(
                f"{timeout.what} timed out after {whole:g} s. A sync function runs on.",
                client=LOCAL,
                fix="If it needs longer, pass `timeout`.",
            ) from None
        return result


def local_sources(
    functions: Iterable[Callable[..., Any] | LocalTool], secrets: SecretScope
) -> list[LocalSource]:
    listed = list(functions)
    return [LocalSource(listed, secrets)] if listed else []
