"""The keys of a server that have no counterpart here. Each is refused, named in a warning, or passed over."""

from collections.abc import Iterable
from typing import Any

from di_mcp.config.sources.dialects.server_entry import ServerEntry
from di_mcp.config.sources.dialects.timeouts import CATALOG_NOT_APPLIED
from di_mcp.config.text import is_off
from di_mcp.config.tree import Origin, Unsupported

_IGNORED = {
    *("name", "description", "icon", "faviconUrl", "serverName", "version", "gallery", "source"),  # labels
    *("autoApprove", "alwaysAllow", "trust"),  # they skip a host's prompts, and hide nothing
    *("settings", "alwaysLoad", "dev", "watchPaths", "supports_parallel_tool_calls"),  # for the host alone
    *("codemode", "pool"),  # OpenCode
    *("title", "iconPath", "chatMenu", "startup", "serverInstructions", "customUserVars"),  # LibreChat
    *("bundled", "display_name"),  # Goose
}
_REFUSED = {
    "sandboxEnabled": "the server would run unconfined",
    "include_tags": "tools that it hides would be exposed",
    "exclude_tags": "tools that it hides would be exposed",
}
_NO_CREDENTIALS = "is not supported, so the server may refuse this client. Set `auth` in your own file."
# These are not applied, since a stored login is found by them, and an endpoint turns registration off.
_OAUTH_KEYS = {
    "oauth.authorizationUrl": "authorization_endpoint",
    "oauth.authorization_url": "authorization_endpoint",
    "oauth.tokenUrl": "token_endpoint",
    "oauth.token_url": "token_endpoint",
    "oauth.authServerMetadataUrl": "issuer",
    "oauth.callbackPort": "redirect_uri",
    "oauth.audiences": "login_parameters",
    "oauth_resource": "resource",
}
_WARNED = {
    "timeout.catalog": CATALOG_NOT_APPLIED,
    "headersHelper": _NO_CREDENTIALS,
    "authProviderType": _NO_CREDENTIALS,
    "sandbox": "is not supported: di-mcp does not confine servers.",
}


def report_key(entry: ServerEntry, key: str, value: Any, origin: Origin, known: Iterable[str]) -> None:
    """`known` holds the keys that are read, of which this one may be a misspelling."""
    if key in _REFUSED:
        if value and not is_off(value):
            entry.client.put(key, Unsupported(_REFUSED[key]), origin)
    elif key in _OAUTH_KEYS:
        fix = f"If the login fails, set `auth.oauth.{_OAUTH_KEYS[key]}` in your own file."
        entry.warn(origin, f"{key} is not applied. {fix}")
    elif key in _WARNED:
        entry.warn(origin, f"{key} {_WARNED[key]}")
    elif key not in _IGNORED:
        entry.warn(origin, entry.file.unknown_key(key, known))
