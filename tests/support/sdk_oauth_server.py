"""A server on the official SDK, with the SDK's authorization server. Its argument is the port.

The person at the login page is whoever the `person` parameter names, and always agrees.
"""

import secrets
import sys
import time

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, AuthorizationCode, RefreshToken, construct_redirect_uri
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from mcp_types import ToolAnnotations
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse

PORT = int(sys.argv[1])
ORIGIN = f"http://127.0.0.1:{PORT}"
clients, waiting, codes, access, refresh, revoked = {}, {}, {}, {}, {}, []


class Provider:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client_info):
        clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        waiting[ticket := secrets.token_hex(8)] = client, params
        return f"{ORIGIN}/login?ticket={ticket}"

    async def load_authorization_code(self, client, authorization_code):
        return codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        granted = codes.pop(authorization_code.code).model_dump(
            include={"client_id", "scopes", "resource", "subject"}
        )
        tokens = OAuthToken(access_token=secrets.token_hex(16), refresh_token=secrets.token_hex(16))
        access[tokens.access_token] = AccessToken(token=tokens.access_token, **granted)
        refresh[tokens.refresh_token] = RefreshToken(token=tokens.refresh_token, **granted)
        return tokens

    async def load_access_token(self, token):
        return access.get(token)

    async def load_refresh_token(self, client, refresh_token):
        return refresh.get(refresh_token)

    async def revoke_token(self, token):
        """Access tokens go on working, as signed ones do. So only the client can make a logout count."""
        refresh.pop(token.token, None)
        revoked.append([token.subject, type(token).__name__])


settings = AuthSettings(
    issuer_url=ORIGIN,
    resource_server_url=f"{ORIGIN}/mcp",
    validate_token_resource=True,
    required_scopes=["pages"],
    client_registration_options=ClientRegistrationOptions(enabled=True, valid_scopes=["pages"]),
    revocation_options=RevocationOptions(enabled=True),
)
server = MCPServer("wiki", log_level="ERROR", auth=settings, auth_server_provider=Provider())


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def whoami() -> str:
    return get_access_token().subject


@server.tool()
def erase() -> str:
    return "erased"


@server.custom_route("/login", ["GET"])
async def login(request):
    if "person" not in request.query_params:
        return PlainTextResponse("Add &person= to the address.")
    client, params = waiting.pop(request.query_params["ticket"])
    code = secrets.token_hex(16)
    codes[code] = AuthorizationCode(
        code=code,
        client_id=client.client_id,
        expires_at=time.time() + 300,
        subject=request.query_params["person"],
        **params.model_dump(exclude={"state"}),
    )
    return RedirectResponse(construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state))


@server.custom_route("/seen", ["GET"])
async def seen(request):
    return JSONResponse({"registrations": len(clients), "revoked": revoked})


server.run("streamable-http", host="127.0.0.1", port=PORT)
