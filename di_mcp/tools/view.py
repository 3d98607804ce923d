"""One listing after the rules have been applied to it."""

import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.config import ToolsetSettings
from di_mcp.errors import ConfigError, DuplicateToolNameError, LockError, did_you_mean, list_names
from di_mcp.globs import is_exact
from di_mcp.tools.callback import ToolCallback
from di_mcp.tools.policies.filters import ToolFilter, allow_all, hiding_rule
from di_mcp.tools.policies.names import NamePrefixGenerator, prefixed_name, unprefixed_name
from di_mcp.tools.sources.base import Listing, Source

if TYPE_CHECKING:
    from di_mcp.tools.lock.guard import LockGuard

logger = logging.getLogger("di_mcp.tools")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What decides, beside each client's own settings, whether a tool is exposed and under which name."""

    tool_filter: ToolFilter = allow_all
    name_prefix_generator: NamePrefixGenerator = prefixed_name
    toolset: ToolsetSettings | None = None
    lock: "LockGuard | None" = None
    header_keys: frozenset[str] = frozenset()


class Hidden(NamedTuple):
    callback: ToolCallback
    rule: str


@dataclass(eq=False)
class View:
    """A source's exposed and hidden tools.

    Attributes:
        absent: Describes the exact names in `include` that the server lacks.
        withheld: Reports the tools that the lock file keeps back.
    """

    callbacks: list[ToolCallback] = field(default_factory=list)
    hidden: list[Hidden] = field(default_factory=list)
    absent: ConfigError | None = None
    withheld: LockError | None = None

    @cached_property
    def by_name(self) -> dict[str, ToolCallback]:
        return {callback.name: callback for callback in self.callbacks}

    @cached_property
    def by_original_name(self) -> dict[str, ToolCallback]:
        return {callback.tool.name: callback for callback in self.callbacks}


def build_view(
    source: Source,
    listing: Listing,
    rules: Rules,
    new_callback: Callable[[Source, ConnectionInfo, Tool, str], ToolCallback],
) -> View:
    info = replace(listing.info, settings=source.settings, header_keys=rules.header_keys)
    view = View(absent=_absent_names(info, listing.tools))
    objections = []
    for tool in listing.tools:
        callback = new_callback(source, info, tool, _exposed_name(info, tool, rules))
        rule = _hiding_rule(info, callback, rules)
        if (
            rule is None
            and rules.lock
            and info.settings
            and (objection := rules.lock.objection(info.name, tool))
        ):
            objections.append(objection)
            rule = f"lock: {objection}" if rules.lock.enforced else None
        if rule is None:
            view.callbacks.append(callback)
        else:
            view.hidden.append(Hidden(callback, rule))
    if rules.lock and objections:
        view.withheld = rules.lock.report(info.name, objections)
    if view.absent:
        logger.warning("%s", view.absent)
    if len(view.by_name) < len(view.callbacks):
        check_unique(view.callbacks)
    return view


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


def _exposed_name(info: ConnectionInfo, tool: Tool, rules: Rules) -> str:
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


def _hiding_rule(info: ConnectionInfo, callback: ToolCallback, rules: Rules) -> str | None:
    tool = callback.tool
    if info.settings and (rule := hiding_rule(info.settings.tools, tool, tool.name)):
        return f"tools.{rule}"
    if rules.toolset and (rule := hiding_rule(rules.toolset, tool, tool.name, callback.name)):
        return f"toolset {rule}"
    verdict: object = rules.tool_filter(info, tool)
    if inspect.iscoroutine(verdict):  # It would count as a yes.
        verdict.close()
        raise ConfigError("tool_filter is async.", fix="Make it a plain function, or use an interceptor.")
    return None if verdict else "tool_filter"


def _absent_names(info: ConnectionInfo, tools: list[Tool]) -> ConfigError | None:
    names = dict.fromkeys(tool.name for tool in tools)
    included = (info.settings and info.settings.tools.include) or ()
    absent = [name for name in included if is_exact(name) and name not in names]
    if not absent:
        return None
    return ConfigError(
        f"tools.include names {list_names(absent)}, which the server lacks.{did_you_mean(absent[0], names)} "
        f"It has: {list_names(names, 200)}.",
        client=info.name,
        fix="Use the server's own names, without the prefix.",
    )
