"""The operator's rules for tenants' own servers."""

import ipaddress
import re

from di_mcp.config.models.auth import check_shared_across
from di_mcp.config.models.client import SERVER_KEYS, ClientDefaults
from di_mcp.config.models.fields import (
    ContextKey,
    ContextKeys,
    Count,
    HttpUrl,
    Importable,
    Seconds,
    Size,
    Texts,
)
from di_mcp.config.models.settings_base import Settings, section, setting
from di_mcp.config.problems import InvalidError

DEFAULT_TENANT_KEY = "tenant_id"
_NOT_FOR_TENANTS = {*SERVER_KEYS["command"], *SERVER_KEYS["preset"], "url", "auth", "required"}


class TenantOAuthSettings(Settings):
    """The operator's OAuth settings for tenants' servers."""

    per: ContextKey | None = setting("The context key of the user. Unset means one login for the tenant.")
    shared_across: ContextKeys = setting(
        "Context keys that do not divide a user's login. Never the tenant's.", default=()
    )
    redirect_uri: HttpUrl | None = setting("Where the browser returns after a login.")
    token_store: Importable = setting("A TokenStore of your own.")

    def _after_validation(self) -> None:
        check_shared_across(self.per, self.shared_across)


class TenantsSettings(Settings):
    """How the servers that `tenant_clients` gives are used."""

    key: ContextKey = setting("The context key of the tenant.", default=DEFAULT_TENANT_KEY)
    cache_ttl: Seconds = setting("How long an answer of `tenant_clients` is kept.", default=60.0)
    defaults: ClientDefaults = section("The operator's keys for these clients.")
    oauth: TenantOAuthSettings = section("For those that ask for OAuth.")
    http_client_factory: Importable = setting("Builds the httpx client of each of these servers.")
    allow: Texts = setting("Hosts and networks that may be reached although they are not public.", default=())
    max_clients: Count = setting("How many clients one tenant may have.", default=50)
    max_memory: Size = setting(
        "How much all of one tenant's servers can make a worker keep.", default=64 * 2**20
    )
    max_connections: Count = setting("How many connections all tenants have open together.", default=500)

    def _after_validation(self) -> None:
        if misplaced := sorted(_NOT_FOR_TENANTS & self.defaults.model_fields_set):
            raise InvalidError(
                f"cannot set {misplaced[0]} for tenants' servers.", key="defaults", fix="Remove it."
            )
        if self.key in self.oauth.shared_across:
            raise InvalidError(
                f"cannot have {self.key} in shared_across: a login to a tenant's server is that tenant's.",
                key="oauth",
                fix="Remove it.",
            )
        for entry in self.allow:
            try:
                ipaddress.ip_network(entry, strict=False)
            except ValueError:
                if not re.fullmatch(r"(?![\d.]+$)[\w.-]+", entry):
                    raise InvalidError(
                        "holds an entry that is neither a host nor a network.",
                        key="allow",
                        fix="Write them as mcp.internal or 10.2.0.0/16, with no scheme, port or wildcard.",
                    ) from None
