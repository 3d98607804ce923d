"""The tools that a model is offered, each repaired once for each API."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from di_mcp.integrations.limits import Limits
from di_mcp.integrations.schemas import Repaired, UnrepairableError, repair
from di_mcp.runtime.pacing import Steps
from di_mcp.tools.exposure import ToolDefinition

logger = logging.getLogger("di_mcp.integrations")


class Offer(NamedTuple):
    """A tool, with its input schema as the API takes it."""

    callback: ToolDefinition
    schema: dict[str, Any]


@dataclass
class _Cached:
    repairs: dict[Limits, Repaired | None] = field(default_factory=dict)
    warned_of_count: set[Limits] = field(default_factory=set)


# A callback lasts as long as its server's list, and so does its entry.
_cache: WeakKeyDictionary[ToolDefinition, _Cached] = WeakKeyDictionary()


async def offers(callbacks: Iterable[ToolDefinition], limits: Limits) -> list[Offer]:
    """Return the tools that the API takes, each with a copy of its schema.

    They are sorted by name, since any other order would empty the vendor's prompt cache.
    """
    taken, offered, steps = [], [], Steps()
    for callback in sorted(callbacks, key=lambda each: each.name):
        await steps.next()
        if (repaired := _repaired(callback, limits)) is not None:
            taken.append((callback, repaired.schema))
    # Copied only now. Among the repairs, which are kept, their memory could not go back to the system.
    for callback, schema in taken:
        await steps.next()
        offered.append(Offer(callback, json.loads(schema)))
    _warn_if_too_many(offered, limits)
    return offered


def with_original_names(tool: ToolDefinition, arguments: dict[str, Any], limits: Limits) -> dict[str, Any]:
    """Return a model's arguments under the names that the tool knows."""
    if (repaired := _repaired(tool, limits)) is None:
        return arguments
    return {repaired.original_names.get(name, name): value for name, value in arguments.items()}


def _warn_if_too_many(offered: list[Offer], limits: Limits) -> None:
    if limits.most_tools is None or len(offered) <= limits.most_tools:
        return
    # It is noted with the first tool too many, so that a new list gets a new warning.
    warned = _cache[offered[limits.most_tools].callback].warned_of_count
    if limits not in warned:
        warned.add(limits)
        logger.warning(
            "%d tools are offered, and %s refuses a request with more than %d. "
            "Use a toolset with `search: true`, or offer fewer with `tools.include`.",
            len(offered),
            limits.name,
            limits.most_tools,
        )


def _repaired(callback: ToolDefinition, limits: Limits) -> Repaired | None:
    repairs = (_cache.get(callback) or _cache.setdefault(callback, _Cached())).repairs
    if limits not in repairs:
        try:
            repairs[limits] = repair(callback.input_schema, limits)
        except UnrepairableError as error:
            repairs[limits] = None
            logger.warning(
                "The tool %r is not offered to the model, since %s. Its server has to mend that; "
                "`tools.exclude` ends this warning.",
                callback.name,
                error,
            )
    return repairs[limits]
