"""Masks known secrets in text that we did not write: servers' errors, children's stderr, httpx's log.

A secret is masked only within its owner's scope: a container, a tenant's client, or one caller's connection.
So nobody's secret changes another's text. Outside any scope, the secrets of all settings apply.
"""

import json
import operator
import re
import reprlib
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import Any
from urllib.parse import quote

from di_mcp.logs import current_subject

MASK = "***"
# Masking "1" or "on" everywhere would hide more than it protects.
_SHORTEST_SECRET = 4
_LONGEST_WORD = 10
LONGEST_QUOTED = 65_536
_shallow = reprlib.Repr()
_shallow.maxlevel, _shallow.maxdict, _shallow.maxlist, _shallow.maxstring = 4, 8, 8, 4 * LONGEST_QUOTED
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]*+=*\s*")
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"}


class Suspect(str):
    """A value that may be a secret, though nothing says so. Messages mask it, and data does not."""

    __slots__ = ()


class Secrets:
    """Values that are masked in the current scope, for as long as their owner keeps this object.

    Args:
        shared: They are the operator's, and so belong to the whole container.
    """

    __slots__ = ("__weakref__", "credentials", "spellings")

    def __init__(self, values: Iterable[str], *, shared: bool = False) -> None:
        given = list(values)
        self.spellings = self.credentials = _spellings_of(given)
        if any(isinstance(value, Suspect) for value in given):
            self.credentials = _spellings_of(value for value in given if not isinstance(value, Suspect))
        scope = _scope.get()
        for each in (EVERY_SECRET, *([scope, *scope.ancestors, EVERY_SETTING] if shared else [scope])):
            each.add([self])

    def __repr__(self) -> str:
        return f"Secrets({MASK})"

    def __reduce__(self) -> tuple[type["Secrets"], tuple[list[str]]]:
        return Secrets, ([*self.credentials, *map(Suspect, self.spellings - self.credentials)],)


class SecretScope:
    """One owner's secrets, which it holds weakly. Its ancestors' secrets are masked in it too."""

    __slots__ = ("ancestors", "known")

    def __init__(self, parent: "SecretScope | None" = None) -> None:
        self.ancestors: list[SecretScope] = [*parent.ancestors, parent] if parent else []
        self.known: set[weakref.ref[Secrets]] = set()

    def add(self, secrets: Iterable[Secrets]) -> None:
        self.known.update([weakref.ref(each, self.known.discard) for each in secrets if each.spellings])

    def enter(self) -> None:
        """Apply to the rest of this task, and to the work that it starts."""
        _scope.set(self)

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _scope.set(self)
        try:
            yield
        finally:
            _scope.reset(token)

    def __iter__(self) -> Iterator[Secrets]:
        references = [reference for scope in (self, *self.ancestors) for reference in scope.known.copy()]
        return filter(None, map(operator.call, references))


# For the command line, whose process has one owner.
EVERY_SECRET = SecretScope()
EVERY_SETTING = SecretScope()
_scope = ContextVar("di_mcp_secret_scope", default=EVERY_SETTING)


def background_context() -> Context:
    """Return a context with none of the caller's variables, which masks and logs like this one."""
    context = Context()
    context.run(_scope.set, _scope.get())
    context.run(current_subject.set, current_subject.get())
    return context


def redact(text: str, *, is_ours: bool = False) -> str:
    """Return `text` with every secret of the current scope masked.

    In our own sentences, whose quotations are masked already, a password such as "expired" is only a word.
    """
    found = [each for owner in _scope.get() for each in owner.spellings if each in text]
    return _masked(text, [each for each in found if not (is_ours and _is_word(each))]) if found else text


def redact_data(value: Any, own: Iterable[Secrets] = ()) -> Any:
    """Return a copy of a JSON value in which only real credentials are masked.

    A password such as "postgres" is only a word, unless it is among those of the data's `own` client.
    """
    values = [value]
    deque(redact_in_steps(values, own), maxlen=0)
    return values[0]


def redact_in_steps(values: list[Any], own: Iterable[Secrets] = ()) -> Iterator[None]:
    """Replace each of the values with what `redact_data` gives, and yield after each small part."""
    credentials = {each for owner in _scope.get() for each in owner.credentials if not _is_word(each)}
    credentials.update(each for owner in own for each in owner.credentials)
    # A short one may occur by chance in base64, which masking would break.
    long_ones = {each for each in credentials if len(each) > _LONGEST_WORD}

    def copy(value: Any, secrets: set[str]) -> Any:
        if isinstance(value, dict):
            return {copy(key, credentials): item for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(value)
        return _masked(value, secrets) if isinstance(value, str) and secrets else value

    unfinished: list[Any] = [values]
    while unfinished:
        is_dict = isinstance(members := unfinished.pop(), dict)
        for key in members if is_dict else range(len(members)):
            secrets = long_ones if is_dict and _holds_base64(members, key) else credentials
            member = members[key] = copy(members[key], secrets)
            if isinstance(member, dict | list):
                unfinished.append(member)
            yield


def printable(text: str) -> str:
    """Return `text` with the control characters that a terminal would obey written out."""
    return text if text.isprintable() else text.translate(_CONTROLS)


def visible_json(value: object, *, sort_keys: bool = False) -> str:
    """Return JSON for a person to review. Characters that are unseen or reorder text are written out."""
    text = json.dumps(value, ensure_ascii=False, indent=2, sort_keys=sort_keys)
    return "".join(each if each.isprintable() or each == "\n" else json.dumps(each)[1:-1] for each in text)


def excerpt(value: object, limit: int = 300) -> str:
    """Return foreign text or JSON as one short line, masked first since a cut secret would not match."""
    text = value if isinstance(value, str) else _shallow.repr(value)
    line = " ".join(redact(text[:LONGEST_QUOTED]).split())
    return printable(line if len(line) <= limit else line[:limit] + "...")


def _masked(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted((secret for secret in secrets if secret in text), key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def _holds_base64(block: dict[Any, Any], key: object) -> bool:
    is_binary = "uri" in block if key == "blob" else key == "data" and block.get("type") in ("image", "audio")
    return is_binary and isinstance(block[key], str) and _BASE64.fullmatch(block[key]) is not None


def _is_word(secret: str) -> bool:
    return secret.isalpha() and len(secret) <= _LONGEST_WORD


def _spellings_of(values: Iterable[str]) -> frozenset[str]:
    return frozenset(
        str(each) for value in values for each in _spellings(value) if len(each) >= _SHORTEST_SECRET
    )


def _spellings(value: str) -> set[str]:
    scheme, _, credential = value.partition(" ")
    whole = credential if scheme.lower() in {"bearer", "basic", "dpop", "token"} else value
    lines = {line.strip() for line in whole.splitlines()}
    return {whole, *lines, quote(whole, safe="", errors="replace"), json.dumps(whole)[1:-1]}
