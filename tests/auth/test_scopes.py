"""Servers that refuse a scope: at the registration, at the login, or at the exchange."""

import os
import sys
from pathlib import Path

import pytest

import di_mcp
from tests.auth.mocks import approve
from tests.auth.users import ANN, BOB
from tests.support.helpers import cli, write_config


@pytest.fixture(autouse=True)
def _offer_offline_access(site):
    site.metadata["scopes_supported"] = ["read", "notes", "offline_access"]


def asked(site):
    return [login["scope"] for login in site.logins]


def refuse_offline_access(site):
    site.login_error = lambda query: "offline_access" in query["scope"] and "invalid_scope"


def grant_only_registered_scopes(site):
    def error(query):
        registration = site.registrations[int(query["client_id"].removeprefix("registered-")) - 1]
        return set(query["scope"].split()) - set(registration.get("scope", "").split()) and "invalid_scope"

    site.login_error = error


def test_offline_access_is_added_and_registered_where_it_is_granted(connect, site):
    grant_only_registered_scopes(site)
    connect(site.person(scopes=["notes"])).ping()
    assert asked(site) == ["notes offline_access"]


@pytest.mark.parametrize("client_id", ["ours", None])
@pytest.mark.parametrize(("scopes", "scope"), [(["notes"], "notes"), ([], "read")])
def test_a_login_is_tried_again_without_offline_access(connect, site, scopes, scope, client_id):
    refuse_offline_access(site)
    connect(site.person(scopes=scopes, client_id=client_id)).ping()
    assert asked(site) == [f"{scope} offline_access", scope]
    assert len(site.registrations) == (client_id is None)


def test_a_refused_scope_may_be_named_only_in_the_description(connect, site):
    def authorize(url):
        return approve(url).replace("error=", "error=invalid_request&error_description=")

    refuse_offline_access(site)
    connect(site.client(scopes=["notes"], authorize=authorize)).ping()
    assert asked(site) == ["notes offline_access", "notes"]


def test_an_outage_at_the_exchange_is_no_refusal_of_offline_access(connect, site):
    outage = {"error": "server_error", "error_description": "The database is offline"}
    site.before_token = lambda exchange: exchange.respond(503, outage)
    with pytest.raises(di_mcp.AuthError, match="HTTP 503"):
        connect(site.person(scopes=["notes"])).ping()
    assert asked(site) == ["notes offline_access"]


def test_offline_access_may_be_refused_only_at_the_exchange(connect, site):
    refusal = {"error": "not_allowed", "error_description": "No offline tokens for this client"}
    site.before_token = lambda exchange: "offline" in asked(site)[-1] and exchange.respond(400, refusal)
    connect(site.person(scopes=["notes"])).ping()
    assert asked(site) == ["notes offline_access", "notes"]


def test_the_login_command_opens_the_browser_again(site):
    refuse_offline_access(site)
    write_config(clients={"srv": site.client(scopes=["notes"])})
    Path("browser.py").write_text("import sys, urllib.request; urllib.request.urlopen(sys.argv[1]).close()")
    done = cli(
        "login", "srv", env=os.environ | {"BROWSER": f"{Path(sys.executable).as_posix()} browser.py %s"}
    )
    assert (done.returncode, asked(site)) == (0, ["notes offline_access", "notes"]), done.stderr


@pytest.mark.parametrize(
    ("scopes", "error", "attempts"),
    [
        (["notes"], "invalid_scope", 2),
        (["offline_access"], "invalid_scope", 1),
        (["notes"], "access_denied", 1),
    ],
)
def test_a_person_is_asked_again_only_once_and_only_where_it_may_help(connect, site, scopes, error, attempts):
    site.login_error = lambda query: error
    with pytest.raises(di_mcp.AuthError, match=f"refused: {error}"):
        connect(site.person(scopes=scopes)).ping()
    assert len(site.logins) == attempts


def test_a_web_login_asks_for_exactly_the_configured_scopes(worker, site):
    refuse_offline_access(site)
    with pytest.raises(di_mcp.AuthError, match=r"Set `auth\.oauth\.scopes`"):
        worker().log_in(ANN)
    worker(oauth={"scopes": ["notes"]}).log_in(ANN)
    assert asked(site) == ["read offline_access", "notes"]


@pytest.mark.parametrize("status", [400, 403, 422])
def test_the_needed_scopes_are_registered_if_offline_access_is_refused(connect, site, status):
    site.answer_registrations(lambda wanted: (status, {}) if "offline" in wanted["scope"] else (201, wanted))
    grant_only_registered_scopes(site)
    connect(site.person(scopes=["notes"])).ping()
    assert asked(site) == ["notes"]


def test_a_client_registers_again_for_a_scope_that_it_is_refused(connect, site):
    grant_only_registered_scopes(site)
    site.tool_scope = "write"
    assert connect(site.person()).call_tool("count").text == "1"
    assert [each["scope"] for each in site.registrations] == [
        "read offline_access",
        "read offline_access write",
    ]


def test_the_shared_registration_is_widened_after_a_refused_scope(worker, site):
    grant_only_registered_scopes(site)
    app, site.tool_scope = worker(), "write"
    app.log_in(ANN)
    with pytest.raises(di_mcp.LoginRequiredError):
        app.token(ANN)
    with pytest.raises(di_mcp.AuthError, match="invalid_scope"):
        app.log_in(ANN)
    app.log_in(ANN)
    app.log_in(BOB)
    assert ("write" in site.valid[app.token(ANN)], len(site.registrations)) == (True, 2)


@pytest.mark.parametrize(
    ("metadata", "oauth", "prompt"),
    [
        ({"scopes_supported": ["offline_access"]}, {}, "consent"),
        ({}, {"scopes": ["offline_access"]}, "consent"),
        ({}, {"scopes": ["offline_access"], "login_parameters": {"prompt": "login"}}, "login"),
        ({"cloud_instance_name": "microsoftonline.com"}, {"scopes": ["offline_access"]}, None),
        ({"scopes_supported": []}, {}, None),
    ],
)
def test_offline_access_is_asked_for_with_a_consent_page(connect, site, metadata, oauth, prompt):
    site.metadata |= metadata
    connect(site.person(**oauth)).ping()
    assert site.logins[0].get("prompt") == prompt
