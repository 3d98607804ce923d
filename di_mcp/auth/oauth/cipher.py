"""Encrypts what goes into a token store, with AES-256-GCM. Stored entries depend on this recipe."""

import base64
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from di_mcp.extras import needs_extra

with needs_extra("oauth", "OAuth"):
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_FIELD = "encrypted_v1"
_SALT_SIZE, _NONCE_SIZE = 16, 12


class Decrypted(NamedTuple):
    """The result of decrypting one entry of a store.

    Attributes:
        entry: None if there is nothing, or if no key decrypts it.
        is_outdated: It should be written again with the first key.
    """

    entry: Any
    is_outdated: bool = False
    lacks_key: bool = False


class Cipher:
    """Encrypts with the first of `token_keys`, and decrypts with any. With no keys, entries stay plain.

    An entry's store key is authenticated with it, so that one user's entry does not open as another's.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    @cached_property
    def key_ids(self) -> list[str]:
        """An id for each key that does not reveal it, in the keys' order, and then "" for unencrypted."""
        return [*(_derive(key, b"key id").hex() for key in self._keys), ""]

    def encrypt(self, store_key: str, entry: dict[str, Any]) -> dict[str, Any]:
        if not self._keys:
            return entry
        salt, nonce = os.urandom(_SALT_SIZE), os.urandom(_NONCE_SIZE)
        aes = AESGCM(_derive(self._keys[0], salt))
        sealed = aes.encrypt(nonce, json.dumps(entry).encode(), store_key.encode())
        return {_FIELD: base64.b64encode(salt + nonce + sealed).decode()}

    def decrypt(self, store_key: str, stored: object) -> Decrypted:
        if not (isinstance(stored, dict) and _FIELD in stored):
            return Decrypted(stored, is_outdated=bool(self._keys and stored))
        for key in self._keys:
            with suppress(InvalidTag, ValueError, TypeError):
                data = base64.b64decode(stored[_FIELD])
                salt, rest = data[:_SALT_SIZE], data[_SALT_SIZE:]
                nonce, sealed = rest[:_NONCE_SIZE], rest[_NONCE_SIZE:]
                plain = AESGCM(_derive(key, salt)).decrypt(nonce, sealed, store_key.encode())
                return Decrypted(json.loads(plain), is_outdated=key != self._keys[0])
        return Decrypted(None, lacks_key=True)


def _derive(key: str, salt: bytes) -> bytes:
    """Derive a key for one entry, so that no AES key is used often enough to repeat a nonce."""
    derivation = HKDF(SHA256(), length=32, salt=salt, info=b"di-mcp token store")
    return derivation.derive(key.encode(errors="surrogatepass"))
