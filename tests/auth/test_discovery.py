"""Metadata as real providers publish it, and what an `issuer` in the settings admits."""

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.support.helpers import held_port

ROOT = "/.well-known/oauth-authorization-server"
OPENID = "/.well-known/openid-configuration"
SAYS_TO_SET_ISSUER = r"(?s)Fix: .*set `auth\.oauth\.issuer`"
FAULTS = {
    "502": lambda exchange: exchange.respond(502, b"<html>", "text/html"),
    "429": lambda exchange: exchange.respond(429),
    "403": lambda exchange: exchange.respond(403),
    "web page": lambda exchange: exchange.respond(200, b"<html>", "text/html"),
    "dropped": lambda exchange: exchange.drop(),
    "too large": lambda exchange: exchange.respond(200, b" " * 2**21),
    "invalid redirect": lambda exchange: exchange.respond(302, location="http://127.0.0.1:port/"),
    "endless redirect": lambda exchange: exchange.respond(302, location=exchange.path),
    "another's": lambda exchange: exchange.respond(
        200, {"issuer": "https://other.invalid", "resource": "https://other.invalid"}
    ),
}


def name(site, path):
    """Have the MCP server name this path of the authorization server."""
    site.resource["authorization_servers"] = [site.issuer + path]
    return site.issuer + path


def break_at_the_mcp_server(site, is_broken, fault):
    site.mcp.intercept = lambda exchange: (fault if is_broken(exchange.path) else site.protect)(exchange)


@pytest.mark.parametrize("configured", [None, "", "/"])
@pytest.mark.parametrize(("named", "claimed"), [("/", ""), ("", "/")])
def test_issuers_may_differ_by_the_roots_slash(connect, site, named, claimed, configured):
    name(site, named)
    site.metadata["issuer"] = site.added_to_answer["iss"] = site.issuer + claimed
    connect(site.person(issuer=None if configured is None else site.issuer + configured)).ping()
    assert site.grant_types() == ["authorization_code"]


def test_iss_must_have_the_metadatas_spelling(connect, site):
    site.added_to_answer["iss"] = name(site, "/")
    with pytest.raises(di_mcp.AuthError, match="`iss`"):
        connect(site.person(issuer=f"{site.issuer}/")).ping()
    assert not site.grants


def test_a_slash_after_a_path_needs_the_issuer(connect, site):
    site.publish({f"{ROOT}/realm": site.metadata | {"issuer": f"{site.issuer}/realm/"}})
    name(site, "/realm")
    with pytest.raises(di_mcp.AuthError, match=SAYS_TO_SET_ISSUER):
        connect(site.service(issuer=None)).ping()
    connect(site.service(issuer=f"{site.issuer}/realm/")).ping()


def test_a_slash_that_the_metadata_gains_costs_no_login(connect, site):
    client = connect(site.person(client_id="ours"))
    client.ping()
    site.metadata["issuer"] += "/"
    site.valid.clear()
    client.ping()
    assert site.grant_types() == ["authorization_code", "refresh_token"]


@pytest.mark.parametrize(("claimed", "configured"), [("", ""), ("", "/acme"), ("/acme", "")])
def test_the_issuer_admits_a_customers_path(connect, site, claimed, configured):
    name(site, "/acme")
    site.metadata["issuer"] = site.added_to_answer["iss"] = site.issuer + claimed
    site.publish({f"{ROOT}/acme": site.metadata})
    client = connect(site.person(issuer=site.issuer + configured))
    client.ping()
    site.valid.clear()
    client.ping()
    assert site.grant_types() == ["authorization_code", "refresh_token"]


def test_a_customers_path_is_refused_without_the_issuer(connect, site):
    name(site, "/acme")
    site.publish({f"{ROOT}/acme": site.metadata})
    with pytest.raises(di_mcp.AuthError, match=SAYS_TO_SET_ISSUER):
        connect(site.person()).ping()
    assert not site.logins


def test_a_path_for_all_customers_gives_way_to_the_issuers_own(connect, site):
    name(site, "/organizations/v2.0")
    template = {"issuer": f"{site.issuer}/{{tenantid}}/v2.0", "token_endpoint": f"{site.issuer}/for-all"}
    own = site.metadata | {"issuer": f"{site.issuer}/acme/v2.0"}
    site.publish({f"/organizations/v2.0{OPENID}": template, f"/acme/v2.0{OPENID}": own})
    connect(site.service(issuer=own["issuer"])).ping()
    assert site.grant_types() == ["client_credentials"]


@pytest.mark.parametrize("path", ["/globex", "/acme-2"])
def test_the_issuer_does_not_admit_another_customer(connect, site, path):
    theirs = site.metadata | {"issuer": name(site, path)}
    site.publish({ROOT + path: theirs, f"{ROOT}/acme": site.metadata | {"issuer": f"{site.issuer}/acme"}})
    with pytest.raises(di_mcp.AuthError, match="the server names the authorization server"):
        connect(site.service(issuer=f"{site.issuer}/acme")).ping()
    assert not site.grants


@pytest.mark.parametrize("endpoint", ["authorization", "token", "registration", "revocation"])
def test_a_path_that_the_server_chose_cannot_lead_to_another_host(connect, site, web, endpoint):
    other = Site(web)
    name(site, "/uploads")
    planted = site.metadata | {f"{endpoint}_endpoint": f"{other.issuer}/token"}
    site.publish({f"/uploads{OPENID}": planted})
    with pytest.raises(di_mcp.AuthError, match="publishes no metadata"):
        connect(site.person(issuer=site.issuer)).ping()
    assert (site.logins, other.auth.exchanges) == ([], [])


@pytest.mark.parametrize("methods", [None, []])
def test_the_issuer_admits_metadata_that_omits_pkce(connect, site, methods):
    site.metadata["code_challenge_methods_supported"] = methods
    with pytest.raises(di_mcp.AuthError, match=SAYS_TO_SET_ISSUER):
        connect(site.person()).ping()
    connect(site.person(issuer=site.issuer)).ping()
    assert [login["code_challenge_method"] for login in site.logins] == ["S256"]


def test_the_issuer_does_not_admit_metadata_that_rules_s256_out(connect, site):
    site.metadata["code_challenge_methods_supported"] = ["plain"]
    with pytest.raises(di_mcp.AuthError, match="does not offer PKCE with S256"):
        connect(site.person(issuer=site.issuer)).ping()
    assert not site.logins


@pytest.mark.parametrize("has_well_known", [True, False])
@pytest.mark.parametrize("address", ["{mcp}/404", "{mcp}/502", "{closed}/metadata", "/metadata", "http://[x"])
def test_the_issuer_admits_a_broken_metadata_address(connect, site, address, has_well_known):
    address = address.format(mcp=site.mcp.origin, closed=f"http://127.0.0.1:{held_port()}")
    site.resource["resource"] = site.mcp.origin

    def protect(exchange):
        if exchange.path[1:].isdigit():
            return exchange.respond(int(exchange.path[1:]))
        if "/.well-known/" in exchange.path and not has_well_known:
            return exchange.respond(404)
        if exchange.path == "/mcp" and "authorization" not in exchange.fields:
            return exchange.respond(401, www_authenticate=f'Bearer resource_metadata="{address}"')
        return site.protect(exchange)

    site.mcp.intercept = protect
    with pytest.raises(di_mcp.AuthError, match=SAYS_TO_SET_ISSUER):
        connect(site.service(issuer=None)).ping()
    connect(site.service()).ping()
    assert [grant.form["resource"] for grant in site.grants] == [
        site.mcp.origin if has_well_known else site.mcp.url
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_discovery_goes_on_past_an_address_that_fails(connect, site, fault):
    break_at_the_mcp_server(site, lambda path: path.endswith("resource/mcp"), FAULTS[fault])
    metadata = site.metadata | {"issuer": name(site, "/realm")}
    site.publish(
        {f"{ROOT}/realm": FAULTS[fault], f"{OPENID}/realm": FAULTS[fault], f"/realm{OPENID}": metadata}
    )
    connect(site.service()).ping()
    assert site.grant_types() == ["client_credentials"]


def test_an_outage_is_named_if_no_address_has_the_metadata(connect, site):
    site.publish({ROOT: FAULTS["502"]})
    with pytest.raises(di_mcp.AuthError, match=rf"(?s){ROOT} answered HTTP 502.*Try again later"):
        connect(site.service()).ping()


def test_an_outage_is_no_reason_to_guess_the_endpoints(connect, site):
    break_at_the_mcp_server(site, lambda path: "protected-resource" in path, FAULTS["502"])
    with pytest.raises(di_mcp.AuthError, match="HTTP 502"):
        connect(site.service(issuer=None)).ping()
    assert "/token" not in [exchange.path for exchange in site.mcp.exchanges]


def test_an_outage_is_not_taken_for_a_new_authorization_server(connect, site):
    client = connect(site.person())
    client.ping()
    site.valid.clear()
    site.resource = site.metadata | {"issuer": site.mcp.origin}  # Now at each well-known path that works.
    break_at_the_mcp_server(site, lambda path: "protected-resource" in path, FAULTS["502"])
    with pytest.raises(di_mcp.AuthError, match="HTTP 502"):
        client.ping()
    assert len(site.logins) == 1


def test_a_refresh_keeps_its_resource_while_the_metadata_is_down(connect, site):
    site.resource["resource"] = site.mcp.origin
    client = connect(site.person(issuer=site.issuer))
    client.ping()
    site.valid.clear()
    break_at_the_mcp_server(site, lambda path: "/.well-known/" in path, FAULTS["502"])
    client.ping()
    assert [grant.form["resource"] for grant in site.grants] == [site.mcp.origin] * 2


@pytest.mark.parametrize("is_down", ["the resource's", "the customer's"])
def test_a_refresh_keeps_its_token_endpoint_while_metadata_is_down(connect, site, is_down):
    name(site, "/acme")
    answers = {
        f"{ROOT}/acme": site.metadata,
        ROOT: site.metadata | {"token_endpoint": f"{site.issuer}/token?all"},
    }
    site.publish(answers)
    site.before_token = lambda x: x.path.endswith("?all") and x.respond(400, {"error": "invalid_grant"})
    connect(site.person(issuer=site.issuer)).ping()
    site.valid.clear()
    if is_down == "the customer's":
        answers[f"{ROOT}/acme"] = FAULTS["502"]
    else:
        break_at_the_mcp_server(site, lambda path: "/.well-known/" in path, FAULTS["502"])
    connect(site.client(issuer=site.issuer)).ping()
    assert [grant.path for grant in site.grants] == ["/token", "/token"]


def test_a_server_with_no_metadata_at_all_is_its_own_authorization_server(connect, site):
    def serve(exchange):
        if "/.well-known/" in exchange.path:
            return exchange.respond(404)
        return (site.protect if exchange.path == "/mcp" else site.serve)(exchange)

    site.mcp.intercept = serve
    connect(site.person()).ping()
    assert (site.grant_types(), len(site.registrations), site.auth.exchanges) == (
        ["authorization_code"],
        1,
        [],
    )
