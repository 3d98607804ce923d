"""Each caller's own list, and news of its changes."""

import pytest
from mcp import Client, MCPError

import di_mcp
from di_mcp import MCPSettings
from di_mcp.integrations.server import as_server
from tests.auth.mocks import Site
from tests.auth.users import ANN, BOB, CALLBACK, OwnStore, Worker
from tests.serving.hosts import Changes, listed, refusal_of, text_of
from tests.support.helpers import cli, journal, stdio, write_config
from tests.support.server import tool

pytestmark = pytest.mark.anyio


async def test_each_user_has_a_private_list_and_instructions(make, mount, mode):
    container = make(
        {"open": stdio(tools=["echo"]), "admin": stdio(tools=["count"])},
        caller_filter=lambda info, tool, context: info.name == "open" or context["role"] == "admin",
    )
    connect = mount(container.tools())
    async with connect({"role": "admin"}) as admin, connect({"role": "viewer"}) as viewer:
        assert await listed(admin) == ["admin_count", "open_echo"]
        assert await listed(viewer) == ["open_echo"]
        assert ("'admin'" in admin.instructions, "'admin'" in viewer.instructions) == (True, False)
        assert await text_of(admin, "admin_count") == "1"
        _, told = await refusal_of(viewer.call_tool("admin_count"))
        assert told.startswith("There is no tool 'admin_count'.")
        assert "caller_filter" not in told
        assert mode == "legacy" or '"cacheScope":"private"' in (await viewer.list_tools()).model_dump_json(
            by_alias=True, exclude_unset=True
        )


async def test_a_users_token_goes_only_where_the_config_sends_it_and_is_masked(make, mount, web):
    server, token = web(), "t0ken0123456789abcdef"
    container = make({"s": {"url": server.url, "headers": {"Authorization": "Bearer ${context:token}"}}})

    async def look_up(ctx):
        return {"token": token}

    async with mount(container.tools(), look_up)({}) as host:
        assert (await host.call_tool("s_headers")).structured_content["authorization"] == "Bearer ***"
    assert server.requests("tools/call")[-1].headers["authorization"] == f"Bearer {token}"


async def test_each_user_has_their_own_login(make, mount, web):
    site = Site(web)
    worker = Worker(make({"wiki": site.client(per="user_id", redirect_uri=CALLBACK, token_store=OwnStore())}))
    worker.log_in(ANN)
    connect = mount(worker.tools)
    async with connect(ANN) as ann, connect(BOB) as bob:
        assert (await ann.call_tool("wiki_headers")).structured_content["authorization"] == "Bearer ***"
        assert await listed(bob) == []
        assert "has to log in to the server 'wiki'" in await text_of(bob, "wiki_headers", fails=True)


async def test_a_request_whose_caller_is_unknown_is_refused(make, mode, caplog):
    callers = [{}]
    server = as_server(make({"s": stdio(journal="seen")}).tools(), context=lambda ctx: callers[0])
    async with Client(server, mode=mode) as host:
        for callers[:] in (["ann"], []):
            with pytest.raises(MCPError, match="The caller could not be identified"):
                await host.call_tool("s_count")
    assert journal("seen", "tools/call") == []
    assert "returned str, not a mapping" in caplog.text


async def test_only_the_user_whose_list_changed_is_told(make, mount):
    connect = mount(make({"s": stdio(tools=["add_tool"]) | {"per": "user_id"}}).tools())
    anns, bobs = Changes(), Changes()
    async with (
        connect({"user_id": "ann"}, message_handler=anns.on_message) as ann,
        connect({"user_id": "bob"}, message_handler=bobs.on_message) as bob,
        anns.listen(ann),
        bobs.listen(bob),
    ):
        assert await listed(ann) == await listed(bob) == ["s_add_tool"]
        await ann.call_tool("s_add_tool", {"name": "anns"})
        await anns.next()
        assert (await listed(ann), await listed(bob)) == (["s_add_tool", "s_anns"], ["s_add_tool"])
        assert bobs.count == 0
        await bob.call_tool("s_add_tool", {"name": "bobs"})
        await bobs.next()
        assert (await listed(ann), anns.count) == (["s_add_tool", "s_anns"], 1)


async def test_a_tenant_has_its_own_servers_and_hears_of_new_ones(make, mount, web):
    database = {"acme": {"crm": {"url": web(tools=["echo"]).url}}}
    container = make(tenant_clients=lambda tenant: database.get(tenant, {}), tenants={"allow": ["127.0.0.1"]})
    connect, acmes, others = mount(container.tools()), Changes(), Changes()
    async with (
        connect({"tenant_id": "acme"}, message_handler=acmes.on_message) as acme,
        connect({"tenant_id": "globex"}, message_handler=others.on_message) as globex,
        acmes.listen(acme),
        others.listen(globex),
    ):
        assert (await listed(acme), await listed(globex)) == (["crm_echo"], [])
        assert await text_of(acme, "crm_echo", {"text": "hi"}) == "hi"
        assert "crm_echo" in (await refusal_of(globex.call_tool("crm_echo")))[1]
        database["acme"] = {}
        container.events().tenant_changed.send("acme")
        await acmes.next()
        assert (await listed(acme), others.count) == ([], 0)


async def test_a_reload_of_a_toolset_is_announced(make, mode):
    clients = {"s": stdio(tools=["echo", "count"])}
    write_config(clients=clients, toolsets={"few": {"include": ["echo"]}})
    container, changes = make(settings=MCPSettings.load()), Changes()
    server = as_server(container.toolsets()["few"])
    async with Client(server, mode=mode, message_handler=changes.on_message) as host, changes.listen(host):
        assert await listed(host) == ["s_echo"]
        write_config(clients=clients, toolsets={"few": {"include": ["count"]}})
        di_mcp.reload(container)
        await changes.next()
        assert await listed(host) == ["s_count"]


async def test_a_lazy_server_starts_at_the_first_call_and_its_live_list_is_announced(make):
    write_config(clients={"s": stdio(tools=["count"])})
    assert cli("lock").returncode == 0
    live = stdio(tools=["count", tool("new")], journal="seen")
    write_config(clients={"s": live | {"lazy": True}}, lock={"mode": "warn"})
    server, changes = as_server(make(settings=MCPSettings.load()).tools()), Changes()
    async with Client(server, message_handler=changes.on_message) as host, changes.listen(host):
        assert (await listed(host), journal("seen")) == (["s_count"], [])
        assert await text_of(host, "s_count") == "1"
        await changes.next()
        assert await listed(host) == ["s_count", "s_new"]
