"""Which addresses a stranger may have us connect to. Only the pure checks name any beyond loopback."""

import httpx
import pytest

import di_mcp
from di_mcp.addresses import AddressGuard, AddressRefusedError
from tests.auth.mocks import Proxy, Site
from tests.support.helpers import names

ACME = {"tenant_id": "acme"}
INNER = (
    "0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 "
    "169.254.169.254 172.16.0.1 172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 "
    "255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:169.254.169.254 ::ffff:0:10.0.0.1 "
    "64:ff9b::10.0.0.1 64:ff9b:1::1 2001::1 2002:a00:1:: fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 "
    "fe90::1 febf::1 fec0::1 ff02::1 2130706433 0x7f.1 010.0.0.1 "
)


@pytest.mark.parametrize("address", INNER.split())
def test_an_address_that_is_not_public_is_refused_without_being_named(address):
    with pytest.raises(AddressRefusedError, match="not public") as caught:
        AddressGuard([]).check("example.com", address)
    assert address not in str(caught.value)


def test_public_and_allowed_addresses_pass_and_their_neighbours_do_not():
    def passes(host, address):
        try:
            guard.check(host, address)
        except AddressRefusedError:
            return False
        return True

    guard = AddressGuard(["10.2.0.0/16", "MCP.internal", "fd00::1"])
    allowed = [
        "93.184.215.14",
        "172.32.0.1",
        "2606:2800::1",
        "64:ff9b::93.184.215.14",
        "10.2.3.4",
        "::ffff:10.2.3.4",
        "fd00::1",
    ]
    assert [each for each in [*allowed, "10.3.0.1", "fd00::2"] if passes("example.com", each)] == allowed
    assert [passes(host, "10.9.9.9") for host in ("mcp.internal.", "x.mcp.internal")] == [True, False]


def test_an_operators_server_counts_as_far_out_as_it_ever_was():
    guard = AddressGuard([], trusted_server="example.com")
    guard.check_server("example.com", "10.0.0.1")
    guard.check("login.internal", "10.0.0.2")
    for address in ("93.184.215.14", "10.0.0.1"):
        guard.check_server("example.com", address)
    with pytest.raises(AddressRefusedError, match="is private, while the MCP server is public"):
        guard.check("example.com", "10.0.0.1")


@pytest.mark.parametrize(
    "entry", ["https://mcp.internal", "mcp.internal:8080", "*.internal", "10.2.0.0/33", "10.2"]
)
def test_a_mistaken_entry_of_allow_is_refused(entry):
    with pytest.raises(di_mcp.ConfigError, match=r"tenants\.allow"):
        di_mcp.MCPSettings(tenants={"allow": [entry]})


def failure_of(container):
    tools = container.sync_tools()
    with di_mcp.tool_context(**ACME):
        assert names(tools) == []
        return str(tools.failures["crm"])


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("127.0.0.1", "is loopback"),
        ("[::ffff:127.0.0.1]", "is loopback"),
        ("inner.test", "is loopback"),
        ("unknown.test", "does not resolve"),
    ],
)
def test_a_tenants_server_must_be_public(saas, database, web, resolver, host, words):
    server, resolver["inner.test"] = web(), ["127.0.0.1"]
    database["acme"] = {"crm": {"url": f"http://{host}:{server.port}/mcp"}}
    failure = failure_of(saas(tenants={"allow": []}))
    assert (words in failure, "tenants.allow" in failure, server.exchanges) == (True, True, [])


def wrapping(settings):
    return httpx.AsyncClient(transport=di_mcp.default_http_transport(settings))


@pytest.mark.parametrize("factory", [None, wrapping])
def test_the_address_that_is_really_connected_to_is_checked(saas, database, web, resolver, factory):
    server, resolver["rebinding.test"] = web(), ["127.0.0.2", "127.0.0.1"]
    database["acme"] = {"crm": {"url": f"http://rebinding.test:{server.port}/mcp"}}
    failure = failure_of(saas(tenants={"allow": "127.0.0.2"}, http_client_factory=factory))
    assert ("its address is loopback" in failure, server.exchanges) == (True, [])


def test_an_allowed_name_is_reached(saas, database, web, resolver):
    resolver["inner.test"] = ["127.0.0.1"]
    database["acme"] = {"crm": {"url": f"http://inner.test:{web(tools=['a']).port}/mcp"}}
    assert names(saas(tenants={"allow": "inner.test"}).sync_tools(), context=ACME) == ["crm_a"]


def test_a_redirect_leads_nowhere_else(saas, database, web, resolver):
    server, inner, resolver["outer.test"] = web(), web(), ["127.0.0.1"]
    server.intercept = lambda exchange: exchange.respond(307, location=inner.url)
    database["acme"] = {"crm": {"url": f"http://outer.test:{server.port}/mcp"}}
    assert ("another origin" in failure_of(saas(tenants={"allow": "outer.test"})), inner.exchanges) == (
        True,
        [],
    )


def test_behind_a_proxy_or_another_transport_the_name_is_checked_first(saas, database, web, resolver):
    proxy, server = Proxy(web), web()
    resolver.update({"inner.test": ["127.0.0.1"], "allowed.test": ["127.0.0.2"]})
    database["acme"] = {"crm": {"url": f"http://inner.test:{server.port}/mcp"}}
    behind_proxy = {"allow": "127.0.0.2", "defaults": {"proxy": proxy.url}}
    for container in (
        saas(tenants=behind_proxy),
        saas(tenants={"allow": []}, http_client_factory=lambda settings: httpx.AsyncClient()),
    ):
        assert "is loopback" in failure_of(container)
    assert (proxy.exchanges, server.exchanges) == ([], [])
    database["acme"] = {"crm": {"url": "http://allowed.test/mcp"}}
    assert saas(tenants=behind_proxy).sync_tools().call("crm_count", context=ACME).text == "1"


def test_oauth_of_an_operators_client_checks_the_connection_too(connect, web, resolver, monkeypatch):
    # No test may reach a public server, so one loopback address plays the part.
    monkeypatch.setattr("di_mcp.addresses.zone_of", lambda address: type(zone)(address == "127.0.0.3"))
    zone, site = di_mcp.addresses.Zone.PUBLIC, Site(web)
    resolver["login.test"] = ["127.0.0.2", "127.0.0.2", "127.0.0.3"]
    site.resource["authorization_servers"] = [f"http://login.test:{site.auth.port}"]
    with pytest.raises(di_mcp.AuthError, match="its address is private, while the MCP server is public"):
        connect(site.service(issuer=None), allow_insecure_http=True).ping()
