"""The settings for providers that want more, or publish less, than the specification says."""

import logging

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.auth.users import ANN
from tests.support.helpers import cli, write_config


def endpoints(site):
    return {key: site.metadata[key] for key in ("authorization_endpoint", "token_endpoint")}


def publish_nothing(site):
    site.publish({})
    site.mcp.intercept = lambda each: (
        each.respond(404) if "/.well-known/" in each.path else site.protect(each)
    )


def test_parameters_go_into_the_login_and_every_token_request(connect, site):
    login, token = {"access_type": "offline", "max_age": 0, "hint": "a&state=b"}, {"audience": "api://wiki"}
    client = connect(site.person(login_parameters=login, token_parameters=token))
    client.ping()
    site.valid.clear()
    client.ping()
    assert [site.logins[0].get(key) for key in (*login, *token)] == ["offline", "0", "a&state=b", None]
    assert [(grant.form["audience"], grant.form.get("hint")) for grant in site.grants] == [
        ("api://wiki", None)
    ] * 2


def test_a_web_login_has_the_parameters_and_a_revocation_has_none(worker, site):
    site.offer_revocation()
    app = worker(oauth={"login_parameters": {"prompt": "consent"}, "token_parameters": {"audience": "wiki"}})
    app.log_in(ANN)
    app.logins.logout("wiki", context=ANN)
    assert (site.logins[0]["prompt"], site.grants[0].form["audience"]) == ("consent", "wiki")
    assert [form.get("audience") for form in site.revocations] == [None, None]


def test_the_identity_provider_gets_no_token_parameters(connect, site, web):
    company = Site(web)
    exchange = {"assertion": "id.token", "identity_provider": {"token_endpoint": f"{company.issuer}/token"}}
    keys = {"token_parameters": {"audience": "wiki"}, "resource": False}
    connect(site.service(grant="token_exchange", **exchange, **keys)).ping()
    forms = [company.grants[0].form, site.grants[0].form]
    assert [(form["audience"], "resource" in form) for form in forms] == [
        (site.issuer, False),
        ("wiki", False),
    ]


@pytest.mark.parametrize(("resource", "sent"), [("api://wiki", "api://wiki"), (False, None), ("false", None)])
def test_the_resource_is_replaced_or_left_out_everywhere(connect, site, resource, sent):
    connect(site.person(resource=resource)).ping()
    site.valid.clear()
    connect(site.client(resource=resource)).ping()
    forms = [*site.logins, *(grant.form for grant in site.grants)]
    assert [form.get("resource") for form in forms] == [sent] * 3


def test_metadata_for_another_resource_is_taken_only_if_that_is_configured(connect, site):
    site.resource["resource"] = "api://wiki"
    for resource in (None, False, "api://other"):
        with pytest.raises(di_mcp.AuthError, match=r"auth\.oauth\.resource"):
            connect(site.service(resource=resource)).ping()
    connect(site.service(resource="api://wiki")).ping()
    assert len(site.grants) == 1


def test_a_refused_resource_names_the_setting(connect, site):
    site.login_error = lambda query: "invalid_target"
    with pytest.raises(di_mcp.AuthError, match=r"Set `auth\.oauth\.resource`"):
        connect(site.person()).ping()


@pytest.mark.parametrize("has_issuer", [True, False])
def test_the_endpoints_stand_in_for_all_metadata(connect, site, has_issuer):
    publish_nothing(site)
    issuer = {"issuer": site.issuer} if has_issuer else {}
    connect(site.service(token_endpoint=f"{site.issuer}/token", **issuer)).ping()
    client = connect(site.person(client_id="ours", **endpoints(site), **issuer))
    client.ping()
    site.valid.clear()
    client.ping()
    assert site.grant_types() == ["client_credentials", "authorization_code", "refresh_token"]
    assert site.logins[0]["code_challenge_method"] == "S256"


@pytest.mark.parametrize("address", ["http://127.0.0.999/token", "http://app:secret@127.0.0.1/token"])
def test_an_unusable_endpoint_is_an_auth_error(connect, site, address):
    with pytest.raises(di_mcp.AuthError, match=r"(?s)no plain web URL.*auth\.oauth"):
        connect(site.service(token_endpoint=address)).ping()


def test_missing_metadata_names_the_endpoints(connect, site):
    site.publish({})
    with pytest.raises(di_mcp.AuthError, match="set `token_endpoint`"):
        connect(site.service()).ping()


def test_an_endpoint_replaces_the_one_in_the_issuers_metadata(connect, site):
    site.metadata["token_endpoint"] = f"{site.issuer}/wrong"
    connect(site.person(issuer=site.issuer, token_endpoint=f"{site.issuer}/token")).ping()
    assert (len(site.registrations), len(site.grants)) == (1, 1)


def test_with_the_endpoints_the_server_can_add_no_address(worker, site, web):
    other = Site(web)
    other.offer_revocation()
    site.resource["authorization_servers"] = [other.issuer]
    app = worker(oauth={"client_id": "ours", **endpoints(site)})
    app.log_in(ANN)
    app.logins.logout("wiki", context=ANN)
    assert (len(site.grants), other.auth.exchanges) == (1, [])


def test_with_the_endpoints_iss_is_still_checked(connect, site):
    publish_nothing(site)
    site.added_to_answer["iss"] = issuer = f"{site.issuer}/realm"
    with pytest.raises(di_mcp.AuthError, match=r"(?s)`iss`.*auth\.oauth\.issuer"):
        connect(site.person(client_id="ours", **endpoints(site))).ping()
    connect(site.person(client_id="ours", issuer=issuer, **endpoints(site))).ping()
    assert len(site.grants) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"resource": False},
        {"resource": "api://other"},
        {"login_parameters": {"audience": "other"}},
        {"token_parameters": {"audience": "other"}},
        {"authorization_endpoint": "https://other.invalid/a", "token_endpoint": "https://other.invalid/t"},
    ],
)
def test_a_token_is_not_used_for_other_settings(connect, site, change):
    connect(site.person()).ping()
    with pytest.raises(di_mcp.LoginRequiredError):
        connect(site.client(**change)).ping()


def test_a_new_secret_among_the_parameters_costs_no_login(connect, site):
    connect(site.person(token_parameters={"api_key": "first-key"}, issuer=site.issuer)).ping()
    site.valid.clear()
    connect(site.client(token_parameters={"api_key": "second-key"}, issuer=site.issuer)).ping()
    assert [grant.form["api_key"] for grant in site.grants] == ["first-key", "second-key"]


def test_secrets_among_the_parameters_are_never_shown(make, site, caplog):
    caplog.set_level(logging.DEBUG)
    keys = {
        "token_parameters": {"api_key": "PLANTED-named", "extra": "PLANTED0a1b2c3d4e5f6a7b"},
        "token_endpoint": f"{site.issuer}/token?key=PLANTED-query",
    }
    clients = {
        "srv": site.service(**keys),
        "person": site.client(login_parameters={"id_token_hint": "PLANTED"}),
    }
    site.before_token = lambda each: each.respond(400, {"error": f"{each.path} {each.body.decode()}"})
    container = make(clients)
    with pytest.raises(di_mcp.AuthError, match=r"api_key=\*\*\*") as caught:
        container.sync_clients()["srv"].ping()
    write_config(clients=clients)
    printed = cli("config").stdout
    assert "id_token_hint" in printed
    settings = container.settings()
    assert (
        "PLANTED" not in f"{caught.value} {caplog.text} {settings!r} {settings.model_dump_json()} {printed}"
    )


def test_an_audience_does_not_hide_the_servers_address(connect, site):
    site.mcp.stop()
    with pytest.raises(di_mcp.ConnectError, match=site.mcp.url):
        connect(site.service(token_parameters={"audience": site.mcp.url})).ping()


@pytest.mark.parametrize(
    ("oauth", "cause"),
    [
        ({"login_parameters": {"state": "x"}}, "cannot set state"),
        ({"login_parameters": {"Code_Challenge ": "x"}}, "cannot set code_challenge"),
        ({"login_parameters": {"request_uri": "x"}}, "cannot set request_uri"),
        ({"login_parameters": {"redirect_uri": "x"}}, r"auth\.oauth\.redirect_uri"),
        ({"login_parameters": {"scope": "x"}}, r"auth\.oauth\.scopes"),
        ({"token_parameters": {"grant_type": "password"}}, r"auth\.oauth\.grant"),
        ({"token_parameters": {"resource": "x"}}, r"auth\.oauth\.resource"),
        ({"token_parameters": {"user": "${context:user_id}"}}, "context"),
        ({"token_parameters": {"audience": ["a", "b"]}}, "audience"),
        ({"resource": ""}, "or false"),
        ({"resource": ["a"]}, "or false"),
        ({"token_endpoint": "/token", "issuer": "https://login.invalid"}, "absolute"),
        ({"token_endpoint": "https://login.invalid/t"}, "needs authorization_endpoint or issuer"),
        ({"authorization_endpoint": "https://login.invalid/a"}, "needs token_endpoint or issuer"),
        ({"grant": "jwt_bearer", "assertion": "jwt", "login_parameters": {"a": "b"}}, "no effect"),
    ],
)
def test_settings_that_would_break_the_protocol_fail_at_load(oauth, cause):
    with pytest.raises(di_mcp.ConfigError, match=cause):
        di_mcp.ClientSettings(url="https://mcp.invalid", auth={"oauth": oauth})


def test_the_settings_come_from_variables_too(site, monkeypatch):
    write_config(clients={"srv": site.service()})
    monkeypatch.setenv("DI_MCP_CLIENTS__SRV__AUTH__OAUTH__RESOURCE", "false")
    monkeypatch.setenv("DI_MCP_CLIENTS__SRV__AUTH__OAUTH__TOKEN_PARAMETERS__AUDIENCE", "wiki")
    done = cli("check")
    assert done.returncode == 0, done.stderr
    assert site.grants[0].form == {"grant_type": "client_credentials", "scope": "read", "audience": "wiki"}
