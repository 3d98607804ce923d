"""A login belongs to one whole caller, goes only where the operator said, and is never lost by accident."""

import pytest

import di_mcp
from di_mcp import LoginRequiredError
from tests.auth.mocks import basic_login, token_of
from tests.auth.users import ANN, CALLBACK, Worker, let_pass
from tests.support.helpers import eventually

ACME, GLOBEX = ({"tenant_id": tenant, "user_id": "ann"} for tenant in ("acme", "globex"))
APP = {"client_id": "app", "client_secret": "the-right-secret"}


def test_the_same_user_id_in_another_tenant_has_no_login(worker):
    app = worker()
    app.log_in(ACME)
    for other in (GLOBEX, ANN):
        assert app.logins.status(context=other) == {"wiki": False}
        with pytest.raises(LoginRequiredError):
            app.token(other)
    app.log_in(GLOBEX)
    app.logins.logout("wiki", context=GLOBEX)
    assert app.token(ACME)


def test_a_login_is_as_narrow_as_its_connection_until_shared_across_widens_it(make, site, store):
    def start(**oauth):
        client = site.client(per="user_id", redirect_uri=CALLBACK, token_store=store, **oauth)
        return Worker(make({"wiki": client | {"per": ["user_id", "chat"]}}))

    narrow, wide = start(), start(shared_across="chat")
    narrow.log_in(ACME | {"chat": 1})
    with pytest.raises(LoginRequiredError):
        narrow.token(ACME | {"chat": 2})
    with pytest.raises(di_mcp.ContextError, match=r"(?s)'chat'.*auth.oauth.shared_across"):
        narrow.logins.status(context=ACME)
    wide.log_in(ACME)
    assert (
        wide.token(ACME | {"chat": 2}) == wide.token(ACME | {"chat": 3}) != narrow.token(ACME | {"chat": 1})
    )
    assert wide.logins.status(context=GLOBEX) == {"wiki": False}


def test_a_login_that_names_no_tenant_opens_once_it_is_shared_and_the_error_says_so(worker, store):
    worker().log_in(ANN)
    before = store.texts.copy()
    with pytest.raises(LoginRequiredError, match=r"`auth.oauth.shared_across: \[tenant_id\]`"):
        worker().token(ACME)
    with pytest.raises(LoginRequiredError) as caught:
        worker().token(ACME | {"user_id": "bob"})
    assert ("shared_across" in str(caught.value), store.texts) == (False, before)
    shared = worker(oauth={"shared_across": ["tenant_id"]})
    assert shared.token(ACME) == shared.token(GLOBEX) == worker().token(ANN)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clients": {"a": {"url": CALLBACK, "auth": {"oauth": {"shared_across": "x"}}}}}, "without per"),
        ({"tenants": {"oauth": {"per": "user", "shared_across": "user"}}}, "one user's account"),
        ({"tenants": {"key": "org", "oauth": {"per": "user", "shared_across": "org"}}}, "that tenant's"),
    ],
)
def test_sharing_that_cannot_be_meant_is_refused(keys, message):
    with pytest.raises(di_mcp.ConfigError, match=message):
        di_mcp.MCPSettings(**keys)


@pytest.mark.parametrize(
    "oauth",
    [
        {"grant": "client_credentials", **APP},
        {"grant": "client_credentials", "client_id": "app", "private_key": "never read"},
        {"grant": "jwt_bearer", "assertion": "a.workload.jwt"},
        {"authorize": pytest.fail, **APP},
        {"authorize": pytest.fail, "token_parameters": {"api_key": "a-key-for-the-provider"}},
    ],
    ids=["secret", "key", "assertion", "login", "parameter"],
)
def test_credentials_go_to_another_origin_only_if_the_settings_name_it(connect, site, oauth):
    with pytest.raises(di_mcp.AuthError, match=f"set `auth.oauth.issuer` to {site.issuer}$"):
        connect(site.client(**oauth)).ping()
    assert (site.grants, site.registrations) == ([], [])


def test_credentials_need_no_issuer_on_the_servers_own_origin(connect, site):
    origin = site.mcp.origin
    site.resource["authorization_servers"] = [origin]
    site.metadata = {"issuer": origin, "token_endpoint": f"{origin}/token"}
    site.mcp.intercept = lambda exchange: site.serve(exchange) or site.protect(exchange)
    connect(site.service(issuer=None)).ping()
    site.metadata["token_endpoint"] = f"{site.issuer}/token"
    with pytest.raises(di_mcp.AuthError, match="were not sent"):
        connect(site.service(issuer=None)).ping()
    assert len(site.grants) == 1


def test_a_login_made_without_issuer_opens_with_the_same_one_and_no_other(worker, site, store):
    earlier = worker()
    earlier.log_in(ANN)
    assert worker(oauth={"issuer": f"{site.issuer}/other"}).logins.status(context=ANN) == {"wiki": False}
    later = worker(oauth={"issuer": site.issuer})
    site.valid.clear()
    assert later.token(ANN) == earlier.token(ANN)  # Both are at work during a deploy.
    assert later.logins.logout("wiki", context=ANN)
    assert store.holding("access-") == []


@pytest.mark.parametrize(
    "refusal",
    [
        (401, {"error": "invalid_client"}),
        (400, {"error": "unauthorized_client", "error_description": "It may not use this grant."}),
        (200, {"error": "incorrect_client_credentials"}),
        (401, {"error": "access_denied", "error_description": "Unauthorized"}),
        (403, {}),
    ],
    ids=str,
)
def test_a_worker_with_a_wrong_secret_ends_nobodys_login(worker, site, refusal):
    def check_secret(exchange):
        secret = exchange.form.get("client_secret") or basic_login(exchange)[1]
        return secret != APP["client_secret"] and exchange.respond(*refusal)

    site.before_token = check_secret
    right, wrong = (
        worker(oauth=APP | {"issuer": site.issuer} | own) for own in ({}, {"client_secret": "typo"})
    )
    right.log_in(ANN)
    site.valid.clear()
    with pytest.raises(di_mcp.GrantRefusedError, match="Check the credentials"):
        wrong.token(ANN)
    assert right.token(ANN) in site.valid
    site.valid.clear(), site.refreshable.clear()
    with pytest.raises(LoginRequiredError):
        right.token(ANN)


def test_a_worker_that_lacks_the_secret_ends_nobodys_login(worker, site):
    def demand_secret(exchange):
        return not token_of(exchange) and exchange.respond(401, {"error": "invalid_client"})

    site.before_token = demand_secret
    right, wrong = (worker(oauth=own | {"issuer": site.issuer}) for own in (APP, {"client_id": "app"}))
    right.log_in(ANN)
    site.valid.clear()
    with pytest.raises(di_mcp.GrantRefusedError, match="Check the credentials"):
        wrong.token(ANN)
    assert right.token(ANN) in site.valid


@pytest.fixture
def outage(store, monkeypatch):
    """While it has an item, the store is down."""
    down = []

    def failing(method):
        def guarded(*args):
            if down:
                raise di_mcp.StoreDownError("it is restarting.")
            return method(*args)

        return guarded

    for name in ("load", "save", "lock"):
        monkeypatch.setattr(store, name, failing(getattr(store, name)))
    return down


def refreshed_during(outage, app, site):
    app.log_in(ANN)
    app.token(ANN)
    outage.append(True)
    site.valid.clear()
    return app.token(ANN)


def test_tokens_from_an_outage_outlast_their_connection_and_are_saved_unasked(worker, site, store, outage):
    app = worker()
    token = refreshed_during(outage, app, site)
    app.tools.release(**ANN)
    assert app.token(ANN) == token
    app.tools.release(**ANN)
    outage.clear()
    eventually(lambda: store.holding(token))
    assert (worker().token(ANN), site.grant_types().count("refresh_token")) == (token, 1)


def test_a_shutdown_saves_them(worker, site, store, outage):
    app = worker()
    token = refreshed_during(outage, app, site)
    outage.clear()
    app.container.shutdown_resources()
    assert store.holding(token)


def test_a_logout_revokes_them_and_they_never_come_back(worker, site, store, outage):
    site.offer_revocation()
    app = worker()
    refreshed_during(outage, app, site)
    outage.clear()
    app.logins.logout("wiki", context=ANN)
    app.container.shutdown_resources()
    assert (site.valid, site.refreshable, store.holding("access-")) == ({}, {}, [])


def assert_logged_out(app, user):
    listed, failures = app.look_up(user)
    assert (listed, type(failures["wiki"])) == (set(), LoginRequiredError)
    assert app.logins.status(context=user) == {"wiki": False}
    with pytest.raises(LoginRequiredError):
        app.token(user)


@pytest.mark.parametrize("has_refresh_token", [True, False])
def test_after_a_revocation_status_lookups_and_calls_agree(worker, site, has_refresh_token):
    if not has_refresh_token:
        site.valid["lasting"] = []
        site.before_token = lambda exchange: exchange.respond(200, {"access_token": "lasting"})
    app, other = worker(), worker()
    app.log_in(ANN)
    assert app.look_up(ANN) == other.look_up(ANN) == ({"wiki"}, {})
    site.valid.clear(), site.refreshable.clear()
    with pytest.raises(LoginRequiredError):
        app.token(ANN)
    assert_logged_out(app, ANN)
    assert other.logins.status(context=ANN) == {"wiki": False}
    assert_logged_out(other, ANN)


@pytest.mark.parametrize("refused", ["everything", "calls"])
def test_a_grant_whose_new_tokens_are_refused_needs_a_login_until_the_server_relents(
    worker, site, monkeypatch, refused
):
    def refuse(exchange):
        is_guarded = token_of(exchange) and refused in (
            "everything",
            exchange.method == "tools/call" and "calls",
        )
        return exchange.respond(401) if is_guarded else site.protect(exchange)

    app = worker()
    app.log_in(ANN)
    app.token(ANN)
    site.mcp.intercept = refuse
    for _ in range(5):
        with pytest.raises(di_mcp.AuthError) as caught:
            app.token(ANN)
    assert (caught.type, site.grant_types().count("refresh_token")) == (LoginRequiredError, 2)
    assert worker().logins.status(context=ANN) == {"wiki": False}
    site.mcp.intercept = site.protect
    let_pass(monkeypatch, 7200)
    assert worker().token(ANN) in site.valid
    assert worker().logins.status(context=ANN) == {"wiki": True}
