"""TLS and proxies. A name under .invalid is only ever given to the mock proxy."""

import asyncio
import base64
import hmac
import re
import ssl
from hashlib import sha256
from pathlib import Path

import httpx
import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import di_mcp
from tests.support.helpers import ROOT


@pytest.fixture
def authority():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    return authority


def serving(authority, name="127.0.0.1", wants_certificate=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    if wants_certificate:
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def test_a_private_authority_needs_the_ca_bundle(connect, web, authority):
    url = web(tls=serving(authority)).url
    with pytest.raises(di_mcp.ConnectError, match=r"tls\.ca_bundle"):
        connect({"url": url}).ping()
    connect({"url": url, "tls": {"ca_bundle": "ca.pem"}}).ping()
    connect({"url": url, "tls": {"verify": False}}).ping()


def test_a_certificate_for_another_name_is_refused(connect, web, authority):
    server = web(tls=serving(authority, "other.invalid"))
    with pytest.raises(di_mcp.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        connect({"url": server.url, "tls": {"ca_bundle": "ca.pem"}}).ping()
    assert not server.exchanges


def test_a_client_certificate_with_a_key_password(connect, web, authority):
    server, ours = web(tls=serving(authority, wants_certificate=True)), authority.issue_cert("app.invalid")
    ours.cert_chain_pems[0].write_to_path("cert.pem")
    Path("key.pem").write_bytes(
        serialization.load_pem_private_key(ours.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"open sesame"),
        )
    )
    with pytest.raises(di_mcp.ConnectError):
        connect({"url": server.url, "tls": {"ca_bundle": "ca.pem"}}).ping()
    tls = {"ca_bundle": "ca.pem", "cert": "cert.pem", "key": "key.pem"}
    for wrong in ({}, {"key_password": "wrong password"}):
        with pytest.raises(di_mcp.ConfigError, match=r"(?s)'srv'.*key_password"):
            connect({"url": server.url, "tls": tls | wrong}).ping()
    assert not server.exchanges
    connect({"url": server.url, "tls": tls | {"key_password": "open sesame"}}).ping()


@pytest.mark.parametrize("secret", [None, "the secret"])
def test_a_certificate_authenticates_an_oauth_client_that_has_no_secret(
    connect, web, site, authority, secret
):
    mutual = web(tls=serving(authority, wants_certificate=True))
    mutual.intercept = site.serve
    site.metadata["mtls_endpoint_aliases"] = {"token_endpoint": f"{mutual.origin}/token"}
    authority.issue_cert("app.invalid").private_key_and_cert_chain_pem.write_to_path("app.pem")
    connect(site.service(client_secret=secret), tls={"ca_bundle": "ca.pem", "cert": "app.pem"}).ping()
    (grant,) = site.grants
    if secret:
        assert grant.web is site.auth
    else:
        assert (grant.web, grant.form["client_id"]) == (mutual, "service")
        assert "authorization" not in grant.fields


def test_the_manuals_recipe_for_aws_signs_each_request(connect, web, monkeypatch):
    manual = (ROOT / "docs/authentication.md").read_text()
    keys = {"ACCESS_KEY_ID": "AKIDEXAMPLE", "SECRET_ACCESS_KEY": "secret", "SESSION_TOKEN": "session"}
    for name, value in (keys | {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": "none"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    recipe, server = {}, web("legacy")
    exec(manual.partition('title="aws_auth.py"\n')[2].partition("```")[0], recipe)
    client = connect({"url": server.url, "auth": {"provider": recipe["signer"]}})
    assert client.call_tool("count").text == "1"
    client.close()
    assert {each.command for each in server.exchanges} >= {"POST", "DELETE"}
    for each in server.exchanges:
        parts = dict(re.findall(r"(\w+)=([^,]+)", each.fields["authorization"]))
        names, scope = parts["SignedHeaders"], parts["Credential"].removeprefix("AKIDEXAMPLE/")
        assert (scope[9:], each.fields["x-amz-security-token"]) == (
            "eu-west-1/bedrock-agentcore/aws4_request",
            "session",
        )
        headers = "".join(f"{name}:{each.fields[name]}\n" for name in names.split(";"))
        request = "\n".join([each.command, each.path, "", headers, names, sha256(each.body).hexdigest()])
        text = "\n".join(
            ["AWS4-HMAC-SHA256", each.fields["x-amz-date"], scope, sha256(request.encode()).hexdigest()]
        )
        key = b"AWS4secret"
        for step in [*scope.split("/"), text]:
            key = hmac.digest(key, step.encode(), "sha256")
        assert parts["Signature"] == key.hex()


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY"])
def test_the_proxy_variables_are_obeyed(connect, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.url)
    connect({"url": "http://mcp.invalid/mcp"}).ping()
    assert {exchange.target for exchange in proxy.exchanges} == {"http://mcp.invalid/mcp"}


def test_loopback_goes_direct_unless_the_client_names_a_proxy(connect, web, proxy, monkeypatch):
    server = web()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    for host in ("127.0.0.1", "localhost"):
        connect({"url": f"http://{host}:{server.port}/mcp"}).ping()
    assert not proxy.exchanges
    connect({"url": server.url, "proxy": proxy.url}).ping()
    assert proxy.exchanges


@pytest.mark.parametrize("exemption", ["NO_PROXY", "no_proxy", "trust_env", None])
def test_an_exempt_host_goes_direct(connect, web, proxy, monkeypatch, exemption):
    server, host = (
        web(),
        "0.0.0.0",
    )  # Our server's address, in a spelling that the rule for loopback lacks.
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    if exemption in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(exemption, f"other.invalid, {host}")
    connect({"url": f"http://{host}:{server.port}/mcp", "trust_env": exemption != "trust_env"}).ping()
    assert (bool(server.exchanges), bool(proxy.exchanges)) == (bool(exemption), not exemption)


def test_https_is_tunnelled_also_through_a_wrapped_transport(make, web, proxy, authority, monkeypatch):
    proxy.behind, wrapped = web(tls=serving(authority, "mcp.invalid")), []

    class Counting(httpx.AsyncBaseTransport):
        def __init__(self, inner):
            self.inner, self.aclose = inner, inner.aclose

        async def handle_async_request(self, request):
            wrapped.append(request)
            return await self.inner.handle_async_request(request)

    monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("//", "//app:p%40ss@"))
    settings = {"url": "https://mcp.invalid/mcp", "tls": {"ca_bundle": "ca.pem"}, "auth": {"bearer": "ours"}}
    container = make(
        {"srv": settings},
        http_client_factory=lambda given: httpx.AsyncClient(
            transport=Counting(di_mcp.default_http_transport(given))
        ),
    )
    assert "proxy-authorization" not in container.sync_clients()["srv"].call_tool("headers").data
    tunnel = proxy.exchanges[0]
    assert (tunnel.command, tunnel.target, bool(wrapped)) == ("CONNECT", "mcp.invalid:443", True)
    assert tunnel.fields["proxy-authorization"] == f"Basic {base64.b64encode(b'app:p@ss').decode()}"
    assert "authorization" not in tunnel.fields


def test_a_proxy_that_refuses_means_nothing_was_sent(connect, proxy):
    with pytest.raises(di_mcp.ConnectError, match="proxy answered HTTP 407"):
        connect({"url": "https://mcp.invalid/mcp", "proxy": proxy.url}).call_tool("count")


def test_one_tunnel_carries_one_request_after_another(web, proxy, authority):
    proxy.behind = web(tls=serving(authority, "mcp.invalid"))
    settings = di_mcp.ClientSettings(
        url="https://mcp.invalid/mcp", proxy=proxy.url, tls={"ca_bundle": "ca.pem"}
    )

    async def post_twice():
        async with di_mcp.default_http_client(settings) as client:
            for _ in range(2):
                await client.post(
                    "https://mcp.invalid/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "ping"}
                )

    asyncio.run(post_twice())
    assert [each.command for each in proxy.exchanges] == ["CONNECT"]
