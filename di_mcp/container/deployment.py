"""Everything that one version of the settings and the policies stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from di_mcp.auth.access import TokenStorage
from di_mcp.client.caller import Selection
from di_mcp.client.entry import ClientSet, EntryFactory
from di_mcp.client.operations.listing import Listing
from di_mcp.client.spec import Shared
from di_mcp.config import MCPSettings, ToolsetSettings, credential_keys
from di_mcp.container.policies import Policies
from di_mcp.events import MCPEvents
from di_mcp.runtime import Runtime
from di_mcp.tools.exposure import ExposureRules
from di_mcp.tools.handle import ToolPolicies
from di_mcp.tools.interceptors import Pipeline
from di_mcp.tools.kept_results import KeptResults
from di_mcp.tools.local_tool import LOCAL
from di_mcp.tools.search.meaning import Embedder, Embeddings
from di_mcp.tools.sources import local_sources
from di_mcp.tools.tenants import LOOKUP_FAILURE, Tenancy, TenantDirectory

if TYPE_CHECKING:
    from di_mcp.tools.lock.file import LockGuard


@dataclass(frozen=True, eq=False)
class Deployment(ClientSet):
    """Never changed. A reload builds the next one.

    Attributes:
        no_tools: For a toolset that somebody holds, and that a reload has removed.
        factory: Makes the operator's entries, as `tenants_factory` makes the tenants'.
    """

    settings: MCPSettings
    tools: ToolPolicies
    toolsets: Mapping[str, ToolPolicies]
    no_tools: ToolPolicies
    tenancy: Tenancy | None
    factory: EntryFactory
    tenants_factory: EntryFactory

    def apply(self, selection: Selection) -> None:
        """On the I/O loop, do what the selection says to the operator's clients and the tenants'."""
        for entry in self.entries.values():
            entry.pool.apply(selection)
        if self.tools.tenants is not None:
            self.tools.tenants.apply(selection)


class ReloadableDeployment(Protocol):
    @property
    def current(self) -> Deployment: ...


def build_deployment(
    settings: MCPSettings,
    policies: Policies,
    previous: Deployment | None,
    *,
    runtime: Runtime,
    events: MCPEvents,
    owner: ReloadableDeployment,
) -> Deployment:
    """It starts nothing and changes nothing, so a failure costs nothing. Pools that can stay are reused."""
    redis_url = settings.redis_url.get_secret_value() if settings.redis_url else None
    # The I/O loop gets the signals alone, since the container's own object leads back to the container.
    signals = MCPEvents()
    vars(signals).update(vars(events))
    factory = EntryFactory(
        runtime=runtime,
        shared=previous.factory.shared if previous else Shared(runtime, redis_url),
        events=signals,
        owner=owner,
        handlers=policies.handlers,
        client_info=settings.client_info.model_dump(mode="json", exclude_none=True),
        http_client_factory=policies.http_client_factory,
        http_client_origin=(policies.http_client_override, settings.http_client_factory),
        token_storage=TokenStorage(redis_url, tuple(key.get_secret_value() for key in settings.token_keys)),
        shutdown_grace=settings.shutdown_grace,
        tenant_key=settings.tenants.key,
        transport_factories=policies.transport_factories,
    )
    old = previous.entries if previous else {}
    entries = {
        name: factory.build(name, own, old.get(name)) for name, own in settings.clients.items() if own.enabled
    }
    header_keys = frozenset[str]().union(
        *map(credential_keys, [*settings.clients.values(), settings.tenants.defaults])
    )
    runtime.secrets.add(settings.__secrets__())
    tenants_factory = replace(
        factory,
        handlers=replace(policies.handlers, roots=None, sampling=None),
        http_client_factory=policies.tenants_http_client_factory,
        http_client_origin=settings.tenants.http_client_factory,
    )
    tenancy = _tenancy(settings, policies, tenants_factory)
    directory = previous.tools.tenants if previous and tenancy else None
    if tenancy and (directory is None or directory.settings != settings.tenants):
        directory = TenantDirectory(
            settings.tenants, lambda: owner.current.tenancy or tenancy, runtime, events
        )
    guard, pinned = _from_lock_file(settings)
    tools = ToolPolicies(
        ExposureRules(
            tool_filter=policies.tool_filter,
            name_prefix_generator=policies.name_prefix_generator,
            lock=guard,
            caller_filter=policies.caller_filter,
            for_tenants=settings.tenants.defaults.tools,
        ),
        Pipeline(tuple(policies.interceptors), policies.meta_converter, events, policies.approval_policy),
        local_sources(policies.local_tools, runtime.secrets),
        directory,
        pinned,
        _embeddings(policies.embedder, previous),
        settings.results,
        _kept_results(settings, redis_url, previous),
        settings.tenants.key,
    )

    def subset(toolset: ToolsetSettings) -> ToolPolicies:
        return replace(tools, rules=replace(tools.rules, toolset=toolset))

    toolsets = {name: subset(toolset) for name, toolset in settings.toolsets.items()}
    no_tools = subset(ToolsetSettings.model_construct(clients=()))
    return Deployment(
        entries, header_keys, settings, tools, toolsets, no_tools, tenancy, factory, tenants_factory
    )


def _tenancy(settings: MCPSettings, policies: Policies, factory: EntryFactory) -> Tenancy | None:
    if policies.tenant_clients is None:
        return None
    reserved = frozenset([*settings.clients, LOCAL, LOOKUP_FAILURE])
    return Tenancy(policies.tenant_clients, factory, policies.name_prefix_generator, reserved)


def _from_lock_file(settings: MCPSettings) -> tuple["LockGuard | None", dict[str, Listing | None]]:
    """Return what holds servers to it, and the lazy clients' listings."""
    lazy = [name for name, own in settings.clients.items() if own.lazy and own.enabled]
    mode = settings.lock.mode
    if mode == "off" and not lazy:
        return None, {}
    from di_mcp.tools.lock.file import LockGuard, load_lock, pinned_listing

    if (lock := load_lock(settings.lock)) is None:
        return None, {}
    guard = None if mode == "off" else LockGuard(lock.pins, enforced=mode == "enforce")
    return guard, {name: pinned_listing(lock, name) for name in lazy}


def _embeddings(embedder: Embedder | None, previous: Deployment | None) -> Embeddings | None:
    old = previous.tools.embeddings if previous else None
    if embedder is None:
        return None
    return old if old and old.embedder == embedder else Embeddings(embedder)


def _kept_results(
    settings: MCPSettings, redis_url: str | None, previous: Deployment | None
) -> KeptResults | None:
    """Those that were kept before `results.keep` was unset can still be forgotten."""
    old = previous.tools.kept if previous else None
    return old or (KeptResults(redis_url, settings.tenants.key) if settings.results.keep else None)
