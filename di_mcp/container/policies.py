"""The policies that the settings name, or the defaults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from di_mcp.client import Handlers
from di_mcp.client.spec import HTTPClientFactory, NewTransportFactory, default_http_client
from di_mcp.config import MCPSettings
from di_mcp.errors import ConfigError
from di_mcp.extras import check_function, import_object
from di_mcp.tools.interceptors import ApprovalPolicy, Interceptor
from di_mcp.tools.local_tool import LocalTool
from di_mcp.tools.policies import (
    CallerFilter,
    MetaConverter,
    NamePrefixGenerator,
    ToolFilter,
    allow_all,
    forward_all,
    forward_allowed,
    forward_nothing,
    prefixed_name,
    unprefixed_name,
)
from di_mcp.tools.search.meaning import Embedder
from di_mcp.tools.tenants import TenantLookup

# A container builds each policy class once, so that its state outlasts a reload.
Built = dict[type, Any]


@dataclass(kw_only=True)
class Policies:
    """What the container's policy providers gave, whether from the settings or from an override."""

    tool_filter: ToolFilter
    name_prefix_generator: NamePrefixGenerator
    meta_converter: MetaConverter
    http_client_factory: HTTPClientFactory
    tenants_http_client_factory: HTTPClientFactory
    interceptors: Sequence[Interceptor]
    local_tools: Sequence[Callable[..., Any] | LocalTool]
    handlers: Handlers
    caller_filter: CallerFilter | None
    tenant_clients: TenantLookup | None
    embedder: Embedder | None
    approval_policy: ApprovalPolicy | None
    transport_factories: Mapping[tuple[str | None, str], NewTransportFactory]
    http_client_override: object

    def __post_init__(self) -> None:
        """The policies about tools are checked where providers take them."""
        check_function("http_client_factory", self.http_client_factory, "settings")
        check_function("tenants.http_client_factory", self.tenants_http_client_factory, "settings")
        if self.tenant_clients is not None:
            check_function("tenant_clients", self.tenant_clients, "tenant")
        for key in ("interceptors", "local_tools"):
            _check(key, getattr(self, key), lambda value: isinstance(value, list | tuple), "a list")
        if (
            isinstance(self.handlers, Mapping)
            and self.handlers.keys() <= Handlers.__dataclass_fields__.keys()
        ):
            self.handlers = Handlers(**self.handlers)
        _check("handlers", self.handlers, lambda value: isinstance(value, Handlers), "a di_mcp.Handlers")


def tool_filter(settings: MCPSettings, built: Built) -> ToolFilter:
    return _named(settings, built, "tool_filter") or allow_all


def caller_filter(settings: MCPSettings, built: Built) -> CallerFilter | None:
    found: CallerFilter | None = _named(settings, built, "caller_filter")
    return found


def tenant_clients(settings: MCPSettings, built: Built) -> TenantLookup | None:
    found: TenantLookup | None = _named(settings, built, "tenant_clients")
    return found


def approval_policy(settings: MCPSettings, built: Built) -> ApprovalPolicy | None:
    found: ApprovalPolicy | None = _named(settings, built, "approval_policy")
    return found


def embedder(settings: MCPSettings, built: Built) -> Embedder | None:
    found: Embedder | None = _named(settings, built, "embedder")
    return found


def name_prefix_generator(settings: MCPSettings, built: Built) -> NamePrefixGenerator:
    return (
        _named(settings, built, "name_prefix_generator", default=prefixed_name, none=unprefixed_name)
        or prefixed_name
    )


def meta_converter(settings: MCPSettings, built: Built) -> MetaConverter:
    words = {"allow_list": forward_allowed, "all": forward_all, "none": forward_nothing}
    return _named(settings, built, "meta_converter", **words) or forward_allowed


def http_client_factory(settings: MCPSettings, built: Built) -> HTTPClientFactory:
    return _named(settings, built, "http_client_factory") or default_http_client


def tenants_http_client_factory(settings: MCPSettings, built: Built) -> HTTPClientFactory:
    named = import_object(settings.tenants.http_client_factory, key="tenants.http_client_factory")
    return _instance(named, built) or default_http_client


def handlers(settings: MCPSettings, built: Built) -> Handlers:
    return _named(settings, built, "handlers") or Handlers()


def interceptors(settings: MCPSettings, built: Built) -> list[Interceptor]:
    return [_instance(found, built) for found in _listed(settings, "interceptors")]


def local_tools(settings: MCPSettings) -> list[Callable[..., Any] | LocalTool]:
    return _listed(settings, "local_tools")


def _named(settings: MCPSettings, built: Built, key: str, **words: Any) -> Any:
    value = getattr(settings, key)
    return (
        words[value]
        if isinstance(value, str) and value in words
        else _instance(import_object(value, key=key), built)
    )


def _listed(settings: MCPSettings, key: str) -> list[Any]:
    found = [import_object(item, key=key) for item in getattr(settings, key)]
    return [item for each in found for item in (each if isinstance(each, list | tuple) else [each])]


def _instance(policy: Any, built: Built) -> Any:
    if not isinstance(policy, type):
        return policy
    try:
        return built[policy] if policy in built else built.setdefault(policy, policy())
    except TypeError as error:
        raise ConfigError(
            f"The policy class {policy.__name__} cannot be built: {error}",
            fix="Name an instance of it instead.",
        ) from error


def _check(key: str, value: object, is_valid: Callable[[object], bool], wanted: str) -> None:
    if not is_valid(value):
        raise ConfigError(
            f"{key} must be {wanted}, not {type(value).__name__}.",
            fix="Correct the setting, or the provider's override.",
        )
