"""Opens a session in the era and on the transport that a server speaks: modern, `initialize`, HTTP+SSE."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from di_mcp.client.caller import Caller
from di_mcp.client.protocol.legacy import LEGACY_VERSIONS, LegacySession, no_shared_version
from di_mcp.client.protocol.modern import MODERN_VERSION, ModernSession, versions_in
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.protocol.session import Session
from di_mcp.client.spec import ConnectionSpec
from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    AuthError,
    ConnectError,
    ConnectionGoneError,
    GrantRefusedError,
    HTTPStatusError,
    LoginRequiredError,
    MCPError,
    OldSSEServerError,
    OutcomeUnknownError,
    ProtocolError,
    RateLimitedError,
    ServerError,
    StartupTimeoutError,
    TransportError,
    UnreachableError,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import TaskSet, descriptors
from di_mcp.runtime.tasks import RateLimitWait
from di_mcp.transports.base import Transport
from di_mcp.transports.wire import UNSUPPORTED_VERSION

PROBE_TIMEOUT = 5.0
_REPEATS = 2
_MAY_BE_OLD_SSE = (400, 404, 405)


class SessionFactory:
    """Serves all the callers of one pool."""

    def __init__(self, spec: ConnectionSpec) -> None:
        self._spec = spec
        self._transports = spec.transport_factory(spec)
        self._skip_probe = False

    async def open(self, owner: SessionOwner, caller: Caller, cleanup: TaskSet) -> Session:
        """Return a ready session. Transports that were tried in vain are closed in `cleanup`."""
        name, seconds = self._spec.name, owner.spec.options().settings.startup_timeout
        create = partial(self._transports.create, caller)
        negotiator, deadline = (
            Negotiator(owner, create, skip_probe=self._skip_probe),
            asyncio.timeout(seconds),
        )
        tried = negotiator.tried
        try:
            async with deadline:
                session = await negotiator.open(time.monotonic() + seconds)
            tried.remove(session.transport)
            return session
        except Exception as error:
            if deadline.expired():
                raise _too_slow(name, seconds, tried) from None
            if isinstance(error, OutcomeUnknownError):
                # Only the handshake was sent, and never the caller's request.
                reason = error.reason.replace(OUTCOME_UNKNOWN, "").strip()
                is_remote = self._spec.settings.url is not None
                fix = "See the server's log." if is_remote else "Run the server by hand to see why."
                raise ConnectError(reason, client=name, fix=fix) from None
            if isinstance(error, MCPError):
                raise
            reason = f"connecting failed with {excerpt(repr(error))}"
            raise ConnectError(reason, client=name, fix=descriptors.advice(error) or None) from error
        finally:
            self._skip_probe = negotiator.skip_probe
            for transport in tried:
                cleanup.spawn(transport.close())

    async def release(self, caller: Caller) -> None:
        with suppress(Exception):  # A user's HTTP client that fails to close must not stop the rest.
            await self._transports.release(caller)


def _too_slow(client: str, seconds: float, tried: list[Transport]) -> StartupTimeoutError:
    if tried and tried[-1].awaits_login:
        return StartupTimeoutError(
            f"connecting timed out after {seconds:g} s, while a login was pending.",
            client=client,
            fix="Finish the login, and try again. To wait for it, raise `startup_timeout`.",
        )
    return StartupTimeoutError(
        f"the server was not ready within {seconds:g} s (timed out)."
        + (tried[-1].diagnosis() if tried else ""),
        client=client,
        fix=descriptors.advice()
        or "Check that it is an MCP server. If it is only slow, raise `startup_timeout`.",
    )


class Negotiator:
    """Opens one session.

    Attributes:
        skip_probe: Whether the server took a probe badly, and is to be spared the next one.
        tried: Each transport that it has opened. Its owner closes those that end up unused.
    """

    def __init__(self, owner: SessionOwner, create: Callable[..., Transport], *, skip_probe: bool) -> None:
        self.skip_probe = skip_probe
        self.tried: list[Transport] = []
        self._owner = owner
        self._create = create

    async def open(self, due: float) -> Session:
        """A handshake is safe to repeat, so a rate limit is waited out if it ends before `due`."""
        limited, repeats = RateLimitWait(), _REPEATS
        while True:
            try:
                return await self._attempt()
            except RateLimitedError as error:
                await limited.wait(error, due)
            except OutcomeUnknownError as error:
                # A server may close a kept connection just as the next message of the handshake goes out.
                if type(error) is not OutcomeUnknownError or self.tried[-1].is_duplex or not repeats:
                    raise
                repeats -= 1

    async def _open_transport(self, *, old_sse: bool) -> Transport:
        self.tried.append(transport := self._create(old_sse=old_sse))
        await transport.open()
        return transport

    async def _attempt(self) -> Session:
        settings = self._owner.spec.settings
        transport = await self._open_transport(old_sse=settings.transport == "sse")
        if settings.protocol == MODERN_VERSION:
            return await self._modern(transport)
        if settings.protocol != "auto":
            return await self._legacy(transport, settings.protocol)
        if settings.transport == "sse" or (self.skip_probe and transport.is_duplex):
            return await self._legacy_unless_refused(transport, LEGACY_VERSIONS[0])
        if self.skip_probe:
            try:
                return await self._legacy(transport, LEGACY_VERSIONS[0])
            except (AuthError, HTTPStatusError, ProtocolError, ServerError) as refusal:
                if _got_no_credentials(refusal) or isinstance(refusal, RateLimitedError):
                    raise
                self.skip_probe = False  # The server may have dropped the handshake since.
        return await self._detect(transport)

    async def _detect(self, transport: Transport) -> Session:
        modern = ModernSession(self._owner, transport)
        probe = asyncio.ensure_future(modern.discover())
        try:
            # The probe goes on after its time: cancelling it could break off a login that it started.
            await asyncio.wait(
                [probe], timeout=min(PROBE_TIMEOUT, self._owner.spec.options().settings.startup_timeout / 2)
            )
            versions, objection = self._read_probe(probe) if probe.done() else ([], None)
            if MODERN_VERSION in versions:
                return modern
            self.skip_probe = transport.is_duplex and not (probe.done() and transport.is_alive)
            version = next((each for each in LEGACY_VERSIONS if each in versions), LEGACY_VERSIONS[0])
            try:
                session = await self._after_probe(transport, version)
            except (ServerError, HTTPStatusError, ProtocolError) as refusal:
                raise objection or refusal from None
            self.skip_probe |= isinstance(objection, AuthError)  # Each such refusal may cost a new token.
            return session
        finally:
            if not probe.cancel() and not probe.cancelled():
                probe.exception()

    def _read_probe(self, probe: asyncio.Future[list[str]]) -> tuple[list[str], MCPError | None]:
        """Return the versions that the server named, and the error to give if `initialize` fails too.

        No answer is final, since a gateway may have given it for a method that it does not know.
        """
        try:
            versions = probe.result()
        except UnreachableError:
            raise
        except RateLimitedError as error:
            if error.retry_after is not None:
                raise
            return [], error
        except AuthError as error:
            if _got_no_credentials(error) and not isinstance(error, LoginRequiredError):
                raise  # It would fail again.
            return [], error
        except ServerError as error:
            versions = [version for version in versions_in(error) if version != MODERN_VERSION]
        except TransportError:
            return [], None
        is_foreign = versions and not any(version in versions for version in LEGACY_VERSIONS)
        return versions, no_shared_version(self._owner.spec.name, versions) if is_foreign else None

    async def _after_probe(self, transport: Transport, version: str) -> Session:
        if transport.is_alive:
            try:
                return await self._legacy_unless_refused(transport, version)
            except (ConnectionGoneError, OutcomeUnknownError):
                if transport.is_alive:
                    raise
        self.skip_probe = True  # The probe may be what ended the process.
        return await self._legacy_unless_refused(await self._open_transport(old_sse=False), version)

    async def _legacy_unless_refused(self, transport: Transport, version: str) -> Session:
        try:
            return await self._legacy(transport, version)
        except ServerError as refusal:
            self.skip_probe = False
            with suppress(MCPError, TimeoutError):  # A slow starter read the probe after all, and is modern.
                return await asyncio.wait_for(self._modern(transport), PROBE_TIMEOUT)
            raise refusal from None

    async def _modern(self, transport: Transport) -> Session:
        session = ModernSession(self._owner, transport)
        try:
            versions = await session.discover()
        except ServerError as error:
            if error.code != UNSUPPORTED_VERSION:
                raise
            versions = versions_in(error)
        if MODERN_VERSION not in versions:
            raise no_shared_version(self._owner.spec.name, versions or ["2025-11-25 or older"])
        return session

    async def _legacy(self, transport: Transport, version: str) -> Session:
        session = LegacySession(self._owner, transport, version)
        try:
            await session.initialize()
        except (HTTPStatusError, ServerError, OldSSEServerError) as refusal:
            if transport.is_duplex or not _suggests_old_sse(refusal):
                raise
            try:
                stream = await asyncio.wait_for(self._open_transport(old_sse=True), PROBE_TIMEOUT)
            except (HTTPStatusError, ConnectError, TimeoutError):
                raise refusal from None
            session = LegacySession(self._owner, stream, version)
            await session.initialize()
        return session


def _got_no_credentials(refusal: MCPError) -> bool:
    """Whether getting them failed. Any other `AuthError` is the answer of the MCP server or its gateway."""
    return isinstance(refusal, GrantRefusedError) or (
        isinstance(refusal, AuthError) and refusal.status is None
    )


def _suggests_old_sse(refusal: HTTPStatusError | ServerError | OldSSEServerError) -> bool:
    if isinstance(refusal, ServerError) and refusal.code == UNSUPPORTED_VERSION:
        return False
    return isinstance(refusal, OldSSEServerError) or refusal.status in _MAY_BE_OLD_SSE
