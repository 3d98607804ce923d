"""Translates another host's server into a client. The hosts' keys hardly clash, so one table serves all."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import known_hosts, tool_lists
from di_mcp.config.sources.dialects.host_file import HostFile, ServerEntry, as_list
from di_mcp.config.sources.interpolation import OWN_SYNTAX
from di_mcp.config.text import GuessedTransport, is_off, is_on
from di_mcp.config.tree import Computed, Origin, Table, Unsupported

# Their key, and ours. A dot leads into a nested table.
_RENAMED = {
    **{key: key for key in ("args", "env", "cwd", "url", "headers", "enabled", "required", "command")},
    **dict.fromkeys(("command.path", "cmd"), "command"),
    **dict.fromkeys(("command.env", "environment", "envs"), "env"),
    **dict.fromkeys(("uri", "serverUrl", "httpUrl", "transport.url"), "url"),
    "command.args": "args",
    "envFile": "env_file",
    **dict.fromkeys(("http_headers", "static_headers", "requestOptions.headers"), "headers"),
    "requestOptions.proxy": "proxy",
    "requestOptions.verifySsl": "tls.verify",
    "requestOptions.caBundlePath": "tls.ca_bundle",
    "requestOptions.clientCertificate.cert": "tls.cert",
    "requestOptions.clientCertificate.key": "tls.key",
    "requestOptions.clientCertificate.passphrase": "tls.key_password",
    **dict.fromkeys(("apiKey", "access_token", "auth.api_key"), "auth.bearer"),
    **dict.fromkeys(("read_timeout_seconds", "tool_timeout_sec"), "timeout"),
    "startup_timeout_sec": "startup_timeout",
    **dict.fromkeys(("oauth.clientId", "oauth.client_id", "auth.CLIENT_ID"), "auth.oauth.client_id"),
    **dict.fromkeys(
        ("oauth.clientSecret", "oauth.client_secret", "auth.CLIENT_SECRET"), "auth.oauth.client_secret"
    ),
    **dict.fromkeys(("oauth.redirectUri", "oauth.redirect_uri"), "auth.oauth.redirect_uri"),
}
# These are plain words, which mean other things in the files of other hosts.
_ONLY_IN = {
    **dict.fromkeys(("cmd", "uri", "envs", "env_keys", "available_tools"), known_hosts.GOOSE),
    **dict.fromkeys(("target", "access_token", "auth.api_key"), known_hosts.AGENTS),
}
_TRANSPORTS = {"local": "stdio", "remote": "http", "streamablehttp": "http"}
_AUTH_TYPES = {
    "bearer_token": "auth.bearer",
    "api_key": "headers.X-API-Key",
    "authorization": "headers.Authorization",
}
_PROGRAM_KEYS = ("command", "args", "env", "env_file", "cwd")
_REMOTE_KEYS = ("url", "headers", "auth", "tls", "proxy")
CATALOG_NOT_APPLIED = "is not applied: lists of tools have the same limit as calls."
# Cline's `timeout` is in seconds and Gemini CLI's in milliseconds, and their entries get pasted elsewhere.
_SHORTEST_IN_MILLISECONDS = 1000
# Keys with no counterpart here are passed over, refused, or named in a warning.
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


def translate_server(name: str, given: Table, file: HostFile) -> Table:
    """Return the client for one server's entry."""
    entry = ServerEntry(name, given, file)
    # Renamed keys go first, since the readers add to what they set. `httpUrl` wins over the other addresses.
    keys = sorted(_flatten(given, ""), key=lambda each: (each[0] not in _RENAMED, each[0] == "httpUrl"))
    for key, value, origin in keys:
        if value is not None:
            _translate_key(entry, key, value, origin)
    _normalize_command_and_url(entry)
    _choose_transport(entry)
    return entry.client


def _translate_key(entry: ServerEntry, key: str, value: Any, origin: Origin) -> None:
    if key in _ONLY_IN and _ONLY_IN[key] is not entry.file.host:
        entry.warn(origin, f"{key} is ignored, since it is read only for {_ONLY_IN[key].name}.")
    elif key in _RENAMED:
        entry.set(_RENAMED[key], value, origin)
    elif key in _READERS:
        _READERS[key](entry, value, origin)
    elif tool_lists.is_filter(key, value):
        tool_lists.read_filter(entry, key, value, origin)
    else:
        _report_unread_key(entry, key, value, origin)


def _normalize_command_and_url(entry: ServerEntry) -> None:
    client = entry.client
    if isinstance(command := client.get("command"), list):
        client["command"] = command[0] if command else ""
        client.put("args", command[1:], client.origins["command"])
    if client.get("command") == "" and client.get("url"):  # a form saves the field that was left empty
        del client["command"]
    if not client.keys() & {"command", "url"} and client.get("enabled") is not False:
        for key in entry.given.keys() & {"command", "url"}:  # null is a placeholder too
            client.put(key, "", entry.given.origins[key])


def _choose_transport(entry: ServerEntry) -> None:
    """Decide between the command and the URL, and drop the keys that go with the other."""
    client = entry.client
    is_remote = "url" in client and ("command" not in client or client.get("transport") in ("http", "sse"))
    if not (is_remote or "command" in client):
        return
    for key in _PROGRAM_KEYS if is_remote else _REMOTE_KEYS:
        if client.pop(key, None):
            entry.warn(client.origins[key], f"{key} does not go with its transport, and is ignored.")
    url = client.get("url")
    if isinstance(url, str) and "transport" not in client and "httpUrl" not in entry.given:
        # Cursor and VS Code take a bare URL for either transport, and the SDKs serve the old one at /sse.
        guess = GuessedTransport("sse" if _ends_in_sse(url) else "http")
        client.put("transport", guess, client.origins["url"])


def _read_target(entry: ServerEntry, value: Any, origin: Origin) -> None:
    """Read fast-agent's short form: a URL, an npm package or a command line."""
    if entry.client.get("command") or entry.client.get("url"):  # the long form wins
        return
    text = str(value).strip()
    expanded = entry.file.try_expand(text)
    if expanded.lower().startswith(("http://", "https://")):
        entry.set("url", Computed(_with_endpoint, (text,)), origin)
        if "transport" not in entry.given and _ends_in_sse(expanded):
            entry.set("transport", GuessedTransport("sse"), origin)
    else:
        entry.set("command", f"npx {text}" if expanded.startswith("@") else text, origin)


def _read_transport(entry: ServerEntry, value: Any, origin: Origin) -> None:
    word = re.sub(r"[-_\s]", "", str(value)).lower()
    entry.set("transport", _TRANSPORTS.get(word, word), origin)


def _read_disabled(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if not is_off(value):
        entry.set("enabled", value=False, origin=origin)


def _read_scopes(entry: ServerEntry, value: Any, origin: Origin) -> None:
    entry.set("auth.oauth.scopes", value.split() if isinstance(value, str) else value, origin)


def _read_oauth(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if not is_off(value):
        entry.client.open("auth", origin).open("oauth", origin)


def _read_auth(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if value == "oauth":
        _read_oauth(entry, value, origin)
    elif is_on(value):
        entry.warn(origin, "auth names no credentials, and is ignored. Set `auth` in your own file.")
    elif not is_off(value):
        entry.set("auth.bearer", value, origin)


def _read_auth_type(entry: ServerEntry, kind: Any, origin: Origin) -> None:
    """Read LiteLLM's key, which says how its `auth_value` is sent."""
    value = entry.given.get("auth_value") or entry.given.get("authentication_token")
    if value and str(kind) in _AUTH_TYPES:
        entry.set(_AUTH_TYPES[kind], value, origin)
    elif kind != "none":
        entry.warn(origin, f"this auth_type {_NO_CREDENTIALS}")


def _read_auth_value(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if entry.given.get("auth_type") is None:
        entry.warn(origin, f"a credential with no auth_type {_NO_CREDENTIALS}")


def _read_bearer_variable(entry: ServerEntry, name: Any, origin: Origin) -> None:
    entry.client.pop("auth", None)
    entry.client.open("headers", origin).put("Authorization", f"Bearer ${{{name}}}", _expanding(origin))


def _read_header_variables(entry: ServerEntry, names: Any, origin: Origin) -> None:
    if not isinstance(names, Table):
        raise InvalidError("env_http_headers must map headers to variables' names.", line=origin.line)
    for header, name in names.items():
        entry.client.open("headers", origin).put(header, f"${{{name}}}", _expanding(origin))


def _read_forwarded_variables(entry: ServerEntry, variables: Any, origin: Origin) -> None:
    env = entry.client.open("env", origin)
    for variable in as_list(variables):
        name = str(variable.get("name") if isinstance(variable, Table) else variable)
        if name not in env:  # it is passed on only if it is set
            env.put(name, Computed(_unless_empty, (f"${{{name}:-}}",)), _expanding(origin))


def _ends_in_sse(url: str) -> bool:
    return url.partition("?")[0].rstrip("/").endswith("/sse")


def _with_endpoint(url: str) -> str:
    is_whole = "?" in url or url.rstrip("/").endswith(("/mcp", "/sse"))
    return url if is_whole else url.rstrip("/") + "/mcp"


def _unless_empty(text: str) -> str | None:
    return text or None


def _flatten(table: Table, prefix: str) -> Iterator[tuple[str, Any, Origin]]:
    for key, value in table.items():
        if prefix + key in _NESTED and isinstance(value, Table) and value:
            if not (key == "oauth" and is_off(value.get("enabled", True))):
                yield from _flatten(value, f"{prefix}{key}.")
        elif value != {} or key == "oauth":
            yield prefix + key, value, table.origins[key]


def _expanding(origin: Origin) -> Origin:
    """Return the origin for a value that we wrote in our own syntax, in a file whose text is literal."""
    return origin._replace(syntax=OWN_SYNTAX)


def _read_timeout(entry: ServerEntry, value: Any, origin: Origin) -> None:
    unit = entry.file.host.timeout_unit
    if unit is None and re.fullmatch(r"\d+(\.\d+)?", str(value)):
        unit = "ms" if float(value) >= _SHORTEST_IN_MILLISECONDS else "s"
        entry.warn(origin, f"timeout has no certain unit, and is read as {value}{unit}.")
    entry.set("timeout", with_unit(value, unit or "s"), origin)


def _read_startup_timeout(entry: ServerEntry, value: Any, origin: Origin) -> None:
    if "startup_timeout" not in entry.client:
        entry.set("startup_timeout", with_unit(value, "ms"), origin)


def with_unit(value: Any, unit: str) -> Computed:
    """Give a duration `unit`, if it turns out to be a bare number."""
    return Computed(partial(_add_unit, unit), (str(value),))


def _add_unit(unit: str, text: str) -> str:
    if found := re.fullmatch(r"PT([\d.]+[HMS])", text, re.IGNORECASE):  # ISO 8601, as Spring allows
        return found[1]
    return text + unit if text[-1:].isdigit() else text


def _report_unread_key(entry: ServerEntry, key: str, value: Any, origin: Origin) -> None:
    """Refuse, warn of or pass over a key that we do not read."""
    if key in _REFUSED:
        if value and not is_off(value):
            entry.client.put(key, Unsupported(_REFUSED[key]), origin)
    elif key in _OAUTH_KEYS:
        fix = f"If the login fails, set `auth.oauth.{_OAUTH_KEYS[key]}` in your own file."
        entry.warn(origin, f"{key} is not applied. {fix}")
    elif key in _WARNED:
        entry.warn(origin, f"{key} {_WARNED[key]}")
    elif key not in _IGNORED:
        entry.warn(origin, entry.file.unknown_key(key, [*_RENAMED, *_READERS]))


# The keys that need more than a new name.
_READERS: dict[str, Callable[[ServerEntry, Any, Origin], None]] = {
    **dict.fromkeys(("type", "transport", "transportType", "transport.type"), _read_transport),
    **dict.fromkeys(("scopes", "oauth.scopes", "oauth.scope", "auth.scopes"), _read_scopes),
    **dict.fromkeys(("oauth", "oauth.enabled"), _read_oauth),
    **dict.fromkeys(("startup_timeout_ms", "connectionTimeout"), _read_startup_timeout),
    **dict.fromkeys(("initTimeout", "timeout.startup"), _read_startup_timeout),
    **dict.fromkeys(("timeout", "timeout.execution", "timeout.request"), _read_timeout),
    **dict.fromkeys(("env_vars", "env_keys"), _read_forwarded_variables),
    **dict.fromkeys(("auth_value", "authentication_token"), _read_auth_value),
    "target": _read_target,
    "tools": tool_lists.read_tools,
    "available_tools": tool_lists.read_allow_list,
    "default_tools_approval_mode": tool_lists.read_approval_mode,
    "auth": _read_auth,
    "auth_type": _read_auth_type,
    "disabled": _read_disabled,
    "env_http_headers": _read_header_variables,
    "bearer_token_env_var": _read_bearer_variable,
}
# The keys whose tables are read key by key.
_NESTED = {key.rpartition(".")[0] for key in (*_RENAMED, *_READERS) if "." in key}
