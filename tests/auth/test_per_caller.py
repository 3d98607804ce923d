"""Headers that are filled from each call's context."""

import asyncio

import pytest

import di_mcp
from tests.auth.mocks import token_of
from tests.support.helpers import names
from tests.support.server import tool


def per_caller(server, **keys):
    return {"srv": {"url": server.url, "headers": {"Authorization": "Bearer ${context:token}"}, **keys}}


def own_tools(request):
    return {"tools": [tool("headers"), tool("only_" + request.headers["authorization"].split()[1])]}


@pytest.mark.anyio
@pytest.mark.parametrize("era", ["modern", "legacy"])
async def test_200_concurrent_calls_for_20_users_never_cross(make, web, era):
    server = web(era, results={"tools/list": own_tools})
    tools = make(per_caller(server)).tools()

    async def work(user):
        with di_mcp.tool_context(token=user):
            listed = [callback.name for callback in await tools.get_tool_callbacks()]
            return listed, (await tools.call("srv_headers")).data

    users = [f"user{number % 20:02}" for number in range(200)]
    for user, (listed, seen) in zip(users, await asyncio.gather(*map(work, users)), strict=True):
        assert listed == ["srv_headers", f"srv_only_{user}"]
        assert seen["authorization"] == f"Bearer {user}"
    assert (len(server.requests("tools/list")), len(server.requests("tools/call"))) == (20, 200)
    assert len(server.sessions) == (20 if era == "legacy" else 0)
    for exchange in server.exchanges:
        if session := exchange.fields.get("mcp-session-id"):
            assert server.sessions[session]["authorization"] == exchange.fields["authorization"]


@pytest.mark.parametrize(
    "context", [{}, {"token": None}, {"token": "private\r\nX-Evil: 1"}, {"token": ["private"]}]
)
def test_a_missing_or_unsendable_value_is_an_error_before_anything_is_sent(make, web, context):
    server = web()
    container = make(per_caller(server))
    for call in (container.sync_clients()["srv"].call_tool, container.sync_tools().call):
        with pytest.raises(di_mcp.ContextError, match="'token'") as caught:
            call("srv_echo", context=context)
        assert "private" not in str(caught.value)
    assert not server.exchanges


def test_the_bearer_setting_takes_a_context_value(connect, web):
    client = connect({"url": web().url, "auth": {"bearer": "${context:token}"}})
    assert client.call_tool("headers", context={"token": "u1"}).data["authorization"] == "Bearer u1"


def test_cookies_are_kept_apart_while_connections_are_shared(make, web):
    server = web()

    def set_cookie(exchange):
        if exchange.method == "prompts/list":
            return exchange.respond(
                200, exchange.result({"prompts": []}), set_cookie=f"id={token_of(exchange)}"
            )
        return False

    server.intercept = set_cookie
    client = make(per_caller(server)).sync_clients()["srv"]
    for user in ("u1", "u2"):
        client.list_prompts(context={"token": user})
    cookies = [
        client.call_tool("headers", context={"token": user}).data.get("cookie") for user in ("u1", "u2", "u3")
    ]
    assert cookies == ["id=u1", "id=u2", None]
    by_port = {}
    for exchange in server.exchanges:
        by_port.setdefault(exchange.client_address[1], set()).add(token_of(exchange))
    assert max(map(len, by_port.values())) > 1


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_the_least_recent_caller_is_evicted_with_its_session_stream_and_cache(make, web, era):
    server = web(era, results={"tools/list": own_tools})
    tools = make(per_caller(server, max_callers=2)).sync_tools()
    for user in ("u1", "u2", "u1", "u3"):
        names(tools, context={"token": user})

    def streams():
        return sorted(token_of(each) for each in server.exchanges if getattr(each, "is_held", False))

    server.wait_for(lambda: streams() == ["u1", "u3"] and len(server.sessions) <= 2)
    assert "Bearer u2" not in [fields["authorization"] for fields in server.sessions.values()]
    assert len(server.requests("tools/list")) == 3
    assert "srv_only_u2" in names(tools, context={"token": "u2"})
    assert len(server.requests("tools/list")) == 4


def test_one_callers_failure_is_not_anothers(make, web):
    server = web()
    server.intercept = lambda exchange: token_of(exchange) == "revoked" and exchange.respond(401)
    container = make(per_caller(server))
    tools, client = container.sync_tools(), container.sync_clients()["srv"]
    with di_mcp.tool_context(token="revoked"):
        for _ in range(5):
            with pytest.raises(di_mcp.AuthError):
                client.ping()
        assert names(tools) == []
        assert isinstance(tools.failures["srv"], di_mcp.AuthError)
    with di_mcp.tool_context(token="welcome"):
        assert not tools.failures
        assert "srv_echo" in names(tools)
        assert not tools.failures


def test_a_glob_never_forwards_a_key_that_a_header_uses(make, web):
    tools = make(per_caller(web(), meta={"forward": ["*"]})).sync_tools()
    assert tools.call("srv_meta", context={"token": "private", "tenant": "acme"}).data == {"tenant": "acme"}


def test_required_does_not_connect_at_start_and_raises_failures(make, web):
    server = web()
    server.intercept = lambda exchange: exchange.respond(401)
    container = make(per_caller(server, required=True))
    container.init_resources()
    assert not server.exchanges
    with pytest.raises(di_mcp.AuthError):
        names(container.sync_tools(), context={"token": "revoked"})


@pytest.mark.parametrize("auth", [{"bearer": "of-the-service"}, {"provider": "app:token"}, "oauth"])
def test_the_services_credentials_never_replace_a_callers(auth):
    remote = {"url": "https://example.com/mcp", "auth": auth}
    with pytest.raises(di_mcp.ConfigError, match="would replace each caller's authorization header"):
        di_mcp.MCPSettings(
            clients={"srv": {**remote, "headers": {"authorization": "Bearer ${context:token}"}}}
        )
    settings = di_mcp.MCPSettings(clients={"srv": {**remote, "headers": {"X-User": "${context:user}"}}})
    assert settings.clients["srv"].context_keys == {"user"}
