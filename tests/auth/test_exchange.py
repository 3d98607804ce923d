"""Acting for a user: each user's own token is traded for one that the MCP server takes."""

import asyncio
import logging
from pathlib import Path

import pytest

import di_mcp
from di_mcp.integrations.model_apis import SyncModelTools
from tests.auth.mocks import Site, basic_login, token_of
from tests.auth.users import let_pass
from tests.support.helpers import eventually, write_config

ANN, BOB = {"user_id": "ann", "token": "anns.own.1"}, {"user_id": "bob", "token": "bobs.own.1"}
RENEWED = ANN | {"token": "anns.own.2"}
EXCHANGE = {"grant": "token_exchange", "assertion": "${context:token}", "per": "user_id"}


def acting(site, **oauth):
    return site.service(**EXCHANGE | oauth)


def sent(client, user):
    return client.call_tool("headers", context=user).data["authorization"].split()[1]


def traded(site):
    return [grant.form.get("subject_token") or grant.form["assertion"] for grant in site.grants]


def refuse(site, status, **answer):
    site.before_token = lambda exchange: exchange.respond(status, answer)


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_the_server_gets_only_what_each_users_token_was_traded_for(make, web, token_path, era):
    site = Site(web, era)
    site.resource["scopes_supported"] = ["read"]
    write_config(clients={"crm": acting(site) | {"headers": {"Authorization": "Bearer the-service"}}})
    container = make(settings=di_mcp.MCPSettings.load("mcp.yaml"))
    client = container.sync_clients()["crm"]
    ann, bob, again = (sent(client, user) for user in (ANN, BOB, ANN))
    container.shutdown_resources()
    assert [ann, bob, again] == [*site.valid, ann]
    assert site.grants[0].form == {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "subject_token": "anns.own.1",
        "subject_token_type": "urn:ietf:params:oauth:token-type:access_token",
        "scope": "read",
        "resource": site.mcp.url,
    }
    assert (traded(site), basic_login(site.grants[0])[0]) == (["anns.own.1", "bobs.own.1"], "service")
    assert {token_of(each) for each in site.mcp.exchanges if each.path == "/mcp"} == {ann, bob}
    assert not token_path.parent.exists()


def test_no_rule_forwards_the_users_token(make, site):
    tools = make({"crm": acting(site) | {"meta": {"forward": ["*"]}}}).sync_tools()
    tools.call("crm_count", context=ANN)
    everything = repr([(each.fields, each.body) for each in site.mcp.exchanges])
    assert '"ann"' in everything
    assert "anns.own" not in everything


def test_further_parameters_name_the_audience_and_the_tokens_type(connect, site):
    further = {"audience": "crm", "subject_token_type": "urn:ietf:params:oauth:token-type:jwt"}
    sent(connect(acting(site, token_parameters=further)), ANN | {"token": "Bearer anns.own.1"})
    assert site.grants[0].form.items() >= (further | {"subject_token": "anns.own.1"}).items()


def test_on_behalf_of_is_sent_as_entra_wants_it(connect, site):
    sent(connect(acting(site, grant="on_behalf_of", scopes=["api://crm/.default"])), ANN)
    assert site.grants[0].form == {
        "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
        "assertion": "anns.own.1",
        "requested_token_use": "on_behalf_of",
        "scope": "api://crm/.default",
    }


def test_an_id_token_goes_only_to_the_companys_provider_whose_refusal_alone_blames_it(connect, site, web):
    company = Site(web)
    client = connect(acting(site, identity_provider={"token_endpoint": f"{company.issuer}/token"}))
    assert sent(client, ANN) != sent(client, BOB)
    assert (traded(company), traded(site)) == (["anns.own.1", "bobs.own.1"], list(company.valid))
    for refusing, fault in [(site, "settings"), (company, "user_token")]:
        refuse(refusing, 400, error="invalid_grant")
        with pytest.raises(di_mcp.ExchangeError) as raised:
            sent(client, ANN | {"token": f"anns.{fault}"})
        assert raised.value.fault == fault


@pytest.mark.anyio
async def test_calls_that_wait_together_share_one_exchange_and_keep_their_own_token(make, site):
    settings = acting(site, shared_across=["conversation_id"]) | {"per": ["user_id", "conversation_id"]}
    client = make({"crm": settings}).clients()["crm"]
    users = [each | {"conversation_id": number % 3} for number in range(9) for each in (ANN, RENEWED, BOB)]
    for exchanges in (3, 6):
        results = await asyncio.gather(*(client.call_tool("headers", context=each) for each in users))
        pairs = {
            (user["token"], each.data["authorization"]) for user, each in zip(users, results, strict=True)
        }
        assert (len(pairs), len(set(dict(pairs).values())), len(site.grants)) == (3, 3, exchanges)
        site.valid.clear()


def test_a_users_new_token_is_exchanged_within_the_same_session(connect, web):
    site = Site(web, "legacy")
    client = connect(acting(site))
    first = sent(client, ANN)
    searches = len(site.auth.exchanges)
    assert sent(client, RENEWED) != first
    assert (sent(client, ANN), len(site.mcp.sessions), len(site.auth.exchanges)) == (first, 1, searches + 1)
    for number in range(7):
        sent(client, ANN | {"token": f"anns.later.{number}"})
    assert sent(client, ANN) == first
    sent(client, RENEWED)
    assert traded(site).count("anns.own.2") == 2  # Only the latest few are kept.


def test_tenants_with_one_user_id_share_nothing_and_are_forgotten_apart(make, site):
    container = make({"crm": acting(site)})
    client, logins = container.sync_clients()["crm"], container.sync_logins()
    acme, globex = (ANN | {"tenant_id": name} for name in ("acme", "globex"))
    before = sent(client, acme), sent(client, globex)
    assert before[0] != before[1]
    assert (logins.status(context=acme), logins.forget(tenant_id="acme")) == ({}, 0)
    eventually(lambda: sent(client, acme) != before[0])
    assert sent(client, globex) == before[1]
    with pytest.raises(di_mcp.ConfigError, match="has no logins"):
        logins.begin("crm", context=acme)


def test_a_token_is_exchanged_again_before_it_expires_and_never_sent_after(connect, site, monkeypatch):
    client = connect(acting(site), change_stream=False)
    first = sent(client, ANN)
    let_pass(monkeypatch, 3550)
    assert sent(client, ANN) == first
    eventually(lambda: sent(client, ANN) != first)
    let_pass(monkeypatch, 3600)
    refuse(site, 400, error="invalid_grant")
    with pytest.raises(di_mcp.ExchangeError):
        sent(client, ANN)
    assert len(site.grants) == 3


def test_a_further_scope_is_asked_for_and_its_refusal_holds_up_nothing(connect, site):
    client, site.tool_scope = connect(acting(site, scopes=["read"])), "write"
    site.before_token = lambda each: (
        "write" in each.form["scope"] and each.respond(400, {"error": "invalid_scope"})
    )
    for _ in range(3):
        with pytest.raises(di_mcp.ExchangeError, match=r"auth\.oauth\.scopes"):
            sent(client, ANN)
    site.before_token = lambda exchange: False
    assert site.valid[sent(client, ANN)] == ["read", "write"]


@pytest.mark.parametrize(
    ("status", "answer", "fault"),
    [
        (400, {"error": "invalid_grant", "error_description": "anns.own.2 has expired"}, "user_token"),
        (400, {"error": "invalid_request", "error_description": "Invalid token"}, "user_token"),
        (400, {"error": "interaction_required", "claims": '{"access_token": {}}'}, "user_token"),
        (400, {"error": "invalid_request", "error_description": "Unknown audience"}, "settings"),
        (400, {"error": "invalid_target"}, "settings"),
        (400, {"error": "unsupported_grant_type"}, "settings"),
        (401, {"error": "invalid_client"}, "settings"),
        (404, {}, "settings"),
        (400, {"error": "temporarily_unavailable"}, "provider"),
        (429, {}, "provider"),
        (503, {}, "provider"),
        (200, {}, "provider"),
        (200, {"access_token": "anns.own.2"}, "provider"),
    ],
)
def test_a_failure_says_whose_fault_it_is_and_sends_nothing(make, site, caplog, status, answer, fault):
    caplog.set_level(logging.DEBUG, "di_mcp")
    tools = make({"crm": acting(site) | {"change_stream": False}}).sync_tools()
    tools.call("crm_count", context=ANN)
    refuse(site, status, **answer)
    requests = len(site.mcp.exchanges)
    with pytest.raises(di_mcp.ExchangeError) as raised:
        tools.call("crm_count", context=RENEWED)
    error = raised.value
    assert (error.fault, error.code, error.claims) == (fault, answer.get("error"), answer.get("claims"))
    assert (error.may_have_run, len(site.mcp.exchanges)) == (False, requests)
    assert "anns.own" not in f"{error} {caplog.text}"

    turn = [{"type": "tool_use", "id": "1", "name": "crm_count", "input": {}}]
    if fault == "settings" or error.claims:
        with pytest.raises(di_mcp.ExchangeError):
            SyncModelTools(tools, "anthropic").run(turn, context=RENEWED)
    else:
        told = "is unavailable" if fault == "provider" else "did not accept this user's credentials"
        assert told in str(SyncModelTools(tools, "anthropic").run(turn, context=RENEWED))
    assert tools.call("crm_count", context=ANN).text == "2"


def test_a_provider_that_is_down_or_another_is_told_apart_before_any_token_is_sent(connect, site):
    site.auth.intercept = lambda exchange: exchange.drop()
    for issuer, fault in [(site.issuer, "provider"), (site.mcp.origin, "settings")]:
        with pytest.raises(di_mcp.ExchangeError) as raised:
            sent(connect(acting(site, issuer=issuer)), ANN)
        assert raised.value.fault == fault
    assert all("/.well-known/" in each.path for each in site.mcp.exchanges + site.auth.exchanges)


def test_a_refused_token_is_not_tried_at_every_call_and_a_new_one_works_at_once(connect, site):
    client = connect(acting(site))
    sent(client, ANN)
    site.before_token = lambda each: b"bad" in each.body and each.respond(400, {"error": "invalid_grant"})
    for _ in range(20):
        with pytest.raises(di_mcp.ExchangeError):
            sent(client, ANN | {"token": "bad"})
    assert traded(site).count("bad") < 10
    assert sent(client, RENEWED) in site.valid


def test_a_call_without_the_token_is_not_sent(connect, site):
    client = connect(acting(site))
    sent(client, ANN)
    with pytest.raises(di_mcp.ContextError, match="'token'"):
        sent(client, {"user_id": "ann"})


def test_a_service_can_exchange_a_token_of_its_own(connect, site):
    Path("jwt").write_text("the.workloads")
    connect(site.service(grant="token_exchange", assertion_file="jwt")).ping()
    assert traded(site) == ["the.workloads"]


@pytest.mark.parametrize(
    ("oauth", "keys", "cause"),
    [
        ({"per": None}, {}, "needs per"),
        ({"assertion": "one.for.all"}, {}, "unless assertion is each user's"),
        ({"issuer": None}, {}, "needs issuer or token_endpoint"),
        ({}, {"headers": {"X-Token": "${context:token}"}}, "the user's own token"),
        ({}, {"meta": {"forward": ["token"]}}, "the user's own token"),
    ],
)
def test_settings_that_would_mix_users_or_leak_their_tokens_fail_at_load(oauth, keys, cause):
    given = EXCHANGE | {"client_id": "app", "issuer": "https://login.invalid"} | oauth
    with pytest.raises(di_mcp.ConfigError, match=cause):
        di_mcp.ClientSettings(url="https://mcp.invalid", auth={"oauth": given}, **keys)


@pytest.mark.parametrize("key", [*EXCHANGE, "identity_provider", "client_assertion_file"])
def test_a_tenant_cannot_configure_an_exchange(make, site, key):
    theirs = {"crm": site.client(**{key: EXCHANGE.get(key, "jwt")})}
    tools = make(tenant_clients=lambda tenant: theirs, tenants={"allow": ["127.0.0.1"]}).sync_tools()
    with di_mcp.tool_context(tenant_id="acme", **ANN):
        assert tools.get_tool_callbacks() == []
        assert key in str(tools.failures["crm"])
    assert not site.mcp.exchanges
