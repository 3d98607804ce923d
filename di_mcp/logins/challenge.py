"""Asks an MCP server what it wants of a caller who has no token."""

import asyncio

import httpx

from di_mcp.addresses import AddressGuard
from di_mcp.auth.oauth.challenge import Challenge, challenge_of
from di_mcp.auth.oauth.web import REQUEST_TIMEOUT
from di_mcp.client.connection.pool import ConnectionPool
from di_mcp.context import CallContext
from di_mcp.errors import OUTCOME_UNKNOWN, ConnectError, OutcomeUnknownError
from di_mcp.transports.http.endpoint import Endpoint, shown

_PING = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'


async def fetch_challenge(
    pool: ConnectionPool, context: CallContext, http: httpx.AsyncClient, guard: AddressGuard
) -> Challenge:
    """The request goes the way of the client's others: same guard, same redirects, and same headers."""
    client, settings = pool.spec.name, pool.spec.settings
    credentials = pool.callers.credentials_in(context) if pool.callers.is_named_by(context) else None
    fixed = tuple((name, each.render({})) for name, each in settings.headers.items() if not each.context_keys)
    endpoint = Endpoint(
        client,
        http,
        url=settings.url or "",
        headers=lambda: credentials.headers if credentials else fixed,
        auth=None,
        guard=guard,
        connect_timeout=lambda: REQUEST_TIMEOUT,
    )
    headers = {"accept": "application/json, text/event-stream"}
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT):
            if settings.transport == "sse":
                response = await endpoint.send("GET", headers)
            else:
                response = await endpoint.send("POST", headers | {"content-type": "application/json"}, _PING)
            await response.aclose()
            return challenge_of(response)
    except OutcomeUnknownError as error:  # It was only a ping.
        reason = error.reason.replace(OUTCOME_UNKNOWN, "").strip()
    except TimeoutError:
        reason = f"{shown(endpoint.url)} gave no answer within {REQUEST_TIMEOUT:g} s."
    raise ConnectError(reason, client=client, fix="Check `url`, and that the server is running.")
