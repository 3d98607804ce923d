"""A settings page over the routes of app.py. It needs jinja2 and python-multipart."""

import glob
from pathlib import Path
from typing import Annotated, Any

import database
from app import add_or_edit_server, app, remove_server, status, try_server
from fastapi import Form, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.templating import Jinja2Templates
from users import AdminsTenant, SignedIn, sign_in

from di_mcp import ConnectionStatus, TenantClientSettings

TAKEN = ConnectionStatus(state="failed", is_tenants_own=True, reason="That name is taken.")
templates = Jinja2Templates(Path(__file__).parent)  # It escapes every value, so a server's text stays text.
Field = Annotated[str, Form()]
app.add_route("/sign-in/{session}", sign_in)


@app.get("/")
async def show(request: Request, user: SignedIn) -> Response:
    return await _page(request, user=user)


@app.post("/page/add")
async def add(
    request: Request, user: SignedIn, tenant: AdminsTenant, name: Field, url: Field, key: Field = ""
) -> Response:
    """Test the server, and save it if it works or only needs a login."""
    server: dict[str, Any] = {"url": url, "auth": {"bearer": key} if key else None}
    tried = TAKEN if name in database.servers_of(tenant) else await try_server(name, server, tenant)
    if tried.state not in ("ready", "needs_login"):
        return await _page(request, user=user, tried=tried, name=name, url=url)
    server |= {"auth": "oauth"} if tried.state == "needs_login" else {}
    add_or_edit_server(name, TenantClientSettings(**server), tenant)
    return RedirectResponse("/", 303)


@app.post("/page/tools")
def switch_tools(
    tenant: AdminsTenant, name: Field, on: Annotated[list[str] | None, Form()] = None
) -> Response:
    server = database.servers_of(tenant)[name]
    # A server may call a tool "*", and the rules are globs.
    server["tools"] |= {"include": [glob.escape(each) for each in on or []], "exclude": []}
    add_or_edit_server(name, TenantClientSettings(**server), tenant)
    return RedirectResponse("/", 303)


@app.post("/page/remove")
def remove(tenant: AdminsTenant, name: Field) -> Response:
    remove_server(name, tenant)
    return RedirectResponse("/", 303)


async def _page(request: Request, **values: Any) -> Response:
    return templates.TemplateResponse(request, "page.html", {"servers": await status(), **values})
