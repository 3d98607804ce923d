"""Reads `WWW-Authenticate`."""

import re
from dataclasses import dataclass

import httpx

_PART = re.compile(r'(?P<name>[^\s,="]+)(?:\s*=\s*(?:"(?P<quoted>(?:[^"\\]|\\.)*)"|(?P<plain>[^\s,"]*)))?')


@dataclass(frozen=True)
class Challenge:
    """What a server that refused a request asks for."""

    error: str | None = None
    scopes: tuple[str, ...] = ()
    resource_metadata: str | None = None

    @property
    def wants_more_scope(self) -> bool:
        return self.error == "insufficient_scope"


def challenge_of(response: httpx.Response) -> Challenge:
    """Merge the Bearer and DPoP challenges, and leave out those of other schemes."""
    values: dict[str, str] = {}
    scheme = ""
    for part in _PART.finditer(response.headers.get("www-authenticate", "")):
        name, quoted, plain = part["name"].lower(), part["quoted"], part["plain"]
        if quoted is None and plain is None:
            scheme = name
        elif scheme in {"bearer", "dpop"}:
            values.setdefault(name, plain if quoted is None else re.sub(r"\\(.)", r"\1", quoted))
    scopes = tuple(values.get("scope", "").split())
    return Challenge(values.get("error"), scopes, values.get("resource_metadata"))
