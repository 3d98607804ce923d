"""An index from tenants and users to their logins, since a token store cannot list its keys.

Each login has a `LoginCard` that says whose it is, and its store key is on one list for each context value
that can find it. Each of `token_keys` has its own cards and lists. Otherwise a worker with a wrong key would
overwrite everybody's.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product

from di_mcp.auth.access import digests_of
from di_mcp.auth.oauth.record import KeyList, LoginCard
from di_mcp.auth.oauth.store_entry import StoreAccess, StoreEntry, store_key
from di_mcp.errors import UnreadableEntryError

# In place of a tenant's digest: a login that is shared across tenants, and a list of all tenants' logins.
SHARED, _ANY = "shared", "any"
NO_TENANT = digests_of({"": ""})[""]
# Further keys go on pages, by their first two digits, so that no change rewrites all of a large tenant's.
_KEYS_IN_HEAD = 50

_Label = tuple[str, ...]


class LoginIndex:
    """Adds, removes and finds logins. It takes the store's locks, so do not call it while holding one.

    Cards and lists count against their tenant's share, except the lists that span tenants.
    """

    def __init__(self, access: StoreAccess) -> None:
        self._access = access

    async def has(self, key: str, card: LoginCard) -> bool:
        """Tell whether the login is fully indexed as `card` describes, under the first of `token_keys`."""
        stored = await self._card(key, self._access.cipher.key_ids[0])
        # A login with no tenant keeps its store key when `shared_across` opens it to every tenant.
        return stored is not None and stored.tenant_digest in (card.tenant_digest, SHARED)

    async def add(self, key: str, card: LoginCard) -> None:
        if await self.has(key, card):
            return
        key_id, *older = self._access.cipher.key_ids
        for label in _labels(card):
            await self._change_list(key_id, label, key, is_listed=True)
        entry = self._card_entry(key, key_id)
        async with entry.locked():  # After the lists, since it says that they are complete.
            await entry.save(card)
        for each in set(older) - {key_id}:
            await self._remove(key, each)

    async def remove(self, key: str) -> None:
        for key_id in self._access.cipher.key_ids:
            await self._remove(key, key_id)

    async def having(self, tenant: str | None, digests: Mapping[str, str]) -> dict[str, LoginCard]:
        """Return the logins with these values: within a tenant, or with None within any."""
        first = min(digests.items(), default=None)
        if first is None:
            return await self._cards([(tenant or "",)])
        cards = await self._cards([(each, *first) for each in ([tenant, SHARED] if tenant else [_ANY])])
        return {key: card for key, card in cards.items() if digests.items() <= card.digests.items()}

    async def usable_by(self, tenant: str, digests: Mapping[str, str]) -> dict[str, LoginCard]:
        """Return the logins that a caller of that tenant, with these values, may use or once did."""
        tenants = [_ANY] if tenant == NO_TENANT else [tenant, SHARED]
        cards = await self._cards(
            [(tenant, "", ""), *((each, *pair) for each in tenants for pair in digests.items())]
        )
        return {
            key: card
            for key, card in cards.items()
            if card.tenant_digest in (tenant, SHARED) and card.digests.items() <= digests.items()
        }

    async def _cards(self, labels: list[_Label]) -> dict[str, LoginCard]:
        cards: dict[str, LoginCard] = {}
        for key_id, label in product(self._access.cipher.key_ids, labels):
            head = self._list(label, "logins", key_id, *label)
            listed = await head.load() or KeyList()
            keys = list(listed.keys)
            for page in listed.pages:
                keys += (await self._list(label, head.key, page).load() or KeyList()).keys
            for key in keys:
                if key not in cards and (card := await self._card(key, key_id)):
                    cards[key] = card
        return cards

    async def _card(self, key: str, key_id: str) -> LoginCard | None:
        with suppress(UnreadableEntryError):
            return await self._card_entry(key, key_id).load()
        return None

    async def _remove(self, key: str, key_id: str) -> None:
        entry = self._card_entry(key, key_id)
        if not await entry.exists():
            return
        card = await self._card(key, key_id)
        for label in _labels(card) if card else ():
            await self._change_list(key_id, label, key, is_listed=False)
        async with entry.locked():
            await entry.delete()

    async def _change_list(self, key_id: str, label: _Label, key: str, *, is_listed: bool) -> None:
        head, page_name = self._list(label, "logins", key_id, *label), key[:2]
        async with head.locked():  # This lock guards the pages too.
            old = await head.load() or KeyList()
            keys, pages = set(old.keys) - {key}, set(old.pages) - {page_name}
            fits_in_head = len(keys) < _KEYS_IN_HEAD
            if page_name in old.pages or not fits_in_head:
                page = self._list(label, head.key, page_name)
                on_page = set((await page.load() or KeyList()).keys) - {key}
                if is_listed and not fits_in_head:
                    on_page.add(key)
                await (page.save(KeyList(keys=tuple(sorted(on_page)))) if on_page else page.delete())
                if on_page:
                    pages.add(page_name)
            if is_listed and fits_in_head:
                keys.add(key)
            new = KeyList(keys=tuple(sorted(keys)), pages=tuple(sorted(pages)))
            if new != old:
                await (head.save(new) if keys or pages else head.delete())

    def _list(self, label: _Label, *name: str) -> StoreEntry[KeyList]:
        access = replace(self._access, tenant=None) if label[0] == _ANY else self._access
        return StoreEntry(access, store_key(*name), KeyList)

    def _card_entry(self, key: str, key_id: str) -> StoreEntry[LoginCard]:
        return StoreEntry(self._access, store_key(key, "card", key_id), LoginCard)


def _labels(card: LoginCard) -> list[_Label]:
    tenant, pairs = card.tenant_digest, list(card.digests.items())
    labels: list[_Label] = []
    if tenant != NO_TENANT:
        labels += [(tenant, *pair) for pair in pairs or [("", "")]]
    if tenant not in (NO_TENANT, SHARED):
        labels.append((tenant,))
    # These come last, so that a tenant whose share is full adds none.
    return labels + [(_ANY, *pair) for pair in pairs]
