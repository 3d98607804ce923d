"""The authorization code grant, `login` and `logout`."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import httpx
import pytest

import di_mcp
from tests.auth.mocks import Site, approve
from tests.support import warm
from tests.support.helpers import cli, eventually, held_port, write_config


def test_a_person_authorizes_once_and_the_service_uses_it(connect, site):
    service = connect(site.client())
    with pytest.raises(di_mcp.LoginRequiredError, match="`di-mcp login srv`"):
        service.ping()
    assert not site.auth.exchanges
    connect(site.person()).ping()
    service.ping()
    (login,), (registration,) = site.logins, site.registrations
    assert (login["client_id"], login["scope"], login["resource"]) == ("registered-1", "read", site.mcp.url)
    assert registration["redirect_uris"] == [login["redirect_uri"]]
    assert site.grant_types() == ["authorization_code"]


def test_the_client_id_is_configured_or_a_document_before_it_is_registered(connect, site):
    document = "https://app.invalid/client.json"
    connect(site.person(client_metadata_url=document, token_store=di_mcp.MemoryTokenStore())).ping()
    site.metadata["client_id_metadata_document_supported"] = True
    connect(site.person(client_metadata_url=document)).ping()
    connect(site.person(client_metadata_url=document, client_id="ours")).ping()
    assert [login["client_id"] for login in site.logins] == ["registered-1", document, "ours"]


@pytest.mark.parametrize(
    ("metadata", "answer", "cause"),
    [
        ({"code_challenge_methods_supported": None}, {}, "PKCE"),
        ({"registration_endpoint": None}, {}, r"auth\.oauth\.client_id"),
        ({"authorization_endpoint": "javascript:alert(1)"}, {}, "no plain web URL"),
        ({"authorization_response_iss_parameter_supported": True}, {}, "`iss`"),
        ({}, {"iss": "another", "error": "misleading"}, "`iss`"),
        ({}, {"state": "another"}, "`state`"),
        ({}, {"error": "access_denied"}, "refused: access_denied"),
    ],
)
def test_a_login_that_cannot_be_trusted_redeems_no_code(connect, site, metadata, answer, cause):
    site.metadata |= metadata
    site.added_to_answer = answer
    with pytest.raises(di_mcp.AuthError, match=cause) as caught:
        connect(site.person()).ping()
    assert "misleading" not in str(caught.value)
    assert not site.grants


def test_a_missing_scope_is_stepped_up_or_named_in_the_login_command(connect, site):
    person, service = connect(site.person()), connect(site.client())
    person.ping()
    site.tool_scope = "write"
    with pytest.raises(di_mcp.LoginRequiredError, match="`di-mcp login srv --scope write`"):
        service.call_tool("count")
    assert (person.call_tool("count").text, service.call_tool("count").text) == ("1", "2")
    assert [login["scope"] for login in site.logins] == ["read", "read write"]
    assert len(site.registrations) == 1


def test_a_new_authorization_server_sees_nothing_from_the_old_one(connect, site, web):
    client, other = connect(site.person()), Site(web)
    client.ping()
    site.resource["authorization_servers"], site.valid = [other.issuer], other.valid
    client.ping()
    assert (other.grant_types(), len(other.registrations)) == (["authorization_code"], 1)


@pytest.fixture
def slow_person():
    """Is at the login page until `is_back` is set."""

    def person(url):
        assert person.is_back.wait(60)
        return approve(url)

    person.is_back = threading.Event()
    yield person
    person.is_back.set()


def timeout_of(work):
    with pytest.raises(TimeoutError) as caught:
        work()
    return str(caught.value)


@pytest.mark.parametrize("transport", ["http", "sse"])
def test_a_start_that_times_out_says_that_a_login_is_pending(connect, site, slow_person, transport):
    client = connect(site.client(authorize=slow_person), transport=transport, startup_timeout=0.5)
    eventually(lambda: "a login was pending.\nFix: Finish the login" in timeout_of(client.ping))
    slow_person.is_back.set()
    eventually(lambda: site.valid)
    assert len(site.logins) == 1


def test_a_call_that_times_out_says_that_a_login_is_pending(connect, site, slow_person):
    connect(site.person()).ping()
    client, site.tool_scope = connect(site.client(authorize=slow_person)), "write"
    hurried = partial(client.call_tool, "count", timeout=0.2)
    eventually(lambda: "a login was pending" in timeout_of(hurried))
    slow_person.is_back.set()
    assert (client.call_tool("count").text, len(site.logins)) == ("1", 2)
    site.mcp.intercept = lambda exchange: exchange.hold()
    assert "login" not in timeout_of(hurried)


def test_a_stream_that_does_not_open_says_that_a_login_is_pending(connect, site, slow_person):
    connect(site.person()).ping()
    client = connect(site.client(authorize=slow_person), timeout=0.2)
    client.start()
    site.valid.clear()
    site.refreshable.clear()
    eventually(lambda: "a login was pending" in timeout_of(partial(client.listen, "demo://note")))


def test_login_opens_the_browser_and_logout_forgets(connect, site, token_path):
    write_config(clients={"srv": site.client()})
    visit = "import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).close()"
    Path("browser.py").write_text(visit)
    done = cli(
        "login",
        "srv",
        "--scope",
        "write",
        env=os.environ | {"BROWSER": f"{Path(sys.executable).as_posix()} browser.py %s"},
    )
    assert (done.returncode, done.stdout) == (0, "Logged in to srv.\n"), done.stderr
    assert site.logins[0]["scope"] == "read write"
    connect(site.client()).ping()
    assert cli("logout", "srv").stdout == "Logged out of srv.\n"
    assert "refresh-" not in token_path.read_text()
    with pytest.raises(di_mcp.LoginRequiredError):
        connect(site.client()).ping()


def test_login_prints_the_address_and_ignores_stray_requests(site):
    redirect_uri = f"http://127.0.0.1:{held_port()}/back"
    write_config(clients={"srv": site.client(client_id="ours", redirect_uri=redirect_uri)})
    command = [*warm.python(), "-m", "di_mcp", "login", "srv", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as login:
        try:
            landing = approve(next(line for line in login.stderr if line.startswith("http")).strip())
            assert httpx.get(f"{redirect_uri}?code=forged&state=guess", verify=False).status_code == 404
            assert httpx.get(landing, verify=False).status_code == 200
            assert login.wait(30) == 0
        finally:
            login.kill()
    assert site.grants[0].form["redirect_uri"] == redirect_uri


@pytest.mark.parametrize(
    ("name", "cause"),
    [("servic", "Did you mean 'service'"), ("service", "needs no login"), ("open", "not use OAuth")],
)
def test_login_refuses_a_client_that_has_none(site, name, cause):
    write_config(clients={"service": site.service(), "open": {"url": site.mcp.url}})
    done = cli("login", name, "--no-browser")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr


def test_login_refuses_an_authorize_that_is_no_function(site):
    write_config(clients={"srv": site.client(authorize="os:sep")})
    done = cli("login", "srv")
    assert (done.returncode, "authorize is not callable" in done.stderr) == (2, True), done.stderr
    assert site.registrations == []
