"""`logins.logout`, and the commands `login` and `logout` for one user."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest

import di_mcp
from tests.auth.mocks import Site, basic_login
from tests.auth.users import ANN, BOB, CALLBACK, Worker, let_pass
from tests.support.helpers import cli, eventually, write_config


def test_logout_revokes_and_deletes_one_users_tokens(worker, site, store):
    site.offer_revocation()
    app = worker()
    app.log_in(ANN)
    anns = [*site.refreshable, app.token(ANN)]
    app.log_in(BOB)
    bobs, half_way = app.token(BOB), app.callback(ANN)
    for _ in range(2):
        app.logins.logout("wiki", context=ANN)
    assert [(each["token"], each["client_id"]) for each in site.revocations] == [
        (token, "registered-1") for token in anns
    ]
    assert store.holding(anns[0]) == []
    assert app.look_up(ANN)[0] == set()
    with pytest.raises(di_mcp.AuthError):
        app.logins.finish(half_way, context=ANN)
    assert (app.logins.status(context=ANN), app.token(BOB)) == ({"wiki": False}, bobs)


def test_logout_ends_the_users_session_and_no_other(make, web, store):
    site = Site(web, "legacy")
    app = Worker(make({"wiki": site.client(per="user_id", redirect_uri=CALLBACK, token_store=store)}))
    for user in (ANN, BOB):
        app.log_in(user)
        token = app.token(user)
    app.logins.logout("wiki", context=ANN)
    site.mcp.wait_for(lambda: len(site.mcp.sessions) == 1)
    assert [fields["authorization"] for fields in site.mcp.sessions.values()] == [f"Bearer {token}"]
    with pytest.raises(di_mcp.LoginRequiredError):
        app.token(ANN)


@pytest.mark.parametrize("fault", [lambda exchange: exchange.respond(503), lambda exchange: exchange.drop()])
def test_the_tokens_go_even_if_revoking_fails(worker, site, store, caplog, fault):
    site.offer_revocation()
    app = worker()
    app.log_in(ANN)
    site.auth.intercept = fault
    app.logins.logout("wiki", context=ANN)
    assert store.holding("refresh-") == []
    assert "'wiki': the tokens were deleted, but not revoked" in caplog.text


@pytest.mark.parametrize("offer", [None, 5])
def test_a_server_that_offers_no_revocation_is_no_failure(worker, site, store, caplog, offer):
    site.metadata["revocation_endpoint"] = offer
    app = worker()
    app.log_in(ANN)
    app.logins.logout("wiki", context=ANN)
    assert (store.holding("refresh-"), site.revocations, caplog.text) == ([], [], "")


@pytest.mark.parametrize("lock", ["holds", "has lapsed"])
def test_a_refresh_that_is_under_way_does_not_bring_the_login_back(worker, site, store, lock):
    site.offer_revocation()
    refreshing, other = worker(), worker()
    other.log_in(ANN)
    refreshing.token(ANN)
    site.valid.clear()
    issued, release = site.hold_token_replies()
    if lock == "has lapsed":
        store.lock(None).acquire()
        store.lock = lambda key: nullcontext()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(refreshing.token, ANN)
        assert issued.wait(30)
        logout = pool.submit(other.logins.logout, "wiki", context=ANN)
        if lock == "has lapsed":
            logout.result(30)
        release.set()
    logout.result()
    assert store.holding("refresh-") == []
    if lock == "holds":
        assert (site.valid, site.refreshable) == ({}, {})
    else:
        assert isinstance(call.exception(), di_mcp.LoginRequiredError)


def test_refreshed_tokens_that_wait_to_be_saved_do_not_bring_the_login_back(worker, site, store):
    refreshing, save = worker(), store.save
    refreshing.log_in(ANN)
    site.valid.clear()
    store.save = lambda key, record: 1 / 0
    refreshing.token(ANN)
    worker().logins.logout("wiki", context=ANN)
    store.save = save
    site.valid.clear()
    with pytest.raises(di_mcp.LoginRequiredError):
        refreshing.token(ANN)
    assert store.holding("refresh-") == []


def test_a_worker_that_was_not_told_notices_after_a_minute(worker, site, monkeypatch):
    untold = worker()
    untold.log_in(ANN)
    untold.token(ANN)
    worker().logins.logout("wiki", context=ANN)
    let_pass(monkeypatch, 61)

    def refusal():
        try:
            untold.token(ANN)
        except di_mcp.LoginRequiredError as error:
            return error

    assert "not logged in" in str(eventually(refusal))
    assert site.valid


def test_a_login_that_was_stored_without_the_endpoint_is_revoked(connect, site, token_path):
    connect(site.person()).ping()
    (key,) = json.loads(token_path.read_text())["tokens"]
    released = Path(__file__).with_name("tokens-v1.json").read_text()
    (record,) = json.loads(released.replace("https://login.invalid", site.issuer))["tokens"].values()
    di_mcp.FileTokenStore().save(key, record)
    site.offer_revocation()
    write_config(clients={"srv": site.client()})
    assert cli("logout", "srv").stdout == "Logged out of srv.\n"
    assert [each["token"] for each in site.revocations] == ["stored-refresh-token", "stored-access-token"]
    assert basic_login(site.auth.exchanges[-1]) == ("registered-1", "stored-client-secret")
    assert cli("logout", "srv").stdout == "Nobody was logged in to srv.\n"


@pytest.mark.parametrize("client", ["wiki", "theirs"])
def test_the_commands_take_a_context(make, site, monkeypatch, client):
    site.offer_revocation()
    Path("browser.py").write_text("import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).close()")
    monkeypatch.setenv("BROWSER", f"{Path(sys.executable).as_posix()} browser.py %s")
    theirs = {"theirs": site.client()}
    Path("servers.py").write_text(f"def of_tenant(tenant): return {theirs!r}")
    per_user = {"per": "user_id", "redirect_uri": CALLBACK}
    settings = {
        "clients": {"wiki": site.client(**per_user)},
        "tenants": {"oauth": per_user, "allow": ["127.0.0.1"]},
        "token_keys": ["k" * 32],
    }
    write_config(tenant_clients="servers:of_tenant", **settings)
    app, ann = Worker(make(tenant_clients=lambda tenant: theirs, **settings)), ANN | {"tenant_id": "acme"}
    context = ["--context", "tenant_id=acme", "--context", "user_id=ann"]
    nobody = cli("login", client, *context[:2])
    assert (nobody.returncode, "'user_id'" in nobody.stderr) == (2, True)
    done = cli("login", client, *context)
    assert done.returncode == 0, done.stderr
    assert [app.token(ann, client)] == list(site.valid)
    assert not any(app.logins.status(context=ann | BOB).values())
    assert cli("logout", client, *context).stdout == f"Logged out of {client}.\n"
    assert (site.valid, site.refreshable, any(app.logins.status(context=ann).values())) == ({}, {}, False)


def test_the_commands_need_neither_the_lock_file_nor_the_tool_policies(site):
    absent = dict.fromkeys(["tool_filter", "interceptors", "local_tools", "handlers"], "absent:thing")
    write_config(clients={"srv": site.client()}, lock={"mode": "enforce"}, **absent)
    done = cli("logout", "srv")
    assert done.stdout == "Nobody was logged in to srv.\n", done.stderr
