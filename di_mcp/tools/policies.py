"""The policies that choose tools, name them and fill a request's `_meta`, with their defaults."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from mcp_types import Tool

from di_mcp.client import ConnectionInfo
from di_mcp.config import ClientSettings, ToolsetSettings, ToolSettings
from di_mcp.context import CallContext
from di_mcp.globs import matcher


class ToolFilter(Protocol):
    """A plain function that hides tools from all callers. It is asked once for each tool of a listing."""

    def __call__(self, info: ConnectionInfo, tool: Tool, /) -> bool:
        """Return whether the tool is exposed. A hidden one cannot be called.

        Args:
            info: The client and its server.
            tool: The definition, under its original name.
        """


class CallerFilter(Protocol):
    """A plain function that hides tools from some callers. It is asked at each lookup and call."""

    def __call__(self, info: ConnectionInfo, tool: Tool, context: CallContext, /) -> bool:
        """Return whether this caller may see and call the tool.

        Args:
            info: The client and its server.
            tool: The definition, under its original name.
            context: The caller's context.
        """


def allow_all(info: ConnectionInfo, tool: Tool) -> bool:
    return True


def is_read_only(tool: Tool) -> bool:
    return tool.annotations is not None and tool.annotations.read_only_hint is True


def hiding_rule(rules: ToolSettings | ToolsetSettings, tool: Tool, *names: str) -> str | None:
    """Return the key of the rule that hides the tool, which goes by these names. Exclusion wins."""
    if rules.exclude and any(map(matcher(tuple(rules.exclude)), names)):
        return "exclude: " + next(glob for glob in rules.exclude if any(map(matcher((glob,)), names)))
    if rules.include is not None and not any(map(matcher(tuple(rules.include)), names)):
        return "include"
    if rules.read_only and not is_read_only(tool):
        return "read_only"
    return None


class NamePrefixGenerator(Protocol):
    """A plain function that names servers' tools. It is not asked about those in `tools.rename`."""

    def __call__(self, info: ConnectionInfo, tool: Tool, /) -> str:
        """Return the whole exposed name, which no other tool may have.

        Args:
            info: The client and its server.
            tool: The definition, under its original name.
        """


# Together with a first character that is a letter or "_", this is what every model API accepts.
_LONGEST = 64
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]")
_HASH_LENGTH = 8
_STEM_LENGTH = _LONGEST - _HASH_LENGTH - 1


def prefixed_name(info: ConnectionInfo, tool: Tool) -> str:
    """The default generator: `<prefix>_<tool>`, where the prefix is `tools.prefix` or the client's name.

    Args:
        info: The client and its server.
        tool: The definition, under its original name.
    """
    return _safe_name(_prefix(info.name, info.settings), tool.name)


def unprefixed_name(info: ConnectionInfo, tool: Tool) -> str:
    """A generator that gives the tool's own name, made safe for model APIs.

    Args:
        info: The client and its server.
        tool: The definition, under its original name.
    """
    return _safe_name("", tool.name)


def start_of_names(client: str, settings: ClientSettings, generator: NamePrefixGenerator) -> str:
    """Return how all the names that the generator gives the client's tools begin, as far as that is known."""
    prefix = _prefix(client, settings) if generator is prefixed_name else ""
    return prefix and _clean(f"{prefix}_")[:_STEM_LENGTH]


def _prefix(client: str, settings: ClientSettings | None) -> str:
    return client if settings is None or settings.tools.prefix is None else settings.tools.prefix


def _safe_name(prefix: str, original: str) -> str:
    name = _clean(f"{prefix}_{original}" if prefix else original)
    if len(name) <= _LONGEST and not _UNSAFE.search(original):
        return name
    digest = hashlib.sha256(f"{prefix}\0{original}".encode(errors="surrogatepass")).hexdigest()
    return f"{name[:_STEM_LENGTH]}_{digest[:_HASH_LENGTH]}"


def _clean(text: str) -> str:
    name = _UNSAFE.sub("_", text)
    return name if name[:1].isalpha() or name[:1] == "_" else f"_{name}"


class MetaConverter(Protocol):
    """A function that chooses what a server gets of each call's context. Tenants' servers do not use it."""

    def __call__(self, info: ConnectionInfo, tool: Tool, context: CallContext, /) -> Mapping[str, Any]:
        """Return entries for the request's `_meta`. They win over `meta.static`, and lose to `meta=`.

        Args:
            info: The client and its server.
            tool: The definition, under its original name.
            context: The caller's context.
        """


def forward_allowed(info: ConnectionInfo, tool: Tool, context: CallContext) -> Mapping[str, Any]:
    """The default converter: the keys that the client's `meta.forward` names.

    Args:
        info: The client and its server.
        tool: The definition, under its original name.
        context: The caller's context.
    """
    if not (context and (allowed := _allowed(info))):
        return {}
    matches = matcher(tuple(allowed))
    return forward_all(info, tool, {key: context[key] for key in filter(matches, context)})


def forward_all(info: ConnectionInfo, tool: Tool, context: CallContext) -> Mapping[str, Any]:
    """A converter that sends every value but None. A header's key needs its exact name in `meta.forward`.

    Args:
        info: The client and its server.
        tool: The definition, under its original name.
        context: The caller's context.
    """
    return {
        key: value
        for key, value in context.items()
        if value is not None and (key not in info.header_keys or key in _allowed(info))
    }


def forward_nothing(info: ConnectionInfo, tool: Tool, context: CallContext) -> Mapping[str, Any]:
    """A converter that sends no context.

    Args:
        info: The client and its server.
        tool: The definition, under its original name.
        context: The caller's context.
    """
    return {}


def _allowed(info: ConnectionInfo) -> Sequence[str]:
    return info.settings.meta.forward if info.settings else ()
