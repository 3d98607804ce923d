"""Signs a client's requests with its OAuth token, and answers the server's challenges."""

import logging
from collections.abc import AsyncGenerator
from functools import partial

import httpx

from di_mcp.addresses import AddressGuard
from di_mcp.auth.access import TokenOwner, TokenStorage
from di_mcp.auth.flow import RenewingAuth, drop_body
from di_mcp.auth.oauth.challenge import Challenge, challenge_of
from di_mcp.auth.oauth.entries import Entries
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.jose import DPoPKey
from di_mcp.auth.oauth.record import Refusal, TokenRecord
from di_mcp.auth.oauth.refresher import TokenRefresher
from di_mcp.auth.oauth.registrar import registrar_for
from di_mcp.auth.oauth.web import OAuthWeb
from di_mcp.config import ClientSettings, OAuthSettings
from di_mcp.errors import LoginRequiredError, TokenStoreError
from di_mcp.runtime import Backoff

logger = logging.getLogger("di_mcp.auth")

_MAX_MISSING_SCOPES = 100


class OAuth(RenewingAuth):
    def __init__(
        self,
        client: str,
        settings: ClientSettings,
        oauth: OAuthSettings,
        *,
        http: httpx.AsyncClient,
        guard: AddressGuard,
        storage: TokenStorage,
        owner: TokenOwner,
    ) -> None:
        web = OAuthWeb(client, settings, http, guard)
        self._entries = entries = Entries(client, settings.url or "", oauth, storage, owner)
        self._refresher = TokenRefresher(
            client, oauth, Grants(web, oauth, registrar_for(web, entries)), entries
        )
        self._was_served = self._was_served_without_token = False
        self._probe_used_renewal = False
        # The refusal that only a login can mend, and how long the server is spared its repetition.
        self._locked_out: tuple[TokenRecord | None, Challenge] | None = None
        self._pause = Backoff()
        self._nonce: str | None = None
        self._dpop: tuple[TokenRecord, DPoPKey] | None = None

    @property
    def awaits_login(self) -> bool:
        """Whether `authorize` is waiting for a person. A timeout's message says so."""
        return self._refresher.awaits_login

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        if self._locked_out is not None and self._pause.remaining:
            record = await self._refresher.replace(*self._locked_out)  # It asks the store for a new login.
            self._let_in()
        else:
            record = await self._refresher.current()
        retries = {"token": self._renewals_for(request), "scope": 2, "nonce": 2}
        while True:
            self._sign(request, record)
            response = yield request
            self._nonce = response.headers.get("dpop-nonce", self._nonce)
            if response.status_code not in (401, 403):
                if response.status_code < 300:
                    self._was_served, self._was_served_without_token = True, record is None
                return
            challenge = challenge_of(response)
            lacking = _what_is_lacking(response.status_code, challenge, record)
            if lacking is None or not retries[lacking]:
                self._probe_used_renewal = lacking == "token" and self._is_probe(request)
                return
            retries[lacking] -= 1
            await drop_body(response)
            if lacking != "nonce":
                record = await self._replace(record, challenge)

    async def aclose(self) -> None:
        await self._refresher.close()

    def _renewals_for(self, request: httpx.Request) -> int:
        """Each request may cost one new token. A refused probe and the handshake after it count as one."""
        is_used = self._probe_used_renewal and not self._is_probe(request)
        self._probe_used_renewal = False
        return 0 if is_used else 1

    def _is_probe(self, request: httpx.Request) -> bool:
        """Whether it begins an attempt to connect. Later on, the same method serves as a ping."""
        return request.headers.get("mcp-method") == "server/discover" and not self._was_served

    async def _replace(self, refused: TokenRecord | None, challenge: Challenge) -> TokenRecord | None:
        try:
            record = await self._refresher.replace(refused, challenge)
        except LoginRequiredError:
            if challenge.wants_more_scope:
                serves_others = self._was_served
            else:
                serves_others = refused is None and self._was_served_without_token
            if not (serves_others or self._pause.remaining):
                self._locked_out = refused, challenge
                self._pause.fail()
            if serves_others or challenge.wants_more_scope:
                await self._keep_for_next_login(challenge)
            raise
        self._let_in()
        return record

    def _let_in(self) -> None:
        self._locked_out = None
        self._pause.reset()

    async def _keep_for_next_login(self, challenge: Challenge) -> None:
        """It may begin in another worker."""
        try:
            if not self._entries.owner.is_everyone:
                await self._entries.refusal().change(partial(_with_challenge, challenge))
        except TokenStoreError as error:
            logger.warning("The next login may not ask for what the server wants. %s", error)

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


def _with_challenge(challenge: Challenge, earlier: Refusal | None) -> Refusal:
    earlier = earlier or Refusal()
    missing = [*earlier.missing_scopes, *(challenge.scopes if challenge.wants_more_scope else ())]
    return Refusal(
        resource_metadata=challenge.resource_metadata or earlier.resource_metadata,
        scopes=earlier.scopes if challenge.wants_more_scope else challenge.scopes,
        missing_scopes=tuple(dict.fromkeys(missing))[-_MAX_MISSING_SCOPES:],
    )


def _what_is_lacking(status: int, challenge: Challenge, record: TokenRecord | None) -> str | None:
    if challenge.wants_more_scope:
        # Asking again for scopes that were not granted the first time would only go round in circles.
        return "scope" if set(challenge.scopes) - set(record.scopes if record else ()) else None
    if status == 403:
        return None
    return "nonce" if challenge.error == "use_dpop_nonce" and record is not None else "token"
