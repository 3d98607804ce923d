"""All that a tenant's clients put into the token file counts against that tenant's share."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import di_mcp
from di_mcp.files import write_atomically
from tests.auth.users import ANN, CALLBACK, Worker, let_pass
from tests.support.helpers import PATIENCE, eventually

ACME, GLOBEX = {"tenant_id": "acme"}, {"tenant_id": "globex"}
FULL = "filled their share"


@pytest.fixture
def start(make, site, monkeypatch):
    def start(file_size):
        monkeypatch.setattr("di_mcp.auth.stores._LARGEST_FILE", file_size)
        servers = {tenant: {"wiki": site.client()} for tenant in ("acme", "globex")}
        tenants = {"oauth": {"per": "user_id", "redirect_uri": CALLBACK}, "allow": ["127.0.0.1"]}
        return Worker(make(tenant_clients=servers.get, tenants=tenants))

    return start


def as_released(path):
    """Leave what release 0.2.0 would have stored: the tokens, with no share and no index."""
    document = json.loads(path.read_text())
    logins = {key: entry for key, entry in document["tokens"].items() if "access_token" in entry}
    for entry in logins.values():
        del entry["share"]
    path.write_text(json.dumps(document | {"tokens": logins}))


def test_logins_that_are_refused_do_not_fill_the_file_with_their_index(start, token_path):
    app = start(20_000)
    for user in range(20):
        with suppress(di_mcp.TokenStoreError):
            app.logins.begin("wiki", context=ACME | {"user_id": user})
    assert token_path.stat().st_size < 10_000
    app.log_in(GLOBEX | ANN)


def test_abandoned_logins_give_their_room_back(start, monkeypatch):
    app = start(30_000)
    with pytest.raises(di_mcp.TokenStoreError, match=FULL):
        [app.logins.begin("wiki", context=ACME | {"user_id": user}) for user in range(20)]
    let_pass(monkeypatch, 601)
    app.log_in(ACME | ANN)


@pytest.mark.parametrize("all_at_once", [False, True])
def test_logins_from_before_shares_count_once_they_are_read_and_can_be_forgotten(
    start, site, token_path, all_at_once
):
    site.metadata["code_challenge_methods_supported"].append("m" * 5000)
    users, app = [ACME | {"user_id": user} for user in range(4)], start(10**6)
    for user in users:
        app.log_in(user)
    site.metadata["code_challenge_methods_supported"].pop()
    as_released(token_path)
    app = start(60_000)
    assert [app.logins.status(context=user) for user in users] == [{"wiki": True}] * 4
    with pytest.raises(di_mcp.TokenStoreError, match=FULL):
        app.log_in(ACME | ANN)
    app.log_in(GLOBEX | ANN)
    if all_at_once:
        assert app.logins.forget(**ACME) == 4
    else:
        assert [app.logins.forget(**user) for user in reversed(users)] == [1] * 4
    assert [app.logins.status(context=user) for user in users] == [{"wiki": False}] * 4
    app.log_in(ACME | ANN)


def test_an_equal_user_id_moves_nothing_into_another_tenants_share(start, token_path):
    def shares():
        return {
            key: entry.get("share") for key, entry in json.loads(token_path.read_text())["tokens"].items()
        }

    app = start(10**6)
    app.log_in(ACME | ANN)
    before = shares()
    app.log_in(GLOBEX | ANN)
    assert before.items() <= shares().items()


def test_a_save_does_not_wait_for_all_of_another_tenants(token_path, monkeypatch):
    def write(path, text, **options):
        assert everyone_waits.wait(PATIENCE)
        write_atomically(path, text, **options)

    store, everyone_waits = di_mcp.FileTokenStore(token_path), threading.Event()
    monkeypatch.setattr("di_mcp.auth.stores.write_atomically", write)
    with ThreadPoolExecutor(61) as pool:
        saves = [pool.submit(store.save, f"acme{n}", {"share": "acme"}) for n in range(60)]
        saves.append(pool.submit(store.save, "globex", {"share": "globex"}))
        eventually(lambda: all(each.running() for each in saves))
        everyone_waits.set()
    order = list(json.loads(token_path.read_text())["tokens"])
    assert len(order) == 61
    assert order.index("globex") < 30
