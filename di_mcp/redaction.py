"""Masks known secrets in text that we did not write: servers' errors, children's stderr, httpx's log."""

import json
import weakref
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

MASK = "***"
# Masking "1" or "on" everywhere would hide more than it protects.
_SHORTEST_SECRET = 4
_LONGEST_WORD = 10

_known: set["weakref.ref[Secrets]"] = set()


class Secrets:
    """Values that `redact` masks for as long as their owner keeps this object."""

    __slots__ = ("__weakref__", "spellings")

    def __init__(self, values: Iterable[str]) -> None:
        self.spellings = frozenset(
            spelling
            for value in values
            for spelling in _spellings(value)
            if len(spelling) >= _SHORTEST_SECRET
        )
        if self.spellings:
            _known.add(weakref.ref(self, _known.discard))

    def __repr__(self) -> str:
        return f"Secrets({MASK})"

    def __reduce__(self) -> tuple[type["Secrets"], tuple[frozenset[str]]]:
        return Secrets, (self.spellings,)


def redact(text: str, *, is_ours: bool = False) -> str:
    """Return `text` with every known secret masked.

    In our own sentences, whose quotations are masked already, a password such as "expired" is only a word.
    """
    owners = (reference() for reference in _known.copy())
    found = {secret for owner in owners if owner for secret in owner.spellings if secret in text}
    for secret in sorted(found, key=len, reverse=True):
        if not (is_ours and secret.isalpha() and len(secret) <= _LONGEST_WORD):
            text = text.replace(secret, MASK)
    return text


def redact_json(value: Any) -> Any:
    """Return a copy of a JSON value with every known secret in its strings masked."""
    if isinstance(value, dict):
        return {key: redact_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_json(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """Return `text` with the control characters that a terminal would obey written out."""
    if text.isprintable():
        return text
    return "".join(f"\\x{ord(char):02x}" if _is_control(char) else char for char in text)


def excerpt(text: str, limit: int = 300) -> str:
    """Return foreign text as one short, masked line. Masking comes first: a cut secret would not match."""
    line = " ".join(redact(text).split())
    return printable(line if len(line) <= limit else line[:limit] + "...")


def _is_control(char: str) -> bool:
    return (char < " " and char not in "\n\t") or "\x7f" <= char <= "\x9f"


def _spellings(value: str) -> set[str]:
    scheme, _, credential = value.partition(" ")
    whole = credential if scheme.lower() in {"bearer", "basic", "dpop", "token"} else value
    lines = {line.strip() for line in whole.splitlines()}
    return {whole, *lines, quote(whole, safe="", errors="replace"), json.dumps(whole)[1:-1]}
