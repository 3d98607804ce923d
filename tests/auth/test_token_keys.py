"""`token_keys`: what is stored is encrypted, and what cannot be read is kept."""

import json
import shutil
from pathlib import Path

import pytest

import di_mcp
from tests.auth.users import ANN, BOB

OLD, NEW = "the old key, which is long enough to be one", "the new key, which is long enough to be one"


def test_nothing_in_the_store_is_plain(worker, site, store):
    app = worker({"service": site.service(token_store=store)}, token_keys=[OLD])
    app.log_in(ANN)
    app.callback(BOB)
    site.tool_scope = "write"
    with pytest.raises(di_mcp.LoginRequiredError):
        app.token(ANN)
    app.container.sync_clients()["service"].ping()
    assert {tuple(json.loads(text)) for text in store.texts.values()} == {("encrypted_v1",)}
    assert [word for word in ("access-", "refresh-", "registered-", "http:") if store.holding(word)] == []


def test_an_entry_that_is_read_is_encrypted_again_with_the_first_key(worker, site):
    worker().log_in(ANN)
    worker(token_keys=OLD).log_in(BOB)
    both = worker(token_keys=[NEW, OLD])
    assert [both.token(ANN), both.token(BOB)] == list(site.valid)
    assert [worker(token_keys=[NEW]).token(user) for user in (ANN, BOB)] == list(site.valid)
    assert site.grant_types() == ["authorization_code"] * 2
    with pytest.raises(di_mcp.LoginRequiredError):
        worker(token_keys=[OLD]).token(ANN)


@pytest.mark.parametrize(
    ("name", "key"), [("tokens-v1.json", NEW), ("tokens-v1-encrypted.json", OLD)], ids=["plain", "encrypted"]
)
def test_a_file_of_a_release_opens(make, proxy, name, key):
    shutil.copy(Path(__file__).with_name(name), "tokens.json")
    client = {"url": "http://mcp.invalid/mcp", "auth": {"oauth": {"token_store_file": "tokens.json"}}}
    container = make({"srv": client | {"proxy": proxy.url, "allow_insecure_http": True}}, token_keys=[key])
    assert container.sync_tools().call("srv_headers").data["authorization"] == "Bearer stored-access-token"


@pytest.mark.parametrize("keys", [[NEW], []], ids=["wrong", "missing"])
def test_an_entry_that_no_key_opens_shows_as_logged_out_and_stays_until_a_new_login(worker, store, keys):
    right, wrong = worker(token_keys=[OLD]), worker(token_keys=keys)
    right.log_in(ANN)
    first, callback, before = right.token(ANN), right.callback(BOB), store.texts.copy()
    assert wrong.logins.status(context=ANN) == {"wiki": False}
    with pytest.raises(di_mcp.LoginRequiredError, match="a key that is not in `token_keys`") as caught:
        wrong.token(ANN)
    with pytest.raises(di_mcp.AuthError):
        wrong.logins.finish(callback, context=BOB)
    assert (store.texts, NEW in str(caught.value)) == (before, False)
    right.logins.finish(callback, context=BOB)
    wrong.log_in(ANN)
    assert right.token(BOB) != first
    assert wrong.token(ANN) != first


def test_after_a_lost_key_a_logout_lets_the_user_start_again(worker, caplog):
    old, new = worker(token_keys=[OLD]), worker(token_keys=[NEW])
    old.log_in(ANN)
    old.log_in(BOB)
    new.logins.logout("wiki", context=ANN)
    assert "not revoked: they could not be read" in caplog.text
    new.log_in(ANN)
    assert new.token(ANN) != old.token(BOB)


@pytest.mark.parametrize("tampering", ["swapped", "cut", "no text"])
def test_an_entry_opens_only_whole_and_under_its_own_store_key(worker, store, tampering):
    app = worker(token_keys=[OLD])
    plain = worker()
    plain.log_in(ANN)
    plain.log_in(BOB)
    anns, bobs = store.holding("access-")
    assert worker(token_keys=[OLD]).token(ANN) != worker(token_keys=[OLD]).token(BOB)
    sealed = json.loads(store.texts[bobs])["encrypted_v1"]
    forged = {"swapped": json.loads(store.texts[anns])["encrypted_v1"], "cut": sealed[:8], "no text": 5}
    store.texts[bobs] = json.dumps({"encrypted_v1": forged[tampering]})
    with pytest.raises(di_mcp.LoginRequiredError, match="a key that is not in `token_keys`"):
        app.token(BOB)
    assert app.token(ANN)


def test_a_short_key_is_refused_and_not_shown():
    with pytest.raises(di_mcp.ConfigError, match=r"(?s)token_keys.*32 characters.*openssl rand") as caught:
        di_mcp.MCPSettings(token_keys=[OLD, "hunter2-hunter2"])
    assert "hunter2" not in str(caught.value)
