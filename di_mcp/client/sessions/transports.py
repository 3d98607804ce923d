"""The transport factories for real servers."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from di_mcp.auth import build_auth, close_auth
from di_mcp.auth.access import guard_for
from di_mcp.client.caller import Caller
from di_mcp.client.spec import ConnectionSpec, TransportFactory
from di_mcp.config import ClientSettings
from di_mcp.errors import ConfigError, ConnectError
from di_mcp.runtime import in_empty_context
from di_mcp.transports.base import Transport
from di_mcp.transports.stdio.launch import child_environment, find_program, plan_launch
from di_mcp.transports.stdio.transport import StdioTransport

if TYPE_CHECKING:
    import httpx

# A host that drops packets should fail a call as "never sent", well before the call's own deadline.
_CONNECT_TIMEOUT = 15.0


def real_transports(spec: ConnectionSpec) -> TransportFactory:
    return StdioTransports(spec) if spec.settings.url is None else HTTPTransports(spec, spec.settings.url)


class StdioTransports:
    def __init__(self, spec: ConnectionSpec) -> None:
        self._spec = spec

    def create(self, caller: Caller, *, old_sse: bool) -> Transport:
        name, settings = self._spec.name, self._spec.settings
        try:
            self._spec.env_file.note_launch()
            env = child_environment(settings.child_environment(caller.latest.values))
        except ConfigError as error:
            raise ConfigError(error.reason, client=name, fix=error.fix) from None
        launch = plan_launch(name, command_line(name, settings, env), env, settings.cwd)
        return StdioTransport(name, settings.max_message_size, launch)

    async def release(self, caller: Caller) -> None:
        """Processes share nothing."""


class HTTPTransports:
    """A client's callers share its HTTP connections, and those credentials that cannot depend on them."""

    def __init__(self, spec: ConnectionSpec, url: str) -> None:
        self._spec = spec
        self._url = url
        self._guard = guard_for(spec.settings, spec.tenant.allow if spec.tenant else None)
        auth = spec.settings.auth
        self._is_auth_per_caller = auth is not None and bool(auth.provider or (auth.oauth and auth.oauth.per))
        self._http: httpx.AsyncClient | None = None
        self._callers: set[Caller] = set()
        self._auths: dict[Caller | None, httpx.Auth | None] = {}
        self._exchanges: dict[object, object] = {}

    def create(self, caller: Caller, *, old_sse: bool) -> Transport:
        from di_mcp.transports.http.endpoint import Endpoint
        from di_mcp.transports.http.old_sse import OldSSETransport
        from di_mcp.transports.http.streamable import StreamableTransport

        spec, settings = self._spec, self._spec.settings
        self._callers.add(caller)
        user = caller if self._is_auth_per_caller else None
        self._http = self._http or in_empty_context(spec.http_client_factory, settings)
        if user not in self._auths:
            self._auths[user] = build_auth(
                spec.name,
                settings,
                http=self._http,
                guard=self._guard,
                storage=spec.token_storage,
                unsaved=spec.shared.unsaved_tokens,
                exchanges=self._exchanges,
                caller=caller,
            )
        endpoint = Endpoint(
            spec.name,
            self._http,
            url=self._url,
            headers=caller.headers,
            auth=self._auths[user],
            guard=self._guard,
            budget=spec.budget.get(),
            connect_timeout=lambda: min(_CONNECT_TIMEOUT, spec.options().settings.startup_timeout),
        )
        return (OldSSETransport if old_sse else StreamableTransport)(endpoint, settings.max_message_size)

    async def release(self, caller: Caller) -> None:
        if caller not in self._callers:
            return
        user = caller if self._is_auth_per_caller else None
        try:
            if user is not None or len(self._callers) == 1:
                await close_auth(self._auths.pop(user, None))  # It may still need the HTTP client.
        finally:
            self._callers.remove(caller)
        if not self._callers and self._http is not None:
            http, self._http, self._auths = self._http, None, {}
            await http.aclose()


def command_line(client: str, settings: ClientSettings, env: Mapping[str, str]) -> list[str]:
    if settings.preset is not None:
        return _preset(client, settings, env)
    assert settings.command is not None
    if settings.command == "di-mcp":  # Also when its virtual environment is not activated.
        return [sys.executable, "-P", "-m", "di_mcp", *settings.args]
    return [settings.command, *settings.args]


def _preset(client: str, settings: ClientSettings, env: Mapping[str, str]) -> list[str]:
    folder = ((settings.cwd or Path()) / (settings.path or Path())).resolve()
    if not folder.is_dir():
        raise ConnectError(
            f"the folder {folder} does not exist.", client=client, fix="Create it, or correct `path`."
        )
    if settings.preset == "filesystem":
        return ["npx", "-y", "@modelcontextprotocol/server-filesystem", str(folder)]
    if find_program("mcp-server-git", env, None):
        return ["mcp-server-git", "--repository", str(folder)]
    if find_program("uvx", env, None):
        return ["uvx", "mcp-server-git", "--repository", str(folder)]
    raise ConnectError(
        "the git preset needs mcp-server-git or uvx, and neither is on PATH.",
        client=client,
        fix="pip install mcp-server-git, or pip install uv.",
    )
