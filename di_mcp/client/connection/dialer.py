"""Turns a client's settings into sessions."""

import asyncio
from typing import TYPE_CHECKING

from di_mcp.auth import build_auth, close_auth
from di_mcp.client.http_client import default_http_client
from di_mcp.client.presets import command_line
from di_mcp.client.protocol.negotiation import Negotiator
from di_mcp.client.protocol.session import Session
from di_mcp.client.scope import Scope
from di_mcp.errors import ConfigError, ConnectError, MCPError, OutcomeUnknownError
from di_mcp.redaction import excerpt
from di_mcp.runtime import TaskSet, in_empty_context
from di_mcp.transports.base import OUTCOME_UNKNOWN, Transport
from di_mcp.transports.stdio.launch import child_environment, plan_launch
from di_mcp.transports.stdio.transport import StdioTransport

if TYPE_CHECKING:
    import httpx

    from di_mcp.transports.http.endpoint import Endpoint

# A host that drops packets should fail a call as "never sent", well before the call's own deadline.
_CONNECT_TIMEOUT = 15.0


class StartupTimeoutError(ConnectError, TimeoutError):
    """The server was not ready within `startup_timeout`."""


class Dialer:
    """Belongs to one version of the settings. Its callers share the HTTP connections and the credentials."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._settings = scope.settings
        self._negotiator = Negotiator(scope)
        self._variables: dict[str, str] | None = None
        self._users: set[object] = set()
        self._http: httpx.AsyncClient | None = None
        self._auth: httpx.Auth | None = None

    async def open(self, user: object, headers: dict[str, str], cleanup: TaskSet) -> Session:
        """Return a ready session. Transports that were tried in vain are closed in `cleanup`."""
        self._users.add(user)
        tried: list[Transport] = []

        async def dial(old_sse: bool) -> Transport:
            tried.append(self._new_transport(headers, old_sse))
            await tried[-1].open()
            return tried[-1]

        deadline = asyncio.timeout(self._scope.settings.startup_timeout)
        try:
            async with deadline:
                session = await self._negotiator.open(dial)
            tried.remove(session.transport)
            return session
        except Exception as error:
            if deadline.expired():
                raise self._too_slow(tried) from None
            if isinstance(error, OutcomeUnknownError):
                # Only the handshake was sent, and never the caller's request.
                reason = error.reason.replace(OUTCOME_UNKNOWN, "").strip()
                fix = "See the server's log." if self._settings.url else "Run the server by hand to see why."
                raise ConnectError(reason, client=self._scope.name, fix=fix) from None
            if isinstance(error, MCPError):
                raise
            raise ConnectError(
                f"connecting failed with {excerpt(repr(error))}", client=self._scope.name
            ) from error
        finally:
            for transport in tried:
                cleanup.spawn(transport.close())

    def env_file_has_changed(self) -> bool:
        try:
            return self._variables is not None and self._variables != self._settings.child_environment()
        except ConfigError:
            return False  # A new process could not start, so the running one is the better choice.

    async def release(self, user: object) -> None:
        self._users.discard(user)
        if not self._users and self._http is not None:
            http, self._http = self._http, None
            await close_auth(self._auth)
            await http.aclose()

    def _new_transport(self, headers: dict[str, str], old_sse: bool) -> Transport:
        name, settings = self._scope.name, self._settings
        if self._scope.stand_in is not None:
            return self._scope.stand_in(self._scope, headers)
        if settings.url is None:
            self._variables = self._child_variables()
            env = child_environment(self._variables)
            return StdioTransport(
                name,
                settings.max_message_size,
                plan_launch(name, command_line(name, settings, env), env, settings.cwd),
            )
        from di_mcp.transports.http.old_sse import OldSSETransport
        from di_mcp.transports.http.streamable import StreamableTransport

        kind = OldSSETransport if old_sse else StreamableTransport
        return kind(self._endpoint(settings.url, headers), settings.max_message_size)

    def _child_variables(self) -> dict[str, str]:
        try:
            return self._settings.child_environment()
        except ConfigError as error:
            raise ConfigError(error.reason, client=self._scope.name, fix=error.fix) from None

    def _endpoint(self, url: str, headers: dict[str, str]) -> "Endpoint":
        from di_mcp.transports.http.endpoint import Endpoint

        scope, settings = self._scope, self._settings
        if self._http is None:
            self._http = in_empty_context(scope.http_client_factory or default_http_client, settings)
            self._auth = None
        self._auth = self._auth or build_auth(
            scope.name, settings, http=self._http, redis_url=scope.redis_url
        )
        timeout = min(_CONNECT_TIMEOUT, settings.startup_timeout)
        return Endpoint(
            scope.name, self._http, url=url, headers=headers, auth=self._auth, connect_timeout=timeout
        )

    def _too_slow(self, tried: list[Transport]) -> StartupTimeoutError:
        return StartupTimeoutError(
            f"the server was not ready within {self._scope.settings.startup_timeout:g} s (timed out)."
            + (tried[-1].diagnosis() if tried else ""),
            client=self._scope.name,
            fix="Check that it is an MCP server. If it is only slow, raise `startup_timeout`.",
        )
