"""Sends one caller's HTTP requests to a server, reads the responses, and turns failures into our errors."""

import base64
import email.utils
import functools
import logging
import re
import time
import zlib
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from contextlib import suppress

import httpx

from di_mcp.addresses import CHECK_ADDRESS, AddressGuard, AddressRefusedError
from di_mcp.errors import (
    OUTCOME_UNKNOWN,
    AuthError,
    ConfigError,
    HTTPStatusError,
    LimitError,
    MCPError,
    OutcomeUnknownError,
    ProtocolError,
    RateLimitedError,
    UnreachableError,
    UsageError,
    before_sending,
)
from di_mcp.redaction import MASK, Secrets, excerpt, redact
from di_mcp.runtime import descriptors, on_io_thread
from di_mcp.runtime.budget import BUDGET, Budget, Hold
from di_mcp.runtime.pacing import LoopShare, Steps
from di_mcp.transports.base import RETRY_ADVICE

MAX_REDIRECTS = 5
_REMEMBERED_CREDENTIALS = 256
# 303 is missing: it says that the request was handled, so following it could run a tool twice.
_REDIRECTS = frozenset({301, 302, 307, 308})
_NEVER_SENT = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.PoolTimeout,
    httpx.ProxyError,
    httpx.UnsupportedProtocol,
)
_LINE_BREAK = re.compile(r"[\r\n\0]")
_LARGEST_CHUNK, _PACKED_PIECE = 262_144, 16_384
_COOKIES_SIZE, _COOKIE_OVERHEAD = 65_536, 700
# Cookies and URLs are parsed in Python, in one step.
_MOST_COOKIE_PARTS, _LONGEST_URL = 300, 8192
_EMPTY_STREAM = httpx.ByteStream(b"")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Endpoint:
    """A server's URL with one caller's headers, cookies and auth. It follows redirects within the origin."""

    def __init__(
        self,
        client: str,
        http: httpx.AsyncClient,
        *,
        url: str,
        headers: Callable[[], tuple[tuple[str, str], ...]],
        auth: httpx.Auth | None,
        guard: AddressGuard,
        connect_timeout: Callable[[], float],
        budget: Budget,
    ) -> None:
        self.client = client
        self.budget = budget
        self.url = httpx.URL(url).copy_merge_params(http.params) if http.params else httpx.URL(url)
        self._http = http
        self._fixed: dict[str, str] = {}
        if http.auth is None and (header := getattr(auth, "fixed_header", None)):
            self._fixed, auth = {"authorization": header}, None
        self._auth = auth or http.auth or httpx.Auth()  # With none, httpx would look in each URL.
        self._cookies = httpx.Cookies(http.cookies if _has_only_own_cookies(http) else None)
        self._has_cookies = bool(self._cookies)
        self._kept_cookies = Hold(budget, client, "its cookies")
        self._connect_timeout = connect_timeout
        self._check_address = guard.check_server
        self._unchecked = None if guard.trusts_server else guard
        self._callers_headers = headers
        self._sent_credentials: OrderedDict[str, Secrets] | None = (
            OrderedDict() if auth or http.auth else None
        )
        self._headers = {**http.headers, "accept-encoding": "gzip"}
        if self.url.userinfo:
            login = base64.b64encode(f"{self.url.username}:{self.url.password}".encode()).decode()
            self._headers["authorization"] = f"Basic {login}"
            self.url = self.url.copy_with(userinfo=b"")
        self._encoded_headers = functools.lru_cache(maxsize=32)(self._encode_headers)

    @property
    def awaits_login(self) -> bool:
        return getattr(self._auth, "awaits_login", False)

    async def send(
        self, method: str, headers: Mapping[str, str], body: bytes | None = None, url: httpx.URL | None = None
    ) -> httpx.Response:
        """Return the response with its body unread. The caller closes it. Header names are lower-case."""
        url = url or self.url
        if self._unchecked is not None:
            await self._check_name(self._unchecked)
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._send_once(method, url, headers, body)
            if response.status_code not in _REDIRECTS or "location" not in response.headers:
                return response
            await close(response)
            url = self.resolve_same_origin(
                url, response.headers["location"], f"redirects (HTTP {response.status_code})"
            )
        raise self._not_followed(
            f"{masked_url(self.url)} redirects more than {MAX_REDIRECTS} times.", "Correct `url`."
        )

    def resolve_same_origin(self, base: httpx.URL, reference: str, verb: str) -> httpx.URL:
        """Resolve a URL that the server gave, refusing one that would take our headers elsewhere."""
        if len(reference) > _LONGEST_URL:
            reason = f"{masked_url(base)} {verb} to a URL of over {_LONGEST_URL} characters."
            raise self._not_followed(reason, "Correct `url`.")
        try:
            target = base.join(reference)
        except httpx.InvalidURL:
            raise self._not_followed(
                f"{masked_url(base)} {verb} to an invalid URL.", "Correct `url`."
            ) from None
        if (target.scheme, target.host, target.port) != (base.scheme, base.host, base.port):
            raise self._not_followed(
                f"{masked_url(base)} {verb} to {masked_url(target)}, which is another origin. "
                "Nothing was sent there.",
                "If you trust that address, make it the client's `url`.",
            )
        return target

    def connection_error(self, error: httpx.HTTPError) -> MCPError:
        """Return our error for an httpx error. Its type says whether the request may have been sent."""
        cause = excerpt(str(error)) or type(error).__name__
        if isinstance(error, _NEVER_SENT):
            fix = "Check `url`, the proxy settings, and that the server is running."
            fix = f"{descriptors.advice()} {fix}".lstrip()
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                fix = "Check the host name in `url`. For a private authority, set `tls.ca_bundle`."
            return UnreachableError(
                f"cannot connect to {masked_url(self.url)}: {cause}", client=self.client, fix=fix
            )
        if isinstance(error, httpx.DecodingError):
            return ProtocolError(cause, client=self.client)
        return OutcomeUnknownError(
            f"the connection to {masked_url(self.url)} broke: {cause}\n{OUTCOME_UNKNOWN}",
            client=self.client,
            fix=RETRY_ADVICE,
        )

    def response_error(self, response: httpx.Response, body: bytes) -> MCPError:
        """Return the error for a response that is not the one the protocol asks for."""
        status = response.status_code
        quote = excerpt(body[:8192].decode(errors="replace"), 200)
        content_type = media_type(response) or "no content type"
        reason = f"{masked_url(response.url)} answered HTTP {status} with {content_type}"
        reason += f": {quote}" if quote else "."
        if status in (401, 403):
            fix = "Check the client's credentials (`auth` or `headers`) and what they are allowed to do."
            refusal = AuthError(reason, status=status, client=self.client, fix=fix)
            refusal.offers_oauth = "resource_metadata" in response.headers.get("www-authenticate", "")
            return refusal
        if status == 429:
            return RateLimitedError(reason, retry_after=_retry_after(response), client=self.client)
        fix = "Check that `url` is the server's MCP endpoint."
        if status < 300:
            return ProtocolError(reason, client=self.client, fix=fix)
        if status >= 500:
            fix = "See the server's log, or try again later. The request may have run."
        return HTTPStatusError(reason, status=status, client=self.client, fix=fix)

    def _not_followed(self, reason: str, fix: str) -> MCPError:
        return before_sending(ProtocolError(reason, client=self.client, fix=fix))

    async def _check_name(self, guard: AddressGuard) -> None:
        try:
            await guard.check_name(self.url.raw_host.decode())
        except AddressRefusedError as refusal:
            raise UnreachableError(
                f"the address {masked_url(self.url)} {refusal}. Nothing was sent there.",
                client=self.client,
                fix="Use a public address, or have the operator add this one to `tenants.allow`.",
            ) from None
        self._unchecked = None

    def _hide_credential(self, request: httpx.Request, known: OrderedDict[str, Secrets]) -> None:
        """Register the `Authorization` that was sent as a secret, so that errors and logs mask it."""
        for value in request.headers.get_list("authorization"):
            known[value] = known.pop(value) if value in known else Secrets([value])
            if len(known) > _REMEMBERED_CREDENTIALS:
                known.popitem(last=False)

    def _encode_headers(
        self, callers: tuple[tuple[str, str], ...], own: tuple[tuple[str, str], ...]
    ) -> httpx.Headers:
        headers = {
            "host": self.url.netloc.decode(),
            **self._headers,
            **{name.lower(): value for name, value in callers},
            **dict(own),
            **self._fixed,
        }
        if _LINE_BREAK.search("".join(headers) + "".join(headers.values())):
            raise UsageError("a header holds a line break, so nothing was sent.", client=self.client)
        return httpx.Headers(headers, encoding="utf-8")

    async def _send_once(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes | None
    ) -> httpx.Response:
        # Given a stream, httpx takes the headers as they are, and does not go through them again.
        request = httpx.Request(
            method,
            url,
            headers=self._encoded_headers(self._callers_headers(), tuple(headers.items())),
            stream=httpx.ByteStream(body or b""),
            extensions={
                # A stream may be quiet for hours. Each request has a deadline of its own, further up.
                "timeout": {"connect": self._connect_timeout(), "read": None, "write": None, "pool": None},
                CHECK_ADDRESS: self._check_address,
                BUDGET: self.budget,
            },
        )
        request.read()
        request.headers.encoding = "utf-8"
        if body is not None:
            request.headers["content-length"] = str(len(body))
        if self._has_cookies:
            self._cookies.set_cookie_header(request)
        try:
            response = await self._http.send(request, stream=True, auth=self._auth, follow_redirects=False)
        except httpx.HTTPError as error:
            raise self.connection_error(error) from None
        except ConfigError as error:
            raise (
                error if error.client else ConfigError(error.reason, client=self.client, fix=error.fix)
            ) from None
        if self._sent_credentials is not None:
            self._hide_credential(response.request, self._sent_credentials)
        response.headers.encoding = "latin-1"  # Or httpx would try them all for another.
        if "set-cookie" in response.headers:
            self._keep_cookies(response)
        return response

    def _keep_cookies(self, response: httpx.Response) -> None:
        """Keep the newest that fit the bounds, in a new jar, since a jar keeps each path that it has seen."""
        earlier = set(self._cookies.jar)
        given, parts, size = [], 0, 0
        for value in response.headers.get_list("set-cookie"):
            parts, size = parts + value.count(";") + 1, size + len(value)
            if parts <= _MOST_COOKIE_PARTS and size <= _COOKIES_SIZE:
                given.append((b"set-cookie", value.encode("latin-1")))
        self._cookies.extract_cookies(httpx.Response(200, headers=given, request=response.request))
        kept, size = httpx.Cookies(), 0
        # The factory's own have no domain, and stay.
        for cookie in sorted(self._cookies.jar, key=lambda each: (bool(each.domain), each in earlier)):
            if (size := size + _COOKIE_OVERHEAD + len(repr(cookie))) > _COOKIES_SIZE:
                break
            kept.jar.set_cookie(cookie)
        try:
            self._kept_cookies.resize(min(size, _COOKIES_SIZE))
        except LimitError:  # The reply may be a tool's, and must not be lost to this.
            kept = httpx.Cookies()
        self._cookies, self._has_cookies = kept, True


def masked_url(url: httpx.URL) -> str:
    """Return the URL without its login and with its query values masked."""
    place, query = _without_login_and_values(str(url))
    return redact(place) + query


@functools.lru_cache(maxsize=256)  # httpx logs each request's URL, and parsing one is slow.
def _without_login_and_values(address: str) -> tuple[str, str]:
    url = httpx.URL(address)
    query = "&".join(f"{name}={MASK}" for name in url.params)
    return str(url.copy_with(userinfo=b"", query=None, fragment=None)), query and f"?{query}"


def _retry_after(response: httpx.Response) -> float | None:
    """Return the seconds of `Retry-After`, which may be a number or a date."""
    given = response.headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", given):
        return float(given)
    with suppress(ValueError, OverflowError):
        if date := email.utils.parsedate_tz(given):
            return max(0.0, email.utils.mktime_tz(date) - time.time())
    return None


def _has_only_own_cookies(http: httpx.AsyncClient) -> bool:
    # A factory's cookies have no domain. Those that servers set belong to some other caller.
    return all(not cookie.domain for cookie in http.cookies.jar)


def _mask_our_urls(record: logging.LogRecord) -> bool:
    if on_io_thread() and isinstance(record.args, tuple):
        record.args = tuple([masked_url(arg) if type(arg) is httpx.URL else arg for arg in record.args])
    return True


def media_type(response: httpx.Response) -> str:
    return str(response.headers.get("content-type", "")).partition(";")[0].partition(",")[0].strip().lower()


def chunks(response: httpx.Response, share: LoopShare) -> AsyncIterable[bytes]:
    """Return the body in chunks of bounded size, however well it was compressed."""
    if response.is_stream_consumed:  # By a user's hook or mock.
        return httpx.ByteStream(response.content)
    assert isinstance(response.stream, httpx.AsyncByteStream)
    encoding = ",".join(response.headers.get_list("content-encoding")).lower()
    return response.stream if encoding in ("", "identity") else _expand(response.stream, encoding, share)


async def close(response: httpx.Response) -> None:
    await response.aclose()
    # httpx ties a response and its stream in a cycle, which would leave all of it to the garbage collector.
    response.stream = _EMPTY_STREAM


async def _expand(packed: AsyncIterable[bytes], encoding: str, share: LoopShare) -> AsyncIterator[bytes]:
    if encoding not in {"gzip", "x-gzip", "deflate"}:
        raise httpx.DecodingError(f"the reply has the encoding {encoding!r}, which was not asked for")
    inflater, steps = zlib.decompressobj(_GZIP_OR_ZLIB), Steps()
    try:
        async for whole in packed:
            # In pieces, since zlib copies the rest of its input at the end of each member.
            for start in range(0, len(whole), _PACKED_PIECE):
                chunk, expanded = whole[start : start + _PACKED_PIECE], b""
                while chunk or len(expanded) == _LARGEST_CHUNK:
                    share.begin()
                    expanded, given = inflater.decompress(chunk, _LARGEST_CHUNK), len(chunk)
                    chunk = inflater.unconsumed_tail
                    if inflater.eof:  # Streaming servers may send one gzip member for each event.
                        chunk, inflater = inflater.unused_data, zlib.decompressobj(_GZIP_OR_ZLIB)
                    if 2 * len(expanded) < given - len(chunk):
                        await share.pace()
                    else:
                        share.end()
                    if len(expanded) == _LARGEST_CHUNK:
                        await steps.next()
                    if expanded:
                        yield expanded
    except zlib.error as error:
        raise httpx.DecodingError(f"the compressed reply is damaged: {error}") from None


logging.getLogger("httpx").addFilter(_mask_our_urls)
