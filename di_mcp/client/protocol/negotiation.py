"""Finds the era and the transport that a server speaks: modern, then `initialize`, then HTTP+SSE."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from di_mcp.client.protocol.legacy import LEGACY_VERSIONS, LegacySession, no_shared_version
from di_mcp.client.protocol.modern import MODERN_VERSION, UNSUPPORTED_VERSION, ModernSession, versions_in
from di_mcp.client.protocol.session import Session
from di_mcp.client.scope import Scope
from di_mcp.errors import (
    AuthError,
    ConnectError,
    HTTPStatusError,
    MCPError,
    OutcomeUnknownError,
    ServerError,
    TransportError,
)
from di_mcp.transports.base import ConnectionGoneError, Transport, UnreachableError

PROBE_TIMEOUT = 5.0
_MAY_BE_OLD_SSE = (400, 404, 405)

# Opens a new transport, HTTP+SSE if the argument is true. Its owner closes those that end up unused.
Dial = Callable[[bool], Awaitable[Transport]]


class Negotiator:
    """Remembers a server that did not take the probe well, and spares it the next one."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._skip_probe = False

    async def open(self, dial: Dial) -> Session:
        settings = self._scope.settings
        transport = await dial(settings.transport == "sse")
        if settings.protocol == MODERN_VERSION:
            return await self._modern(transport)
        if settings.protocol != "auto":
            return await self._legacy(dial, transport, settings.protocol)
        if self._skip_probe or settings.transport == "sse":
            return await self._legacy_unless_refused(dial, transport, LEGACY_VERSIONS[0])
        return await self._detect(dial, transport)

    async def _detect(self, dial: Dial, transport: Transport) -> Session:
        modern = ModernSession(self._scope, transport)
        probe = asyncio.ensure_future(modern.discover())
        try:
            # The probe goes on after its time: cancelling it could break off a login that it started.
            await asyncio.wait([probe], timeout=min(PROBE_TIMEOUT, self._scope.settings.startup_timeout / 2))
            versions = _read_probe(probe) if probe.done() else []
            if MODERN_VERSION in versions:
                return modern
            shared = [version for version in LEGACY_VERSIONS if version in versions or not versions]
            if not shared:
                raise no_shared_version(self._scope, versions)
            self._skip_probe = transport.is_duplex and not (probe.done() and transport.is_alive)
            if transport.is_alive:
                try:
                    return await self._legacy_unless_refused(dial, transport, shared[0])
                except (ConnectionGoneError, OutcomeUnknownError):
                    if transport.is_alive:
                        raise
            self._skip_probe = True  # The probe may be what ended the process.
            return await self._legacy_unless_refused(dial, await dial(False), shared[0])
        finally:
            if not probe.cancel() and not probe.cancelled():
                probe.exception()

    async def _legacy_unless_refused(self, dial: Dial, transport: Transport, version: str) -> Session:
        try:
            return await self._legacy(dial, transport, version)
        except ServerError as refusal:
            self._skip_probe = False
            with suppress(MCPError, TimeoutError):  # A slow starter read the probe after all, and is modern.
                return await asyncio.wait_for(self._modern(transport), PROBE_TIMEOUT)
            raise refusal from None

    async def _modern(self, transport: Transport) -> Session:
        session = ModernSession(self._scope, transport)
        try:
            versions = await session.discover()
        except ServerError as error:
            if error.code != UNSUPPORTED_VERSION:
                raise
            versions = versions_in(error)
        if MODERN_VERSION not in versions:
            raise no_shared_version(self._scope, versions or ["2025-11-25 or older"])
        return session

    async def _legacy(self, dial: Dial, transport: Transport, version: str) -> Session:
        session = LegacySession(self._scope, transport, version)
        try:
            await session.initialize()
        except (HTTPStatusError, ServerError) as refusal:
            is_modern = isinstance(refusal, ServerError) and refusal.code == UNSUPPORTED_VERSION
            if transport.is_duplex or is_modern or refusal.status not in _MAY_BE_OLD_SSE:
                raise
            try:
                stream = await asyncio.wait_for(dial(True), PROBE_TIMEOUT)
            except (HTTPStatusError, ConnectError, TimeoutError):
                raise refusal from None
            session = LegacySession(self._scope, stream, version)
            await session.initialize()
        return session


def _read_probe(probe: asyncio.Future[list[str]]) -> list[str]:
    """Return the versions that the server named. Any rejection but a modern one means the handshake era."""
    try:
        return probe.result()
    except (AuthError, UnreachableError):
        raise
    except ServerError as error:
        return [version for version in versions_in(error) if version != MODERN_VERSION]
    except TransportError:
        return []
