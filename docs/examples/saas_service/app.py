"""A service whose customers bring their own MCP servers. In this folder:

export TOKEN_KEY=$(openssl rand -base64 32)
uvicorn page:app

Then open http://localhost:8000/sign-in/ann-session in a browser.

For several workers, set DI_MCP_REDIS_URL too, and send each conversation to one worker.
"""

import logging
from collections.abc import AsyncIterator
from typing import Annotated, Any

import chat
import database
from fastapi import Body, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, RedirectResponse
from mcp_types import Tool
from users import AdminsTenant, SignedIn

from di_mcp import (
    ConnectionInfo,
    ConnectionStatus,
    MCPContainer,
    MCPError,
    TenantClientSettings,
    ToolError,
    UsageError,
    tool_context,
)
from di_mcp.integrations.asgi import lifespan
from di_mcp.integrations.model_apis import ModelTools


def may_use(info: ConnectionInfo, tool: Tool, context: dict[str, Any]) -> bool:
    return context["role"] != "viewer" or bool(tool.annotations and tool.annotations.read_only_hint)


async def as_caller(user: SignedIn) -> AsyncIterator[None]:
    with tool_context(**user._asdict()):
        yield


mcp = MCPContainer()
mcp.tenant_clients.override(database.servers_of)
mcp.caller_filter.override(may_use)
app = FastAPI(lifespan=lifespan(mcp), dependencies=[Depends(as_caller)])


@app.exception_handler(MCPError)
async def explain(request: Request, error: MCPError) -> JSONResponse:
    logging.warning("%s", error)  # Most errors are for you: they may hold addresses, paths and stderr.
    reason = error.reason if isinstance(error, ToolError | UsageError) else None
    return JSONResponse({"error": type(error).__name__, "reason": reason}, 400)


@app.get("/servers")
async def status(conversation: str = "settings") -> dict[str, ConnectionStatus]:
    return await mcp.connections().status(context={"conversation_id": conversation}, hidden=True)


@app.post("/servers/{name}/test")
async def try_server(name: str, server: dict[str, Any], tenant: AdminsTenant) -> ConnectionStatus:
    return await mcp.connections().test(server, name=name)


@app.put("/servers/{name}")
def add_or_edit_server(name: str, server: TenantClientSettings, tenant: AdminsTenant) -> None:
    database.put_server(tenant, name, server.model_dump_json())
    mcp.events().tenant_changed.send(tenant)


@app.delete("/servers/{name}")
def remove_server(name: str, tenant: AdminsTenant) -> None:
    database.delete_server(tenant, name)
    mcp.events().tenant_changed.send(tenant)


@app.delete("/customer")
async def delete_customer(tenant: AdminsTenant) -> int:
    revoked = await mcp.logins().forget(tenant_id=tenant)  # First, since revoking may need a server's secret.
    database.delete_tenant(tenant)
    mcp.events().tenant_changed.send(tenant)
    mcp.tools().release(tenant_id=tenant)
    return revoked


@app.post("/accounts/{server}")
async def connect_account(server: str) -> RedirectResponse:
    return RedirectResponse(await mcp.logins().begin(server), 303)


@app.get("/callback")
async def callback(request: Request) -> RedirectResponse:
    await mcp.logins().finish(str(request.url))
    return RedirectResponse("/", 303)


@app.delete("/accounts/{server}")
async def disconnect_account(server: str) -> None:
    await mcp.logins().logout(server)


@app.post("/conversations/{conversation}/tools/{tool}")
async def call_tool(conversation: str, tool: str, arguments: dict[str, Any]) -> str:
    return (await mcp.tools().call(tool, arguments, context={"conversation_id": conversation})).text


@app.post("/conversations/{conversation}/messages")
async def send_message(conversation: str, text: Annotated[str, Body(embed=True)], user: SignedIn) -> Any:
    with tool_context(conversation_id=conversation):
        return await chat.send(ModelTools(mcp.tools(), "anthropic"), user, conversation, text)


@app.post("/conversations/{conversation}/answers")
async def answer_waiting_calls(conversation: str, answers: dict[str, Any], user: SignedIn) -> Any:
    with tool_context(conversation_id=conversation):
        return await chat.answer(ModelTools(mcp.tools(), "anthropic"), user, conversation, answers)


@app.delete("/conversations/{conversation}")
async def end_conversation(conversation: str, user: SignedIn) -> None:
    mcp.tools().release(user_id=user.user_id, conversation_id=conversation)
