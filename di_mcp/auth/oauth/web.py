"""OAuth's own HTTP requests and their addresses: guarded, bounded, and without the MCP server's headers."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, NamedTuple, Protocol

import httpx

from di_mcp.addresses import CHECK_ADDRESS, AddressGuard, AddressRefusedError
from di_mcp.auth.access import guard_for, oauth_hosts
from di_mcp.config import ClientSettings, OAuthSettings, is_loopback, oauth_of
from di_mcp.errors import AuthError
from di_mcp.redaction import Secrets, excerpt
from di_mcp.runtime import in_empty_context
from di_mcp.version import __version__

REQUEST_TIMEOUT = 15.0
_LARGEST_REPLY, _LARGEST_REPLY_FOR_TENANTS = 2**20, 2**16
_SECRETS_IN_REPLIES = (
    "access_token",
    "refresh_token",
    "id_token",
    "client_secret",
    "registration_access_token",
)
_SECRETS_IN_FORMS = (
    "code",
    "code_verifier",
    "token",
    "refresh_token",
    "assertion",
    "subject_token",
    "client_assertion",
)
_MAX_REDIRECTS = 3
_HEADERS = {
    "accept": "application/json",
    "accept-encoding": "identity",
    "user-agent": f"di-mcp/{__version__}",
}

Form = dict[str, str]


class Reply(NamedTuple):
    """The response to an OAuth request. `document` is the JSON object in its body, or else empty.

    The credentials that were sent and received are masked for as long as it holds their `secrets`.
    """

    status: int
    headers: httpx.Headers
    document: dict[str, Any]
    secrets: tuple[Secrets, ...] = ()

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_outage(self) -> bool:
        return self.status in (408, 425, 429) or self.status >= 500

    @property
    def error(self) -> str | None:
        """OAuth's code, such as "invalid_grant"."""
        code = self.document.get("error")
        return code if isinstance(code, str) else None

    @property
    def description(self) -> str:
        return str(self.document.get("error_description", ""))

    @property
    def summary(self) -> str:
        words = [str(self.document[key]) for key in ("error", "error_description") if key in self.document]
        return excerpt(": ".join([f"HTTP {self.status}", *words]))


class OAuthWeb:
    """Makes one client's OAuth requests. No server can direct them to a private address.

    Attributes:
        server: The MCP server's URL, without login, query and fragment.
        proves_by_certificate: Whether `tls.cert` is what authenticates the client (RFC 8705).
    """

    def __init__(
        self, client: str, settings: ClientSettings, http: httpx.AsyncClient, guard: AddressGuard
    ) -> None:
        self.client = client
        self.oauth = oauth = oauth_of(settings) or OAuthSettings()
        self.http = http
        self.guard = guard
        self.timeout = REQUEST_TIMEOUT
        self.server = httpx.URL(bare_url(settings.url or ""))
        self.proves_by_certificate = bool(settings.tls.cert and oauth.client_id and not oauth.has_proof)
        self._settings = settings
        self._hidden: deque[Secrets] = deque(maxlen=4)

    def hide(self, *values: object) -> None:
        """Mask credentials that are about to be used, in case a server quotes them."""
        self._hidden.append(_secrets_among(values))

    def error(self, reason: str, fix: str = "Tell the server's operator.") -> AuthError:
        return AuthError(reason, client=self.client, fix=fix)

    def outage(self, reason: str, fix: str = "Tell the server's operator.") -> AuthError:
        """Return the error for a server that gave no usable answer, whatever our settings are."""
        error = self.error(reason, fix)
        error._is_outage = True  # noqa: SLF001
        return error

    async def checked(self, address: str) -> httpx.URL:
        async with self._timeout_and_errors(address):
            return await self._check(address)

    async def get(self, address: str) -> Reply:
        for _ in range(_MAX_REDIRECTS + 1):
            reply = await self._send("GET", address, {})
            if not (300 <= reply.status < 400 and "location" in reply.headers):
                return reply
            try:
                address = str(httpx.URL(address).join(reply.headers["location"]))
            except httpx.InvalidURL:
                raise self.error(f"{bare_url(address)} redirects to an invalid URL.") from None
        raise self.error(f"the OAuth metadata is behind more than {_MAX_REDIRECTS} redirects.")

    async def post(self, address: str, headers: dict[str, str], **body: Any) -> Reply:
        """Send `data` or `json`. A redirect is not followed, since it would take the credentials along."""
        sent = _secrets_among(
            [headers.get("authorization"), *map(body.get("data", {}).get, _SECRETS_IN_FORMS)]
        )
        reply = await self._send("POST", address, headers, **body)
        return reply._replace(secrets=(sent, _secrets_among(map(reply.document.get, _SECRETS_IN_REPLIES))))

    async def _send(self, method: str, address: str, headers: dict[str, str], **body: Any) -> Reply:
        async with self._timeout_and_errors(address):
            url = await self._check(address)
            extensions = {CHECK_ADDRESS: self.guard.check}
            request = httpx.Request(method, url, headers=_HEADERS | headers, extensions=extensions, **body)
            response = await self.http.send(request, stream=True, auth=None, follow_redirects=False)
            async with aclosing(response):
                return Reply(response.status_code, response.headers, _as_object(await self._read(response)))

    async def _check(self, address: str) -> httpx.URL:
        url = _parsed(address)
        if url is None or url.scheme not in {"http", "https"} or url.userinfo or (url.port or 0) >= 2**16:
            raise self._refusal(
                "that the server or the settings name is no plain web URL",
                "Check the addresses in `auth.oauth`, or tell the server's operator.",
            )
        if url.scheme == "http" and not (self._settings.allow_insecure_http or self._stays_local(url.host)):
            fix = "Use https, or set allow_insecure_http: true for this client."
            raise self._refusal(f"{bare_url(url)} is plain http", fix)
        try:
            await self.guard.check_name(url.raw_host.decode())
        except AddressRefusedError as refusal:
            key = "auth.oauth.issuer" if self.guard.trusts_server else "tenants.allow"
            fix = f"If that is your authorization server, name it in `{key}`."
            raise self._refusal(f"{bare_url(url)} {refusal}", fix) from None
        return url

    def _stays_local(self, host: str) -> bool:
        return is_loopback(host) and (is_loopback(self.server.host) or host in oauth_hosts(self._settings))

    def _refusal(self, problem: str, fix: str) -> AuthError:
        return self.error(f"the OAuth address {problem}. Nothing was sent there.", fix)

    async def _read(self, response: httpx.Response) -> bytes:
        if response.is_stream_consumed:  # By a user's hook or mock.
            return response.content
        assert isinstance(response.stream, httpx.AsyncByteStream)
        body, largest = (
            bytearray(),
            _LARGEST_REPLY if self.guard.trusts_server else _LARGEST_REPLY_FOR_TENANTS,
        )
        async for chunk in response.stream:
            body += chunk
            if len(body) > largest:
                raise self.outage(f"the reply of {bare_url(response.url)} is larger than {largest} bytes.")
        return bytes(body)

    @asynccontextmanager
    async def _timeout_and_errors(self, address: str) -> AsyncIterator[None]:
        # An httpx error must not get out: it would be taken for a failure of the MCP request.
        try:
            async with asyncio.timeout(self.timeout):
                yield
            return
        except TimeoutError:
            cause = f"no answer within {self.timeout:g} s"
        except httpx.HTTPError as error:
            cause = excerpt(str(error)) or type(error).__name__
        raise self.outage(
            f"the OAuth request to {bare_url(address)} failed: {cause}",
            "Check that it is up, and that the client's `tls` and `proxy` settings let it be reached.",
        )


class ClientSpec(Protocol):
    """What `web_of` needs of a client's `ConnectionSpec`."""

    @property
    def name(self) -> str: ...
    @property
    def settings(self) -> ClientSettings: ...
    @property
    def http_client_factory(self) -> Callable[[ClientSettings], httpx.AsyncClient]: ...
    @property
    def tenant(self) -> Any: ...


@asynccontextmanager
async def web_of(spec: ClientSpec) -> AsyncIterator[OAuthWeb]:
    """Make a client's OAuth requests outside its connections, on an HTTP client for this block alone."""
    guard = guard_for(spec.settings, spec.tenant.allow if spec.tenant else None)
    async with aclosing(in_empty_context(spec.http_client_factory, spec.settings)) as http:
        yield OAuthWeb(spec.name, spec.settings, http, guard)


def resource_places(server: httpx.URL) -> list[str]:
    """Return the well-known addresses of an MCP server's resource metadata."""
    root = f"{origin_of(server)}/.well-known/oauth-protected-resource"
    return [root + path_of(server), root]


def issuer_places(origin: str, path: str = "") -> list[str]:
    """Return the well-known addresses of an authorization server's metadata, OAuth's own first."""
    return [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]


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


def _secrets_among(values: Iterable[object]) -> Secrets:
    return Secrets(value for value in values if isinstance(value, str))


def _as_object(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
