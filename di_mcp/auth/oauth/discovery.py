"""Finds a server's authorization server.

The server's `WWW-Authenticate` leads to its resource metadata (RFC 9728), and that to the authorization
server's own metadata (RFC 8414).
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from di_mcp.auth.oauth.record import Authority
from di_mcp.auth.oauth.web import (
    OAuthWeb,
    bare_url,
    is_same_issuer,
    is_same_or_parent,
    is_same_origin,
    issuer_places,
    origin_of,
    path_of,
    resource_places,
)
from di_mcp.config.models.auth import SETTABLE_ENDPOINTS
from di_mcp.errors import AuthError
from di_mcp.redaction import excerpt

_CHALLENGE_PART = re.compile(
    r'(?P<name>[^\s,="]+)(?:\s*=\s*(?:"(?P<quoted>(?:[^"\\]|\\.)*)"|(?P<plain>[^\s,"]*)))?'
)
_ENDPOINTS = (*SETTABLE_ENDPOINTS, "registration_endpoint", "revocation_endpoint")
_LONGEST_CHALLENGE = 8192
_MAX_ISSUERS = 16
_PKCE = "code_challenge_methods_supported"
_Document = dict[str, Any]


@dataclass(frozen=True)
class Challenge:
    """What a server that refused a request asks for, in its `WWW-Authenticate` header."""

    error: str | None = None
    scopes: tuple[str, ...] = ()
    resource_metadata: str | None = None

    @property
    def wants_more_scope(self) -> bool:
        return self.error == "insufficient_scope"


def challenge_of(header: str) -> Challenge:
    """Parse `WWW-Authenticate`. Bearer and DPoP challenges are merged, and other schemes ignored."""
    values: dict[str, str] = {}
    scheme = ""
    for part in _CHALLENGE_PART.finditer(header[:_LONGEST_CHALLENGE]):
        name, quoted, plain = part["name"].lower(), part["quoted"], part["plain"]
        if quoted is None and plain is None:
            scheme = name
        elif scheme in {"bearer", "dpop"}:
            values.setdefault(name, plain if quoted is None else re.sub(r"\\(.)", r"\1", quoted))
    scopes = tuple(values.get("scope", "").split())
    return Challenge(values.get("error"), scopes, values.get("resource_metadata"))


class Discovery:
    """One search for the authorization server. A configured `issuer` or endpoint relaxes its checks.

    Attributes:
        is_incomplete: A document was not found after a request failed, so the result may be only a fallback.
    """

    def __init__(self, web: OAuthWeb) -> None:
        self.is_incomplete = False
        self._web = web
        self._oauth = web.oauth
        self._failure: AuthError | None = None  # The first request that failed.

    async def authority(self, challenge: Challenge, earlier: Authority | None) -> tuple[Authority, list[str]]:
        """Return the authorization server, and the scopes that the resource offers."""
        resource_metadata = await self._resource_metadata(challenge.resource_metadata)
        if resource_metadata is not None:
            resource = resource_metadata["resource"]
        elif earlier is not None:  # A refresh for another resource would be refused, and end the login.
            resource = earlier.resource
        else:
            resource = str(self._web.server) if path_of(self._web.server) else origin_of(self._web.server)
        authority = self._validated(await self._server_metadata(resource_metadata), resource)
        if self._failure and earlier and not is_same_issuer(authority.issuer, earlier.issuer):
            raise self._failure  # An outage must not look like a move to another server.
        return authority, _texts((resource_metadata or {}).get("scopes_supported"))

    async def revocation_endpoint(self, authority: Authority) -> str | None:
        """Return where tokens are revoked. If the stored login does not say, read the metadata again."""
        if authority.revocation_endpoint or (self._oauth.token_endpoint and not self._oauth.issuer):
            return authority.revocation_endpoint
        metadata = await self._issuer_metadata(authority.issuer)
        if metadata is None and self._failure:
            raise self._failure
        if metadata is None or not is_same_issuer(metadata["issuer"], authority.issuer):
            return None
        return self._validated(metadata, authority.resource).revocation_endpoint

    async def _resource_metadata(self, named: str | None) -> _Document | None:
        is_configured = self._oauth.issuer or self._oauth.token_endpoint
        places = [named] if named else []
        if is_configured or not named:
            places += resource_places(self._web.server)
        metadata = await self._search(places, "resource", self._is_for_our_resource)
        if metadata is None and named and not is_configured:
            failure = self._failure or self._web.error(
                f"the server's resource metadata is not at {bare_url(named)}, where it says."
            )
            raise self._web.error(failure.reason, f"{failure.fix} To do without it, set `auth.oauth.issuer`.")
        if metadata is not None and not self._is_for_our_resource(metadata):
            claimed = excerpt(str(metadata["resource"]))
            raise self._web.error(
                f"the resource metadata is for {claimed}, not for {self._web.server}.",
                "Check `url`. If both name the same server, make the first `auth.oauth.resource`.",
            )
        return metadata

    def _is_for_our_resource(self, metadata: _Document) -> bool:
        resource = metadata["resource"]
        is_configured = isinstance(resource, str) and resource == self._oauth.resource
        return is_configured or is_same_or_parent(resource, str(self._web.server))

    async def _server_metadata(self, resource_metadata: _Document | None) -> _Document:
        oauth = self._oauth
        named = _texts((resource_metadata or {}).get("authorization_servers"))[:_MAX_ISSUERS]
        if oauth.issuer:
            return self._with_configured_endpoints(await self._configured_issuer(oauth.issuer, named))
        if oauth.token_endpoint:  # No metadata is read, or the server could add addresses of its choice.
            origin = origin_of(await self._web.checked(oauth.authorization_endpoint or oauth.token_endpoint))
            return self._with_configured_endpoints({"issuer": origin})
        if resource_metadata is None:
            return await self._metadata_of_origin()
        if not named:
            fix = "Set `auth.oauth.issuer`."
            raise self._web.error("the resource metadata names no authorization server.", fix)
        return self._checked_for_issuer(named[0], await self._issuer_metadata(named[0]))

    async def _metadata_of_origin(self) -> _Document:
        """A 2025-03-26 server has no resource metadata, and is its own authorization server."""
        origin = origin_of(self._web.server)
        metadata = await self._issuer_metadata(origin)
        if metadata is None and not self._failure:  # An outage is no reason to guess.
            metadata = {
                "issuer": origin,
                "authorization_endpoint": f"{origin}/authorize",
                "token_endpoint": f"{origin}/token",
                "registration_endpoint": f"{origin}/register",
                _PKCE: ["S256"],
            }
        return self._checked_for_issuer(origin, metadata)

    async def _configured_issuer(self, issuer: str, named: list[str]) -> _Document:
        is_named = not named or any(is_same_issuer(each, issuer) for each in named)
        if not is_named and (metadata := await self._metadata_at_other_path(issuer, named)):
            return metadata
        metadata = await self._issuer_metadata(issuer)
        if metadata is not None and _is_nested(metadata["issuer"], issuer):
            return metadata
        if self._oauth.token_endpoint:
            return {"issuer": issuer}
        return self._checked_for_issuer(issuer, metadata)

    async def _metadata_at_other_path(self, issuer: str, named: list[str]) -> _Document | None:
        """Return the metadata of a server that is named at the issuer's origin, but with another path.

        Providers give each customer a path. None means that the issuer's own metadata is to be used.
        """
        address = next((each for each in named if is_same_origin(each, issuer)), None)
        if address is None:
            raise self._other_issuer_error(issuer, named)
        metadata = await self._issuer_metadata(address)
        if metadata is None:
            return None
        # The server chose this path, so what is found there must not send credentials to another host.
        stays = all(is_same_origin(metadata[key], issuer) for key in _ENDPOINTS if key in metadata)
        if stays and _is_nested(metadata["issuer"], issuer):
            return metadata
        if metadata["issuer"] == address:
            raise self._other_issuer_error(issuer, named)
        return None

    def _with_configured_endpoints(self, metadata: _Document) -> _Document:
        given = {key: address for key in SETTABLE_ENDPOINTS if (address := getattr(self._oauth, key))}
        return metadata | given | {_PKCE: metadata.get(_PKCE) or ["S256"]}

    def _checked_for_issuer(self, issuer: str, metadata: _Document | None) -> _Document:
        if metadata is None:
            raise self._failure or self._web.error(
                f"the authorization server {bare_url(issuer)} publishes no metadata.",
                "Check `auth.oauth.issuer`, or set `token_endpoint` and a login's `authorization_endpoint`.",
            )
        if not is_same_issuer(metadata["issuer"], issuer):
            raise self._web.error(
                f"the metadata of {issuer} claims the issuer {excerpt(str(metadata['issuer']))}, "
                "so it was not used.",
                "If you trust that one, set `auth.oauth.issuer` to it.",
            )
        return metadata

    def _other_issuer_error(self, issuer: str, named: list[str]) -> AuthError:
        return self._web.error(
            f"the server names the authorization server {excerpt(', '.join(named))}, not {issuer}.",
            "If you trust it, make it `auth.oauth.issuer`.",
        )

    def _validated(self, metadata: _Document, resource: str) -> Authority:
        try:
            return Authority.model_validate(metadata | {"resource": resource})
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise self._web.error(f"the metadata of {metadata['issuer']} has no usable {field}.") from None

    async def _issuer_metadata(self, issuer: str) -> _Document | None:
        try:
            url = await self._web.checked(issuer)
        except AuthError as error:
            self._failure, self.is_incomplete = self._failure or error, True
            return None

        def fits(found: _Document) -> bool:
            return is_same_issuer(found["issuer"], issuer) and "token_endpoint" in found

        return await self._search(issuer_places(origin_of(url), path_of(url)), "issuer", fits)

    async def _search(
        self, places: list[str], key: str, fits: Callable[[_Document], bool]
    ) -> _Document | None:
        """Ask each place, even if one fails. Of the documents with that key, prefer the first that fits."""
        first = None
        for place in dict.fromkeys(places):
            try:
                document = await self._read(place)
            except AuthError as error:
                self._failure = self._failure or error
                continue
            if key in document:
                if fits(document):
                    return document
                first = first or document
        self.is_incomplete |= first is None and self._failure is not None
        return first

    async def _read(self, place: str) -> _Document:
        reply = await self._web.get(place)
        if reply.is_outage:
            raise self._web.outage(f"{bare_url(place)} answered {reply.summary}", "Try again later.")
        given = {key: value for key, value in reply.document.items() if value is not None}
        aliases = given.get("mtls_endpoint_aliases")
        if self._web.proves_by_certificate and isinstance(aliases, dict):
            given |= {key: aliases[key] for key in aliases.keys() & {"token_endpoint", "revocation_endpoint"}}
        return given if reply.is_success else {}


def _is_nested(one: object, other: str) -> bool:
    return is_same_or_parent(one, other) or is_same_or_parent(other, one)


def _texts(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list) else []
