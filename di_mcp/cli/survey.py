"""Lists every client's tools for a command, keeping what a provider would raise or leave out."""

import time
from typing import NamedTuple

from di_mcp.cli import output
from di_mcp.container import MCPContainer
from di_mcp.context import current_context
from di_mcp.errors import MCPError
from di_mcp.runtime import iterate_blocking, run_blocking
from di_mcp.tools.exposure import ExposedTools
from di_mcp.tools.index import NO_TOOLS
from di_mcp.tools.provider import ToolCallbackProvider


class Surveyed(NamedTuple):
    name: str
    is_local: bool
    exposed: ExposedTools
    failure: MCPError | None
    seconds: float
    belongs_to_tenant: bool


def survey(
    container: MCPContainer, provider: ToolCallbackProvider | None = None, *, live: bool = True
) -> list[Surveyed]:
    """Return what each server gives, in config order. With `live`, the lazy ones are asked too."""
    index = (provider or container.tools()).handle.index()
    context, started = current_context(), time.perf_counter()
    sources = run_blocking(index.sources(context))
    with output.starting(
        (each for each in container.clients().values() if each.name in index.own.by_name), container.events()
    ):
        arrived = {
            source: Surveyed(
                source.name,
                source.settings is None,
                exposed,
                failure,
                time.perf_counter() - started,
                source.belongs_to_tenant,
            )
            for listed in iterate_blocking(index.discover(sources, context, live=live))
            for source, exposed, failure in [index.for_caller(listed, context)]
        }
    unusable = index.tenants.last(context).failures if index.tenants else {}
    return [
        *(arrived[source] for source in sources),
        *(
            Surveyed(name, is_local=False, exposed=NO_TOOLS, failure=error, seconds=0, belongs_to_tenant=True)
            for name, error in unusable.items()
        ),
    ]


def report_failures(results: list[Surveyed]) -> bool:
    """Print each failure, and return whether there was one."""
    failures = [result.failure for result in results if result.failure]
    for failure in failures:
        output.error(failure)
    return bool(failures)
