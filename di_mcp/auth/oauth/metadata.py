"""Reads metadata documents from the addresses where they may be."""

from collections.abc import Callable, Iterable
from typing import Any

import httpx

from di_mcp.auth.oauth.urls import bare_url, is_same_issuer, origin_of, path_of
from di_mcp.auth.oauth.web import OAuthWeb
from di_mcp.errors import AuthError

Document = dict[str, Any]


class MetadataSearch:
    """Goes on past an address that fails.

    Attributes:
        failure: The first one. With it, a document that was not found may exist all the same.
        is_incomplete: A document was not found after a failure.
    """

    def __init__(self, web: OAuthWeb) -> None:
        self.failure: AuthError | None = None
        self.is_incomplete = False
        self._web = web

    async def for_resource(self, places: Iterable[str], fits: Callable[[object], bool]) -> Document | None:
        return await self._best(places, "resource", lambda found: fits(found["resource"]))

    async def for_issuer(self, issuer: str) -> Document | None:
        try:
            url = await self._web.checked(issuer)
        except AuthError as error:
            self.failure, self.is_incomplete = self.failure or error, True
            return None
        origin, path = origin_of(url), path_of(url)
        places = [
            f"{origin}/.well-known/oauth-authorization-server{path}",
            f"{origin}/.well-known/openid-configuration{path}",
            f"{origin}{path}/.well-known/openid-configuration",
        ]
        return await self._best(
            places,
            "issuer",
            lambda found: is_same_issuer(found["issuer"], issuer) and "token_endpoint" in found,
        )

    async def _best(
        self, places: Iterable[str], key: str, fits: Callable[[Document], bool]
    ) -> Document | None:
        """Of the documents with that key, return the first that fits, or else the first."""
        first = None
        for place in dict.fromkeys(places):
            try:
                document = await self._read(place)
            except AuthError as error:
                self.failure = self.failure or error
                continue
            if key in document:
                if fits(document):
                    return document
                first = first or document
        self.is_incomplete |= first is None and self.failure is not None
        return first

    async def _read(self, place: str) -> Document:
        reply = await self._web.get(place)
        if reply.is_outage:
            raise self._web.error(f"{bare_url(place)} answered {reply.complaint}", "Try again later.")
        given = {key: value for key, value in reply.document.items() if value is not None}
        return given if reply.is_success else {}


def resource_places(server: httpx.URL) -> list[str]:
    root = f"{origin_of(server)}/.well-known/oauth-protected-resource"
    return [root + path_of(server), root]
