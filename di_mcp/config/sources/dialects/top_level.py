"""Lists of tools and servers at the top of a file, whichever host wrote it."""

import re

from di_mcp.config.sources.dialects import filter_keys
from di_mcp.config.sources.dialects.host_file import HostFile, warn
from di_mcp.config.sources.dialects.rules import RuleApplier

_SERVERS = r"(mcp_?)?servers|mcps"
_DENIED_SERVERS = re.compile(rf"(disabled|excluded?|blocked)_?({_SERVERS})", re.IGNORECASE)
_ALLOWED = re.compile(rf"(enabled|allowed|included?)_?({_SERVERS})|(core)?tools", re.IGNORECASE)
_READ_ELSEWHERE = ("allowedMcpServers", "tool_filter")


def apply_top_level(file: HostFile, applier: RuleApplier) -> None:
    """Apply each deny list. Name each allow list, since it may be about the host's own tools or prompts."""
    document = file.document
    for key, value in document.items():
        if not value or key in _READ_ELSEWHERE:
            continue
        is_names = isinstance(value, list | str)
        if is_names and filter_keys.is_deny_list(key):
            applier.apply_tool_list(document, key, "deny")
        elif is_names and _DENIED_SERVERS.fullmatch(key):
            applier.disable_listed(document, key)
        elif (is_names and _ALLOWED.fullmatch(key)) or filter_keys.may_hide_tools(key, value):
            warn(document.origins[key], f"{key} is not applied. Set `tools` or `enabled` in your own file.")
