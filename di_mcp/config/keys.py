"""Config keys as keyword arguments, so that a type checker finds a wrong one."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, Required, TypedDict

from pydantic import BaseModel

from di_mcp.config.models.client import LogLevel, Revision

_Path = str | PathLike[str]
_Duration = float | str | timedelta
_Section = Mapping[str, Any] | BaseModel


class ClientKeys(TypedDict, total=False):
    """The fields of `ClientSettings`, in each form that they accept."""

    command: _Path | None
    args: Sequence[_Path | float]
    env: Mapping[str, Any]
    env_file: _Path | None
    cwd: _Path | None
    preset: Literal["filesystem", "git"] | None
    path: _Path | None
    url: str | None
    headers: Mapping[str, Any]
    auth: _Section | Literal["oauth"] | None
    tls: _Section
    proxy: str | None
    trust_env: bool
    allow_insecure_http: bool
    transport: Literal["stdio", "http", "sse"] | None
    protocol: Revision
    enabled: bool
    required: bool
    timeout: _Duration
    startup_timeout: _Duration
    max_concurrency: int
    max_message_size: int | str
    max_callers: int
    per: str | Sequence[str]
    idle_timeout: _Duration | None
    lazy: bool
    elicitation: Literal["handler", "pause"]
    elicitation_timeout: _Duration | None
    stateful: bool
    change_stream: bool
    log_level: LogLevel | None
    telemetry: _Section
    tools: _Section
    meta: _Section


class SettingsKeys(TypedDict, total=False):
    """The fields of `MCPSettings`, in each form that they accept. A policy may be an import string."""

    clients: Mapping[str, _Section]
    defaults: _Section
    toolsets: Mapping[str, _Section]
    client_info: _Section
    lock: _Section
    watch: bool
    redis_url: Any
    token_keys: Any
    shutdown_grace: _Duration
    tenant_clients: Any
    tenants: _Section
    caller_filter: Any
    approval_policy: Any
    results: _Section
    embedder: Any
    tool_filter: Any
    name_prefix_generator: Any
    meta_converter: Any
    http_client_factory: Any
    handlers: Any
    interceptors: Any
    local_tools: Any


class TenantClientKeys(TypedDict, total=False):
    """The fields of `TenantClientSettings`, in each form that they accept."""

    url: Required[str]
    transport: Literal["http", "sse"] | None
    protocol: Revision | None
    enabled: bool
    headers: Mapping[str, str]
    auth: _Section | Literal["oauth"] | None
    tools: _Section
