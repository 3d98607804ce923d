"""Signs a client's requests with its OAuth token, and answers the server's challenges."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

import httpx

from di_mcp.auth.access import SignedRequest, signed_requests
from di_mcp.auth.bearer import RenewingAuth, drop_body
from di_mcp.auth.oauth.discovery import Challenge, challenge_of
from di_mcp.auth.oauth.jose import DPoPKey
from di_mcp.auth.oauth.record import TokenRecord


class OAuthSigner(RenewingAuth, ABC):
    """Adds the token to each request, and retries with a new one if the server refuses it.

    A subclass gives the tokens, and may hear how the server took them.
    """

    def __init__(self) -> None:
        self._probe_used_renewal = self._was_served = False
        self._nonce: str | None = None
        self._dpop: tuple[TokenRecord, DPoPKey] | None = None

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        record = await self._current()
        retries = {"token": self._renewals_for(request), "scope": 2, "nonce": 2}
        while True:
            self._sign(request, record)
            response = yield request
            self._nonce = response.headers.get("dpop-nonce", self._nonce)
            if response.status_code not in (401, 403):
                if response.status_code < 300:
                    self._was_served = True
                    if (signed := signed_requests.get()) == []:
                        signed.append(SignedRequest(record is not None, partial(self._renew, record)))
                    # Reading the request takes time, and matters only after a refusal.
                    of_call = bool(record and record.refusals) and _is_call(request)
                    await self._note_served(record, of_call=of_call)
                return
            challenge = challenge_of(response.headers.get("www-authenticate", ""))
            lacking = _what_is_lacking(response.status_code, challenge, record)
            if lacking is None or not retries[lacking]:
                self._probe_used_renewal = lacking == "token" and self._is_probe(request)
                if lacking == "token" and record is not None:
                    await self._note_refused(record, of_call=_is_call(request))
                return
            retries[lacking] -= 1
            await drop_body(response)
            if lacking != "nonce":
                record = await self._replace(record, challenge, of_call=_is_call(request))

    @abstractmethod
    async def _current(self) -> TokenRecord | None:
        """Return the tokens to send."""

    @abstractmethod
    async def _replace(
        self, old: TokenRecord | None, challenge: Challenge, *, of_call: bool
    ) -> TokenRecord | None:
        """Return other tokens than those that the server refused."""

    async def _note_served(self, record: TokenRecord | None, *, of_call: bool) -> None:
        """Hear that the server accepted a request."""

    async def _note_refused(self, record: TokenRecord, *, of_call: bool) -> None:
        """Hear that no renewal helped against a refusal. It may raise a better error than the server's."""

    async def _renew(self, record: TokenRecord | None, header: str) -> bool:
        challenge = challenge_of(header)
        if record is None:  # Servers say `insufficient_scope` to anonymous callers too.
            challenge = replace(challenge, error=None)
        if _what_is_lacking(401, challenge, record) in (None, "nonce"):
            return False
        return await self._replace(record, challenge, of_call=True) is not record

    def _renewals_for(self, request: httpx.Request) -> int:
        """Return how many new tokens a request may get: one, which a probe shares with its handshake."""
        is_used = self._probe_used_renewal and not self._is_probe(request)
        self._probe_used_renewal = False
        return 0 if is_used else 1

    def _is_probe(self, request: httpx.Request) -> bool:
        """Tell whether this is the `server/discover` that opens a connection, and not a later ping."""
        return request.headers.get("mcp-method") == "server/discover" and not self._was_served

    def _sign(self, request: httpx.Request, record: TokenRecord | None) -> None:
        request.headers.pop("dpop", None)
        if record is None:
            return
        request.headers["authorization"] = f"{record.token_type} {record.access_token}"
        if record.token_type == "DPoP":
            if self._dpop is None or self._dpop[0] is not record:
                self._dpop = record, DPoPKey(record.dpop_key)
            proof = self._dpop[1].proof(request.method, str(request.url), self._nonce, record.access_token)
            request.headers["dpop"] = proof


def _is_call(request: httpx.Request) -> bool:
    return bool(request.content) and json.loads(request.content).get("method") == "tools/call"


def _what_is_lacking(status: int, challenge: Challenge, record: TokenRecord | None) -> str | None:
    if challenge.wants_more_scope:
        # Asking again for scopes that were not granted the first time would only go round in circles.
        return "scope" if set(challenge.scopes) - set(record.scopes if record else ()) else None
    if status == 403:
        return None
    return "nonce" if challenge.error == "use_dpop_nonce" and record is not None else "token"
