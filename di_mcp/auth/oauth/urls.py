"""Compares URLs, and decides which of those that servers name OAuth may use."""

from contextlib import suppress

import httpx

from di_mcp.addresses import AddressGuard, AddressRefusedError
from di_mcp.config import is_loopback
from di_mcp.errors import AuthError


class URLGuard:
    """Checks each URL that a server names, so that it cannot direct OAuth's requests to a private address.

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


def origin_of(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def path_of(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def bare_url(url: httpx.URL | str) -> str:
    """Return the URL without its login, query and fragment, which may hold secrets."""
    return str(httpx.URL(url).copy_with(userinfo=b"", query=None, fragment=None))


def is_same_issuer(one: object, other: str) -> bool:
    """Compare issuers exactly, but for the slash after a bare host, which many libraries add."""
    bare = other.removesuffix("/")
    return one == other or (bare.count("/") == 2 and one in (bare, f"{bare}/"))


def is_same_origin(one: object, other: object) -> bool:
    first, second = _parsed(one), _parsed(other)
    return first is not None and second is not None and origin_of(first) == origin_of(second)


def is_same_or_parent(parent: object, child: object) -> bool:
    """Tell whether `parent` is the URL `child`, or a parent of it."""
    outer, inner = _parsed(parent), _parsed(child)
    if outer is None or inner is None:
        return False
    return f"{origin_of(inner)}{path_of(inner)}/".startswith(f"{origin_of(outer)}{path_of(outer)}/")


def _parsed(value: object) -> httpx.URL | None:
    with suppress(httpx.InvalidURL, ValueError):
        if isinstance(value, str) and (url := httpx.URL(value)).host:
            return url
    return None
