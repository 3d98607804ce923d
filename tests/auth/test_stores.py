"""Where tokens are kept, and whose they are."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import di_mcp
from tests.auth.mocks import Site


def test_the_file_is_private_versioned_and_replaced_whole(connect, site, token_path):
    client = connect(site.person(client_id="ours", client_secret="configured-secret", issuer=site.issuer))
    client.ping()
    os.link(token_path, "before.json")
    site.valid.clear()
    client.ping()
    old, new = (json.loads(each.read_text()) for each in (Path("before.json"), token_path))
    assert (old["version"], old["tokens"].keys()) == (1, new["tokens"].keys())
    assert old != new
    if os.name == "posix":
        assert (token_path.stat().st_mode & 0o777, token_path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert {path.name for path in token_path.parent.iterdir()} <= {
        "tokens.json",
        "tokens.json.lock",
        "tokens.json.locks",
    }
    assert "configured-secret" not in token_path.read_text()


def test_a_file_of_format_1_still_logs_in(connect, proxy):
    shutil.copy(Path(__file__).with_name("tokens-v1.json"), "tokens.json")
    oauth = {"token_store_file": "tokens.json"}
    client = connect(
        {"url": "http://mcp.invalid/mcp", "auth": {"oauth": oauth}}, proxy=proxy.url, allow_insecure_http=True
    )
    assert client.call_tool("headers").data["authorization"] == "Bearer stored-access-token"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"version": 1, "tokens": {"a": {"access_token": "cut-off', "damaged"),
        ("", "damaged"),
        ('{"version": 1, "tokens": []}', "damaged"),
        ('{"version": 2}', "later release"),
    ],
)
def test_a_file_that_cannot_be_read_is_reported_and_kept(connect, site, content, cause):
    Path("tokens.json").write_text(content)
    with pytest.raises(di_mcp.TokenStoreError, match=rf"'srv'.*tokens\.json.*{cause}") as caught:
        connect(site.person(token_store_file="tokens.json")).ping()
    with pytest.raises(di_mcp.TokenStoreError):
        di_mcp.FileTokenStore("tokens.json").save("key", {})
    assert (Path("tokens.json").read_text(), site.logins) == (content, [])
    assert "cut-off" not in str(caught.value)


def test_another_url_issuer_client_id_or_name_gets_no_stored_token(make, connect, site):
    connect(site.person(client_id="ours")).ping()
    site.mcp.exchanges.clear()
    for client in (
        connect(site.client(client_id="ours"), url=site.mcp.url + "/"),
        connect(site.client(client_id="ours", issuer=site.issuer + "/other")),
        connect(site.client(client_id="theirs")),
        make({"second": site.client(client_id="ours")}).sync_clients()["second"],
    ):
        with pytest.raises(di_mcp.LoginRequiredError):
            client.ping()
    assert not any("authorization" in exchange.fields for exchange in site.mcp.exchanges)


def test_writers_of_one_file_lose_no_entry():
    keys = [f"key-{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: di_mcp.FileTokenStore("tokens.json").save(key, {"for": key}), keys))
    store = di_mcp.FileTokenStore("tokens.json")
    store.delete(keys[0])
    assert list(map(store.load, keys)) == [None, *({"for": key} for key in keys[1:])]


def test_a_slow_refresh_holds_up_no_other_login(connect, site, web):
    slow = Site(web)
    stuck, healthy = connect(slow.person()), connect(site.person())
    for client, server in [(stuck, slow), (healthy, site)]:
        client.ping()
        server.valid.clear()
    issued, release = slow.hold_token_replies()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(stuck.ping)
        assert issued.wait(30)
        healthy.ping()
        assert (site.grant_types()[-1], waiting.done()) == ("refresh_token", False)
        release.set()
        waiting.result()


def test_the_file_is_parsed_once_for_each_change_and_no_change_is_missed(monkeypatch):
    path, parsed, loads = Path("tokens.json"), [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    for number, age in enumerate([0, 0, 60, 50]):  # Another program writes in place, at one size.
        path.write_text(json.dumps({"version": 1, "tokens": {"key": {"n": [number]}}}))
        os.utime(path, (int(time.time()) - age,) * 2)
        for _ in range(3):
            assert di_mcp.FileTokenStore(path).load("key")["n"].pop() == number
        assert len(parsed) == number + 1


def test_a_save_outlasts_another_programs_reading_of_the_file():
    """Only on Windows does a reader keep a file from being replaced."""
    store = di_mcp.FileTokenStore("tokens.json")
    store.save("key", {"token": "old"})
    closing = threading.Timer(0.2, store.path.open("rb").close)
    closing.start()
    store.save("key", {"token": "new"})
    closing.join()
    assert json.loads(store.path.read_text())["tokens"] == {"key": {"token": "new"}}


def test_a_store_of_ones_own_saves_on_the_thread_that_holds_its_lock(connect, site):
    class Own(dict):
        load, delete, holder = dict.get, dict.pop, None

        def save(self, key, record):
            self[key] = json.loads(json.dumps(record))
            threads.append((self.holder, threading.current_thread()))

        @contextmanager
        def lock(self, key):
            self.holder = threading.current_thread()
            yield

    threads, store = [], Own()
    for _ in range(2):
        connect(site.service(token_store=store)).ping()
    ((holder, saver),) = threads
    assert (holder, len(site.grants)) == (saver, 1)
    with pytest.raises(di_mcp.ConfigError, match="not a TokenStore"):
        connect(site.service(token_store="di_mcp:MemoryTokenStore")).ping()


@pytest.mark.parametrize(
    "damage", [{"access_token": "cut\n"}, {"token_type": "DPoP", "dpop_key": {"kty": "EC"}}]
)
def test_an_entry_that_cannot_sign_is_reported_and_kept(connect, site, token_path, damage):
    with connect(site.person()) as client:
        client.ping()
    document = json.loads(token_path.read_text())
    for record in document["tokens"].values():
        record.update(damage)
    token_path.write_text(json.dumps(document))
    with pytest.raises(di_mcp.TokenStoreError, match="damaged"), connect(site.client()) as client:
        client.ping()
    assert json.loads(token_path.read_text()) == document


def test_a_full_file_refuses_more_and_stays_readable():
    store = di_mcp.FileTokenStore("tokens.json")
    store.save("first", {"for": "first"})
    with pytest.raises(di_mcp.TokenStoreError, match="is full"):
        store.save("second", {"for": "x" * 2**24})
    assert store.load("first") == {"for": "first"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:PLANTED@redis.invalid/0?ssl=true", "option that redis-py lacks: 'ssl'"),
        ("redis://:PLANTED@redis.invalid/0?socket_timeout=soon", "Invalid value for 'socket_timeout'"),
        ("redis://:PLANTED@redis.invalid/0?retry=3", "'retry', which no URL can set"),
        ("redis+sentinel://:PLANTED@redis.invalid/primary", "does not use Sentinel"),
        ("redis://:PLANTED/@redis.invalid", "is no Redis URL"),
        ("redis.invalid:6379", "is no Redis URL"),
    ],
)
def test_a_redis_url_that_cannot_work_is_refused_at_the_start(make, url, cause):
    with pytest.raises(di_mcp.ConfigError, match=f"(?s)redis_url.*{cause}") as raised:
        make(redis_url=url).sync_tools()
    assert "PLANTED" not in str(raised.value)
