"""Leads from a tenant or a user to their logins, in a store that cannot list its keys.

Each login has a card, and its store key is on a list for each way in which it can be asked for.
"""

from collections.abc import Mapping
from contextlib import suppress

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
    """Use it outside any lock of the store."""

    def __init__(self, access: StoreAccess) -> None:
        self._access = access._replace(largest=None)  # Nothing in it comes from a server.

    async def has(self, key: str) -> bool:
        """Tell whether the login is on the lists of today's first token key."""
        card = await self.card(key)
        return card is not None and card.key_id == self._access.cipher.key_ids[0]

    async def card(self, key: str) -> LoginCard | None:
        with suppress(UnreadableEntryError):
            return await self._card_entry(key).load()
        return None

    async def add(self, key: str, card: LoginCard) -> None:
        key_id, earlier = self._access.cipher.key_ids[0], await self.card(key)
        if earlier is not None and earlier.key_id == key_id:
            return
        for label in _labels(card):
            await self._change_list(key_id, label, key, is_listed=True)
        entry = self._card_entry(key)
        async with entry.locked():  # After the lists, since it says that they are complete.
            await entry.save(card.model_copy(update={"key_id": key_id}))
        if earlier is not None and earlier.key_id in self._access.cipher.key_ids:
            await self._unlist(key, earlier)

    async def remove(self, key: str) -> None:
        entry = self._card_entry(key)
        if card := await self.card(key):
            await self._unlist(key, card)
        async with entry.locked():
            await entry.delete()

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
        keys: list[str] = []
        for head in (self._head(key_id, label) for key_id in self._access.cipher.key_ids for label in labels):
            listed = await head.load() or KeyList()
            keys += listed.keys
            for page in listed.pages:
                keys += (await head.sibling(store_key(head.key, page)).load() or KeyList()).keys
        return {key: card for key in dict.fromkeys(keys) if (card := await self.card(key))}

    async def _unlist(self, key: str, card: LoginCard) -> None:
        for label in _labels(card):
            await self._change_list(card.key_id, label, key, is_listed=False)

    async def _change_list(self, key_id: str, label: _Label, key: str, *, is_listed: bool) -> None:
        head, page_name = self._head(key_id, label), key[:2]
        async with head.locked():  # Which guards the pages too.
            old = await head.load() or KeyList()
            keys, pages = set(old.keys) - {key}, set(old.pages) - {page_name}
            fits_in_head = len(keys) < _KEYS_IN_HEAD
            if page_name in old.pages or not fits_in_head:
                page = head.sibling(store_key(head.key, page_name))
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

    def _head(self, key_id: str, label: _Label) -> StoreEntry[KeyList]:
        # Each token key has lists of its own, or a worker with a wrong one would replace everybody's.
        return StoreEntry(self._access, store_key("logins", key_id, *label), KeyList)

    def _card_entry(self, key: str) -> StoreEntry[LoginCard]:
        return StoreEntry(self._access, store_key(key, "card"), LoginCard)


def _labels(card: LoginCard) -> list[_Label]:
    tenant, pairs = card.tenant_digest, list(card.digests.items())
    labels: list[_Label] = [(_ANY, *pair) for pair in pairs]
    if tenant != NO_TENANT:
        labels += [(tenant, *pair) for pair in pairs or [("", "")]]
    if tenant not in (NO_TENANT, SHARED):
        labels.append((tenant,))
    return labels
