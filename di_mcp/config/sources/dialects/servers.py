"""Translates another host's server into a client. The hosts' keys hardly clash, so one table serves all."""

import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.dialects import known_hosts, tool_lists
from di_mcp.config.sources.dialects.host_file import HostFile, as_list, warn
from di_mcp.config.sources.interpolation import OWN_SYNTAX
from di_mcp.config.text import GuessedTransport, is_off, is_on, map_strings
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
# Codex's modes that need no person: `auto` is its default, and `approve` means approved beforehand.
_UNASKED_MODES = ("auto", "approve")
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


class ServerEntry:
    """One server in another host's file. `given` has its keys as the host wrote them."""

    def __init__(self, name: str, given: Table, file: HostFile) -> None:
        self._name = name
        self._given = given
        self._file = file
        self._client = Table()

    def translate(self) -> Table:
        """Return the client, in our keys."""
        keys = list(self._flatten(self._given, ""))
        # Renamed keys go first, since the readers add to what they set. `httpUrl` wins over other addresses.
        keys.sort(key=lambda each: (each[0] not in _RENAMED, each[0] == "httpUrl"))
        for key, value, origin in keys:
            if value is not None:
                self._translate_key(key, value, origin)
        self._normalize_command_and_url()
        self._choose_transport()
        return self._client

    def _flatten(self, table: Table, prefix: str) -> Iterator[tuple[str, Any, Origin]]:
        for key, value in table.items():
            if prefix + key in self._NESTED and isinstance(value, Table) and value:
                if not (key == "oauth" and is_off(value.get("enabled", True))):
                    yield from self._flatten(value, f"{prefix}{key}.")
            elif value != {} or key == "oauth":
                yield prefix + key, value, table.origins[key]

    def _set(self, path: str, value: Any, origin: Origin) -> None:
        """Set a key of the client. A dot in `path` leads into a nested table."""
        *parents, key = path.split(".")
        self._client.open(*parents, origin=origin).put(key, value, origin)

    def _warn(self, origin: Origin, message: str) -> None:
        warn(origin, f"client {self._name!r}: {message}")

    def _translate_key(self, key: str, value: Any, origin: Origin) -> None:
        if key in _ONLY_IN and _ONLY_IN[key] is not self._file.host:
            self._warn(origin, f"{key} is ignored, since it is read only for {_ONLY_IN[key].name}.")
        elif key in _RENAMED:
            self._set(_RENAMED[key], value, origin)
        elif key in self._READERS:
            self._READERS[key](self, value, origin)
        elif not self._read_filter(key, value, origin):
            self._report_unread_key(key, value, origin)

    def _report_unread_key(self, key: str, value: Any, origin: Origin) -> None:
        """Refuse, warn of or pass over a key that we do not read."""
        if key in _REFUSED:
            if value and not is_off(value):
                self._client.put(key, Unsupported(_REFUSED[key]), origin)
        elif key in _OAUTH_KEYS:
            fix = f"If the login fails, set `auth.oauth.{_OAUTH_KEYS[key]}` in your own file."
            self._warn(origin, f"{key} is not applied. {fix}")
        elif key in _WARNED:
            self._warn(origin, f"{key} {_WARNED[key]}")
        elif key not in _IGNORED:
            self._warn(origin, self._file.unknown_key(key, [*_RENAMED, *self._READERS]))

    def _normalize_command_and_url(self) -> None:
        client = self._client
        if isinstance(command := client.get("command"), list):
            client["command"] = command[0] if command else ""
            client.put("args", command[1:], client.origins["command"])
        if client.get("command") == "" and client.get("url"):  # a form saves the field that was left empty
            del client["command"]
        if not client.keys() & {"command", "url"} and client.get("enabled") is not False:
            for key in self._given.keys() & {"command", "url"}:  # null is a placeholder too
                client.put(key, "", self._given.origins[key])

    def _choose_transport(self) -> None:
        """Decide between the command and the URL, and drop the keys that go with the other."""
        client = self._client
        prefers_url = "command" not in client or client.get("transport") in ("http", "sse")
        is_remote = "url" in client and prefers_url
        if not (is_remote or "command" in client):
            return
        for key in _PROGRAM_KEYS if is_remote else _REMOTE_KEYS:
            if client.pop(key, None):
                self._warn(client.origins[key], f"{key} does not go with its transport, and is ignored.")
        url = client.get("url")
        if isinstance(url, str) and "transport" not in client and "httpUrl" not in self._given:
            # Cursor and VS Code take a bare URL for either transport, and the SDKs serve the old one at /sse.
            guess = GuessedTransport("sse" if _ends_in_sse(url) else "http")
            client.put("transport", guess, client.origins["url"])

    def _read_target(self, value: Any, origin: Origin) -> None:
        """Read fast-agent's short form: a URL, an npm package or a command line."""
        if self._client.get("command") or self._client.get("url"):  # the long form wins
            return
        text = str(value).strip()
        expanded = self._file.try_expand(text)
        if expanded.lower().startswith(("http://", "https://")):
            self._set("url", Computed(_with_endpoint, (text,)), origin)
            if "transport" not in self._given and _ends_in_sse(expanded):
                self._set("transport", GuessedTransport("sse"), origin)
        else:
            self._set("command", f"npx {text}" if expanded.startswith("@") else text, origin)

    def _read_transport(self, value: Any, origin: Origin) -> None:
        word = re.sub(r"[-_\s]", "", str(value)).lower()
        self._set("transport", _TRANSPORTS.get(word, word), origin)

    def _read_disabled(self, value: Any, origin: Origin) -> None:
        if not is_off(value):
            self._set("enabled", value=False, origin=origin)

    def _read_timeout(self, value: Any, origin: Origin) -> None:
        unit = self._file.host.timeout_unit
        if unit is None and re.fullmatch(r"\d+(\.\d+)?", str(value)):
            unit = "ms" if float(value) >= _SHORTEST_IN_MILLISECONDS else "s"
            self._warn(origin, f"timeout has no certain unit, and is read as {value}{unit}.")
        self._set("timeout", with_unit(value, unit or "s"), origin)

    def _read_startup_timeout(self, value: Any, origin: Origin) -> None:
        if "startup_timeout" not in self._client:
            self._set("startup_timeout", with_unit(value, "ms"), origin)

    def _read_scopes(self, value: Any, origin: Origin) -> None:
        self._set("auth.oauth.scopes", value.split() if isinstance(value, str) else value, origin)

    def _read_oauth(self, value: Any, origin: Origin) -> None:
        if not is_off(value):
            self._client.open("auth", "oauth", origin=origin)

    def _read_auth(self, value: Any, origin: Origin) -> None:
        if value == "oauth":
            self._read_oauth(value, origin)
        elif is_on(value):
            self._warn(origin, "auth names no credentials, and is ignored. Set `auth` in your own file.")
        elif not is_off(value):
            self._set("auth.bearer", value, origin)

    def _read_auth_type(self, kind: Any, origin: Origin) -> None:
        """Read LiteLLM's key, which says how its `auth_value` is sent."""
        value = self._given.get("auth_value") or self._given.get("authentication_token")
        if value and str(kind) in _AUTH_TYPES:
            self._set(_AUTH_TYPES[kind], value, origin)
        elif kind != "none":
            self._warn(origin, f"this auth_type {_NO_CREDENTIALS}")

    def _read_auth_value(self, value: Any, origin: Origin) -> None:
        if self._given.get("auth_type") is None:
            self._warn(origin, f"a credential with no auth_type {_NO_CREDENTIALS}")

    def _read_bearer_variable(self, name: Any, origin: Origin) -> None:
        self._client.pop("auth", None)
        headers = self._client.open("headers", origin=origin)
        headers.put("Authorization", f"Bearer ${{{name}}}", _expanding(origin))

    def _read_header_variables(self, names: Any, origin: Origin) -> None:
        if not isinstance(names, Table):
            raise InvalidError("env_http_headers must map headers to variables' names.", line=origin.line)
        for header, name in names.items():
            self._client.open("headers", origin=origin).put(header, f"${{{name}}}", _expanding(origin))

    def _read_forwarded_variables(self, variables: Any, origin: Origin) -> None:
        env = self._client.open("env", origin=origin)
        for variable in as_list(variables):
            name = str(variable.get("name") if isinstance(variable, Table) else variable)
            if name not in env:  # it is passed on only if it is set
                env.put(name, Computed(lambda text: text or None, (f"${{{name}:-}}",)), _expanding(origin))

    def _read_filter(self, key: str, value: Any, origin: Origin) -> bool:
        """Apply the key if it is a filter of tools, and tell whether it is."""
        if tool_lists.are_names(value) and tool_lists.is_allow_list(key):
            self._read_allow_list(value, origin)
        elif tool_lists.are_names(value) and tool_lists.is_deny_list(key):
            tool_lists.add(self._client, "exclude", self._file.names(value), origin)
        elif tool_lists.may_hide_tools(key, value):  # to ignore it could expose tools
            self._client.put(key, Unsupported("may be meant to hide tools", skips_client=True), origin)
        else:
            return False
        return True

    def _read_allow_list(self, value: Any, origin: Origin) -> None:
        if value or self._file.host is not known_hosts.GOOSE:  # Goose writes an empty list for all tools
            # Gemini CLI lets a name be followed by its arguments.
            names = map_strings(self._file.names(value), lambda name: name.partition("(")[0])
            tool_lists.keep_only(self._client, names, origin)

    def _read_tools(self, value: Any, origin: Origin) -> None:
        """Read Copilot's allow list, or a mapping with lists or with a switch for each tool."""
        is_copilots = self._given.get("type") == "local" or self._file.path.name == "mcp-config.json"
        if isinstance(value, Table):
            for name, setting in value.items():
                self._read_tool_setting(name, setting, value.origins[name])
        elif is_copilots and tool_lists.are_names(value):
            self._read_allow_list(value, origin)
        # Copilot reads other hosts' files too. But people also describe a server with this key.
        elif self._file.host.name != "Cursor" and _looks_like_tools(value):
            self._read_allow_list(value, origin)
            if "*" not in value:
                self._warn(origin, "tools is read as the only tools to expose. If it is not, remove it.")
        else:
            fix = "Set `tools.include` in your own file."
            self._warn(origin, f"tools is not supported, and hides no tool. {fix}")

    def _read_approval_mode(self, mode: Any, origin: Origin, glob: str = "*") -> None:
        if mode not in _UNASKED_MODES:
            tool_lists.add(self._client, "approval", [glob], origin)
        elif self._given.get("default_tools_approval_mode", "auto") not in _UNASKED_MODES:
            self._warn(origin, f"{glob!r} still needs approval, since '*' does.")

    def _read_tool_setting(self, name: str, setting: Any, origin: Origin) -> None:
        key = f"tools.{name}"
        is_list = name in ("include", "exclude") and isinstance(setting, list | str)
        if is_off(setting.get("enabled") if isinstance(setting, Table) else setting):
            tool_lists.add(self._client, "exclude", [name], origin)
        elif isinstance(setting, Table) and "approval_mode" in setting:
            self._read_approval_mode(setting["approval_mode"], origin, glob=name)
        elif not (is_list and self._read_filter(key, setting, origin)):
            self._warn(origin, f"{key} is not applied. Set `tools` in your own file.")

    # The keys that need more than a new name.
    _READERS: ClassVar[dict[str, Callable[["ServerEntry", Any, Origin], None]]] = {
        **dict.fromkeys(("type", "transport", "transportType", "transport.type"), _read_transport),
        **dict.fromkeys(("scopes", "oauth.scopes", "oauth.scope", "auth.scopes"), _read_scopes),
        **dict.fromkeys(("oauth", "oauth.enabled"), _read_oauth),
        **dict.fromkeys(("startup_timeout_ms", "connectionTimeout"), _read_startup_timeout),
        **dict.fromkeys(("initTimeout", "timeout.startup"), _read_startup_timeout),
        **dict.fromkeys(("timeout", "timeout.execution", "timeout.request"), _read_timeout),
        **dict.fromkeys(("env_vars", "env_keys"), _read_forwarded_variables),
        **dict.fromkeys(("auth_value", "authentication_token"), _read_auth_value),
        "target": _read_target,
        "tools": _read_tools,
        "available_tools": _read_allow_list,
        "default_tools_approval_mode": _read_approval_mode,
        "auth": _read_auth,
        "auth_type": _read_auth_type,
        "disabled": _read_disabled,
        "env_http_headers": _read_header_variables,
        "bearer_token_env_var": _read_bearer_variable,
    }
    # The keys whose tables are read key by key.
    _NESTED = frozenset(key.rpartition(".")[0] for key in (*_RENAMED, *_READERS) if "." in key)


def _ends_in_sse(url: str) -> bool:
    return url.partition("?")[0].rstrip("/").endswith("/sse")


def _with_endpoint(url: str) -> str:
    is_whole = "?" in url or url.rstrip("/").endswith(("/mcp", "/sse"))
    return url if is_whole else url.rstrip("/") + "/mcp"


def _expanding(origin: Origin) -> Origin:
    """Return the origin for a value that we wrote in our own syntax, in a file whose text is literal."""
    return origin._replace(syntax=OWN_SYNTAX)


def with_unit(value: Any, unit: str) -> Computed:
    """Give a duration `unit`, if it turns out to be a bare number."""

    def add_unit(text: str) -> str:
        if found := re.fullmatch(r"PT([\d.]+[HMS])", text, re.IGNORECASE):  # ISO 8601, as Spring allows
            return found[1]
        return text + unit if text[-1:].isdigit() else text

    return Computed(add_unit, (str(value),))


def _looks_like_tools(value: Any) -> bool:
    names = value if isinstance(value, list) else []
    return bool(names) and all(isinstance(name, str) and " " not in name for name in names)
