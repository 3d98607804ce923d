"""Files, other hosts' dialects and the environment, turned into frozen, validated settings."""

from di_mcp.config.models.auth import AuthSettings, OAuthSettings
from di_mcp.config.models.client import (
    ClientSettings,
    credential_keys,
    is_loopback,
    oauth_of,
    user_token_keys,
)
from di_mcp.config.models.masking import is_secret_name, is_worth_masking, secret_or_suspect
from di_mcp.config.models.sections import (
    LockSettings,
    TLSSettings,
    ToolOverride,
    ToolsetSettings,
    ToolSettings,
)
from di_mcp.config.models.tenants import TenantsSettings
from di_mcp.config.settings import MCPSettings
from di_mcp.config.tenant_client import TenantClientSettings

__all__ = [
    "AuthSettings",
    "ClientSettings",
    "LockSettings",
    "MCPSettings",
    "OAuthSettings",
    "TLSSettings",
    "TenantClientSettings",
    "TenantsSettings",
    "ToolOverride",
    "ToolSettings",
    "ToolsetSettings",
    "credential_keys",
    "is_loopback",
    "is_secret_name",
    "is_worth_masking",
    "oauth_of",
    "secret_or_suspect",
    "user_token_keys",
]
