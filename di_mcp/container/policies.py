"""The policies that the settings name, or the defaults."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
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

# What a container makes once and keeps through reloads: a policy class's instance, an override's mark.
Built = dict[object, Any]

# What a setting stands for if it is unset, or is one of these words.
_BUILT_IN: dict[str, dict[str | None, object]] = {
    "tool_filter": {None: allow_all},
    "name_prefix_generator": {None: prefixed_name, "default": prefixed_name, "none": unprefixed_name},
    "meta_converter": {
        None: forward_allowed,
        "allow_list": forward_allowed,
        "all": forward_all,
        "none": forward_nothing,
    },
    "http_client_factory": {None: default_http_client},
    "tenants.http_client_factory": {None: default_http_client},
    "handlers": {None: Handlers()},
}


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
            if not isinstance(value := getattr(self, key), list | tuple):
                raise _wrong_type(key, value, "a list")
        handlers: object = self.handlers
        if isinstance(handlers, Mapping) and handlers.keys() <= Handlers.__dataclass_fields__.keys():
            self.handlers = Handlers(**handlers)
        elif not isinstance(handlers, Handlers):
            raise _wrong_type("handlers", handlers, "a di_mcp.Handlers")


def named(settings: MCPSettings, built: Built, key: str) -> Any:
    """Return the policy that the setting `key` names."""
    value, built_in = attrgetter(key)(settings), _BUILT_IN.get(key, {})
    if isinstance(value, str) and value in built_in:
        return built_in[value]
    found = import_object(value, key=key)
    return built_in.get(None) if found is None else _instance(found, built)


def interceptors(settings: MCPSettings, built: Built) -> list[Interceptor]:
    return [_instance(found, built) for found in _listed(settings, "interceptors")]


def local_tools(settings: MCPSettings) -> list[Callable[..., Any] | LocalTool]:
    return _listed(settings, "local_tools")


def mark_of_override(provider: Any, built: Built) -> object:
    """Return what stands for a provider's override on the I/O loop, which must not hold a provider."""
    return built.setdefault(provider.last_overriding, object())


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


def _wrong_type(key: str, value: object, wanted: str) -> ConfigError:
    reason = f"{key} must be {wanted}, not {type(value).__name__}."
    return ConfigError(reason, fix="Correct the setting, or the provider's override.")
