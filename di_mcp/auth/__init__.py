"""Credentials for remote servers, as `httpx.Auth` objects."""

import httpx

from di_mcp.config import ClientSettings
from di_mcp.errors import ConfigError


def build_auth(
    client: str, settings: ClientSettings, *, http: httpx.AsyncClient, redis_url: str | None
) -> httpx.Auth | None:
    if settings.auth is None:
        return None
    raise ConfigError("`auth` is not supported yet.", client=client, fix="Use `headers`.")
