"""OAuth tokens in a real Redis."""

import os

import pytest
import redis

import di_mcp
from tests.auth.mocks import Site
from tests.auth.users import ANN, BOB, CALLBACK, Worker
from tests.auth.workers import race_workers
from tests.support.helpers import ROOT, cli, eventually, write_config

pytestmark = pytest.mark.interop


@pytest.fixture
def site(web, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield Site(web)
    assert not (tmp_path / "state").exists()


@pytest.fixture
def worker(make, redis_server):
    return lambda settings: make({"srv": settings}, redis_url=redis_server.url).sync_clients()["srv"]


def stored(redis_server):
    with redis.Redis.from_url(redis_server.url, decode_responses=True) as connection:
        return {key: connection.get(key) for key in connection.scan_iter() if not key.endswith(":lock")}


def test_worker_processes_share_a_login_and_spend_its_refresh_token_once(site, worker, redis_server):
    worker(site.person()).ping()
    race_workers(site, 4, clients={"srv": site.client()}, redis_url=redis_server.url)
    assert site.grant_types() == ["authorization_code", "refresh_token"]


def test_services_share_a_token_under_a_key_that_tells_nothing(site, worker, redis_server):
    for _ in range(2):
        worker(site.service() | {"url": site.mcp.url + "?key=private"}).ping()
    ((key, value),) = stored(redis_server).items()
    assert len(site.grants) == 1
    assert len(bytes.fromhex(key.removeprefix("di-mcp:oauth:v1:"))) == 32
    assert "private" not in value
    assert "the secret" not in value


def test_login_and_logout_reach_redis(site, worker, redis_server):
    oauth = site.client(authorize="tests.auth.mocks:approve")
    write_config(clients={"srv": oauth}, redis_url=redis_server.url)
    assert cli("login", "srv", env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == 0
    worker(site.client()).ping()
    assert (cli("logout", "srv").returncode, stored(redis_server)) == (0, {})


def test_a_damaged_entry_is_named_and_a_logout_removes_it(site, make, redis_server):
    app = Worker(
        make({"wiki": site.client(per="user_id", redirect_uri=CALLBACK)}, redis_url=redis_server.url)
    )
    app.log_in(ANN)
    (key,) = (key for key, value in stored(redis_server).items() if "access_token" in value)
    with redis.Redis.from_url(redis_server.url) as connection:
        connection.set(key, "[cut off")
    with pytest.raises(di_mcp.UnreadableEntryError, match=key):
        app.logins.status(context=ANN)
    assert (app.logins.logout("wiki", context=ANN), key in stored(redis_server)) == (True, False)


def test_every_worker_drops_the_tools_of_a_revoked_or_forgotten_login(site, make, redis_server):
    clients = {"wiki": site.client(per="user_id", redirect_uri=CALLBACK)}
    here, there = (Worker(make(clients, redis_url=redis_server.url)) for _ in range(2))
    for user in (ANN, BOB):
        here.log_in(user)
        assert there.look_up(user) == ({"wiki"}, {})
    with redis.Redis.from_url(redis_server.url) as connection:
        eventually(lambda: connection.pubsub_numsub("di-mcp:0:released")[0][1] == 2)
    assert here.logins.forget(**BOB) == 1
    eventually(lambda: there.look_up(BOB)[0] == set())
    site.valid.clear(), site.refreshable.clear()
    with pytest.raises(di_mcp.LoginRequiredError):
        here.token(ANN)
    eventually(lambda: there.look_up(ANN)[0] == set())
    assert isinstance(there.look_up(ANN)[1]["wiki"], di_mcp.LoginRequiredError)


def test_calls_go_on_while_redis_is_down_and_it_catches_up(site, worker, redis_server):
    client = worker(site.person())
    client.ping()
    redis_server.stop()
    site.valid.clear()
    client.ping()
    worker(site.service()).ping()
    with pytest.raises(di_mcp.TokenStoreError, match="Redis"):
        worker(site.client()).ping()
    redis_server.start()
    (rotated,) = site.refreshable
    eventually(lambda: client.ping() or rotated in str(stored(redis_server)))
    worker(site.client()).ping()
    assert len(site.logins) == 1
