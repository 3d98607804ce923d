"""Tells a refusal of the session, after which a request may be sent again, from a request that failed."""

import re

import httpx

from di_mcp.errors import ConnectionGoneError, HTTPStatusError
from di_mcp.redaction import excerpt
from di_mcp.transports.base import Refusal
from di_mcp.transports.http.endpoint import shown
from di_mcp.transports.wire import INVALID_REQUEST, UNSUPPORTED_VERSION

# Many servers refuse an unknown session with 400 instead of 404, and only their words tell.
# They must be the whole message: a tool's own failure may mention a session too, and has run.
_NO_SUCH_SESSION = re.compile(
    r"(bad request: )?("
    r"(no valid|invalid|unknown|missing|expired)( or \w+)? session( id)?( provided)?"
    r"|(mcp-)?session([ -]id)?( header)? (not found|expired|is required)"
    r"|server not initialized|unsupported protocol version\b.*"
    r")\.?",
    re.IGNORECASE,
)
_GENERIC_CODES = (None, -32000, -32001, INVALID_REQUEST)


def lost_session(
    client: str, version: str | None, response: httpx.Response, refusal: Refusal | HTTPStatusError
) -> ConnectionGoneError | None:
    """Return an error if what was agreed at the start is refused, so that the request did not run."""
    sent = response.request.headers
    if version is None or sent.get("mcp-protocol-version") != version:
        return None
    if isinstance(refusal, Refusal):
        code, words = refusal["error"]["code"], str(refusal["error"].get("message"))
    else:
        code, words = None, refusal.reason.partition(": ")[2]
    is_generic, says_so = code in _GENERIC_CODES, _NO_SUCH_SESSION.fullmatch(words) is not None
    expired = response.status_code == 404 and "mcp-session-id" in sent and (is_generic or says_so)
    unknown = response.status_code == 400 and (code == UNSUPPORTED_VERSION or (is_generic and says_so))
    if not (expired or unknown):
        return None
    error = ConnectionGoneError(
        f"{shown(response.url)} does not know the session "
        f"(HTTP {response.status_code}: {excerpt(words) or 'no body'}).",
        client=client,
        fix="If the server has several replicas, route each session to one of them.",
    )
    error.refusal = refusal if isinstance(refusal, Refusal) else None
    return error
