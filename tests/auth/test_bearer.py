"""Credentials that someone else obtains."""

import asyncio
import threading
from collections import Counter
from pathlib import Path

import httpx
import pytest
from pydantic import SecretStr

import di_mcp
from tests.auth.mocks import basic_login, token_of
from tests.support.helpers import run_python, stdio


def sent_by(client):
    return client.call_tool("headers").data["authorization"]


def test_a_bearer_token_goes_with_every_request_of_a_session(connect, web):
    server = web("legacy")
    client = connect({"url": server.url, "auth": {"bearer": "fixed-token"}})
    client.ping()
    client.close()
    assert {exchange.command for exchange in server.exchanges} == {"POST", "GET", "DELETE"}
    assert {exchange.fields["authorization"] for exchange in server.exchanges} == {"Bearer fixed-token"}


def test_basic_auth(connect, web):
    server = web()
    connect({"url": server.url, "auth": {"basic": {"username": "app", "password": "pässword"}}}).ping()
    assert basic_login(server.exchanges[-1]) == ("app", "pässword")


def test_a_token_file_is_read_again_when_it_changes(connect, web):
    path = Path("token").absolute()
    path.write_text("first-token\n")
    client = connect({"url": web().url, "auth": {"token_file": path}})
    assert sent_by(client) == "Bearer first-token"
    path.write_text("")
    assert sent_by(client) == "Bearer first-token"
    path.write_text("other-token\n")
    assert sent_by(client) == "Bearer other-token"


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "cannot be read"), ("", "no text"), ("one\nsecond", "line break")]
)
def test_an_unusable_token_file_stops_the_request(connect, web, content, cause):
    server = web()
    if content is not None:
        Path("token").write_text(content)
    with pytest.raises(di_mcp.AuthError, match=f"(?s)'srv'.*{cause}") as caught:
        connect({"url": server.url, "auth": {"token_file": "token"}}).ping()
    assert "second" not in str(caught.value)
    assert not server.exchanges


def test_a_provider_is_imported_and_asked_on_each_request(connect, web, monkeypatch):
    Path("counted_tokens.py").write_text("n = iter(range(99))\ndef current(): return f'token-{next(n)}'")
    monkeypatch.syspath_prepend(".")
    client = connect({"url": web().url, "auth": {"provider": "counted_tokens:current"}})
    assert sent_by(client) != sent_by(client)


def test_a_provider_may_be_an_httpx_auth(connect, web):
    class Signed(httpx.Auth):
        def auth_flow(self, request):
            request.headers["authorization"] = "Signed here"
            yield request

    assert sent_by(connect({"url": web().url, "auth": {"provider": Signed()}})) == "Signed here"


def test_a_provider_that_fails_or_is_none_is_named(connect, web):
    def broken():
        raise httpx.ReadError("the vault is sealed")

    url = web().url
    with pytest.raises(di_mcp.AuthError, match="failed with ReadError: the vault is sealed"):
        connect({"url": url, "auth": {"provider": broken}}).ping()
    with pytest.raises(di_mcp.AuthError, match="type NoneType, not a token"):
        connect({"url": url, "auth": {"provider": lambda: None}}).ping()
    with pytest.raises(di_mcp.ConfigError, match="Name a callable"):
        connect({"url": url, "auth": {"provider": "os:sep"}}).ping()


def refuse_together(server, count, is_stale):
    """Answer `count` calls that carry a stale token with 401, once all have arrived."""
    together = threading.Barrier(count, timeout=30)

    def intercept(exchange):
        if exchange.method == "tools/call" and is_stale(token_of(exchange)):
            together.wait()
            return exchange.respond(401)
        return False

    server.intercept = intercept


@pytest.mark.anyio
async def test_after_a_401_an_async_provider_is_asked_once_for_all_on_the_callers_loop(make, web):
    server, loops = web(), []

    async def token():
        loops.append(asyncio.get_running_loop())
        return "token-A" if len(loops) <= 20 else "token-B"

    client = make({"srv": {"url": server.url, "auth": {"provider": token}}}).clients()["srv"]
    await client.list_tools()
    loops.clear()
    refuse_together(server, 20, "token-A".__eq__)
    results = await asyncio.gather(*(client.call_tool("headers") for _ in range(20)))
    assert {result.data["authorization"] for result in results} == {"Bearer token-B"}
    assert loops == [asyncio.get_running_loop()] * 21
    assert len(server.requests("tools/call")) == 20


@pytest.mark.anyio
async def test_a_provider_that_reads_the_context_never_renews_for_another_user(make, web):
    server, asked = web(), Counter()

    def token():
        user = di_mcp.current_context().get("user")
        asked[user] += 1
        return f"{user}-{asked[user]}"

    async def call_as(user):
        with di_mcp.tool_context(team="one", user=user):
            return (await client.call_tool("headers")).data["authorization"]

    client = make({"srv": {"url": server.url, "per": "team", "auth": {"provider": token}}}).clients()["srv"]
    with di_mcp.tool_context(team="one"):
        await client.list_tools()
    refuse_together(server, 2, lambda sent: sent.endswith("-1"))
    assert await asyncio.gather(call_as("u1"), call_as("u2")) == ["Bearer u1-2", "Bearer u2-2"]


def test_a_401_is_retried_once_without_reading_its_body(connect, web):
    server = web()
    client = connect({"url": server.url, "auth": {"provider": lambda: "stale-token"}})
    client.list_tools()
    refused = []

    def refuse(exchange):
        refused.append(exchange)
        if len(refused) > 1:
            return exchange.respond(401)
        exchange.wfile.write(b"HTTP/1.1 401 No\r\ncontent-length: 999999999\r\n\r\nendless")
        return exchange.hold()

    server.intercept = refuse
    with pytest.raises(di_mcp.AuthError) as caught:
        client.call_tool("count")
    assert (caught.value.status, len(refused)) == (401, 2)


@pytest.mark.parametrize("auth", [{"bearer": "x"}, {"token_file": "x"}, {"provider": "a:b"}, "oauth"])
def test_plain_http_to_another_machine_needs_consent(auth):
    with pytest.raises(di_mcp.ConfigError, match="allow_insecure_http"):
        di_mcp.ClientSettings(url="http://mcp.invalid/mcp", auth=auth)
    assert di_mcp.ClientSettings(url="http://mcp.invalid/mcp", auth=auth, allow_insecure_http=True).auth


def test_a_stdio_service_imports_nothing_of_http_or_oauth():
    code = f"""
        import sys, di_mcp
        di_mcp.FileTokenStore, di_mcp.MemoryTokenStore()
        with di_mcp.SyncMCPClient("local", **{stdio()!r}) as client:
            client.ping()
        print([name for name in ("httpx", "joserfc", "filelock", "redis") if name in sys.modules])
    """
    assert run_python(code).stdout == "[]\n"


def test_a_bearer_token_replaces_the_auth_of_the_applications_http_client(make, web):
    container = make(
        {"srv": {"url": web().url, "auth": {"bearer": "ours"}}},
        http_client_factory=lambda settings: httpx.AsyncClient(auth=("other", "password")),
    )
    assert container.sync_clients()["srv"].call_tool("headers").data["authorization"] == "Bearer ours"


def test_a_provider_may_give_a_secret_and_a_new_one_each_time(connect, web):
    server, tokens = web(), (SecretStr(f"token-{number}") for number in range(1000))
    client = connect({"url": server.url, "auth": {"provider": lambda: next(tokens)}}, per="user_id")
    seen = {client.call_tool("headers", context={"user_id": 1}).data["authorization"] for _ in range(300)}
    assert (len(seen), {each[:13] for each in seen}) == (300, {"Bearer token-"})


def test_a_token_file_that_is_too_large_is_not_sent(connect, web):
    Path("token").write_text("t" * 70_000)
    with pytest.raises(di_mcp.AuthError, match="too large to be a credential"):
        connect({"url": web().url, "auth": {"token_file": "token"}}).ping()
