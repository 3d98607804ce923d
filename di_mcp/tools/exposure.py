"""A source's tools as a provider offers them: named, filtered, and with overrides applied."""

import inspect
import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.client.operations.listing import Listing
from di_mcp.config import ToolOverride, ToolsetSettings, ToolSettings
from di_mcp.context import AmbientContext, CallContext, current_context
from di_mcp.errors import ConfigError, DuplicateToolNameError, MCPError, did_you_mean, list_names
from di_mcp.extras import check_function
from di_mcp.globs import is_exact, matcher
from di_mcp.logs import about
from di_mcp.redaction import excerpt
from di_mcp.tools.interceptors import Interceptor
from di_mcp.tools.overrides import Overrides, offered, visible
from di_mcp.tools.policies import (
    CallerFilter,
    NamePrefixGenerator,
    ToolFilter,
    allow_all,
    hiding_rule,
    prefixed_name,
    unprefixed_name,
)
from di_mcp.tools.sources import ToolSource

if TYPE_CHECKING:
    from di_mcp.tools.lock.file import LockGuard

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

    def __post_init__(self) -> None:
        check_function("tool_filter", self.tool_filter, "info", "tool")
        check_function("name_prefix_generator", self.name_prefix_generator, "info", "tool")
        if self.caller_filter is not None:
            check_function("caller_filter", self.caller_filter, "info", "tool", "context")


class ToolDefinition:
    """A tool as a provider offers it.

    Attributes:
        name: The exposed name.
        client_name: The client that offers the tool, or "local".
        tool: The server's definition, with `tools.overrides` applied.
        needs_approval: Whether a call needs a person's yes.
    """

    def __init__(self, name: str, client_name: str, tool: Tool, *, needs_approval: bool = False) -> None:
        self.name = name
        self.client_name = client_name
        self.tool = tool
        self.needs_approval = needs_approval

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It stands for live connections, which have no copy.

    @property
    def original_name(self) -> str:
        """The tool's name on its server."""
        return self.tool.name

    @property
    def description(self) -> str:
        """The tool's description, or else its title, or else ""."""
        return self.tool.description or self.tool.title or ""

    @cached_property
    def input_schema(self) -> dict[str, Any]:
        """The whole schema, with the `type` and `properties` that model APIs insist on. Do not change it."""
        schema = self.tool.input_schema
        return {
            **schema,
            "type": schema.get("type") or "object",
            "properties": schema.get("properties") or {},
        }


class ExposedTool(ToolDefinition):
    """One tool of one listing, with all that a call of it needs.

    Attributes:
        original: The server's definition, which the lock pins.
        is_pinned: It comes from the lock file, and its server has not been asked.
        is_added: di-mcp adds it to the server's tools.
    """

    def __init__(
        self,
        source: ToolSource,
        info: ConnectionInfo,
        original: Tool,
        override: ToolOverride | None,
        rules: ExposureRules,
        *,
        is_pinned: bool,
        is_added: bool,
    ) -> None:
        tool = original if override is None else offered(original, override)
        needs_approval = source.settings is not None and matcher(source.settings.tools.approval)(tool.name)
        super().__init__(_exposed_name(info, tool, rules), source.name, tool, needs_approval=needs_approval)
        self.source = source
        self.info = info
        self.original = original
        self.override = override
        self.is_pinned = is_pinned
        self.is_added = is_added

    @cached_property
    def validation(self) -> Interceptor | None:
        """The check behind `tools.validate`, if that is set."""
        if self.info.settings is None or not self.info.settings.tools.validate_:
            return None
        from di_mcp.tools.validation import SchemaValidation

        arguments = self.override.arguments if self.override else {}
        return SchemaValidation({name for name in arguments if arguments[name].is_hidden}, self.source)

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as they would be sent, without the hidden ones."""
        return arguments if self.override is None else visible(arguments, self.original, self.override)


class Hidden(NamedTuple):
    tool: ExposedTool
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
    info: ConnectionInfo | None = None

    @cached_property
    def by_name(self) -> dict[str, ExposedTool]:
        return {tool.name: tool for tool in self.tools}

    @cached_property
    def by_original_name(self) -> dict[str, ExposedTool]:
        return {tool.original.name: tool for tool in self.tools}

    def get(self, name: str, client: str | None) -> ExposedTool | None:
        """Return the tool of that exposed name, or if a `client` is named, of that original name."""
        return (self.by_name if client is None else self.by_original_name).get(name)

    def without(self, tools: Collection[ExposedTool], rule: str) -> "ExposedTools":
        if not tools:
            return self
        hidden = [*self.hidden, *(Hidden(tool, rule) for tool in self.tools if tool in tools)]
        return replace(self, tools=[tool for tool in self.tools if tool not in tools], hidden=hidden)


def refused_to(
    context: CallContext, tools: Iterable[ExposedTool], caller_filter: CallerFilter
) -> set[ExposedTool]:
    """Return the tools that `caller_filter` hides from the caller with that context."""
    with AmbientContext(context):
        frozen, refused, failed = current_context(), set(), {}
        for tool in tools:
            try:
                if not _is_yes("caller_filter", caller_filter(tool.info, tool.tool, frozen)):
                    refused.add(tool)
            except Exception as error:
                if not tool.source.belongs_to_tenant:
                    raise
                # A stranger's tool may trip the filter. That costs only the tool.
                refused.add(tool)
                failed[tool.source] = excerpt(repr(error))
    for source, cause in failed.items():
        with about(source.subject_in(context)):
            logger.warning("Tools of the client %r are withheld: caller_filter raised %s", source.name, cause)
    return refused


def expose(source: ToolSource, listing: Listing, rules: ExposureRules) -> ExposedTools:
    """Apply every rule that is the same for all callers."""
    info = replace(listing.info, settings=source.settings, header_keys=rules.header_keys)
    lock = None if info.settings is None or source.belongs_to_tenant else rules.lock
    own = source.settings.tools if source.settings else _NO_SETTINGS
    names, is_pinned = {tool.name for tool in listing.tools}, listing is source.pinned
    every_tool = [*listing.tools, *(tool for tool in source.added_tools() if tool.name not in names)]
    overrides = Overrides(own.overrides, every_tool, is_complete=not is_pinned)
    tools, hidden, objections = [], [], []
    for original in every_tool:
        override, is_added = overrides.of(original), original.name not in names
        tool = ExposedTool(source, info, original, override, rules, is_pinned=is_pinned, is_added=is_added)
        rule = _hiding_rule(tool, rules) or overrides.withholding_rule(original, override)
        is_locked = rule is None and not is_added and not matcher(own.unpinned)(original.name)
        if is_locked and lock and (objection := lock.objection(info.name, original)):
            objections.append(objection)
            rule = f"lock: {objection}" if lock.enforced else None
        if rule is None:
            tools.append(tool)
        else:
            hidden.append(Hidden(tool, rule))
    withheld = lock.report(info.name, objections) if lock and objections else None
    # The lock file lacks the tools that are hidden, so only a live list shows what the server lacks.
    absent = None if is_pinned else _absent_names(info.name, own, every_tool, overrides)
    exposed = ExposedTools(tools, hidden, absent, withheld, info)
    if exposed.absent:
        logger.warning("%s", exposed.absent)
    if len(exposed.by_name) < len(tools):
        check_unique(tools)
    return exposed


def check_unique(tools: Iterable[ToolDefinition], seen: dict[str, ToolDefinition] | None = None) -> None:
    seen = {} if seen is None else seen
    for tool in tools:
        if (other := seen.setdefault(tool.name, tool)) is not tool:
            raise DuplicateToolNameError(
                f"Two tools would be exposed as {tool.name!r}: {other.original_name!r} of client "
                f"{other.client_name!r}, and {tool.original_name!r} of client {tool.client_name!r}.",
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


def _hiding_rule(exposed: ExposedTool, rules: ExposureRules) -> str | None:
    info, tool, is_added = exposed.info, exposed.tool, exposed.is_added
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
    if rules.toolset and (rule := hiding_rule(rules.toolset, tool, tool.name, exposed.name)):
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
