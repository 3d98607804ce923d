"""Token endpoints that take a secret in only one way, whatever their metadata says."""

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.auth.users import ANN

OURS = {"client_id": "ours", "client_secret": "made-up-secret"}
UNKNOWN = (401, {"error": "invalid_client"})


def way(exchange):
    in_header, in_form = "authorization" in exchange.fields, b"client_secret=" in exchange.body
    assert in_header != in_form
    return "header" if in_header else "form"


def take_only(site, wanted, refusal=UNKNOWN):
    site.before_token = lambda exchange: way(exchange) != wanted and exchange.respond(*refusal)


@pytest.mark.parametrize(
    "refusal",
    [
        UNKNOWN,
        (400, {"error": "invalid_client"}),
        (401, {"error": "unauthorized_client"}),
        (401, b""),
        (400, {"error": "invalid_request", "error_description": "client_id: Field required"}),
    ],
)
def test_the_other_way_is_tried_and_stored_with_the_login(connect, site, refusal):
    take_only(site, "form", refusal)
    connect(site.person(**OURS, issuer=site.issuer)).ping()
    site.valid.clear()
    connect(site.client(**OURS, issuer=site.issuer)).ping()
    assert [way(grant) for grant in site.grants] == ["header", "form", "form"]


def test_a_service_goes_from_the_form_to_the_header(connect, site):
    site.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    take_only(site, "header")
    client = connect(site.service())
    client.ping()
    site.valid.clear()
    client.ping()
    assert [way(grant) for grant in site.grants] == ["form", "header", "header"]


def test_a_refresh_tries_the_other_way_before_the_login_is_given_up(connect, site):
    connect(site.person(**OURS, issuer=site.issuer)).ping()
    site.valid.clear()
    take_only(site, "form")
    connect(site.client(**OURS, issuer=site.issuer)).ping()
    assert site.grant_types() == ["authorization_code", "refresh_token", "refresh_token"]


def test_a_wrong_secret_is_sent_once_in_each_way(connect, site):
    client = connect(site.service())
    client.list_tools()
    site.valid.clear()
    take_only(site, "neither")
    with pytest.raises(di_mcp.AuthError, match=r"'srv'.*refused.*invalid_client"):
        client.call_tool("count")
    assert [way(grant) for grant in site.grants] == ["header", "header", "form"]
    take_only(site, "header")
    assert client.call_tool("count").text == "1"


def test_a_client_with_no_secret_has_no_other_way(connect, site):
    site.before_token = lambda exchange: exchange.respond(*UNKNOWN)
    with pytest.raises(di_mcp.AuthError, match="invalid_client"):
        connect(site.person(client_id="ours")).ping()
    assert len(site.grants) == 1


def test_a_client_registers_for_the_form_where_both_ways_are_offered(connect, site):
    site.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_basic", "client_secret_post"]
    site.answer_registrations(lambda wanted: (201, wanted | {"client_secret": "made-up-secret"}))
    connect(site.person()).ping()
    assert [way(grant) for grant in site.grants] == ["form"]


def test_the_identity_provider_is_asked_in_the_other_way_too(connect, site, web):
    company = Site(web)
    take_only(company, "form")
    provider = {"token_endpoint": f"{company.issuer}/token", **OURS}
    connect(site.service(grant="token_exchange", assertion="id.token", identity_provider=provider)).ping()
    assert [way(grant) for grant in company.grants] == ["header", "form"]


def test_tokens_are_revoked_in_the_other_way_too(worker, site):
    site.offer_revocation()
    app = worker(oauth=OURS | {"issuer": site.issuer})
    app.log_in(ANN)
    site.auth.intercept = lambda each: site.serve(each) if way(each) == "form" else each.respond(*UNKNOWN)
    app.logins.logout("wiki", context=ANN)
    assert (site.valid, site.refreshable) == ({}, {})
