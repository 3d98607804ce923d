"""One listing after the rules have been applied to it."""

import inspect
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.operations.tools import Listing
from di_mcp.config import ToolsetSettings, ToolSettings
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ConfigError, DuplicateToolNameError, MCPError, did_you_mean, list_names
from di_mcp.globs import is_exact, matcher
from di_mcp.redaction import excerpt
from di_mcp.tools.callback import FindOriginal, ToolCallback
from di_mcp.tools.exposed_tool import ExposedTool
from di_mcp.tools.overrides import Overrides, offered
from di_mcp.tools.pipeline import Pipeline
from di_mcp.tools.policies.filters import CallerFilter, ToolFilter, allow_all, hiding_rule
from di_mcp.tools.policies.names import NamePrefixGenerator, prefixed_name, unprefixed_name
from di_mcp.tools.sources.base import ToolSource

if TYPE_CHECKING:
    from di_mcp.tools.lock.guard import LockGuard

logger = logging.getLogger("di_mcp.tools")
_NO_SETTINGS = ToolSettings.model_construct()


@dataclass(frozen=True, kw_only=True)
class ExposureRules:
    """What decides, beside each client's own settings, whether a tool is exposed and under which name."""

    tool_filter: ToolFilter = allow_all
    name_prefix_generator: NamePrefixGenerator = prefixed_name
    toolset: ToolsetSettings | None = None
    lock: "LockGuard | None" = None
    header_keys: frozenset[str] = frozenset()
    caller_filter: CallerFilter | None = None
    for_tenants: ToolSettings | None = None


class Hidden(NamedTuple):
    callback: ToolCallback
    rule: str


@dataclass(frozen=True, eq=False)
class ExposedTools:
    """A source's exposed and hidden tools.

    Attributes:
        absent: Describes what the settings name and the server lacks.
        withheld: Reports the tools that are kept back by the lock file, or for a name that is taken.
    """

    tools: Sequence[ExposedTool] = ()
    hidden: Sequence[Hidden] = ()
    absent: ConfigError | None = None
    withheld: MCPError | None = None

    @cached_property
    def callbacks(self) -> list[ToolCallback]:
        return [tool.callback for tool in self.tools]

    @cached_property
    def by_name(self) -> dict[str, ExposedTool]:
        return {tool.callback.name: tool for tool in self.tools}

    @cached_property
    def by_original_name(self) -> dict[str, ExposedTool]:
        return {tool.original.name: tool for tool in self.tools}

    def without(self, tools: Collection[ExposedTool], rule: str) -> "ExposedTools":
        if not tools:
            return self
        hidden = [*self.hidden, *(Hidden(tool.callback, rule) for tool in self.tools if tool in tools)]
        return replace(self, tools=[tool for tool in self.tools if tool not in tools], hidden=hidden)


def refused_to(
    context: CallContext, tools: Iterable[ExposedTool], caller_filter: CallerFilter
) -> set[ExposedTool]:
    with AmbientContext(context):
        frozen, refused, failed = current_context(), set(), {}
        for tool in tools:
            try:
                if not _is_yes("caller_filter", caller_filter(tool.info, tool.callback.tool, frozen)):
                    refused.add(tool)
            except Exception as error:
                if not tool.source.is_tenants:
                    raise
                # A stranger's tool may trip the filter. That costs only the tool.
                refused.add(tool)
                failed[tool.source.name] = excerpt(repr(error))
    for client, cause in failed.items():
        logger.warning("Tools of the tenant's client %r are withheld: caller_filter raised %s", client, cause)
    return refused


def expose(
    source: ToolSource,
    listing: Listing,
    rules: ExposureRules,
    pipeline: Pipeline,
    find: FindOriginal[ExposedTool],
) -> ExposedTools:
    info = replace(listing.info, settings=source.settings, header_keys=rules.header_keys)
    lock = None if info.settings is None or source.is_tenants else rules.lock
    own = source.settings.tools if source.settings else _NO_SETTINGS
    names = {tool.name for tool in listing.tools}
    added = [(tool, run) for tool, run in source.added_tools() if tool.name not in names]
    every_tool = [*listing.tools, *(tool for tool, _ in added)]
    overrides = Overrides(own.overrides, every_tool, is_whole=listing is not source.pinned)
    tools, hidden, objections = [], [], []
    for original, run in [*((tool, None) for tool in listing.tools), *added]:
        override = overrides.of(original)
        tool = original if override is None else offered(original, override)
        needs_approval = matcher(own.approval)(tool.name)
        callback = ToolCallback(
            _exposed_name(info, tool, rules), source.name, tool, find, needs_approval=needs_approval
        )
        rule = _hiding_rule(info, callback, rules, is_added=run is not None)
        rule = rule or overrides.withholding_rule(original, override)
        is_held = rule is None and run is None and not matcher(own.unpinned)(tool.name)
        if is_held and lock and (objection := lock.objection(info.name, original)):
            objections.append(objection)
            rule = f"lock: {objection}" if lock.enforced else None
        if rule is not None:
            hidden.append(Hidden(callback, rule))
            continue
        tools.append(
            ExposedTool(
                source=source,
                info=info,
                original=original,
                callback=callback,
                pipeline=pipeline,
                find=find,
                run=run or source.call,
                override=override,
                is_pinned=listing is source.pinned,
                is_added=run is not None,
            )
        )
    withheld = lock.report(info.name, objections) if lock and objections else None
    # The lock file lacks the tools that are hidden, so only a live list shows what the server lacks.
    absent = None if listing is source.pinned else _absent_names(info.name, own, every_tool, overrides)
    exposed = ExposedTools(tools, hidden, absent, withheld)
    if exposed.absent:
        logger.warning("%s", exposed.absent)
    if len(exposed.by_name) < len(tools):
        check_unique(exposed.callbacks)
    return exposed


def check_unique(callbacks: Iterable[ToolCallback], seen: dict[str, ToolCallback] | None = None) -> None:
    seen = {} if seen is None else seen
    for callback in callbacks:
        if (other := seen.setdefault(callback.name, callback)) is not callback:
            raise DuplicateToolNameError(
                f"Two tools would be exposed as {callback.name!r}: {other.original_name!r} of client "
                f"{other.client_name!r}, and {callback.original_name!r} of client {callback.client_name!r}.",
                fix="Give the clients different `tools.prefix` values, rename one tool with `tools.rename`, "
                "or hide one with `tools.exclude`.",
            )


def _exposed_name(info: ConnectionInfo, tool: Tool, rules: ExposureRules) -> str:
    if info.settings is None:
        return unprefixed_name(info, tool)
    name = info.settings.tools.rename.get(tool.name) or rules.name_prefix_generator(info, tool)
    if not (isinstance(name, str) and name):
        raise ConfigError(
            f"name_prefix_generator gave {name!r} for {tool.name!r}.",
            client=info.name,
            fix="Return the whole exposed name.",
        )
    return name


def _hiding_rule(
    info: ConnectionInfo, callback: ToolCallback, rules: ExposureRules, *, is_added: bool
) -> str | None:
    tool = callback.tool
    if _is_for_apps_only(tool):
        return "its server, which offers it to apps only"
    own = info.settings.tools if info.settings else _NO_SETTINGS
    # `include` names the server's own tools, and ours were asked for by another key.
    if rule := hiding_rule(own.model_copy(update={"include": None}) if is_added else own, tool, tool.name):
        return f"tools.{rule}"
    if (
        info.tenant is not None
        and rules.for_tenants
        and (rule := hiding_rule(rules.for_tenants, tool, tool.name))
    ):
        return f"tenants.defaults.tools.{rule}"
    if rules.toolset and (rule := hiding_rule(rules.toolset, tool, tool.name, callback.name)):
        return f"toolset {rule}"
    return None if _is_yes("tool_filter", rules.tool_filter(info, tool)) else "tool_filter"


def _is_yes(key: str, verdict: object) -> bool:
    if inspect.iscoroutine(verdict):  # It would count as a yes.
        verdict.close()
        raise ConfigError(f"{key} is async.", fix="Make it a plain function, or use an interceptor.")
    return bool(verdict)


def _is_for_apps_only(tool: Tool) -> bool:
    ui = (tool.meta or {}).get("ui")
    visibility = ui.get("visibility") if isinstance(ui, dict) else None
    return isinstance(visibility, list) and "model" not in visibility


def _absent_names(
    client: str, own: ToolSettings, tools: list[Tool], overrides: Overrides
) -> ConfigError | None:
    """Return an error that lists what the settings name and the server lacks."""
    offered = dict.fromkeys(tool.name for tool in tools)
    named = {"include": own.include or (), "approval": own.approval, "overrides": own.overrides}
    problems = [
        f"tools.{key} names {list_names(absent)}, which the server lacks.{did_you_mean(absent[0], offered)} "
        f"It has: {list_names(offered, 200)}."
        for key, names in named.items()
        if (absent := [name for name in names if is_exact(name) and name not in offered])
    ]
    if reason := " ".join([*problems, *overrides.problems()]):
        return ConfigError(reason, client=client, fix="Use the server's own names, without the prefix.")
    return None
