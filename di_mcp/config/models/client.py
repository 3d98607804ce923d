"""The settings of one client."""

import ipaddress
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from pydantic import PrivateAttr

from di_mcp.config.models import masking
from di_mcp.config.models.auth import AuthSettings, OAuthSettings
from di_mcp.config.models.command_line import split_command
from di_mcp.config.models.fields import (
    ContextKeys,
    Count,
    Header,
    HeaderName,
    HttpUrl,
    ProxyUrl,
    Size,
    Text,
    Timeout,
    Variable,
    VariableName,
)
from di_mcp.config.models.sections import MetaSettings, TelemetrySettings, TLSSettings, ToolSettings
from di_mcp.config.models.settings_base import Settings, secrets_in, section, setting
from di_mcp.config.problems import InvalidError
from di_mcp.config.sources.formats.dotenv import read_dotenv
from di_mcp.config.text import Expanded, substitutions_in
from di_mcp.errors import ConfigError
from di_mcp.redaction import Secrets

# The key that says where a client's server is, and the keys that go only with it.
SERVER_KEYS = {
    "command": {"command", "args", "env", "env_file", "cwd"},
    "preset": {"preset", "path", "env", "env_file", "cwd"},
    "url": {"url", "headers", "auth", "tls", "proxy"},
}
ALL_SERVER_KEYS = frozenset().union(*SERVER_KEYS.values())
NO_SERVER = "needs one of command, url and preset."

Revision = Literal["auto", "2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
LogLevel = Literal["debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"]


class ClientDefaults(Settings):
    """Every key of a client, with none required: the values under `defaults`."""

    command: Text | None = setting("The program of a stdio server.")
    args: tuple[Text, ...] = setting("The program's arguments.", default=())
    env: dict[VariableName, Variable] = setting(
        "Variables for the program. `${context:key}` is filled for each caller.", default={}
    )
    env_file: Path | None = setting("A .env file for the program; `env` wins.")
    cwd: Path | None = setting("The program's folder. Unset means this file's.")
    preset: Literal["filesystem", "git"] | None = setting("A well-known server.")
    path: Path | None = setting("The folder that the preset serves.")
    url: HttpUrl | None = setting("The address of a remote server.")
    headers: dict[HeaderName, Header] = setting(
        "Sent with every request. `${context:key}` is filled for each call.", default={}
    )
    auth: AuthSettings | None = setting("Credentials: exactly one kind.")
    tls: TLSSettings = section("Certificates.")
    proxy: ProxyUrl | None = setting("The proxy for this server.")
    trust_env: bool = setting("Obey HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.", default=True)
    allow_insecure_http: bool = setting(
        "Allow credentials over plain http to another machine.", default=False
    )
    transport: Literal["stdio", "http", "sse"] | None = setting(
        "Unset means stdio for a command or preset, and http for a URL."
    )
    protocol: Revision = setting("The MCP revision to speak.", default="auto")
    enabled: bool = setting("Off means no process, no request and no variable needed.", default=True)
    required: bool = setting("Raise this client's failure instead of logging it.", default=False)
    timeout: Timeout = setting("The limit on one request.", default=60.0)
    startup_timeout: Timeout = setting("The limit on starting and connecting.", default=60.0)
    max_concurrency: Count = setting("Calls beyond this many wait.", default=1000)
    max_message_size: Size = setting("Larger messages fail.", default=64 * 2**20)
    max_callers: Count = setting("How many callers' sessions are kept open.", default=256)
    per: ContextKeys = setting("The context keys whose values each get a session or process.", default=())
    idle_timeout: Timeout | None = setting("Close a connection that was unused this long.")
    lazy: bool = setting("List the tools from the lock file until one is called.", default=False)
    elicitation: Literal["handler", "pause"] = setting(
        "Whether a server's question goes to the handler, or pauses the call.", default="handler"
    )
    elicitation_timeout: Timeout | None = setting("The limit on a person's answer, in place of `timeout`.")
    stateful: bool = setting("Tell a caller whose session or process was lost.", default=False)
    change_stream: bool = setting("Hold a stream open for the server's changes.", default=True)
    log_level: LogLevel | None = setting("The lowest level that the server sends.")
    telemetry: TelemetrySettings = section("Traces and metrics.")
    tools: ToolSettings = section("Which tools are exposed, and how.")
    meta: MetaSettings = section("What a tool call carries in `_meta`.")

    _substituted_args: tuple[str, ...] = PrivateAttr(())

    def _masked(self, field: str) -> Any:
        if field == "args":
            return list(masking.mask_arguments(self.args, self._substituted_args))
        if field == "url":
            return self.url and masking.mask_url(masking.mask_values(self.url, self._hidden))
        shown = super()._masked(field)
        if shown and field in {"proxy", "command"}:
            return masking.mask_arguments([shown], ())[0]
        return shown

    def _register_secrets(self, own: dict[str, Any]) -> None:
        if substituted := substitutions_in(own.get("args")):
            self._substituted_args = tuple(substituted)
        super()._register_secrets(own)

    def _secret_values(self, own: dict[str, Any]) -> Iterator[str]:
        yield from super()._secret_values(own)
        yield from masking.argument_secrets(self.args)
        yield from (
            masking.secret_or_suspect("", text)
            for text in self._substituted_args
            if masking.is_worth_masking("", text, substituted=True)
        )
        for url in filter(None, (self.url, self.proxy)):
            yield from masking.url_secrets(url)

    def __given_keys__(self) -> dict[str, Any]:
        keys = super().__given_keys__()
        if "args" in keys:
            substituted = dict.fromkeys(self._substituted_args, "argument")
            keys["args"] = [Expanded.of(argument, substituted=substituted) for argument in self.args]
        return keys


class ClientSettings(ClientDefaults):
    """One client: where its server is, and how it is used. docs/settings.md describes each key.

    Raises:
        ConfigError: A key is unknown, or its value cannot be used.
    """

    _env_file_secrets: Secrets | None = PrivateAttr(None)

    @property
    def context_keys(self) -> frozenset[str]:
        """The context keys that each request needs, for its headers or for its user's token."""
        in_headers = (key for value in self.headers.values() for key in value.context_keys)
        return user_token_keys(self).union(in_headers)

    def render_headers(self, values: Mapping[str, str]) -> dict[str, str]:
        """Return the headers as they are sent.

        Args:
            values: Text for every key of `context_keys`.

        Raises:
            KeyError: One is missing.
        """
        return {name: value.render(values) for name, value in self.headers.items()}

    def child_environment(self, values: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return the variables of `env_file`, read now, overlaid with `env`.

        Args:
            values: The caller's context. Without it, each `${context:key}` stays as it is.

        Raises:
            ConfigError: The `env_file` cannot be read.
        """
        variables: dict[str, str] = {}
        if self.env_file is not None:
            try:
                variables = {entry.name: entry.value for entry in read_dotenv(self.env_file)}
            except InvalidError as error:
                raise ConfigError(f"env_file: {self.env_file}: {error}", fix=error.fix) from None
            found = (secret for name, value in variables.items() for secret in secrets_in(name, value, ()))
            self._env_file_secrets = Secrets(found, shared=True)
        return variables | {
            name: value.get_secret_value() if values is None else value.render(values)
            for name, value in self.env.items()
        }

    def __secrets__(self) -> Iterator[Secrets]:
        yield from super().__secrets__()
        yield from filter(None, [self._env_file_secrets])

    @classmethod
    def _normalize(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("command"), str) or data.get("args"):
            return data
        folder = data.get("cwd")
        program, *args = split_command(data["command"], folder if isinstance(folder, str | Path) else None)
        return {**data, "command": program, "args": args} if args else {**data, "command": program}

    def _after_validation(self) -> None:
        if self.transport is None and (self.url or self.preset or self.command is not None):
            self.__dict__["transport"] = "http" if self.url else "stdio"
        if self.auth and self.auth.bearer and self.auth.bearer.context_keys:
            others = {name: value for name, value in self.headers.items() if name.lower() != "authorization"}
            headers = {**others, "Authorization": self.auth.bearer.prefixed("Bearer ")}
            self.__dict__.update(headers=headers, auth=None)
            self.model_fields_set.add("headers")
        if len({name.lower() for name in self.headers}) < len(self.headers):
            raise InvalidError("names a header twice; their case does not matter.", key="headers")
        if self.enabled:
            self._check_server()
            self._check_one_identity()
            self._check_oauth()
            self._check_plain_http()

    def _check_server(self) -> None:
        kinds = [kind for kind in SERVER_KEYS if getattr(self, kind) is not None]
        if not kinds:
            raise InvalidError(NO_SERVER, fix="Give it a command to run, or the url of a server.")
        if len(kinds) > 1:
            raise InvalidError(f"has both {kinds[0]} and {kinds[1]}.", fix="Keep one of them.")
        kind = kinds[0]
        for key in sorted((ALL_SERVER_KEYS - SERVER_KEYS[kind]) & self.model_fields_set):
            value = getattr(self, key)
            if value and value != (TLSSettings() if key == "tls" else None):
                raise InvalidError(f"has no effect on a client with a {kind}.", key=key, fix="Remove it.")
        if (self.transport == "stdio") == (kind == "url"):
            raise InvalidError(f"does not go with a {kind}.", key="transport", fix="Remove it.")
        if self.command is not None and not self.command.strip():
            raise InvalidError("is blank.", key="command")
        if self.preset and self.path is None:
            raise InvalidError("needs a path.", key="preset", fix="Set path to the folder to serve.")

    def _check_one_identity(self) -> None:
        for name, value in self.headers.items():
            if self.auth and name.lower() == "authorization" and value.context_keys:
                raise InvalidError(
                    f"would replace each caller's {name} header, so all would act as one.",
                    key="auth",
                    fix="Keep one of them, or send the caller's value in another header.",
                )

    def _check_oauth(self) -> None:
        oauth = oauth_of(self)
        needs_proof = oauth and oauth.grant in ("client_credentials", "on_behalf_of")
        if oauth and needs_proof and not (oauth.has_proof or self.tls.cert):
            raise InvalidError(
                f"{oauth.grant} needs client_secret or private_key, client_assertion_file or tls.cert.",
                key="auth",
            )
        sent = [*self.meta.forward, *(key for value in self.headers.values() for key in value.context_keys)]
        if leaked := sorted(user_token_keys(self).intersection(sent)):
            raise InvalidError(
                f"would send the server {leaked[0]}, the user's own token, which is not for it.",
                fix="Remove it from headers and meta.forward. The server gets what it is exchanged for.",
            )

    def _check_plain_http(self) -> None:
        url = urlsplit(self.url or "")
        if url.scheme != "http" or self.allow_insecure_http or is_loopback(url.hostname or ""):
            return
        if (
            self.auth
            or "@" in url.netloc
            or self.context_keys
            or any(map(masking.is_secret_name, [*self.headers, *parse_qs(url.query)]))
        ):
            raise InvalidError(
                f"would send credentials to {url.hostname} over plain http.",
                key="url",
                fix="Use https, or set allow_insecure_http: true if you trust that network.",
            )


def is_loopback(host: str) -> bool:
    """Tell whether a host is this machine, and so may be given credentials over plain http."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


def credential_keys(settings: ClientDefaults) -> frozenset[str]:
    """Return the context keys that fill the client's headers, variables and OAuth assertion."""
    templates = (*settings.headers.values(), *settings.env.values())
    return user_token_keys(settings).union(key for template in templates for key in template.context_keys)


def user_token_keys(settings: ClientDefaults) -> frozenset[str]:
    """Return the context keys of the user's token, if the client exchanges that."""
    return frozenset(oauth.user_token_keys if (oauth := oauth_of(settings)) else ())


def oauth_of(settings: ClientDefaults) -> OAuthSettings | None:
    return settings.auth.oauth if settings.auth else None
