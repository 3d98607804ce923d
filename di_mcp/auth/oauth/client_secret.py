"""The two ways to send a client's secret. Metadata often lists both where a client may use only one."""

import base64
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from di_mcp.auth.oauth.parameters import Form
from di_mcp.auth.oauth.record import Authority
from di_mcp.auth.oauth.web import Reply

IN_HEADER, IN_FORM = "client_secret_basic", "client_secret_post"

# The form fields and the headers that say who the client is.
Proof = tuple[Form, dict[str, str]]


def usual_method(authority: Authority) -> str:
    methods = authority.token_endpoint_auth_methods_supported
    return IN_FORM if IN_FORM in methods and IN_HEADER not in methods else IN_HEADER


def proof(client_id: str | None, secret: str | None, method: str) -> Proof:
    if client_id is None:
        return {}, {}
    if not secret or method == "none":
        return {"client_id": client_id}, {}
    if method == IN_FORM:
        return {"client_id": client_id, "client_secret": secret}, {}
    pair = f"{quote(client_id, safe='')}:{quote(secret, safe='')}"  # RFC 6749 encodes both first.
    return {}, {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


async def send_with_fallback(
    send: Callable[[str], Awaitable[Reply]], method: str, *, has_secret: bool
) -> tuple[Reply, str]:
    """Send with `method`, and once with the other if the client is refused.

    Return the reply that counts, and the method that got it.
    """
    first = await send(method)
    if not (has_secret and _refuses_client(first)):
        return first, method
    other = IN_HEADER if method == IN_FORM else IN_FORM
    second = await send(other)
    if _refuses_client(second) or second.error == "invalid_request":
        return first, method
    return second, other


def _refuses_client(reply: Reply) -> bool:
    if reply.is_outage or reply.error == "invalid_grant":
        return False
    lacks_field = reply.error == "invalid_request" and "client" in reply.description.lower()
    return reply.error == "invalid_client" or reply.status == 401 or lacks_field
