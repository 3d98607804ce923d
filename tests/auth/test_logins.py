"""`logins.begin`, `finish` and `status`, with workers that share only the token store."""

import logging
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from dependency_injector import providers

import di_mcp
from tests.auth.mocks import Site, approve
from tests.auth.users import ANN, BOB, CALLBACK, let_pass


def changed(url, **query):
    return str(httpx.URL(url).copy_merge_params(query))


@pytest.mark.parametrize("oauth", [{}, {"token_store": None}, {"dpop": True}], ids=["own", "file", "dpop"])
def test_a_login_begins_in_one_worker_and_ends_in_another(worker, site, oauth):
    first, second, third = (worker(oauth=oauth) for _ in range(3))
    callback = first.callback(ANN)
    assert first.logins.status(context=ANN) == {"wiki": False}
    assert second.logins.finish(callback, context=ANN) == "wiki"
    assert [third.logins.status(context=user) for user in (ANN, BOB)] == [{"wiki": True}, {"wiki": False}]
    second.log_in(BOB)
    assert [third.token(ANN), third.token(BOB)] == list(site.valid)
    assert (site.logins[0]["redirect_uri"], site.logins[0]["scope"]) == (CALLBACK, "read")


@pytest.mark.anyio
async def test_the_async_twin_takes_the_ambient_context_and_a_url_object(worker):
    logins = worker().container.logins()
    with di_mcp.tool_context(user_id=7):
        assert await logins.finish(httpx.URL(approve(await logins.begin("wiki")))) == "wiki"
        assert await logins.status() == {"wiki": True}
        await logins.logout("wiki", context={"user_id": "7"})
        assert await logins.status() == {"wiki": False}


def test_an_override_of_logins_reaches_its_sync_twin(make):
    class Double:
        async def status(self, context=None):
            return {"double": True}

    container = make()
    container.logins.override(providers.Object(Double()))
    assert container.sync_logins().status() == {"double": True}


def test_a_user_with_no_login_has_the_other_tools_and_all_of_them_at_once_after_it(worker, site, web, caplog):
    asking, finishing = (worker({"open": {"url": web().url}}) for _ in range(2))
    for _ in range(30):
        clients, failures = asking.look_up(ANN)
    assert (clients, type(failures["wiki"])) == ({"open"}, di_mcp.LoginRequiredError)
    assert "logins.begin('wiki')" in failures["wiki"].fix
    assert len(site.refused) < 10
    assert caplog.text.count("not logged in") == 1
    finishing.log_in(ANN)
    assert asking.look_up(ANN) == ({"open", "wiki"}, {})
    assert asking.look_up(BOB)[0] == {"open"}


def test_a_login_that_has_ended_counts_at_once_when_it_is_made_again(worker, site):
    asking, finishing = worker(), worker()
    finishing.log_in(ANN)
    asking.token(ANN)
    site.valid.clear()
    site.refreshable.clear()
    for _ in range(10):
        with pytest.raises(di_mcp.LoginRequiredError, match="expired or was revoked"):
            asking.token(ANN)
    assert finishing.logins.status(context=ANN) == {"wiki": False}
    finishing.log_in(ANN)
    assert [asking.token(ANN)] == list(site.valid)


def test_a_second_login_replaces_the_first_on_open_connections(worker):
    app = worker()
    app.log_in(ANN)
    before = app.token(ANN)
    app.log_in(ANN)
    assert app.token(ANN) != before


def test_overlapping_logins_both_work(worker, site):
    app = worker()
    first, second = app.callback(ANN), app.callback(ANN)
    assert [app.logins.finish(each, context=ANN) for each in (second, first)] == ["wiki", "wiki"]
    assert len({grant.form["code_verifier"] for grant in site.grants}) == len(site.valid) == 2


def test_the_callback_says_which_client_it_is_for(worker, web, store):
    name, other = "notes. ü/?", Site(web)
    app = worker({name: other.client(per="user_id", redirect_uri=CALLBACK, token_store=store)})
    callbacks = [app.callback(ANN, client) for client in ("wiki", name)]
    assert app.logins.finish(callbacks[1], context=ANN) == name
    assert app.logins.status(context=ANN) == {"wiki": False, name: True}


FORGERIES = {
    "no query": lambda url: CALLBACK,
    "no URL": lambda url: "http://[",
    "not text": lambda url: f"{url}\ud800",
    "endless": lambda url: f"{url}&more={'a' * 100_000}",
    "another state": lambda url: changed(url, state=httpx.URL(url).params["state"][:-1] + "é"),
    "no label": lambda url: changed(url, state="guess"),
    "bad label": lambda url: changed(url, state="é.guess"),
    "unknown client": lambda url: changed(url, state="bm9uZQ.guess"),
    "client without logins": lambda url: changed(url, state="b3Blbg.guess"),
    "another code": lambda url: changed(url, code="forged-code"),
    "no code": lambda url: changed(url, code=""),
    "another issuer": lambda url: changed(url, iss="https://other.invalid"),
    "an error": lambda url: changed(url, error="access_denied"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_forged_callback_spoils_nothing(worker, site, forgery):
    app = worker({"open": {"url": site.mcp.url}})
    callback = app.callback(ANN)
    with pytest.raises(di_mcp.AuthError):
        app.logins.finish(FORGERIES[forgery](callback), context=ANN)
    assert app.logins.status(context=ANN) == {"wiki": False}
    assert len(site.grants) == (forgery == "another code")
    assert app.logins.finish(callback, context=ANN) == "wiki"


def test_only_the_user_who_began_can_finish_and_only_once(worker, site):
    app = worker()
    callback, _ = app.callback(ANN), app.callback(BOB)
    with pytest.raises(di_mcp.AuthError, match="no login that this user has under way"):
        app.logins.finish(callback, context=BOB)
    app.logins.finish(callback, context=ANN)
    with pytest.raises(di_mcp.AuthError, match="no login that this user has under way"):
        worker().logins.finish(callback, context=ANN)
    assert (len(site.grants), [app.token(ANN)]) == (1, list(site.valid))
    assert app.logins.status(context=BOB) == {"wiki": False}


def test_a_callback_that_comes_twice_at_once_is_redeemed_once(worker, site):
    first, second = worker(), worker()
    callback = first.callback(ANN)
    issued, release = site.hold_token_replies()
    with ThreadPoolExecutor() as pool:
        finishing = pool.submit(first.logins.finish, callback, context=ANN)
        assert issued.wait(30)
        with pytest.raises(di_mcp.AuthError):
            second.logins.finish(callback, context=ANN)
        release.set()
    assert (finishing.result(), len(site.grants)) == ("wiki", 1)


def test_a_callback_can_be_tried_again_after_an_outage(worker, site):
    app = worker()
    callback = app.callback(ANN)
    site.before_token = lambda exchange: exchange.respond(503)
    with pytest.raises(di_mcp.AuthError, match="HTTP 503"):
        app.logins.finish(callback, context=ANN)
    site.before_token = lambda exchange: False
    assert app.logins.finish(callback, context=ANN) == "wiki"


def test_a_login_lasts_ten_minutes(worker, site, monkeypatch):
    app = worker()
    in_time, late = app.callback(ANN), app.callback(BOB)
    let_pass(monkeypatch, 570)
    app.logins.finish(in_time, context=ANN)
    let_pass(monkeypatch, 31)
    with pytest.raises(di_mcp.AuthError, match="10 minutes"):
        app.logins.finish(late, context=BOB)
    assert len(site.grants) == 1


def test_abandoned_logins_do_not_pile_up(worker, store, monkeypatch):
    app = worker()
    for _ in range(15):
        app.logins.begin("wiki", context=ANN)
    assert "".join(store.texts.values()).count("verifier") == 10
    for number in range(12):
        app.logins.begin("wiki", context={"user_id": f"never back {number}"})
    let_pass(monkeypatch, 601)
    app.log_in(BOB)
    app.log_in(BOB)
    # Besides the three, there are Bob's card and the list that leads to it.
    assert (store.holding("verifier"), len(store.texts)) == ([], 5)


def test_a_restart_in_mid_login_reports_no_success(worker, site):
    dying = worker()
    callback = dying.callback(ANN)
    issued, release = site.hold_token_replies()
    with ThreadPoolExecutor() as pool:
        finishing = pool.submit(dying.logins.finish, callback, context=ANN)
        assert issued.wait(30)
        dying.container.shutdown_resources()
        release.set()
    assert isinstance(finishing.exception(), di_mcp.ClientClosedError)
    restarted = worker()
    with pytest.raises(di_mcp.AuthError):
        restarted.logins.finish(callback, context=ANN)
    assert restarted.logins.status(context=ANN) == {"wiki": False}
    restarted.log_in(ANN)


def test_tokens_that_cannot_be_stored_are_no_success(worker, store):
    app, save = worker(), store.save
    callback = app.callback(ANN)
    store.save = lambda key, record: 1 / 0 if "obtained_at" in record else save(key, record)
    with pytest.raises(di_mcp.TokenStoreError):
        app.logins.finish(callback, context=ANN)
    assert app.logins.status(context=ANN) == {"wiki": False}


@pytest.mark.parametrize("refused", ["everything", "only calls"])
def test_what_the_401_said_reaches_the_exchange(worker, site, refused):
    def protect(exchange):
        if exchange.path == "/elsewhere":
            return exchange.respond(200, site.resource | {"resource": site.mcp.origin})
        is_open = refused == "only calls" and exchange.method != "tools/call"
        if is_open or "authorization" in exchange.fields or "well-known" in exchange.path:
            return False
        challenge = f'Bearer resource_metadata="{site.mcp.origin}/elsewhere", scope="pages"'
        return exchange.respond(401, www_authenticate=challenge)

    site.mcp.intercept = protect
    calling = worker()
    with pytest.raises(di_mcp.LoginRequiredError):
        calling.token(ANN)
    callback = worker().callback(ANN)
    asked = len(site.mcp.exchanges)
    worker().logins.finish(callback, context=ANN)
    assert not [each for each in site.mcp.exchanges[asked:] if each.command == "GET" or each.method == "ping"]
    assert (site.logins[0]["scope"], site.grants[0].form["resource"]) == ("pages", site.mcp.origin)
    assert [calling.token(ANN)] == list(site.valid)


def test_a_missing_scope_is_asked_for_by_the_next_begin_in_any_worker(worker, site):
    calling, other = worker(), worker()
    other.log_in(ANN)
    site.tool_scope = "write"
    for _ in range(5):
        with pytest.raises(di_mcp.LoginRequiredError, match=r"(?s)lacks the scope write.*logins\.begin"):
            calling.token(ANN)
    with di_mcp.tool_context(**ANN):
        calling.container.sync_clients()["wiki"].ping()
    other.log_in(BOB)
    other.log_in(ANN)
    assert [login["scope"] for login in site.logins] == ["read", "read", "read write"]
    assert site.valid[calling.token(ANN)] == ["read", "write"]


def test_workers_that_race_register_once(worker, site):
    apps, together = [worker() for _ in range(4)], threading.Barrier(4, timeout=30)

    def discover_together(exchange):
        if "well-known" in exchange.path:
            together.wait()
        return site.serve(exchange)

    site.auth.intercept = discover_together
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda app: app.log_in({"user_id": id(app)}), apps))
    assert [login["client_id"] for login in site.logins] == ["registered-1"] * 4
    assert (len(site.registrations), site.registrations[0]["scope"]) == (1, "read")


def test_users_of_an_authorize_callable_share_the_registration(worker, site):
    app = worker(oauth={"authorize": approve})
    assert app.token(ANN) != app.token(BOB)
    assert len(site.registrations) == 1


def test_a_registration_is_widened_where_the_server_limits_its_scopes(worker, site):
    site.answer_registrations(lambda wanted: (201, {"scope": wanted["scope"]}))
    app = worker()
    app.log_in(ANN)
    site.tool_scope = "write"
    with pytest.raises(di_mcp.LoginRequiredError):
        app.token(ANN)
    app.log_in(ANN)
    app.log_in(BOB)
    assert [each["scope"] for each in site.registrations] == ["read", "read write"]


def test_a_server_that_registers_no_scopes_is_asked_without_them(worker, site):
    site.answer_registrations(lambda wanted: (400, {}) if "scope" in wanted else (201, {"scope": "other"}))
    app = worker()
    app.log_in(ANN)
    app.log_in(BOB)
    assert [login["client_id"] for login in site.logins] == ["registered-2"] * 2


def test_a_registration_whose_secret_expires_is_replaced(worker, site):
    site.answer_registrations(lambda wanted: (201, {"client_secret_expires_at": 1}))
    app = worker()
    app.log_in(ANN)
    app.log_in(BOB)
    assert len(site.registrations) == 2


@pytest.mark.parametrize("noticed_by", ["an exchange", "a refresh", "silence"])
def test_a_registration_that_the_server_has_dropped_is_replaced(worker, site, monkeypatch, noticed_by):
    app = worker()
    app.log_in(ANN)
    site.before_token = lambda exchange: (
        exchange.form["client_id"] == "registered-1" and exchange.respond(401, {"error": "invalid_client"})
    )
    if noticed_by == "an exchange":
        with pytest.raises(di_mcp.AuthError, match="invalid_client"):
            app.log_in(BOB)
    elif noticed_by == "a refresh":
        site.valid.clear()
        with pytest.raises(di_mcp.LoginRequiredError):
            app.token(ANN)
    else:
        for _ in range(3):
            app.logins.begin("wiki", context=BOB)
        let_pass(monkeypatch, 601)
    app.log_in(ANN)
    app.log_in(BOB)
    assert len(site.registrations) == 2


def test_one_abandoned_login_costs_no_registration(worker, site, monkeypatch):
    app = worker()
    app.logins.begin("wiki", context=ANN)
    let_pass(monkeypatch, 3600)
    app.log_in(BOB)
    assert len(site.registrations) == 1


def test_every_request_goes_through_the_containers_factory_on_its_loop(worker, site):
    seen, made = [], []

    async def note(request):
        seen.append((request.url.path, threading.current_thread()))

    def factory(settings):
        made.append(di_mcp.default_http_client(settings))
        made[-1].event_hooks["request"].append(note)
        return made[-1]

    site.offer_revocation()
    app = worker(http_client_factory=factory)
    app.log_in(ANN)
    app.logins.logout("wiki", context=ANN)
    assert {"/mcp", "/register", "/token", "/revoke"} <= {path for path, _ in seen}
    assert [thread.name for thread in {thread for _, thread in seen}] == ["di-mcp-io"]
    assert all(http.is_closed for http in made)


@pytest.mark.parametrize(
    ("client", "context", "error", "words"),
    [
        ("wiky", ANN, di_mcp.UnknownNameError, "Did you mean 'wiki'"),
        ("wiki", {}, di_mcp.ContextError, "'wiki'.*'user_id'"),
        ("open", ANN, di_mcp.ConfigError, "'open'.*not use OAuth"),
        ("shared", ANN, di_mcp.ConfigError, r"(?s)'shared'.*auth\.oauth\.per"),
    ],
)
@pytest.mark.parametrize("method", ["begin", "logout"])
def test_a_call_that_cannot_work_says_why(worker, site, method, client, context, error, words):
    app = worker({"open": {"url": site.mcp.url}, "shared": site.client()})
    with pytest.raises(error, match=words):
        getattr(app.logins, method)(client, context=context)
    assert (app.logins.status(context=ANN), site.mcp.exchanges) == ({"wiki": False}, [])


def test_begin_needs_an_address_to_come_back_to_and_a_server(worker, site):
    with pytest.raises(di_mcp.ConfigError, match=r"auth\.oauth\.redirect_uri"):
        worker(oauth={"redirect_uri": None}).callback(ANN)
    site.mcp.intercept = lambda exchange: exchange.drop()
    with pytest.raises(di_mcp.ConnectError, match="'wiki'"):
        worker().callback(ANN)


def test_no_error_or_log_holds_a_users_secret(worker, site, caplog):
    def quote(exchange):
        return exchange.respond(400, {"error": "no", "error_description": exchange.body.decode()})

    caplog.set_level(logging.DEBUG)
    site.offer_revocation()
    secret = {"client_secret": "issued-secret", "token_endpoint_auth_method": "client_secret_post"}
    site.answer_registrations(lambda wanted: (201, secret))
    app = worker()
    app.log_in(ANN)
    callback, site.before_token = app.callback(BOB), quote
    with pytest.raises(di_mcp.AuthError, match=r"code=\*\*\*") as caught:
        app.logins.finish(callback, context=BOB)
    site.auth.intercept = quote
    app.logins.logout("wiki", context=ANN)
    shown = caplog.text + "".join(traceback.format_exception(caught.value))
    sent = [site.grants[-1].form[field] for field in ("code", "code_verifier", "client_secret")]
    assert "token=***" in shown
    assert [each for each in (*sent, *site.valid, *site.refreshable) if each in shown] == []
    assert di_mcp.MCPError(sent[0]).reason == sent[0]


def test_users_of_two_tenants_may_have_one_id(worker, site, store):
    wiki = site.client(per="user_id", redirect_uri=CALLBACK, token_store=store) | {
        "per": ["tenant_id", "user_id"]
    }
    service, acme, globex = worker({"wiki": wiki}), ANN | {"tenant_id": "acme"}, ANN | {"tenant_id": "globex"}
    service.log_in(acme)
    assert service.logins.status(context=globex) == {"wiki": False}
    with pytest.raises(di_mcp.LoginRequiredError):
        service.token(globex)
    service.log_in(globex)
    assert [service.token(acme), service.token(globex)] == list(site.valid)


def test_users_who_log_in_one_by_one_share_one_http_client(worker):
    def factory(settings):
        made.append(httpx.AsyncClient(transport=di_mcp.default_http_transport(settings)))
        return made[-1]

    made = []
    service = worker(http_client_factory=factory)
    for user in ({"user_id": number} for number in range(4)):
        service.look_up(user)
        service.log_in(user)
        service.token(user)
    assert sum(not each.is_closed for each in made) == 1
