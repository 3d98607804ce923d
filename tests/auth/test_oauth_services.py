"""The grants for services, discovery, and the guard on OAuth's addresses."""

import socket
from pathlib import Path

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, OKPKey, RSAKey

import di_mcp
from tests.auth.mocks import Site, basic_login, sha256, token_of


@pytest.mark.parametrize("era", ["modern", "legacy"])
def test_client_credentials_with_a_secret(connect, web, token_path, era):
    site = Site(web, era)
    client = connect(site.service(), headers={"X-Tenant": "acme"})
    assert [client.call_tool("count").text for _ in range(2)] == ["1", "2"]
    (grant,) = site.grants
    assert grant.form == {"grant_type": "client_credentials", "scope": "read", "resource": site.mcp.url}
    assert basic_login(grant) == ("service", "the secret: 100%")
    assert not any("x-tenant" in exchange.fields for exchange in site.auth.exchanges)
    assert not token_path.parent.exists()


def test_the_secret_goes_in_the_form_where_only_that_is_offered(connect, site):
    site.metadata["token_endpoint_auth_methods_supported"] = ["client_secret_post"]
    connect(site.service(scopes=["only", "these"])).ping()
    (grant,) = site.grants
    assert (grant.form["client_secret"], grant.form["scope"]) == ("the secret: 100%", "only these")
    assert "authorization" not in grant.fields


@pytest.mark.parametrize(
    ("kind", "size", "algorithm"),
    [(ECKey, "P-384", "ES384"), (RSAKey, 2048, "RS256"), (OKPKey, "Ed25519", "Ed25519")],
)
def test_client_credentials_with_a_private_key(connect, site, kind, size, algorithm):
    key = kind.generate_key(size)
    Path("key.pem").write_bytes(key.as_pem(private=True))
    connect(site.service(client_secret=None, private_key_file="key.pem", key_id="key-1")).ping()
    signed = jwt.decode(site.grants[0].form["client_assertion"], key, algorithms=[algorithm])
    assert [signed.claims[name] for name in ("iss", "sub", "aud")] == ["service", "service", site.issuer]
    assert signed.header["kid"] == "key-1"


def test_an_unusable_private_key_is_a_config_error(connect, site):
    key = ECKey.generate_key("P-256")
    for keys, cause in [
        ({"private_key": "no key at all"}, "cannot be loaded"),
        ({"private_key": key.as_pem(private=False).decode()}, "cannot be loaded"),
        ({"private_key": key.as_pem(private=True).decode(), "signing_algorithm": "RS256"}, "cannot sign"),
    ]:
        with pytest.raises(di_mcp.ConfigError, match=cause):
            connect(site.service(client_secret=None, **keys)).ping()
    assert not site.grants


def test_a_workloads_assertion_is_read_for_each_token(connect, site):
    Path("jwt").write_text("first.jwt\n")
    client = connect(site.client(grant="jwt_bearer", assertion_file="jwt", issuer=site.issuer))
    client.ping()
    Path("jwt").write_text("second.jwt\n")
    site.valid.clear()
    client.ping()
    assert [grant.form["assertion"] for grant in site.grants] == ["first.jwt", "second.jwt"]


def test_a_platforms_jwt_authenticates_the_client_and_is_read_for_each_token(connect, site):
    client = connect(site.service(client_secret=None, client_assertion_file="jwt"))
    for text in ("first.jwt", "second.jwt"):
        Path("jwt").write_text(f"{text}\n")
        site.valid.clear()
        client.ping()
        assert (site.grants[-1].form["client_id"], site.grants[-1].form["client_assertion"]) == (
            "service",
            text,
        )
    assert site.grants[0].form["client_assertion_type"].endswith(":client-assertion-type:jwt-bearer")
    with pytest.raises(di_mcp.AuthError, match="They were not sent"):
        connect(site.service(client_secret=None, client_assertion_file="jwt", issuer=None)).ping()
    assert len(site.grants) == 2


def test_token_exchange_trades_the_id_token_at_the_identity_provider(connect, site, web):
    company = Site(web)
    provider = {"token_endpoint": f"{company.issuer}/token", "client_id": "app", "client_secret": "company"}
    connect(site.service(grant="token_exchange", assertion="id.token", identity_provider=provider)).ping()
    (trade,), (grant,) = company.grants, site.grants
    assert (trade.form["subject_token"], trade.form["audience"]) == ("id.token", site.issuer)
    assert (basic_login(trade), basic_login(grant)[0]) == (("app", "company"), "service")
    assert grant.form["assertion"] in company.valid


def test_a_service_steps_up_once_for_a_scope(connect, site):
    site.tool_scope = "write"
    client = connect(site.service())
    assert [client.call_tool("count").text for _ in range(2)] == ["1", "2"]
    assert [grant.form["scope"] for grant in site.grants] == ["read", "read write"]


def test_dpop_proves_the_key_on_each_request_with_the_servers_nonces(connect, site):
    proofs = []

    def claims_of(exchange):
        signed = jwt.decode(exchange.fields["dpop"], lambda part: ECKey.import_key(part.headers()["jwk"]))
        proofs.append(signed)
        return signed.claims

    def want_nonce(exchange):
        if claims_of(exchange).get("nonce") != "for-tokens":
            return exchange.respond(400, {"error": "use_dpop_nonce"}, dpop_nonce="for-tokens")
        return False

    def protect(exchange):
        if "dpop" in exchange.fields and claims_of(exchange).get("nonce") != "for-calls":
            return exchange.respond(
                401, www_authenticate='DPoP error="use_dpop_nonce"', dpop_nonce="for-calls"
            )
        return site.protect(exchange)

    site.token_type, site.before_token, site.mcp.intercept = "DPoP", want_nonce, protect
    seen = connect(site.service(dpop=True)).call_tool("headers").data
    (token,) = site.valid
    assert seen["authorization"] == f"DPoP {token}"
    assert [proofs[-1].claims[name] for name in ("htm", "htu", "ath")] == [
        "POST",
        site.mcp.url,
        sha256(token),
    ]
    assert len({proof.claims["jti"] for proof in proofs}) == len(proofs)
    assert {tuple(sorted(proof.header["jwk"])) for proof in proofs} == {("crv", "kty", "x", "y")}
    assert len({proof.header["jwk"]["x"] for proof in proofs}) == 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda exchange: exchange.respond(400, {"error": "invalid_scope"}), "refused.*invalid_scope"),
        (lambda exchange: exchange.respond(200, b"<html>"), "no usable access token"),
        (lambda exchange: exchange.respond(200, {"access_token": "a\r\nb"}), "no usable access token"),
        (lambda exchange: exchange.respond(200, b" " * 2**21), "larger than"),
        (lambda exchange: exchange.respond(307, location="/token"), "HTTP 307"),
        (lambda exchange: exchange.drop(), "OAuth request to .*/token failed"),
    ],
)
def test_a_token_endpoint_that_fails_is_an_auth_error_and_not_the_calls(connect, site, answer, cause):
    client = connect(site.service())
    client.list_tools()
    site.valid.clear()
    site.before_token = answer
    with pytest.raises(di_mcp.AuthError, match=f"'srv'.*{cause}"):
        client.call_tool("count")
    assert len(site.grants) == 2
    site.before_token = lambda exchange: False
    assert client.call_tool("count").text == "1"


@pytest.mark.parametrize(
    ("document", "key", "value", "cause"),
    [
        ("resource", "resource", "{mcp}/mc", "resource metadata is for"),
        ("resource", "resource", "{auth}/mcp", "resource metadata is for"),
        ("resource", "authorization_servers", "", "names no authorization server"),
        ("metadata", "issuer", "{auth}/other", "claims the issuer"),
        ("metadata", "token_endpoint", None, "no usable token_endpoint"),
        ("metadata", "token_endpoint", "file:///token", "no plain web URL"),
    ],
)
def test_metadata_that_does_not_fit_is_not_used(connect, site, document, key, value, cause):
    getattr(site, document)[key] = value and value.format(mcp=site.mcp.origin, auth=site.issuer)
    with pytest.raises(di_mcp.AuthError, match=cause):
        connect(site.service(issuer=site.issuer if key == "token_endpoint" else None)).ping()
    assert not site.grants


def test_configured_credentials_go_to_no_other_issuer(connect, site, web):
    other, client = Site(web), connect(site.service())
    client.ping()
    site.resource["authorization_servers"] = [other.issuer]
    site.valid.clear()
    for each in (client, connect(site.service(issuer=site.issuer))):
        with pytest.raises(di_mcp.AuthError, match=r"auth\.oauth\.issuer"):
            each.ping()
    assert not other.grants


@pytest.fixture
def public(site, proxy, monkeypatch):
    """A server that looks public. Every request ends at the mock proxy, and no name is looked up."""
    look_up = socket.getaddrinfo

    def from_table(host, *args, **options):
        if host.endswith(".invalid") and host != "inner.invalid":
            raise socket.gaierror("unknown")
        return look_up("127.0.0.1", *args, **options)

    def serve(exchange):
        return (site.protect if "//mcp.invalid" in exchange.target else site.serve)(exchange)

    def client(issuer, /, **oauth):
        site.resource = {"resource": "http://mcp.invalid/mcp", "authorization_servers": [issuer]}
        site.metadata |= {"issuer": issuer, "token_endpoint": f"{issuer}/token"}
        keys = {"url": "http://mcp.invalid/mcp", "proxy": proxy.url, "allow_insecure_http": True}
        return site.service(**{"issuer": None} | oauth) | keys

    monkeypatch.setattr(socket, "getaddrinfo", from_table)
    proxy.answer = serve
    return client


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "inner.invalid"])
def test_a_public_server_cannot_point_oauth_inwards(connect, site, proxy, public, host):
    issuer = f"http://{host}:{site.auth.port}"
    with pytest.raises(di_mcp.AuthError, match="is loopback, while the MCP server is public"):
        connect(public(issuer)).ping()
    assert all("//mcp.invalid" in exchange.target for exchange in proxy.exchanges)
    connect(public(issuer, issuer=issuer)).ping()


def test_a_redirect_of_metadata_is_checked_too(connect, site, proxy, public):
    connect(public("http://login.invalid", issuer="http://login.invalid")).ping()
    serve, inwards = proxy.answer, f"{site.issuer}/.well-known/oauth-authorization-server"
    proxy.answer = lambda each: each.respond(302, location=inwards) if "login" in each.target else serve(each)
    with pytest.raises(di_mcp.AuthError, match="is loopback"):
        connect(public("http://login.invalid")).ping()
    assert inwards not in [exchange.target for exchange in proxy.exchanges]


def test_oauth_over_plain_http_to_another_machine_needs_consent(connect, site, proxy):
    site.resource["authorization_servers"] = ["http://login.invalid"]
    proxy.answer = site.protect
    with pytest.raises(di_mcp.AuthError, match="allow_insecure_http"):
        connect(site.service(issuer=None), proxy=proxy.url).ping()
    assert not any("login.invalid" in each.target or token_of(each) for each in proxy.exchanges)


@pytest.mark.parametrize(
    ("oauth", "cause"),
    [
        ({"grant": "client_credentials", "client_id": "a"}, "needs client_secret or private_key"),
        ({"grant": "jwt_bearer"}, "needs assertion"),
        ({"grant": "on_behalf_of", "client_id": "a", "assertion": "jwt"}, "needs scopes"),
        ({"client_id": "a", "client_secret": "s", "client_assertion_file": "jwt"}, "both"),
        ({"assertion": "jwt"}, "no effect"),
        ({"client_secret": "s"}, "needs a client_id"),
        ({"client_id": "a", "client_secret": "s", "private_key": "k"}, "both"),
        ({"client_metadata_url": "https://app.invalid"}, "with a path"),
    ],
)
def test_settings_that_cannot_work_fail_at_load(oauth, cause):
    with pytest.raises(di_mcp.ConfigError, match=cause):
        di_mcp.ClientSettings(url="https://mcp.invalid", auth={"oauth": oauth})
