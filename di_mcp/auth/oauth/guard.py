"""Decides which addresses OAuth may use. The MCP server names them, so it must not reach further in."""

from contextlib import suppress

import httpx

from di_mcp.addresses import AddressGuard, AddressRefusedError
from di_mcp.auth.oauth.urls import bare_url
from di_mcp.config import is_loopback
from di_mcp.errors import AuthError


class URLGuard:
    """Checks the URLs that servers name.

    Args:
        server: The MCP server's URL.
        configured: The hosts of the URLs in the settings.
    """

    def __init__(
        self, client: str, server: httpx.URL, configured: set[str], guard: AddressGuard, *, allow_http: bool
    ) -> None:
        self._client = client
        self._server = server
        self._configured = configured
        self._guard = guard
        self._allow_http = allow_http

    async def check(self, address: str) -> httpx.URL:
        url = self._parse(address)
        if url.scheme == "http" and not self._allow_http and not self._stays_on_this_machine(url):
            raise self._refusal(
                f"{bare_url(url)} is plain http",
                "Use https, or set allow_insecure_http: true for this client.",
            )
        try:
            await self._guard.check_name(url.raw_host.decode())
        except AddressRefusedError as refusal:
            key = "auth.oauth.issuer" if self._guard.trusts_server else "tenants.allow"
            fix = f"If that is your authorization server, name it in `{key}`."
            raise self._refusal(f"{bare_url(url)} {refusal}", fix) from None
        return url

    def _parse(self, address: str) -> httpx.URL:
        with suppress(httpx.InvalidURL, ValueError):
            url = httpx.URL(address)
            if url.scheme in {"http", "https"} and url.host and not url.userinfo and (url.port or 0) < 2**16:
                return url
        raise self._refusal(
            "that the server or the settings name is no plain web URL",
            "Check the addresses in `auth.oauth`, or tell the server's operator.",
        )

    def _stays_on_this_machine(self, url: httpx.URL) -> bool:
        return is_loopback(url.host) and (is_loopback(self._server.host) or url.host in self._configured)

    def _refusal(self, problem: str, fix: str) -> AuthError:
        reason = f"the OAuth address {problem}. Nothing was sent there."
        return AuthError(reason, client=self._client, fix=fix)
