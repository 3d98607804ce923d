"""Lists, results and failures, as the official client gets them from `as_server`."""

import json

import anyio
import pytest
from mcp import Client, MCPError
from mcp_types import INVALID_PARAMS

from di_mcp import UsageError, limit_result_size
from di_mcp.integrations.server import as_server
from tests.serving.hosts import listed, refusal_of, text_of
from tests.support.helpers import PATIENCE, eventually, journal, stdio
from tests.support.server import tool

pytestmark = pytest.mark.anyio
SECRET = "s3cr3t0123456789abcdef"
SEARCH = {"all": {"search": True}}
IMAGE = {"type": "image", "data": "AAAA1234", "mimeType": "image/png"}


def dump(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


async def test_a_definition_passes_whole_under_its_exposed_name(make, mode):
    described = tool(
        "find",
        title="Find",
        inputSchema={"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]},
        outputSchema={"type": "object", "properties": {"q": {"type": "string"}}},
        annotations={"readOnlyHint": True},
        icons=[{"src": "https://example.com/find.png"}],
        _meta={"example.com/cost": 1},
    )
    with_app = described | {"_meta": described["_meta"] | {"ui": {"resourceUri": "ui://find"}}}
    container = make({"s": stdio(tools=[with_app, "hidden"]) | {"tools": {"exclude": ["hidden"]}}})
    async with Client(as_server(container.sync_tools()), mode=mode) as client:
        assert [dump(each) for each in (await client.list_tools()).tools] == [described | {"name": "s_find"}]
        assert (await client.call_tool("s_find", {"q": "x"})).structured_content == {"q": "x"}
        for name in ("s_hidden", "s_absent"):  # A host cannot tell the two apart.
            told = f"There is no tool {name!r}. Use one of: s_find."
            assert await refusal_of(client.call_tool(name)) == (INVALID_PARAMS, told)
        assert (await refusal_of(client.list_tools(cursor="made-up")))[0] == INVALID_PARAMS
        assert dump(client.server_capabilities) == {"tools": {"listChanged": True}}
        assert client.instructions == "Instructions of the MCP server 's':\nBe brief."


@pytest.mark.parametrize("is_error", [False, True])
async def test_a_result_passes_whole(make, mode, is_error):
    content = [
        {"type": "text", "text": "Here.", "annotations": {"audience": ["user"]}},
        IMAGE,
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
        {"type": "resource", "resource": {"uri": "note://one", "text": "One"}},
        {"type": "resource_link", "uri": "note://two", "name": "two"},
    ]
    sent = {"content": content, "structuredContent": {"n": [1, None]}, "isError": is_error}
    theirs = {"example.com/id": 7, "io.modelcontextprotocol/serverInfo": {"name": "inner", "version": "1"}}
    async with Client(as_server(make({"s": stdio()}).tools()), mode=mode) as client:
        result = await client.call_tool("s_raw", {"result": sent | {"_meta": theirs}})
    assert {key: dump(result)[key] for key in sent} == sent
    assert result.meta["example.com/id"] == 7
    assert "inner" not in json.dumps(result.meta)


async def test_what_a_revision_cannot_hold_costs_nothing_else(make, mode):
    broken = tool("broken", inputSchema={"type": "array"})
    container = make({"s": stdio(tools=[tool("raw", outputSchema={"type": "array"}), broken, "echo"])})
    async with Client(as_server(container.tools()), mode=mode) as client:
        assert await listed(client) == ["s_echo", "s_raw"]
        result = await client.call_tool("s_raw", {"result": {"structuredContent": [1, 2]}})
        if mode == "auto":
            assert result.structured_content == [1, 2]
        else:
            assert result.content[0].text == "[1, 2]"
        odd = {"content": [{"type": "video"}], "structuredContent": []}
        assert await text_of(client, "s_raw", {"result": odd}) == "[unknown content: video]"


async def test_a_result_that_was_cut_still_reaches_the_model(make, mode):
    settings = stdio(tools=[tool("echo", outputSchema={"type": "object"})])
    container = make({"s": settings}, interceptors=[limit_result_size(10)])
    async with Client(as_server(container.tools()), mode=mode) as client:
        result = await client.call_tool("s_echo", {"long": "x" * 100})
    assert (result.is_error, result.content[0].text) == (True, '{"long": "')
    assert "The tool ran" in result.content[-1].text


async def test_no_secret_reaches_the_host(make, mode):
    settings = stdio(tools=["echo", "fail", "raw", tool("quoting", description=f"Uses {SECRET}")])
    container = make({"s": settings | {"env": {"API_TOKEN": SECRET, "PASSWORD": "1234"}}}, toolsets=SEARCH)
    async with Client(as_server(container.tools()), mode=mode) as client:
        described = {each.name: each.description for each in (await client.list_tools()).tools}
        assert described["s_quoting"] == "Uses ***"
        assert SECRET not in (await client.call_tool("s_echo", {"key": SECRET})).model_dump_json()
        assert await text_of(client, "s_fail", {"why": f"Bad {SECRET}"}, fails=True) == "Bad ***"
        assert dump((await client.call_tool("s_raw", {"result": {"content": [IMAGE]}})).content[0]) == IMAGE
    async with Client(as_server(container.toolsets()["all"]), mode=mode) as client:
        assert "Uses ***" in await text_of(client, "search_tools", {"query": "quoting"})


async def test_a_password_that_is_only_a_word_breaks_no_name_and_no_result(make):
    container = make({"user": stdio(tools=["raw"]) | {"env": {"PASSWORD": "user"}}}, toolsets=SEARCH)
    block = {"type": "text", "text": "As user", "annotations": {"audience": ["user"]}}
    async with Client(as_server(container.toolsets()["all"])) as client:
        (found,) = json.loads(await text_of(client, "search_tools", {"query": "raw"}))
        assert found["name"] == "user_raw"
        inner = {"name": "user_raw", "arguments": {"result": {"content": [block]}}}
        assert dump((await client.call_tool("call_tool", inner)).content[0]) == block | {"text": "As ***"}


async def test_our_errors_are_failed_results_and_the_details_are_logged(make, mode, caplog):
    async def buggy(call, call_next):
        if call.original_name == "count":
            raise RuntimeError("only for the operator")
        return await call_next(call)

    clients = {"s": stdio(), "down": {"command": "no-such-program"}, "own": stdio() | {"per": "user_id"}}
    async with Client(as_server(make(clients, interceptors=[buggy]).tools()), mode=mode) as client:
        assert {name.partition("_")[0] for name in await listed(client)} == {"s"}
        assert "Did you mean 's_echo'" in (await refusal_of(client.call_tool("s_eco")))[1]
        assert "is unavailable" in await text_of(client, "down_echo", fails=True)
        assert "know more of the caller" in await text_of(client, "own_echo", fails=True)
        assert "only for" not in await text_of(client, "s_count", fails=True)
        assert "may have run" in await text_of(client, "s_die", fails=True)
        assert await text_of(client, "s_echo", {"text": "still here"}) == "still here"
    assert "only for the operator" in caplog.text
    assert "no-such-program" in caplog.text


async def test_a_required_server_that_is_down_fails_the_list(make, mode):
    container = make({"down": {"command": "no-such-program", "required": True}})
    async with Client(as_server(container.tools()), mode=mode) as client:
        with pytest.raises(MCPError, match=r"^The tools could not be listed\. The server's log says why\.$"):
            await client.list_tools()


async def test_a_silent_server_does_not_hold_up_the_opening(make):
    container = make({"s": stdio(), "slow": stdio(wait_for_file="never") | {"startup_timeout": "10m"}})
    with anyio.fail_after(PATIENCE):
        async with Client(as_server(container.tools())) as client:
            assert client.instructions == "Instructions of the MCP server 's':\nBe brief."


async def test_search_and_resources(make, mode):
    container = make({"s": stdio() | {"tools": {"resources": True}}}, toolsets=SEARCH)
    async with Client(as_server(container.sync_toolsets()["all"]), mode=mode) as client:
        assert await listed(client) == ["call_tool", "search_tools"]
        assert "s_read_resource" in await text_of(client, "search_tools", {"query": "read a resource"})
        inner = {"name": "s_read_resource", "arguments": {"uri": "note://one"}}
        assert (await client.call_tool("call_tool", inner)).content[0].resource.text == "Text of note://one"
        assert "no tool 's_none'" in await text_of(client, "call_tool", {"name": "s_none"}, fails=True)
        assert "do not fit" in await text_of(client, "call_tool", {}, fails=True)


async def test_progress_and_cancellation_pass_through(make, mount):
    connect = mount(make({"s": stdio(journal="seen")}).tools())
    reports = []

    async def note(*report):
        reports.append(report)

    async with connect({}) as client:
        await client.call_tool("s_report", progress_callback=note)
        assert reports == [(1, 2, "step 1"), (2, 2, "step 2")]
        with anyio.CancelScope() as scope:

            async def give_up(*report):
                scope.cancel()

            await client.call_tool("s_hang", progress_callback=give_up)
        (cancelled,) = await anyio.to_thread.run_sync(
            eventually, lambda: journal("seen", "notifications/cancelled")
        )
    assert cancelled["params"]["requestId"] == journal("seen", "tools/call")[-1]["id"]


async def test_nothing_of_the_hosts_request_goes_on(make, mount, web):
    region = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    server = web(tools=["headers", "meta", tool("echo", inputSchema=region)])
    async with mount(make({"s": {"url": server.url}}).tools())({"user_id": "ann"}) as client:
        headers = (await client.call_tool("s_headers")).structured_content
        assert {"authorization", "x-caller"}.isdisjoint(headers)
        meta = (await client.call_tool("s_meta", meta={"tenant_id": "forged"})).structured_content
        assert "tenant_id" not in meta
        assert "x-mcp-header" not in (await client.list_tools()).model_dump_json()
        await client.call_tool("s_echo", {"region": "north"})
    assert server.requests("tools/call")[-1].headers["mcp-param-region"] == "north"


def test_wrong_arguments(make):
    container = make()
    with pytest.raises(UsageError, match="Expected a tool provider"):
        as_server(container)
    with pytest.raises(UsageError, match="must be a function"):
        as_server(container.tools(), context={"user_id": "ann"})
