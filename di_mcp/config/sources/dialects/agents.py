"""What mcp-agent, fast-agent, Goose and LibreChat keep outside a server's entry."""

from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from di_mcp.config.key_shapes import SCALAR
from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.sources.dialects.rules import RuleApplier
from di_mcp.config.tree import Table, merge

_SECRETS_FILES = {
    "mcp_agent.config.yaml": "mcp_agent.secrets.yaml",
    "mcp-agent.config.yaml": "mcp-agent.secrets.yaml",
    "fastagent.config.yaml": "fastagent.secrets.yaml",
    "fast-agent.yaml": "fast-agent.secrets.yaml",
}


def with_secrets(file: HostFile, servers: Table) -> Table:
    """Return the servers of mcp-agent or fast-agent, under the keys that its secrets file gives them."""
    if "targets" in (mcp := file.document.table("mcp")):
        warn(mcp.origins["targets"], "mcp.targets is not read. Give each a name under mcp.servers.")
    merged = Table()
    merge(merged, servers, SCALAR)  # a copy, since aliases share their tables
    name = _SECRETS_FILES.get(file.path.name)
    if name:
        for document in file.read_other(file.path.with_name(name)):
            secrets = document.table("mcp", "servers")
            for server in secrets.keys() & merged.keys():
                merge(merged.table(server), secrets.table(server), SCALAR)
    return merged


def apply_goose(file: HostFile, applier: RuleApplier) -> None:
    for permissions in file.read_other(file.path.with_name("permission.yaml")):
        for key, effect in (("ask_before", "ask"), ("never_allow", "deny")):
            rules = applier.rules_in(permissions.table("user"), key, effect)
            parts = [(rule, *rule.pattern.partition("__")) for rule in rules]
            applier.filter_tools(
                [rule._replace(server=server, pattern=tool) for rule, server, _, tool in parts]
            )


def apply_librechat(file: HostFile, applier: RuleApplier) -> None:
    settings = file.document.table("mcpSettings")
    allowed = [rule.pattern.lower() for rule in applier.rules_in(settings, "allowedDomains", "allow")]
    applier.count_comparisons(allowed)
    if allowed:
        for name in file.clients:
            url = file.clients.table(name).get("url")
            with suppress(ValueError):  # a URL that cannot be read is reported later
                if url and not any(_is_within(file.expand(url).lower(), domain) for domain in allowed):
                    applier.disable([name], settings.origins["allowedDomains"])


def _is_within(url: str, domain: str) -> bool:
    """Match a URL with `example.com`, `*.example.com` or `https://example.com:8443`."""
    given, wanted = urlsplit(url), urlsplit(domain if "://" in domain else f"//{domain}")
    host, pattern = given.hostname or "", wanted.hostname or ""
    port = given.port or (443 if given.scheme == "https" else 80)
    return (
        (fnmatchcase(host, pattern) or f"*.{host}" == pattern)
        and wanted.scheme in ("", given.scheme)
        and wanted.port in (None, port)
    )
