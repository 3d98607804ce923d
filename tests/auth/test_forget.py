"""`logins.forget`, and a logout from a server that was edited or removed."""

import json

import pytest

import di_mcp
from di_mcp import LoginRequiredError
from tests.auth.mocks import basic_login
from tests.auth.users import ANN, CALLBACK, Worker
from tests.support.helpers import cli, write_config

ANN_OF_ACME, BOB_OF_ACME, ANN_OF_GLOBEX = (
    {"tenant_id": tenant, "user_id": user}
    for tenant, user in [("acme", "ann"), ("acme", "bob"), ("globex", "ann")]
)
EVERYONE = [ANN_OF_ACME, BOB_OF_ACME, ANN_OF_GLOBEX]
OLD, NEW = "the old key, which is long enough to be one", "the new key, which is long enough to be one"


@pytest.fixture
def servers(site):
    """What each tenant has. Its tokens can be revoked."""
    site.offer_revocation()
    return {"crm": site.client()}


@pytest.fixture
def saas(worker, store, servers):
    def start(per="user_id", **keys):
        oauth = {"per": per, "redirect_uri": CALLBACK, "token_store": store}
        tenants = {"allow": ["127.0.0.1"], "oauth": oauth, "cache_ttl": 0}
        return worker(tenant_clients=lambda tenant: dict(servers), tenants=tenants, **keys)

    return start


def logged_in(app):
    return [sum(app.logins.status(context=user).values()) for user in EVERYONE]


@pytest.mark.parametrize(
    ("ambient", "values", "left"),
    [
        ({}, {"tenant_id": "acme"}, [0, 0, 2]),
        ({}, ANN_OF_ACME, [0, 2, 2]),
        ({"tenant_id": "globex", "user_id": "bob"}, ANN, [2, 2, 0]),
        ({}, ANN, [0, 2, 0]),
        ({}, {"user_id": "nobody"}, [2, 2, 2]),
        ({}, ANN_OF_ACME | {"chat": 1}, [2, 2, 2]),
    ],
)
def test_it_revokes_and_deletes_the_logins_with_those_values(saas, site, ambient, values, left):
    app = saas()
    for user in EVERYONE:
        for client in ("wiki", "crm"):
            app.log_in(user, client)
            app.token(user, client)
    with di_mcp.tool_context(**ambient):
        assert app.logins.forget(**values) == 6 - sum(left)
    assert (logged_in(app), len(site.valid), len(site.refreshable)) == (left, sum(left), sum(left))


def test_it_closes_the_connections_even_where_tokens_cannot_be_revoked(saas, site):
    del site.metadata["revocation_endpoint"]
    app = saas()
    app.log_in(ANN_OF_ACME)
    app.token(ANN_OF_ACME)
    app.logins.forget(tenant_id="acme")
    with pytest.raises(LoginRequiredError):
        app.token(ANN_OF_ACME)


@pytest.mark.parametrize("per", ["user_id", None])
def test_nothing_of_a_tenant_stays_whatever_it_edited_removed_or_left_unfinished(
    saas, site, store, servers, per
):
    app = saas(per)
    app.log_in(ANN_OF_ACME, "crm")
    servers["crm"] = site.client(scopes=["more"])
    app.log_in(ANN_OF_ACME, "crm")
    unfinished = app.callback(BOB_OF_ACME, "crm")
    edited = servers.pop("crm")
    assert saas(per).logins.forget(tenant_id="acme") == 2
    assert (store.texts, site.valid, site.refreshable) == ({}, {}, {})
    servers["crm"] = edited
    with pytest.raises(di_mcp.AuthError, match="no login that this user has under way"):
        app.logins.finish(unfinished, context=BOB_OF_ACME)


@pytest.mark.parametrize("per", ["user_id", None])
def test_an_empty_answer_deletes_nothing_and_a_logout_works_for_a_removed_server(saas, site, servers, per):
    app = saas(per)
    app.log_in(ANN_OF_ACME, "crm"), app.log_in(ANN_OF_GLOBEX, "crm")
    crm = servers.pop("crm")
    assert app.look_up(ANN_OF_GLOBEX)[0] == set()
    assert app.logins.logout("crm", context=ANN_OF_ACME | {"request": object()}) is True
    with pytest.raises(di_mcp.UnknownNameError):
        app.logins.logout("crm", context=ANN_OF_ACME)
    servers["crm"] = crm
    assert list(site.valid) == [app.token(ANN_OF_GLOBEX, "crm")]
    with pytest.raises(LoginRequiredError):
        app.token(ANN_OF_ACME, "crm")


def test_a_logout_takes_the_users_tokens_from_before_an_edit_and_nobody_elses(saas, site, servers):
    app = saas()
    app.log_in(ANN_OF_ACME, "crm"), app.log_in(BOB_OF_ACME, "crm"), app.log_in(ANN_OF_ACME, "wiki")
    before, servers["crm"] = servers["crm"], site.client(scopes=["more"])
    assert app.logins.logout("crm", context=ANN_OF_ACME) is True
    servers["crm"] = before
    assert (logged_in(app), len(site.valid)) == ([1, 1, 0], 2)


def test_a_secret_is_used_to_revoke_only_while_it_is_that_logins_own(saas, site, servers):
    credentials = {"client_id": "app", "client_secret": "first-secret", "issuer": site.issuer}
    app, servers["crm"] = saas(), site.client(**credentials)
    app.log_in(ANN_OF_ACME, "crm"), app.log_in(BOB_OF_ACME, "crm")
    app.logins.forget(**ANN_OF_ACME)
    assert basic_login(site.auth.exchanges[-1]) == ("app", "first-secret")
    servers["crm"] = site.client(**credentials | {"issuer": "https://elsewhere.invalid"})
    app.logins.forget(**BOB_OF_ACME)
    assert (site.revocations[-1]["client_id"], site.auth.exchanges[-1].fields.get("authorization")) == (
        "app",
        None,
    )


def test_a_login_that_tenants_share_goes_with_its_user_and_not_with_a_tenant(worker):
    app = worker(oauth={"shared_across": ["tenant_id"]})
    app.log_in(ANN_OF_ACME)
    app.token(ANN_OF_GLOBEX)
    assert [app.logins.forget(**values) for values in ({"tenant_id": "acme"}, ANN_OF_ACME)] == [0, 1]
    with pytest.raises(LoginRequiredError):
        app.token(ANN_OF_GLOBEX)


def test_its_cost_does_not_grow_with_the_store(worker, store, monkeypatch):
    def read_by_forgetting(user):
        read = []
        with monkeypatch.context() as patch:
            patch.setattr(store, "load", lambda key: read.append(store.texts.get(key, "")) or load(key))
            assert app.logins.forget(tenant_id="acme", user_id=user) == 1
        return len(read), sum(map(len, read))

    app, load = worker(), store.load
    monkeypatch.setattr("di_mcp.auth.oauth.login_index._KEYS_IN_HEAD", 2)
    for user in range(4):
        app.log_in({"tenant_id": "acme", "user_id": user})
    few = read_by_forgetting(3)
    for user in range(4, 30):
        app.log_in({"tenant_id": "acme", "user_id": user})
    many = read_by_forgetting(29)
    assert (many[0] <= few[0] + 1, many[1] < few[1] * 2) == (True, True)
    assert app.logins.forget(tenant_id="acme") == 28
    assert (store.holding("access-"), store.holding('"keys"')) == ([], [])


def test_a_login_of_an_earlier_release_is_found_once_it_was_read_or_is_named_in_full(saas, store):
    app = saas()
    for user in EVERYONE:
        app.log_in(user, "crm")
    store.texts = {key: store.texts[key] for key in store.holding("access-")}
    assert saas().logins.forget(**ANN_OF_GLOBEX) == 1
    saas().token(BOB_OF_ACME, "crm")
    assert saas().logins.forget(tenant_id="acme") == 1
    assert logged_in(saas()) == [1, 0, 0]


def test_no_change_of_keys_and_no_worker_with_a_wrong_one_hides_a_login(saas, store):
    saas().log_in(ANN_OF_GLOBEX), saas(token_keys=[OLD]).log_in(ANN_OF_ACME)
    saas(token_keys=["a mistyped key, which is long enough"]).log_in({"tenant_id": "acme", "user_id": "eve"})
    assert logged_in(saas(token_keys=[NEW, OLD])) == [1, 0, 1]
    assert saas(token_keys=[NEW]).logins.forget(**ANN) == 2
    assert all(list(json.loads(text)) == ["encrypted_v1"] for text in store.texts.values())


def test_it_needs_values(worker):
    with pytest.raises(di_mcp.UsageError, match="whose"):
        worker().logins.forget()
    with pytest.raises(di_mcp.ContextError, match="user_id"):
        worker().logins.forget(tenant_id="acme", user_id=None)


def test_the_command_does_the_same(make, site):
    site.offer_revocation()
    clients = {"wiki": site.client(per="user_id", redirect_uri=CALLBACK)}
    write_config(clients=clients)
    app = Worker(make(clients))
    for user in EVERYONE:
        app.log_in(user)
    assert cli("forget").returncode == 2
    assert cli("forget", "--context", "tenant_id=acme").stdout == "Forgot 2 logins.\n"
    write_config(clients={})
    done = cli("logout", "wiki", "--context", "tenant_id=globex", "--context", "user_id=ann")
    assert (done.stdout, site.valid) == ("Logged out of wiki.\n", {})


def test_a_login_that_was_shared_later_goes_with_its_user(worker, site):
    worker().log_in(ANN)
    app = worker(oauth={"shared_across": ["tenant_id"]})
    app.token(ANN_OF_ACME)
    assert app.logins.forget(**ANN_OF_GLOBEX) == 1
    with pytest.raises(LoginRequiredError):
        app.token(ANN_OF_ACME)


@pytest.mark.parametrize("values", [ANN, ANN_OF_ACME])
def test_it_finds_an_earlier_login_that_further_keys_would_divide_now(make, site, store, values):
    def start(**oauth):
        client = site.client(per="user_id", redirect_uri=CALLBACK, token_store=store, **oauth)
        return Worker(make({"wiki": client | {"per": [*values, "chat"]}}))

    site.offer_revocation()
    earlier = start(shared_across="chat")
    earlier.log_in(values), earlier.log_in(values | {"user_id": "bob"})
    store.texts = {key: store.texts[key] for key in store.holding("access-")}
    assert start().logins.forget(**values, chat=1) == 0
    assert (start().logins.forget(**values), len(site.valid), len(store.holding("access-"))) == (1, 1, 1)


def test_a_login_that_no_key_opens_goes_if_it_is_named_in_full(worker):
    worker(token_keys=[OLD]).log_in(ANN_OF_ACME)
    assert worker(token_keys=[NEW]).logins.forget(**ANN_OF_ACME) == 1
    assert worker(token_keys=[OLD]).logins.status(context=ANN_OF_ACME) == {"wiki": False}


def test_a_login_begun_in_a_worker_with_a_wrong_key_does_not_hide_the_stored_one(worker):
    worker(token_keys=[OLD]).log_in(ANN_OF_ACME)
    worker(token_keys=[NEW]).callback(ANN_OF_ACME)
    assert worker(token_keys=[OLD]).logins.forget(tenant_id="acme") == 1


@pytest.mark.parametrize(("path", "is_sent"), [("", True), ("/another", False)])
def test_a_secret_revokes_a_login_made_without_issuer_only_at_its_own(worker, site, path, is_sent):
    site.offer_revocation()
    worker(oauth={"client_id": "app"}).log_in(ANN)
    later = worker(oauth={"client_id": "app", "client_secret": "a-secret", "issuer": site.issuer + path})
    assert (later.logins.forget(**ANN), site.valid) == (1, {})
    assert any("authorization" in each.fields for each in site.auth.exchanges) is is_sent
