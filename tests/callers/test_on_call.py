"""Log records and signals name the tenant, and `di_mcp.wire` has each message."""

import gc
import logging
import re
from functools import reduce
from itertools import product

import pytest
from mcp import Client

import di_mcp
from di_mcp.integrations.functions import as_functions
from di_mcp.integrations.server import as_server
from di_mcp.transports.wire_log import WireLog
from tests.auth.mocks import Site
from tests.auth.users import CALLBACK, OwnStore, Worker
from tests.support.helpers import Heard, stdio
from tests.support.server import tool


def about(caplog, words):
    return {(each.client, each.tenant) for each in caplog.records if words in each.getMessage()}


def test_records_name_the_tenant_of_two_clients_with_one_name(saas, database, web, caplog):
    caplog.set_level(logging.DEBUG, "di_mcp")
    good, broken = web(tools=["a", {"no": "name"}]), web()
    broken.intercept = lambda exchange: exchange.respond(500)
    database.update({"acme": {"crm": {"url": good.url}}, 7: {"crm": {"url": broken.url}}})
    tools = saas({"shared": {"url": web().url}, "own": stdio() | {"per": "user_id"}}).sync_tools()
    for tenant in database:
        tools.get_tool_callbacks(context={"tenant_id": tenant, "user_id": "1"})
    tools.call("own_write", {"stderr": "100% sure\n"}, context={"tenant_id": 7, "user_id": "1"})
    tools.release(tenant_id=7)
    assert about(caplog, "skipped a malformed") == {("crm", "acme")}
    assert about(caplog, "Tenant 7: Listing tools failed") == {("crm", 7)}
    assert about(caplog, "connected with") == {("crm", "acme"), ("shared", None), ("own", "acme"), ("own", 7)}
    assert about(caplog, "Client 'crm' -> tools/list") == {("crm", "acme")}
    saas().shutdown_resources()
    assert all(hasattr(each, "tenant") for each in caplog.records if each.name.startswith("di_mcp"))


def test_a_servers_stderr_names_its_caller(make, caplog):
    caplog.set_level(logging.INFO, "di_mcp")
    container = make({"own": stdio() | {"per": "user_id"}})
    context = {"tenant_id": "acme", "user_id": "1"}
    container.sync_tools().call("own_write", {"stderr": "100% sure\n"}, context=context)
    container.shutdown_resources()
    assert about(caplog, "Tenant 'acme': 100% sure") == {("own", "acme")}


def test_every_signal_about_a_client_names_the_tenant(saas, database, web):
    database["acme"] = {"crm": {"url": web("legacy").url}}
    container = saas({"shared": {"url": web().url}})
    events = container.events()
    names = vars(events).keys() - {"tenant_changed", "reloaded"}
    heard = {name: Heard(getattr(events, name)) for name in names}
    with di_mcp.tool_context(tenant_id="acme"):
        container.sync_tools().call("crm_report")
        for what in (
            "tools/list_changed",
            "prompts/list_changed",
            "resources/list_changed",
            "resources/updated",
        ):
            container.sync_tools().call("crm_announce", {"what": what})
        for name in names - {"disconnected"}:
            sender, keywords = heard[name].next()
            assert (name, sender, keywords["tenant"]) == (name, "crm", "acme")
        container.sync_tools().release(tenant_id="acme")
        assert heard["disconnected"].next() == ("crm", {"tenant": "acme", "error": None})
        container.sync_tools().call("shared_report")
    assert heard["connected"].next()[1]["tenant"] is None
    assert [heard[name].all[-1][1]["tenant"] for name in ("tool_called", "progress")] == ["acme", "acme"]


def test_a_receiver_gets_the_keywords_that_it_takes():
    events, got = di_mcp.MCPEvents(), []
    for receiver in (lambda name: got.append(name), lambda name, *, tenant: got.append(tenant), got.append):
        events.tools_changed.connect(receiver, weak=False)
    events.tools_changed.send("crm")
    assert sorted(got, key=str) == [None, "crm", "crm"]


@pytest.mark.parametrize("records_content", [False, True])
def test_the_wire_log_has_a_line_for_each_message(connect, way, caplog, records_content):
    secret = {"headers": {"x-key": "the-real-key"}} if "url" in way else {"env": {"KEY": "the-real-key"}}
    client = connect(way, telemetry={"record_content": records_content}, change_stream=False, **secret)
    client.list_tools()
    caplog.set_level(logging.DEBUG, "di_mcp.wire")
    client.call_tool("echo", {"text": "private the-real-key"})
    sent, received = (each.getMessage() for each in caplog.records if "tools/call" in each.getMessage())
    number = re.match(r"Client 'srv' -> tools/call id=(\d+) \d+ bytes", sent)[1]
    assert re.match(rf"Client 'srv' <- tools/call result id={number} \d+ bytes in [\d.]+ ms", received)
    assert ["private ***" in line for line in (sent, received)] == [records_content] * 2
    assert "private the" not in sent + received


def test_records_of_a_models_turn_name_the_tenant(saas, database, web, caplog):
    too_deep = reduce(lambda inner, _: {"type": "object", "properties": {"a": inner}}, range(60), {})
    server = web(tools=["count", tool("odd", inputSchema=too_deep)])
    server.intercept = lambda exchange: exchange.method == "tools/call" and exchange.respond(500)
    database.update({tenant: {"crm": {"url": server.url}} for tenant in ("acme", "globex")})
    tools = saas({"shared": {"url": server.url, "tools": {"include": ["count"]}}}).sync_tools()
    for tenant in database:
        for function in as_functions(tools, context={"tenant_id": tenant, "user_id": "1"}):
            function()
    assert about(caplog, "The model is told") == set(product(["crm", "shared"], database))
    assert {tenant for _, tenant in about(caplog, "is not offered")} == set(database)


@pytest.mark.parametrize("ending", ["logout", "forget"])
@pytest.mark.parametrize("client", ["ours", "wiki"])
def test_records_of_logins_name_the_tenant(saas, database, web, caplog, ending, client):
    site, oauth = Site(web), {"per": "user_id", "redirect_uri": CALLBACK, "token_store": OwnStore()}
    site.offer_revocation()
    database[7], caller = {"wiki": site.client()}, {"tenant_id": 7, "user_id": "1"}
    worker = Worker(saas({"ours": site.client(**oauth)}, {"oauth": oauth}))
    worker.log_in(caller, client)
    site.auth.intercept = lambda exchange: exchange.respond(503)
    assert (
        worker.logins.forget(**caller) if ending == "forget" else worker.logins.logout(client, context=caller)
    )
    assert about(caplog, "not revoked") == {(client, 7)}


@pytest.mark.anyio
async def test_records_of_a_served_call_name_the_tenant(make, caplog):
    tools = make({"down": {"command": "no-such-program"}}).tools()
    async with Client(as_server(tools, context=lambda ctx: {"tenant_id": "acme"})) as host:
        await host.call_tool("down_echo")
    assert about(caplog, "is told") == {("down", "acme")}


def test_a_local_tools_failure_names_the_tenant(make, caplog):
    def divide() -> float:
        return 1 / 0

    caplog.set_level(logging.INFO, "di_mcp")
    with pytest.raises(di_mcp.ToolError):
        make(local_tools=[divide]).sync_tools().call("divide", context={"tenant_id": "acme"})
    assert about(caplog, "The local tool") == {("local", "acme")}


def test_the_wire_log_keeps_no_request_that_has_ended(connect, way, caplog):
    caplog.set_level(logging.DEBUG, "di_mcp.wire")
    client = connect(way)
    client.call_tool("count")
    logs = [each for each in gc.get_objects() if type(each) is WireLog]
    assert logs
    assert [each for log in logs for each in log.sent_requests.values() if each[0] == "tools/call"] == []
