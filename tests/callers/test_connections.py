"""`connections.status` and `connections.test`, as a settings page uses them."""

import sys

import pytest

import di_mcp
from tests.auth.mocks import Site
from tests.auth.test_exchange import acting, refuse
from tests.support.helpers import Heard, eventually

ACME = {"tenant_id": "acme", "user_id": "1"}
OAUTH = {"oauth": {"per": "user_id", "redirect_uri": "https://app.example.com/callback"}}


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path, monkeypatch):
    for name in ("XDG_STATE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "state"))


def refusing(web, status=401, **headers):
    server = web()
    server.intercept = lambda exchange: exchange.respond(status, b"No", "text/plain", **headers)
    return server


def test_one_call_has_every_state(saas, database, web):
    good, site, locked = web(tools=["read", "write"]), Site(web), refusing(web)
    database["acme"] = {
        "crm": {"url": good.url, "tools": {"exclude": ["write"], "approval": ["read"]}},
        "wiki": site.client(),
        "keyed": {"url": locked.url, "auth": {"bearer": "a-wrong-key"}},
        "off": {"url": good.url, "enabled": False},
        "lost": {"url": f"{good.origin}/nowhere"},
        "typo": {"uri": good.url},
    }
    clients = {"ours": {"url": good.url, "required": True}, "old": {"url": good.url, "enabled": False}}
    connections = saas(clients, OAUTH).sync_connections()
    status = connections.status(context=ACME)
    assert {name: (each.state, each.is_tenants_own) for name, each in status.items()} == {
        "ours": ("ready", False),
        "old": ("disabled", False),
        "crm": ("ready", True),
        "wiki": ("needs_login", True),
        "keyed": ("needs_credentials", True),
        "off": ("disabled", True),
        "lost": ("failed", True),
        "typo": ("failed", True),
    }
    assert status["crm"].model_dump(exclude={"state", "is_tenants_own"}) == {
        "server": "scripted 1",
        "tools": [
            {
                "name": "crm_read",
                "original_name": "read",
                "description": "The read tool.",
                "needs_approval": True,
                "hidden_by": None,
            }
        ],
        "reason": None,
        "fix": None,
    }
    assert "HTTP 404" in status["lost"].reason
    assert all(status[name].reason and status[name].fix for name in ("wiki", "keyed", "lost", "typo"))
    assert "a-wrong-key" not in repr(status)
    hidden = connections.status(context=ACME, hidden=True)["crm"].tools[1]
    assert (hidden.name, hidden.hidden_by) == ("crm_write", "tools.exclude: write")
    assert len(good.requests("tools/list")) == 2
    assert site.registrations == []
    assert list(connections.status(context={"tenant_id": "globex"})) == ["ours", "old"]


def test_an_operators_failure_has_no_address_path_or_output(saas, web, tmp_path):
    locked = refusing(web)
    clients = {
        "crash": {
            "command": sys.executable,
            "args": ["-c", "raise SystemExit('inner words')"],
            "required": True,
        },
        "absent": {"command": str(tmp_path / "program")},
        "locked": {"url": locked.url},
        "tls": {"url": "https://127.0.0.1:1/mcp", "tls": {"ca_bundle": str(tmp_path / "ca.pem")}},
    }
    status = saas(clients).sync_connections().status(context=ACME)
    assert [each.state for each in status.values()] == ["failed", "failed", "needs_credentials", "failed"]
    text = "".join(each.model_dump_json() for each in status.values())
    assert [each for each in ("127.0.0.1", tmp_path.name, "inner words", "python") if each in text] == []


def test_the_operators_settings_for_tenants_stay_out_of_a_tenants_reason(saas, database, web, tmp_path):
    gone = web()
    gone.stop()
    database["acme"] = {"crm": {"url": "https://127.0.0.1:1/mcp"}}
    for defaults in ({"tls": {"ca_bundle": str(tmp_path / "ca.pem")}}, {"proxy": gone.origin}):
        status = saas(tenants={"defaults": defaults}).sync_connections().status(context=ACME)["crm"]
        assert status.state == "failed"
        assert [each for each in (tmp_path.name, str(gone.port)) if each in status.model_dump_json()] == []


def test_a_tenants_fault_never_shows_under_the_operators_client(saas, database, web):
    server = web()
    database["acme"] = {"ours": {"url": server.url}}
    container = saas({"ours": {"url": server.url}})
    status = container.sync_connections().status(context=ACME)
    assert (status["ours"].state, status["ours"].reason) == ("ready", None)
    assert "is taken" in status["ours (the tenant's)"].reason
    with di_mcp.tool_context(**ACME):
        assert list(container.tools().failures) == ["ours (the tenant's)"]


def test_a_test_lists_the_tools_and_leaves_nothing_behind(saas, database, web):
    server = web("legacy", tools=["read", "write"])
    container = saas(tenants={"defaults": {"tools": {"exclude": ["write"]}}})
    connected = Heard(container.events().connected)
    status = container.sync_connections().test({"url": f" {server.url}\n"}, name="crm", context=ACME)
    assert [(each.name, each.hidden_by) for each in status.tools] == [
        ("crm_read", None),
        ("crm_write", "tenants.defaults.tools.exclude: write"),
    ]
    assert (status.state, server.sessions, connected.all) == ("ready", {}, [])
    eventually(lambda: not server._listener.connections)
    assert container.sync_tools().get_tool_callbacks(context=ACME) == []


@pytest.mark.parametrize("auth", [None, "oauth"])
def test_a_test_tells_oauth_from_a_key_without_registering(saas, web, tmp_path, auth):
    site, locked = Site(web), refusing(web)
    says_so = refusing(web, www_authenticate='Bearer resource_metadata="https://example.com/metadata"')
    test = saas(tenants=OAUTH).sync_connections().test
    states = [
        test({"url": each.url, "auth": auth}, context=ACME).state for each in (site.mcp, says_so, locked)
    ]
    assert states == ["needs_login", "needs_login", "needs_credentials"]
    assert test({"url": says_so.url, "auth": {"bearer": "wrong"}}, context=ACME).state == "needs_credentials"
    assert (site.auth.exchanges, (tmp_path / "state").exists()) == ([], False)


def test_a_test_reports_each_fault_of_a_definition(saas, database, web):
    server = web(tools=["x"])
    database["acme"] = {"one": {"url": server.url}}
    container = saas({"ours": {"url": server.url, "tools": {"prefix": "crm"}}}, {"max_clients": 2})
    container.sync_tools().get_tool_callbacks()

    def reason(definition, name="new"):
        status = container.sync_connections().test(definition, name=name, context=ACME)
        assert (status.state, bool(status.fix)) == ("failed", True)
        return status.reason

    assert "is taken" in reason({"url": server.url}, "ours")
    assert "names belong to another client" in reason({"url": server.url}, "crm")
    assert "command" in reason({"command": "never-run"})
    assert "url" in reason({"url": "not an address"}).lower()
    assert "not public" in reason({"url": f"https://127.0.0.2:{server.port}/mcp"})
    assert reason("just text")
    database["acme"]["two"] = {"url": server.url}
    container.events().tenant_changed.send("acme")
    assert "may have 2 clients" in reason({"url": server.url})
    assert container.sync_connections().test({"url": server.url}, name="two", context=ACME).state == "ready"


def test_a_test_needs_tenants_and_a_tenant(saas, make):
    with pytest.raises(di_mcp.ContextError, match="tenant_id"):
        saas().sync_connections().test({"url": "https://example.com/mcp"})
    with pytest.raises(di_mcp.ConfigError, match="tenant_clients"):
        make().sync_connections().test({"url": "https://example.com/mcp"}, context=ACME)


def test_a_test_judges_names_as_a_lookup_would_also_before_the_first(saas, database, web):
    ours, other, theirs = (web(tools=["a"]) for _ in range(3))
    database["acme"] = {"my wiki": {"url": theirs.url}}
    test = saas({"crm": {"url": ours.url}, "other": {"url": other.url}}).sync_connections().test
    names = ("crm_eu", "my_wiki", "my wiki")
    states = [test({"url": theirs.url}, name=name, context=ACME).state for name in names]
    assert states == ["ready", "failed", "ready"]
    assert test({"url": theirs.url}, name="my_wiki", context={"tenant_id": "globex"}).state == "ready"
    assert other.exchanges == []


def test_a_test_refuses_what_could_not_be_saved_with_oauth(saas, database, web, resolver):
    resolver["mcp.internal"] = ["127.0.0.1"]
    server = refusing(web, www_authenticate='Bearer resource_metadata="https://example.com/metadata"')
    database["acme"] = {"crm": {"url": f"http://mcp.internal:{server.port}/mcp", "auth": "oauth"}}
    connections = saas(tenants=OAUTH | {"allow": ["mcp.internal"]}).sync_connections()
    saved = connections.status(context=ACME)["crm"]
    assert saved.state == "failed"
    assert connections.test(database["acme"]["crm"], name="crm", context=ACME) == saved


def test_the_operators_headers_are_no_key_of_the_tenants(saas, database, web):
    site = Site(web)
    says_so = refusing(web, www_authenticate='Bearer resource_metadata="https://example.com/metadata"')
    database["acme"] = {"wiki": {"url": says_so.url}}
    connections = saas(tenants={"defaults": {"headers": {"x-gateway-key": "ours"}}}).sync_connections()
    assert connections.status(context=ACME)["wiki"].state == "needs_login"
    assert connections.test({"url": site.mcp.url}, context=ACME).state == "needs_login"
    refused = connections.test({"url": site.mcp.url, "headers": {"x-api-key": "theirs"}}, context=ACME)
    assert refused.state == "needs_credentials"
    assert refused.reason.startswith(site.mcp.url)


def test_only_a_user_who_can_log_in_is_told_to(saas, web):
    site, closed = Site(web), Site(web)
    says = f'Bearer resource_metadata="{closed.mcp.origin}/.well-known/oauth-protected-resource/mcp"'
    closed.mcp.intercept = lambda each: each.path == "/mcp" and each.respond(401, www_authenticate=says)
    clients = {
        "own": site.client(**OAUTH["oauth"]),
        "everyones": site.client(),
        "service": closed.service(),
        "acting": acting(closed),
    }
    status = saas(clients).sync_connections().status(context=ACME | {"token": "a.users.token"})
    assert {name: (each.state, "operator" in each.fix) for name, each in status.items()} == {
        "own": ("needs_login", False),
        "everyones": ("needs_login", True),
        "service": ("needs_credentials", True),
        "acting": ("needs_credentials", True),
    }


@pytest.mark.parametrize(
    ("code", "error", "state", "fix"),
    [
        (400, "invalid_grant", "needs_credentials", "Sign in again."),
        (503, "temporarily_unavailable", "failed", "Try again later."),
        (401, "invalid_client", "failed", "Tell the operator"),
    ],
)
def test_a_failed_exchange_says_who_can_mend_it(saas, web, code, error, state, fix):
    site = Site(web)
    refuse(site, code, error=error)
    status = saas({"crm": acting(site)}).sync_connections().status(context=ACME | {"token": "a.users.token"})
    assert (status["crm"].state, status["crm"].fix[: len(fix)]) == (state, fix)


def test_a_failed_lookup_is_the_operators_to_mend(saas):
    (status,) = saas(tenant_clients=lambda tenant: 1 / 0).sync_connections().status(context=ACME).values()
    assert (status.state, "operator" in status.fix, "ZeroDivision" in status.reason) == (
        "failed",
        True,
        False,
    )
