"""Deletes and revokes logins, also those whose client has changed or is gone from the settings."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import httpx

from di_mcp.auth.access import digests_of, guard_for
from di_mcp.auth.oauth.grants import Grants
from di_mcp.auth.oauth.login_entries import DeletedLogin, KeyEntries, LoginEntries, access_to_store
from di_mcp.auth.oauth.login_index import NO_TENANT, SHARED, LoginIndex
from di_mcp.auth.oauth.record import Authority, LoginCard, TokenRecord
from di_mcp.auth.oauth.store_entry import StoreAccess
from di_mcp.auth.oauth.stored_tokens import StoredTokens
from di_mcp.auth.oauth.unsaved import UnsavedTokens
from di_mcp.auth.oauth.urls import is_same_issuer, origin_of
from di_mcp.client.caller import Callers, Selection, Tenant, context_text
from di_mcp.client.entry import ClientEntry, EntryFactory
from di_mcp.client.spec import ConnectionSpec
from di_mcp.config import ClientSettings, MCPSettings, OAuthSettings, oauth_of
from di_mcp.config.text import Expanded
from di_mcp.context import CallContext
from di_mcp.errors import ContextError, MCPError, UnreadableEntryError
from di_mcp.logs import about_caller
from di_mcp.redaction import SecretScope
from di_mcp.runtime import in_empty_context
from di_mcp.tools.handle import ToolPolicies
from di_mcp.tools.tenants import Tenancy

logger = logging.getLogger("di_mcp.auth")

_AT_ONCE = 8
_NETWORK_KEYS = ("tls", "proxy", "trust_env")


class Deployed(Protocol):
    """What logins need of a container's current deployment."""

    @property
    def settings(self) -> MCPSettings: ...
    @property
    def entries(self) -> Mapping[str, ClientEntry]: ...
    @property
    def tools(self) -> ToolPolicies: ...
    @property
    def tenancy(self) -> Tenancy | None: ...
    @property
    def factory(self) -> EntryFactory: ...
    @property
    def tenants_factory(self) -> EntryFactory: ...


class _FoundLogin(NamedTuple):
    access: StoreAccess
    key: str
    card: LoginCard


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
        found = [
            _FoundLogin(access, key, card)
            for access in self._stores()
            for key, card in (await LoginIndex(access).usable_by(tenant, digests)).items()
            if card.client == client
        ]
        return await self._end_all(found, context) > 0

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
        found = [
            _FoundLogin(access, key, card)
            for access in self._stores()
            for key, card in (await LoginIndex(access).having(tenant, digests)).items()
        ]
        for access, key, card in found:
            if card.tenant is not None and not card.digests:
                await KeyEntries(access, key).delete_shared()
        return await self._end_all(found, context)

    async def _end_all(self, found: list[_FoundLogin], context: CallContext) -> int:
        waiting, tenant_key = iter(found), self._settings.tenants.key
        unsaved = self._deployment.factory.shared.unsaved_tokens

        async def work() -> int:
            count = 0
            for access, key, card in waiting:
                tenant = {} if card.tenant_digest == SHARED else {tenant_key: card.tenant_digest}
                # A tenant's client has a card without tokens, for which no user's connection is closed.
                has_tokens = await KeyEntries(access, key).tokens().exists()
                close = partial(self._close, Selection(card.digests | tenant, [card.client], "close"))
                spec_for = partial(self._spec_for, card)
                named = access._replace(client=card.client)
                with about_caller(context, tenant_key, card.client):
                    count += await _end_login(
                        named, key, unsaved, spec_for, close if has_tokens else lambda: None
                    )
            return count

        outcomes = await asyncio.gather(*(work() for _ in range(_AT_ONCE)), return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return sum(each for each in outcomes if isinstance(each, int))

    def _stores(self) -> Iterable[StoreAccess]:
        """Return each store in which the settings have users' or tenants' logins kept."""
        settings, factory = self._settings, self._deployment.factory
        users = [oauth for each in settings.clients.values() if (oauth := oauth_of(each)) and oauth.per]
        users = [oauth for oauth in users if not oauth.user_token_keys]
        if self._deployment.tenancy or not users:
            users.append(OAuthSettings(token_store=settings.tenants.oauth.token_store))
        stores = (access_to_store(None, oauth, factory.token_storage) for oauth in users)
        places = ((id(oauth.token_store), oauth.token_store_file) for oauth in users)
        return dict(zip(places, stores, strict=True)).values()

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


async def log_out(entries: LoginEntries, spec: ConnectionSpec, close: Callable[[], object]) -> bool:
    """End the login that an owner has under the client's present settings. Return whether there was one."""
    unsaved = spec.shared.unsaved_tokens
    keys = await _keys_of(entries, unsaved)
    ended = [await _end_login(entries.access, key, unsaved, lambda _: spec, close) for key in keys]
    if not entries.owner.is_everyone:  # If what all users share is damaged, nobody can log in.
        try:
            await entries.shared.registration().load()
            await entries.shared.deadlines().load()
        except UnreadableEntryError:
            await entries.shared.delete_shared()
    return any(ended)


async def _keys_of(entries: LoginEntries, unsaved: UnsavedTokens) -> list[str]:
    keys = [entries.own_key]
    with suppress(UnreadableEntryError):
        keys += filter(None, [await StoredTokens(entries, unsaved).key_without_issuer()])
    return keys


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
    entries = LoginEntries(spec.name, settings, spec.token_storage, owner)
    for key in await _keys_of(entries, spec.shared.unsaved_tokens):
        if await entries.tokens(key).exists():
            await entries.add_to_index(key)


def _allows(oauth: OAuthSettings, authority: Authority) -> bool:
    is_its_issuer = oauth.issuer is None or is_same_issuer(oauth.issuer, authority.issuer)
    return is_its_issuer and oauth.token_endpoint in (None, authority.token_endpoint)


async def _end_login(
    access: StoreAccess,
    key: str,
    unsaved: UnsavedTokens,
    spec_for: Callable[[TokenRecord], ConnectionSpec],
    close: Callable[[], object],
) -> bool:
    """Delete one login, close its connections and revoke it. Revoking comes last, since it may take long."""
    entries = KeyEntries(access, key)
    try:
        deleted = await entries.delete_login()
    finally:
        close()
    if waiting := unsaved.get(key):
        unsaved.discard(key, waiting.record)
        deleted = DeletedLogin(had_tokens=True, record=waiting.record)
    try:
        await entries.delete_if_unused()
    finally:
        record = deleted.record
        cause = await _revoke(spec_for(record), record) if record else "they could not be read"
    if deleted.had_tokens and cause is not None:
        logger.warning("Client %r: the tokens were deleted, but not revoked: %s", access.client, cause)
    return deleted.had_tokens


async def _revoke(spec: ConnectionSpec, record: TokenRecord) -> str | None:
    """Revoke the tokens. Return the reason if that failed."""
    # A scope of its own, so that these secrets change nobody else's text.
    secrets = SecretScope()
    secrets.add(spec.settings.__secrets__())
    with secrets.entered():
        guard = guard_for(spec.settings, spec.tenant.allow if spec.tenant else None)
        async with aclosing(in_empty_context(spec.http_client_factory, spec.settings)) as http:
            try:
                await Grants(spec.name, spec.settings, http, guard).revoke(record)
            except MCPError as error:
                return error.reason
    return None
