"""Logins to the servers that tenants bring."""

import logging

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.auth.users import ANN, BOB, CALLBACK, Worker

ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}


@pytest.fixture
def servers(site):
    return {tenant: {"wiki": site.client()} for tenant in ("acme", "globex")}


@pytest.fixture
def worker(make, servers, store):
    def start(per="user_id", allow=("127.0.0.1",), clients=None):
        oauth = {"per": per, "redirect_uri": CALLBACK, "token_store": store}
        tenants = {"oauth": oauth, "allow": allow}
        return Worker(make(clients, tenant_clients=lambda tenant: servers[tenant], tenants=tenants))

    return start


def test_tenants_share_neither_logins_nor_registrations(worker, site):
    first, second = worker(), worker()
    callback = first.callback(ACME | ANN)
    for stranger in (GLOBEX | ANN, ACME | BOB, ANN):
        with pytest.raises(di_mcp.AuthError):
            second.logins.finish(callback, context=stranger)
    assert second.logins.finish(callback, context=ACME | ANN) == "wiki"
    assert first.logins.status(context=GLOBEX | ANN) == {"wiki": False}
    assert first.logins.status(context=ANN) == {}
    first.log_in(ACME | BOB)
    first.log_in(GLOBEX | ANN)
    assert [each["client_id"] for each in site.logins] == ["registered-1", "registered-1", "registered-2"]
    assert [first.token(user) for user in (ACME | ANN, ACME | BOB, GLOBEX | ANN)] == list(site.valid)
    first.logins.logout("wiki", context=ACME | ANN)
    assert [first.look_up(user)[0] for user in (ACME | ANN, GLOBEX | ANN)] == [set(), {"wiki"}]


def test_without_per_one_login_serves_the_tenant(worker):
    app = worker(per=None)
    assert "logins.begin('wiki')" in app.look_up(ACME)[1]["wiki"].fix
    app.log_in(ACME)
    assert app.token(ACME | ANN) == app.token(ACME | BOB)
    assert [app.logins.status(context=each) for each in (ACME, GLOBEX)] == [{"wiki": True}, {"wiki": False}]
    app.logins.logout("wiki", context=ACME)
    with pytest.raises(di_mcp.LoginRequiredError):
        app.token(ACME | BOB)


def test_a_login_to_the_operators_client_ends_in_the_tenant_where_it_began(worker, site, store):
    app = worker(clients={"ours": site.client(per="user_id", redirect_uri=CALLBACK, token_store=store)})
    callback = app.callback(ACME | ANN, "ours")
    with pytest.raises(di_mcp.AuthError):
        app.logins.finish(callback, context=GLOBEX | ANN)
    app.logins.finish(callback, context=ACME | ANN)
    assert app.logins.status(context=ACME | ANN) == {"ours": True, "wiki": False}


@pytest.mark.parametrize("edit", ["url", "issuer", "auth", "removed"])
def test_an_edit_in_mid_login_sends_nothing_to_the_new_server(worker, site, web, servers, edit):
    app, new, ann = worker(), Site(web), ACME | ANN
    app.log_in(ann)
    callback = app.callback(ann)
    servers["acme"] = {
        "url": {"wiki": new.client()},
        "issuer": {"wiki": site.client(issuer=new.issuer)},
        "auth": {"wiki": {"url": new.mcp.url}},
        "removed": {},
    }[edit]
    app.container.events().tenant_changed.send("acme")
    with pytest.raises(di_mcp.AuthError, match="the client has changed"):
        app.logins.finish(callback, context=ann)
    assert app.look_up(ann)[0] == set()
    assert (len(site.grants), new.auth.exchanges) == (1, [])
    assert not any("authorization" in exchange.fields for exchange in new.mcp.exchanges)


def test_a_server_that_names_another_issuer_in_mid_login_does_not_get_the_code(worker, site, web):
    app, other = worker(), Site(web)
    callback = app.callback(ACME | ANN)
    site.resource["authorization_servers"] = [other.issuer]
    app.logins.finish(callback, context=ACME | ANN)
    assert (len(site.grants), other.auth.exchanges) == (1, [])


def test_the_first_request_is_behind_the_guard(worker, site):
    with pytest.raises(di_mcp.ConnectError, match=r"(?s)loopback.*tenants\.allow"):
        worker(allow=()).callback(ACME | ANN)
    assert site.mcp.exchanges == []


def test_the_exchange_and_the_revocation_are_behind_the_guard(worker, site, store, caplog):
    site.offer_revocation()
    allowed, strict = worker(), worker(allow=())
    allowed.log_in(ACME | ANN)
    callback = allowed.callback(ACME | BOB)
    site.auth.exchanges.clear()
    with pytest.raises(di_mcp.AuthError, match="loopback"):
        strict.logins.finish(callback, context=ACME | BOB)
    strict.logins.logout("wiki", context=ACME | ANN)
    assert (site.auth.exchanges, store.holding("refresh-")) == ([], [])
    assert "not revoked: the OAuth address" in caplog.text


@pytest.mark.parametrize(
    ("document", "key", "value", "cause"),
    [
        ("metadata", "scopes_supported", ["s" * 200_000], "larger than 65536"),
        ("metadata", "code_challenge_methods_supported", ["S256", *["sss"] * 8000], "too large to store"),
        ("resource", "scopes_supported", ["s" * 9000], "scopes of over 8192"),
    ],
    ids=["a reply", "unfinished logins", "scopes"],
)
def test_a_tenants_server_cannot_fill_the_store(worker, site, store, document, key, value, cause):
    getattr(site, document)[key] = value
    site.mcp.intercept = lambda each: site.protect(each) if each.command == "GET" else each.respond(401)
    logins = worker().logins
    with pytest.raises(di_mcp.AuthError, match=cause):
        [logins.begin("wiki", context=ACME | ANN) for _ in range(3)]
    assert max(map(len, store.texts.values()), default=0) < 2**17


@pytest.mark.parametrize("keys", [[], ["k" * 32]], ids=["plain", "encrypted"])
def test_a_tenant_cannot_fill_the_token_file(make, site, servers, monkeypatch, token_path, keys):
    monkeypatch.setattr("di_mcp.auth.stores._LARGEST_FILE", 200_000)
    site.metadata["code_challenge_methods_supported"].append("m" * 15_000)
    tenants = {"oauth": {"per": "user_id", "redirect_uri": CALLBACK}, "allow": ["127.0.0.1"]}
    app = Worker(make(tenant_clients=servers.get, tenants=tenants, token_keys=keys))
    with pytest.raises(di_mcp.TokenStoreError, match="this tenant's logins have filled their share"):
        [app.log_in(ACME | {"user_id": n}) for n in range(30)]
    app.log_in(GLOBEX | {"user_id": 0})
    site.valid.clear()
    renewed = [app.token(tenant | {"user_id": 0}) for tenant in (ACME, GLOBEX)]
    assert keys or all(each in token_path.read_text() for each in renewed)
    app.logins.logout("wiki", context=ACME | {"user_id": 0})
    app.logins.logout("wiki", context=ACME | {"user_id": 1})
    app.log_in(ACME | ANN)


def test_a_tenants_client_id_that_fits_no_url_is_an_auth_error(worker, site):
    site.answer_registrations(lambda wanted: (201, {"client_id": "%" * 30_000}))
    with pytest.raises(di_mcp.AuthError, match="do not fit into a URL"):
        worker().callback(ACME | ANN)


def test_a_tenants_tokens_that_can_never_be_stored_are_not_kept(worker, site, store, caplog):
    site.metadata["scopes_supported"] = [f"unused-{number}" for number in range(2000)]
    site.metadata["code_challenge_methods_supported"].append("m" * 20_000)
    site.answer_registrations(lambda wanted: (201, {"scope": "read " + "c" * 60_000}))
    ours = worker()
    ours.log_in(ACME | ANN)
    assert store.holding("unused") == []
    site.valid.clear()
    site.before_token = lambda exchange: exchange.respond(200, {"access_token": "a" * 60_000})
    with pytest.raises(di_mcp.TokenStoreError, match="too large"):
        ours.token(ACME | ANN)
    ours.container.shutdown_resources()
    assert "could not be saved" not in caplog.text


def test_what_is_wrong_with_a_tenants_client_is_the_error(worker, servers):
    servers["acme"]["wiki"]["command"] = "never-run"
    with pytest.raises(di_mcp.ConfigError, match=r"(?s)'wiki'.*command"):
        worker().callback(ACME | ANN)
    with pytest.raises(di_mcp.ConfigError, match="tenant_clients failed"):
        worker().callback({"tenant_id": "unknown"} | ANN)


def test_no_error_or_log_holds_a_tenants_secret(worker, site, servers, caplog):
    caplog.set_level(logging.DEBUG)
    site.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    site.before_token = lambda exchange: exchange.respond(400, {"error": exchange.form["client_secret"]})
    theirs = site.client(client_id="acme", client_secret="PLANTED-secret", issuer=site.issuer)
    servers["acme"]["wiki"] = theirs | {"url": f"{site.mcp.url}?key=PLANTED-query"}
    with pytest.raises(di_mcp.AuthError, match=r"HTTP 400: \*\*\*") as caught:
        worker().log_in(ACME | ANN)
    assert "PLANTED" not in caplog.text + str(caught.value)
    assert di_mcp.MCPError("PLANTED-secret").reason == "PLANTED-secret"


@pytest.mark.parametrize(
    "oauth",
    [
        {"token_endpoint": "https://login.invalid/token"},
        {"authorization_endpoint": "https://login.invalid/authorize"},
        {"resource": "api://the-operators"},
        {"login_parameters": {"audience": "the-operators"}},
        {"token_parameters": {"audience": "the-operators"}},
    ],
)
def test_a_tenant_sets_no_endpoint_resource_or_parameter(worker, site, servers, oauth):
    servers["acme"]["wiki"] = site.client(issuer=site.issuer, **oauth)
    with pytest.raises(di_mcp.ConfigError, match=next(iter(oauth))):
        worker().callback(ACME | ANN)
    assert site.mcp.exchanges == []


def test_a_tenants_issuer_admits_metadata_that_omits_pkce(worker, site, servers):
    del site.metadata["code_challenge_methods_supported"]
    servers["acme"]["wiki"] = site.client(issuer=site.issuer)
    worker().log_in(ACME | ANN)
    assert site.logins[0]["code_challenge_method"] == "S256"


def test_a_tenants_issuer_is_behind_the_guard(worker, site, servers):
    site.resource["authorization_servers"] = [f"{site.issuer}/acme"]
    theirs = site.client(issuer=site.issuer, client_id="acme", client_secret="made-up-secret")
    servers["acme"]["wiki"] = theirs | {"url": site.mcp.url.replace("127.0.0.1", "localhost")}
    site.resource["resource"] = servers["acme"]["wiki"]["url"]
    with pytest.raises(di_mcp.AuthError, match=r"(?s)loopback.*tenants\.allow"):
        worker(allow=["localhost"]).callback(ACME | ANN)
    assert site.auth.exchanges == []
