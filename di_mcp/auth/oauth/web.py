"""OAuth's own HTTP requests: guarded, bounded, and without the MCP server's headers."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import httpx

from di_mcp.addresses import CHECK_ADDRESS, AddressGuard
from di_mcp.auth.access import oauth_hosts
from di_mcp.auth.oauth.urls import URLGuard, bare_url
from di_mcp.config import ClientSettings, oauth_of
from di_mcp.errors import AuthError
from di_mcp.redaction import Secrets, excerpt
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
    """Makes OAuth's own HTTP requests.

    Attributes:
        server: The MCP server's URL, without login, query and fragment.
        proves_by_certificate: Whether `tls.cert` is what authenticates the client (RFC 8705).
    """

    def __init__(
        self, client: str, settings: ClientSettings, http: httpx.AsyncClient, guard: AddressGuard
    ) -> None:
        self.client = client
        self.server = httpx.URL(bare_url(settings.url or ""))
        oauth = oauth_of(settings)
        self.proves_by_certificate = bool(
            settings.tls.cert and oauth and oauth.client_id and not oauth.has_proof
        )
        self._guard = URLGuard(
            client, self.server, oauth_hosts(settings), guard, allow_http=settings.allow_insecure_http
        )
        self._extensions = {CHECK_ADDRESS: guard.check}
        self._http = http
        self._hidden: deque[Secrets] = deque(maxlen=4)
        self._largest_reply = _LARGEST_REPLY if guard.trusts_server else _LARGEST_REPLY_FOR_TENANTS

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
            return await self._guard.check(address)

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
            url = await self._guard.check(address)
            request = httpx.Request(
                method, url, headers=_HEADERS | headers, extensions=self._extensions, **body
            )
            response = await self._http.send(request, stream=True, auth=None, follow_redirects=False)
            try:
                return Reply(response.status_code, response.headers, _as_object(await self._read(response)))
            finally:
                await response.aclose()

    async def _read(self, response: httpx.Response) -> bytes:
        if response.is_stream_consumed:  # By a user's hook or mock.
            return response.content
        assert isinstance(response.stream, httpx.AsyncByteStream)
        body = bytearray()
        async for chunk in response.stream:
            body += chunk
            if len(body) > self._largest_reply:
                raise self.outage(
                    f"the reply of {bare_url(response.url)} is larger than {self._largest_reply} bytes."
                )
        return bytes(body)

    @asynccontextmanager
    async def _timeout_and_errors(self, address: str) -> AsyncIterator[None]:
        # An httpx error must not get out: it would be taken for a failure of the MCP request.
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT):
                yield
            return
        except TimeoutError:
            cause = f"no answer within {REQUEST_TIMEOUT:g} s"
        except httpx.HTTPError as error:
            cause = excerpt(str(error)) or type(error).__name__
        raise self.outage(
            f"the OAuth request to {bare_url(address)} failed: {cause}",
            "Check that it is up, and that the client's `tls` and `proxy` settings let it be reached.",
        )


def _secrets_among(values: Iterable[object]) -> Secrets:
    return Secrets(value for value in values if isinstance(value, str))


def _as_object(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
