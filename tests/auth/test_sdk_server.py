"""Logins at the official SDK's authorization server, which has no default scopes here."""

import pytest

from tests.auth.mocks import approve
from tests.auth.users import ANN, BOB, CALLBACK, Worker
from tests.support import warm
from tests.support.helpers import ROOT, held_port


@pytest.fixture
def wiki(listening):
    port = held_port()
    listening([*warm.python(warm.SERVERS), ROOT / "tests/support/sdk_oauth_server.py", str(port)], port)
    return f"http://127.0.0.1:{port}"


def log_in_as(person, url):
    return approve(f"{approve(url)}&person={person}")


def test_a_person_logs_in_however_the_issuer_and_scopes_are_given(connect, wiki):
    for keys in ({}, {"scopes": ["pages"]}, {"issuer": wiki}, {"issuer": f"{wiki}/"}):
        oauth = {"authorize": lambda url: log_in_as("ann", url), **keys}
        assert connect({"url": f"{wiki}/mcp", "auth": {"oauth": oauth}}).call_tool("whoami").text == "ann"


def test_users_log_in_from_a_web_application(make, wiki):
    oauth = {"per": "user_id", "redirect_uri": CALLBACK}
    app = Worker(make({"wiki": {"url": f"{wiki}/mcp", "auth": {"oauth": oauth}}}))
    for user in (ANN, BOB):
        app.logins.finish(log_in_as(user["user_id"], app.logins.begin("wiki", context=user)), context=user)
    assert [app.tools.call("wiki_whoami", context=user).text for user in (ANN, BOB)] == ["ann", "bob"]
