"""Turns a spec into sessions."""

import asyncio
import time
from contextlib import suppress

from di_mcp.client.caller import Caller
from di_mcp.client.protocol.negotiation import Negotiator
from di_mcp.client.protocol.owner import SessionOwner
from di_mcp.client.protocol.session import Session
from di_mcp.client.spec import ConnectionSpec
from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    ConnectError,
    MCPError,
    OutcomeUnknownError,
    RateLimitedError,
    StartupTimeoutError,
)
from di_mcp.redaction import excerpt
from di_mcp.runtime import TaskSet, descriptors
from di_mcp.runtime.tasks import RateLimitWait
from di_mcp.transports.base import Transport


class SessionFactory:
    """Serves all the callers of one pool."""

    def __init__(self, spec: ConnectionSpec) -> None:
        self._spec = spec
        self._transports = spec.transport_factory(spec)
        self._skip_probe = False

    async def open(self, owner: SessionOwner, caller: Caller, cleanup: TaskSet) -> Session:
        """Return a ready session. Transports that were tried in vain are closed in `cleanup`."""
        name, seconds = self._spec.name, owner.spec.options().settings.startup_timeout
        tried: list[Transport] = []

        async def open_transport(*, old_sse: bool) -> Transport:
            tried.append(self._transports.create(caller, old_sse=old_sse))
            await tried[-1].open()
            return tried[-1]

        negotiator, deadline = (
            Negotiator(owner, open_transport, skip_probe=self._skip_probe),
            asyncio.timeout(seconds),
        )
        try:
            async with deadline:
                session = await _negotiate(negotiator, time.monotonic() + seconds)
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


async def _negotiate(negotiator: Negotiator, due: float) -> Session:
    """A handshake is safe to repeat, so a rate limit is waited out."""
    limited = RateLimitWait()
    while True:
        try:
            return await negotiator.open()
        except RateLimitedError as error:
            await limited.wait(error, due)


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
