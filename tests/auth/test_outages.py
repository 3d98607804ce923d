"""Logins while their store, their authorization server or the application's own code fails."""

import asyncio
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import di_mcp
from tests.auth.mocks import Site, approve
from tests.auth.users import ANN, BOB, CALLBACK, OwnStore, let_pass
from tests.support.helpers import cli, eventually, write_config


class FailingStore(OwnStore):
    """`failures` maps the name of a method to the error that it raises."""

    def __init__(self):
        super().__init__()
        self.failures, self.failed = {}, threading.Event()

    def _fail(self, method):
        if error := self.failures.get(method):
            self.failed.set()
            raise error

    def load(self, key):
        self._fail("load")
        return super().load(key)

    def save(self, key, record):
        self._fail("save")
        super().save(key, record)

    def delete(self, key):
        self._fail("delete")
        super().delete(key)

    @contextmanager
    def lock(self, key):
        self._fail("lock")
        with super().lock(key):
            yield


@pytest.fixture
def store():
    return FailingStore()


def test_no_refresh_goes_without_the_lock_unless_the_store_is_down(worker, site, store, monkeypatch):
    app = worker()
    app.log_in(ANN)
    token = app.token(ANN)
    store.failures["lock"] = OSError("no lease")
    let_pass(monkeypatch, 3550)
    assert (app.token(ANN), store.failed.wait(30)) == (token, True)
    site.valid.clear()
    with pytest.raises(di_mcp.TokenStoreError, match="no lease"):
        app.token(ANN)
    assert site.grant_types() == ["authorization_code"]


def test_a_login_for_all_is_refreshed_during_an_outage_and_refills_an_empty_store(connect, site, store):
    client = connect(site.person(token_store=store))
    client.ping()
    store.failures = dict.fromkeys(["load", "lock"], di_mcp.StoreDownError("it is down."))
    for _ in range(2):
        site.valid.clear()
        client.ping()
    store.texts, store.failures = {}, {}
    (rotated,) = site.refreshable
    eventually(lambda: store.holding(rotated))


def test_a_shutdown_says_how_many_logins_it_could_not_save(worker, site, store, caplog):
    app = worker()
    app.log_in(ANN)
    store.failures["save"] = OSError("full")
    site.valid.clear()
    assert app.token(ANN) in site.valid
    app.container.shutdown_resources()
    assert "tokens of 1 logins could not be saved" in caplog.text


def test_a_store_that_takes_no_more_still_serves_its_logins(worker, site, store, caplog):
    worker().log_in(ANN)
    store.texts = {key: store.texts[key] for key in store.holding("access_token")}
    store.failures["save"], site.tool_scope = OSError("full"), "write"
    app = worker()
    assert app.logins.status(context=ANN) == {"wiki": True}
    with pytest.raises(di_mcp.LoginRequiredError, match="lacks the scope write"):
        app.token(ANN)
    assert "`logins.forget` may not find" in caplog.text
    assert "The next login may not ask" in caplog.text


def test_forget_reports_a_failing_store_and_goes_on_when_called_again(worker, store):
    app = worker()
    app.log_in(ANN)
    store.failures["delete"] = di_mcp.ConfigError("the vault is not configured.")
    with pytest.raises(di_mcp.ConfigError, match="vault"):
        app.logins.forget(**ANN)
    store.failures.clear()
    assert (app.logins.forget(**ANN), store.holding("access_token")) == (1, [])


def test_a_logout_clears_damaged_entries_that_keep_everyone_from_logging_in(worker, store):
    app = worker()
    app.log_in(ANN)
    for key in store.holding("unanswered") + store.holding('"digests"'):
        store.texts[key] = '{"damaged": true}'
    with pytest.raises(di_mcp.UnreadableEntryError):
        app.log_in(BOB)
    assert app.logins.logout("wiki", context=ANN)
    app.log_in(BOB)


def test_a_token_file_that_cannot_be_used_names_itself():
    Path("folder.json").mkdir()
    Path("file").touch()
    with pytest.raises(di_mcp.TokenStoreError, match=r"folder\.json cannot be read"):
        di_mcp.FileTokenStore("folder.json").load("key")
    with pytest.raises(di_mcp.TokenStoreError, match=r"tokens\.json cannot be locked"):
        di_mcp.FileTokenStore("file/tokens.json").save("key", {})
    with pytest.raises(di_mcp.TokenStoreError, match="cannot be written"):  # Its draft's name is too long.
        di_mcp.FileTokenStore("n" * 249).save("key", {})


@pytest.mark.parametrize("kind", [di_mcp.MemoryTokenStore, di_mcp.FileTokenStore])
def test_a_lock_that_stays_held_is_given_up_and_holds_up_no_other_key(kind, monkeypatch):
    monkeypatch.setattr("di_mcp.auth.stores.LOCK_TIMEOUT", 0.05)
    store = kind()

    def clear(key):
        with store.lock(key):
            store.save(key, {})
            store.delete(key)
            store.delete(key)
            return store.load(key)

    with store.lock("held"):
        assert asyncio.run(asyncio.to_thread(clear, "other")) is None
        with pytest.raises(di_mcp.TokenStoreError, match="stayed locked"):
            asyncio.run(asyncio.to_thread(clear, "held"))


def test_a_failing_token_endpoint_is_not_asked_at_every_call(connect, site):
    client = connect(site.service(), change_stream=False)
    client.ping()
    site.valid.clear()
    site.before_token = lambda exchange: exchange.respond(503)
    for _ in range(20):
        with pytest.raises(di_mcp.AuthError, match="HTTP 503"):
            client.ping()
    assert len(site.grants) < 10


@pytest.mark.parametrize(("silent", "error"), [("auth", di_mcp.AuthError), ("mcp", di_mcp.ConnectError)])
def test_a_login_does_not_wait_for_ever_on_a_silent_server(worker, site, monkeypatch, silent, error):
    monkeypatch.setattr("di_mcp.auth.oauth.web.REQUEST_TIMEOUT", 0.5)
    getattr(site, silent).intercept = lambda exchange: exchange.hold()
    with pytest.raises(error, match=r"no answer within 0\.5 s"):
        worker().callback(ANN)


def test_an_authorize_that_fails_or_never_returns_is_named(connect, site, monkeypatch):
    def declines(url):
        raise di_mcp.AuthError("the person declined.")

    async def forgets(url):
        await asyncio.Event().wait()

    for authorize, cause in [(declines, "the person declined"), (int, "authorize` failed with ValueError")]:
        with pytest.raises(di_mcp.AuthError, match=cause):
            connect(site.client(authorize=authorize)).ping()
    monkeypatch.setattr("di_mcp.auth.oauth.consent._LOGIN_TIMEOUT", 0.1)
    with pytest.raises(di_mcp.AuthError, match="not finished within"):
        connect(site.client(authorize=forgets)).ping()


@pytest.mark.parametrize(
    ("lacking", "cause"),
    [
        ("authorization_endpoint", "offers no login"),
        ("registration_endpoint", "does not let clients register"),
    ],
)
def test_a_provider_without_logins_or_registration_says_so(connect, site, lacking, cause):
    del site.metadata[lacking]
    with pytest.raises(di_mcp.AuthError, match=cause):
        connect(site.person()).ping()


@pytest.mark.parametrize(
    ("answer", "cause"), [((400, {}), "refused to register"), ((201, {"client_id": 7}), "usable client id")]
)
def test_a_registration_that_fails_says_why(connect, site, answer, cause):
    site.answer_registrations(lambda wanted: answer)
    with pytest.raises(di_mcp.AuthError, match=cause):
        connect(site.person()).ping()


def test_a_client_id_does_not_follow_the_server_to_another_provider(connect, site, web):
    client, other = connect(site.person(client_id="ours")), Site(web)
    client.ping()
    site.resource["authorization_servers"], site.valid = [other.issuer], other.valid
    with pytest.raises(di_mcp.AuthError, match="were used with"):
        client.ping()
    assert (other.logins, other.grants) == ([], [])


def test_an_issuer_without_metadata_is_used_with_the_configured_endpoint(connect, site):
    site.publish({})
    site.resource["authorization_servers"] = ["no url", site.issuer]
    connect(site.service(token_endpoint=f"{site.issuer}/token")).ping()
    assert site.grant_types() == ["client_credentials"]


@pytest.mark.parametrize(("status", "is_warned"), [(503, True), (404, False)])
def test_a_logout_warns_only_if_revocation_may_be_on_offer(worker, site, caplog, status, is_warned):
    app = worker()
    app.log_in(ANN)
    site.auth.intercept = lambda exchange: exchange.respond(status)
    assert app.logins.logout("wiki", context=ANN)
    assert ("not revoked" in caplog.text) is is_warned


def test_a_plain_403_costs_no_new_token(connect, site):
    client = connect(site.service())
    client.ping()
    site.mcp.intercept = lambda exchange: exchange.respond(403)
    with pytest.raises(di_mcp.AuthError, match="HTTP 403"):
        client.ping()
    assert len(site.grants) == 1


def test_a_login_that_tenants_share_is_finished_only_in_the_tenant_that_began(worker):
    app = worker(oauth={"shared_across": ["tenant_id"]})
    callback = app.callback(ANN | {"tenant_id": "acme"})
    with pytest.raises(di_mcp.AuthError, match="belongs to no login"):
        app.logins.finish(callback, context=ANN | {"tenant_id": "globex"})
    assert app.logins.finish(callback, context=ANN | {"tenant_id": "acme"}) == "wiki"


def test_a_callback_during_an_outage_of_the_tenants_database_says_so_and_works_later(worker, site):
    database, user = {"acme": {"crm": site.client()}}, ANN | {"tenant_id": "acme"}
    tenants = {"allow": ["127.0.0.1"], "oauth": {"redirect_uri": CALLBACK}}
    here, there = (worker(tenant_clients=each.__getitem__, tenants=tenants) for each in (database, {}))
    callback = here.callback(user, "crm")
    with pytest.raises(di_mcp.ConfigError, match="tenant_clients failed"):
        there.logins.finish(callback, context=user)
    assert here.logins.finish(callback, context=user) == "crm"


def test_a_login_works_over_the_old_transport_and_with_hooks_that_read_replies(make, web):
    async def read(response):
        if response.request.url.port == site.auth.port:
            await response.aread()

    site = Site(web, "legacy")
    wiki = site.client(per="user_id", redirect_uri=CALLBACK) | {
        "url": f"{site.mcp.origin}/sse",
        "transport": "sse",
    }
    site.resource["resource"] = site.mcp.origin
    container = make(
        {"wiki": wiki}, http_client_factory=lambda _: httpx.AsyncClient(event_hooks={"response": [read]})
    )
    logins = container.sync_logins()
    assert logins.finish(approve(logins.begin("wiki", context=ANN)), context=ANN) == "wiki"
    assert (site.refused[0].command, site.logins[0]["scope"]) == ("GET", "read")


def test_the_login_command_says_where_it_cannot_listen(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, fix in [
            (CALLBACK, "such as"),
            (f"http://127.0.0.1:{taken.getsockname()[1]}/", "Free the"),
        ]:
            write_config(clients={"srv": site.client(redirect_uri=address)})
            said = " ".join(cli("login", "srv", "--no-browser").stderr.split())
            assert ("cannot listen at" in said, fix in said) == (True, True)
