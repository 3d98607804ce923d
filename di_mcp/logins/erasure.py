"""Deletes and revokes logins, also those whose client has changed or is gone from the settings."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import httpx

from di_mcp.auth.access import TokenOwner, digests_of
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.login_index import NO_TENANT, SHARED, LoginIndex
from di_mcp.auth.oauth.record import Authority, LoginCard, TokenRecord
from di_mcp.auth.oauth.store_entry import Cipher, StoreAccess
from di_mcp.auth.oauth.stored_login import KeyEntries, StoredLogin, choose_store
from di_mcp.auth.oauth.unsaved import UnsavedTokens
from di_mcp.auth.oauth.web import is_same_issuer, origin_of, web_of
from di_mcp.client.caller import Callers, Selection, Tenant, context_text
from di_mcp.client.entry import ClientEntry, EntryFactory
from di_mcp.client.spec import ConnectionSpec
from di_mcp.config import ClientSettings, MCPSettings, OAuthSettings, oauth_of
from di_mcp.config.text import Expanded
from di_mcp.context import CallContext
from di_mcp.errors import ContextError, MCPError
from di_mcp.logs import about_caller
from di_mcp.redaction import SecretScope
from di_mcp.tools.handle import ToolPolicies

logger = logging.getLogger("di_mcp.auth")

_AT_ONCE = 8
_NETWORK_KEYS = ("tls", "proxy", "trust_env")
_Found = dict[KeyEntries, LoginCard]


class Deployed(Protocol):
    """What logins need of a container's current deployment."""

    @property
    def settings(self) -> MCPSettings: ...
    @property
    def entries(self) -> Mapping[str, ClientEntry]: ...
    @property
    def tools(self) -> ToolPolicies: ...
    @property
    def factory(self) -> EntryFactory: ...
    @property
    def tenants_factory(self) -> EntryFactory: ...


class Erasure:
    """Finds logins by their context values and ends them. It is made for each operation, on the I/O loop.

    Args:
        close: Closes some callers' connections, in every worker.
    """

    def __init__(self, deployment: Deployed, close: Callable[[Selection], None]) -> None:
        self._deployment = deployment
        self._settings = deployment.settings
        self._close = close

    async def log_out_earlier(self, client: str, context: CallContext) -> bool:
        """End a caller's logins from the client's earlier settings, and return whether there were any."""
        values = {}
        for key, value in context.items():
            with suppress(ContextError):
                values[key] = context_text(key, value)
        digests = digests_of(values)
        tenant = digests.pop(self._settings.tenants.key, NO_TENANT)
        found = await self._find(lambda index: index.usable_by(tenant, digests))
        at_client = {entries: card for entries, card in found.items() if card.client == client}
        return await self._end_all(at_client, context) > 0

    async def forget(
        self, values: Mapping[str, str], clients: Iterable[ConnectionSpec], context: CallContext
    ) -> int:
        """End every login that has these values, and return how many there were.

        Args:
            clients: The clients at which to look for a login that the index lacks.
            context: Names the tenant for the log.
        """
        for spec in clients:
            await _add_to_index(spec, values)
        digests = digests_of(values)
        tenant = digests.pop(self._settings.tenants.key, None)
        found = await self._find(lambda index: index.having(tenant, digests))
        for entries, card in found.items():
            if card.tenant is not None and not card.digests:
                await entries.delete_shared()
        return await self._end_all(found, context)

    async def _end_all(self, found: _Found, context: CallContext) -> int:
        waiting, tenant_key = iter(found.items()), self._settings.tenants.key
        unsaved, ended = self._deployment.factory.shared.unsaved_tokens, list[bool]()

        async def work() -> None:
            for entries, card in waiting:
                tenant = {} if card.tenant_digest == SHARED else {tenant_key: card.tenant_digest}
                callers = Selection(card.digests | tenant, [card.client], "close")
                # A tenant's client has a card without tokens, for which no user's connection is closed.
                close = partial(self._close, callers) if await entries.tokens.exists() else lambda: None
                with about_caller(context, tenant_key, card.client):
                    ended.append(await end_login(entries, unsaved, partial(self._spec_for, card), close))

        for failure in await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True):
            if failure is not None:
                raise failure
        return sum(ended)

    async def _find(self, search: Callable[[LoginIndex], Awaitable[dict[str, LoginCard]]]) -> _Found:
        """Search each store in which the settings have users' or tenants' logins kept."""
        settings, storage = self._settings, self._deployment.factory.token_storage
        users = [oauth for each in settings.clients.values() if (oauth := oauth_of(each)) and oauth.per]
        users = [oauth for oauth in users if not oauth.user_token_keys]
        if self._deployment.tools.tenants or not users:
            users.append(OAuthSettings(token_store=settings.tenants.oauth.token_store))
        found = {}
        for oauth in {(id(each.token_store), each.token_store_file): each for each in users}.values():
            access = StoreAccess(None, choose_store(None, oauth, storage.redis_url), Cipher(storage.keys))
            for key, card in (await search(LoginIndex(access))).items():
                found[KeyEntries(replace(access, client=card.client, tenant=card.tenant), key)] = card
        return found

    def _spec_for(self, card: LoginCard, record: TokenRecord) -> ConnectionSpec:
        """Return the client to revoke a login with.

        That is the configured one if its credentials made the login, and otherwise a stand-in without
        secrets.
        """
        deployment, tenants = self._deployment, self._settings.tenants
        entry = self._entry_now(card)
        if entry and (oauth := oauth_of(settings := entry.options.settings)):
            is_same_client = (oauth.client_id or oauth.client_metadata_url) == card.client_id
            is_same_server = origin_of(httpx.URL(settings.url or "")) == card.origin
            # With no `issuer`, the MCP server chose the authority. The settings may name another by now.
            is_same_authority = is_same_server and _allows(oauth, record.authority)
            if is_same_client and (oauth.issuer == card.issuer if card.issuer else is_same_authority):
                return entry.pool.spec
        defaults = self._settings.defaults if card.tenant is None else tenants.defaults
        keys = {"issuer": card.issuer, "client_id": card.client_id}
        auth: Any = {"oauth": {key: Expanded.of(value) for key, value in keys.items() if value}}
        stand_in = ClientSettings(
            url=Expanded.of(card.origin),
            allow_insecure_http=card.origin.startswith("http:"),
            auth=auth,
            **{key: getattr(defaults, key) for key in _NETWORK_KEYS},
        )
        if card.tenant is None:
            return deployment.factory.build(card.client, stand_in).pool.spec
        tenant = Tenant(tenants.key, card.tenant, card.tenant, tenants.allow)
        return replace(deployment.tenants_factory, tenant=tenant).build(card.client, stand_in).pool.spec

    def _entry_now(self, card: LoginCard) -> ClientEntry | None:
        if card.tenant is None:
            return self._deployment.entries.get(card.client)
        directory = self._deployment.tools.tenants
        return directory.entry_of(card.tenant, card.client) if directory else None


async def _add_to_index(spec: ConnectionSpec, values: Mapping[str, str]) -> None:
    """Index the login that has just these values. Release 0.2.0 kept no index, and a lost key hides one."""
    settings, oauth = spec.settings, oauth_of(spec.settings)
    assert settings.auth is not None
    assert oauth is not None
    # The other keys may divide logins today, but did not divide this one.
    keys = Callers(spec.name, settings, spec.tenant, spec.tenant_key).login_keys
    others = [key for key in keys if key not in (*values, oauth.per, spec.tenant_key)]
    wider = oauth.model_copy(update={"shared_across": (*oauth.shared_across, *others)})
    settings = settings.model_copy(update={"auth": settings.auth.model_copy(update={"oauth": wider})})
    try:
        owner = Callers(spec.name, settings, spec.tenant, spec.tenant_key).login_of(values)
    except ContextError:
        return
    stored = stored_login(spec, owner)
    for entries in await stored.places():
        if await entries.tokens.exists():
            await stored.add_to_index(entries.key, is_counted=False)  # A full share must not keep it there.


def stored_login(spec: ConnectionSpec, owner: TokenOwner) -> StoredLogin:
    return StoredLogin(spec.name, spec.settings, owner, spec.token_storage, spec.shared.unsaved_tokens)


def _allows(oauth: OAuthSettings, authority: Authority) -> bool:
    is_its_issuer = oauth.issuer is None or is_same_issuer(oauth.issuer, authority.issuer)
    return is_its_issuer and oauth.token_endpoint in (None, authority.token_endpoint)


async def end_login(
    entries: KeyEntries,
    unsaved: UnsavedTokens,
    spec_for: Callable[[TokenRecord], ConnectionSpec],
    close: Callable[[], object],
) -> bool:
    """Delete one login, close its connections and revoke it. Revoking comes last, since it may take long."""
    try:
        had_tokens, record = await entries.delete_login()
    finally:
        close()
    if waiting := unsaved.get(entries.key):
        unsaved.discard(entries.key, waiting.record)
        had_tokens, record = True, waiting.record
    try:
        await entries.delete_if_unused()
    finally:
        cause = await _revoke(spec_for(record), record) if record else "they could not be read"
    if had_tokens and cause is not None:
        logger.warning(
            "Client %r: the tokens were deleted, but not revoked: %s", entries.access.client, cause
        )
    return had_tokens


async def _revoke(spec: ConnectionSpec, record: TokenRecord) -> str | None:
    """Revoke the tokens. Return the reason if that failed."""
    # A scope of its own, so that these secrets change nobody else's text.
    secrets = SecretScope()
    secrets.add(spec.settings.__secrets__())
    with secrets.entered():
        async with web_of(spec) as web:
            try:
                await Grants(web).revoke(record)
            except MCPError as error:
                return error.reason
    return None
