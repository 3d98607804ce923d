"""Renewal: once for all, ahead of time, and never at the cost of a rotated refresh token."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from subprocess import PIPE, Popen

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.auth.workers import race_workers
from tests.support import warm
from tests.support.helpers import eventually, write_config
from tests.support.server import MODERN


def age(token_path, seconds_left):
    document = json.loads(token_path.read_text())
    for record in document["tokens"].values():
        record.update(obtained_at=time.time() - 3600, expires_at=time.time() + seconds_left)
    token_path.write_text(json.dumps(document))


@pytest.fixture
def logged_in(connect, site):
    with connect(site.person()) as client:
        client.ping()
    site.grants.clear()
    site.refused.clear()


@pytest.mark.anyio
async def test_one_refresh_serves_all_who_got_a_401(make, site, logged_in):
    client = make({"srv": site.client()}).clients()["srv"]
    await client.list_tools()
    site.valid.clear()
    results = await asyncio.gather(*(client.call_tool("count") for _ in range(30)))
    assert sorted(int(result.text) for result in results) == list(range(1, 31))
    assert site.grant_types() == ["refresh_token"]


def test_an_expired_token_is_refreshed_and_never_sent(connect, site, logged_in, token_path):
    age(token_path, -1)
    site.valid.clear()
    connect(site.client()).ping()
    assert (site.grant_types(), site.refused) == (["refresh_token"], [])


def test_a_token_near_its_end_is_refreshed_while_calls_go_on(connect, site, monkeypatch):
    client = connect(site.person())
    first = client.call_tool("headers").data["authorization"]
    issued, release = site.hold_token_replies()
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3570)
    assert client.call_tool("headers").data["authorization"] == first
    assert issued.wait(30)
    release.set()
    eventually(lambda: client.call_tool("headers").data["authorization"] != first)
    assert (site.grant_types(), len(site.refused)) == (["authorization_code", "refresh_token"], 1)


def test_an_outage_costs_neither_a_valid_token_nor_the_login(connect, site, logged_in, token_path):
    age(token_path, 50)
    site.before_token = lambda exchange: exchange.respond(503)
    connect(site.client()).ping()
    age(token_path, -1)
    site.valid.clear()
    with pytest.raises(di_mcp.AuthError, match="HTTP 503"):
        connect(site.client()).ping()
    site.before_token = lambda exchange: False
    connect(site.client()).ping()


def test_a_token_endpoint_that_has_moved_is_found_again(connect, site, logged_in, token_path):
    token_path.write_text(token_path.read_text().replace("/token", "/gone"))
    age(token_path, -1)
    site.valid.clear()
    connect(site.client()).ping()
    assert site.grant_types() == ["refresh_token"]
    assert all("authorization" in exchange.fields for exchange in site.refused)


def test_a_moved_token_endpoint_is_found_past_an_address_that_always_fails(
    connect, site, logged_in, token_path
):
    token_path.write_text(token_path.read_text().replace("/token", "/gone"))
    site.valid.clear()
    site.publish(
        {
            "/.well-known/oauth-authorization-server": lambda exchange: exchange.respond(502),
            "/.well-known/openid-configuration": site.metadata,
        }
    )
    connect(site.client()).ping()
    assert site.grant_types() == ["refresh_token"]


def test_a_revoked_login_is_tried_once_and_then_asks_for_a_new_one(connect, site, logged_in):
    site.valid.clear()
    site.refreshable.clear()
    for _ in range(2):
        with pytest.raises(di_mcp.LoginRequiredError, match="expired or was revoked"):
            connect(site.client()).ping()
    assert site.grant_types() == ["refresh_token"]
    connect(site.person()).ping()


@pytest.mark.parametrize("seconds_left", [-1, 3000])
@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"error": "invalid_request"}),
        (400, {"error": {"code": 17}}),
        (400, b"<html>", "text/html"),
        (401, b""),
        (403, {"message": "revoked"}),
        (200, {"error": "bad_refresh_token"}),
        (500, {"error": "invalid_grant"}),
    ],
)
def test_any_definite_refusal_ends_the_login(connect, site, token_path, refusal, seconds_left):
    connect(site.person(client_id="ours")).ping()
    age(token_path, seconds_left)
    site.valid.clear()
    site.before_token = lambda exchange: "refresh_token" in exchange.form and exchange.respond(*refusal)
    for _ in range(2):
        with pytest.raises(di_mcp.LoginRequiredError, match="expired or was revoked"):
            connect(site.client(client_id="ours")).ping()
    connect(site.person(client_id="ours")).ping()
    assert site.grant_types() == ["authorization_code", "refresh_token", "authorization_code"]


@pytest.mark.parametrize(
    "outage",
    [
        (500, {"error": "unknown"}),
        (503, {"error": "invalid_grant"}),
        (429, {"error": "invalid_request"}),
        (408, b""),
        (400, {"error": "temporarily_unavailable"}),
        (403, b"<html>", "text/html"),
        (404, b""),
        (404, {"status": 404, "error": "Not Found", "path": "/token"}),
        (405, {"error": "method_not_allowed"}),
        (407, {"error": "proxy_login_required"}),
        (302, b""),
        (200, b"<html>", "text/html"),
    ],
)
def test_no_outage_leads_to_a_new_login(connect, site, logged_in, outage):
    site.valid.clear()
    site.before_token = lambda exchange: exchange.respond(*outage)
    with pytest.raises(di_mcp.AuthError) as caught:
        connect(site.person()).ping()
    site.before_token = lambda exchange: False
    connect(site.client()).ping()
    assert (isinstance(caught.value, di_mcp.LoginRequiredError), len(site.logins)) == (False, 1)


def test_an_error_from_the_old_token_endpoint_costs_no_login(connect, site, logged_in, token_path):
    token_path.write_text(token_path.read_text().replace("/token", "/gone"))
    age(token_path, -1)
    site.valid.clear()
    site.auth.intercept = lambda exchange: (
        site.serve(exchange) or exchange.respond(404, {"error": "not_found"})
    )
    connect(site.client()).ping()
    assert site.grant_types() == ["refresh_token"]


@pytest.mark.parametrize(
    ("status", "challenge"), [(401, "Bearer"), (403, 'Bearer error="insufficient_scope", scope="admin"')]
)
def test_a_refused_probe_does_not_lock_out_a_login_that_cannot_be_renewed(connect, web, status, challenge):
    site = Site(web, "legacy")
    connect(site.person()).ping()
    site.refreshable.clear()
    site.mcp.intercept = lambda x: (
        x.respond(status, www_authenticate=challenge) if x.method == "server/discover" else site.protect(x)
    )
    client = connect(site.client())
    assert [client.call_tool("count").text for _ in range(2)] == ["1", "2"]


def test_a_token_that_is_refused_again_is_not_renewed_again(connect, site):
    site.after_token = lambda exchange: site.valid.clear()
    with pytest.raises(di_mcp.AuthError) as caught:
        connect(site.service()).ping()
    assert (caught.value.status, len(site.grants)) == (401, 1)


@pytest.mark.parametrize("protocol", ["auto", MODERN])
def test_each_attempt_to_connect_may_renew_the_token(connect, site, protocol):
    site.after_token = lambda exchange: site.valid.clear()
    client = connect(site.service() | {"protocol": protocol})
    with pytest.raises(di_mcp.AuthError):
        client.ping()
    site.after_token = lambda exchange: False

    def is_served():
        with suppress(di_mcp.AuthError):
            client.ping()
            return True

    eventually(is_served)
    assert len(site.grants) == 2


@pytest.mark.anyio
async def test_a_refresh_outlives_the_call_that_started_it(make, site, logged_in):
    client = make({"srv": site.client()}).clients()["srv"]
    await client.list_tools()
    site.valid.clear()
    issued, release = site.hold_token_replies()
    first = asyncio.ensure_future(client.call_tool("count"))
    assert await asyncio.to_thread(issued.wait, 30)
    first.cancel()
    await asyncio.wait([first])
    second = asyncio.ensure_future(client.call_tool("count"))
    await asyncio.to_thread(eventually, lambda: len(site.refused) == 2)
    release.set()
    assert ((await second).text, site.grant_types()) == ("1", ["refresh_token"])


def test_a_shutdown_waits_for_the_rotated_refresh_token(make, site, logged_in, token_path):
    container = make({"srv": site.client()})
    client = container.sync_clients()["srv"]
    client.list_tools()
    site.valid.clear()
    issued, release = site.hold_token_replies()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.call_tool, "count")
        assert issued.wait(30)
        shutdown = pool.submit(container.shutdown_resources)
        assert isinstance(call.exception(30), di_mcp.MCPError)
        assert wait([shutdown], timeout=0.3).not_done
        release.set()
    (rotated,) = site.refreshable
    assert rotated in token_path.read_text()


def test_an_exiting_process_waits_for_the_rotated_refresh_token(site, logged_in, token_path):
    script = """if True:
        import atexit, sys, threading, di_mcp
        client = di_mcp.MCPContainer().sync_clients()["srv"]
        threading.Thread(target=client.ping, daemon=True).start()
        atexit.register(print, "exiting", flush=True)
        sys.stdin.read()
    """
    write_config(clients={"srv": site.client()})
    site.valid.clear()
    issued, release = site.hold_token_replies()
    with Popen([*warm.python(), "-c", script], stdin=PIPE, stdout=PIPE, text=True) as process:
        assert issued.wait(30)
        process.stdin.close()
        assert process.stdout.readline() == "exiting\n"
        release.set()
    (rotated,) = site.refreshable
    assert rotated in token_path.read_text()


def test_tokens_that_could_not_be_saved_are_used_and_saved_later(connect, site):
    class Flaky(di_mcp.MemoryTokenStore):
        is_full, saved = False, threading.Event()

        def save(self, key, record):
            if self.is_full:
                raise OSError("disk full")
            super().save(key, record)
            self.saved.set()

    store = Flaky()
    client = connect(site.person(token_store=store))
    client.ping()
    store.is_full = True
    store.saved.clear()
    site.valid.clear()
    client.ping()
    store.is_full = False
    eventually(lambda: client.ping() or store.saved.is_set())
    site.valid.clear()
    connect(site.client(token_store=store)).ping()
    assert site.grant_types() == ["authorization_code", "refresh_token", "refresh_token"]


def test_worker_processes_spend_a_refresh_token_once(site, logged_in):
    race_workers(site, 3, clients={"srv": site.client()})
    assert site.grant_types() == ["refresh_token"]
