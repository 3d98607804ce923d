"""`tool_called` is sent once for every call through a provider, with what was really sent."""

from dataclasses import replace

import httpx
import pytest
from dependency_injector import providers

import di_mcp
from di_mcp.integrations.model_apis import SyncModelTools
from di_mcp.testing import FakeServer
from tests.auth.mocks import Site
from tests.support.helpers import Heard, stdio

ADMIN = {"role": "admin"}


def refund(amount: int) -> str:
    return f"Refunded {amount}."


@pytest.fixture
def shop(make):
    def build(client=None, **keys):
        container = make({"shop": {"url": "https://shop.invalid/mcp", **(client or {})}}, **keys)
        return container, FakeServer(refund).install(container, "shop"), Heard(container.events().tool_called)

    return build


def by_model(tools, name, arguments, context):
    call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return SyncModelTools(tools, "openai").run([call], context=context)


def directly(tools, name, arguments, context):
    with pytest.raises(di_mcp.MCPError):
        tools.call(name, arguments, context=context)


@pytest.mark.parametrize("call", [directly, by_model])
@pytest.mark.parametrize(
    ("name", "arguments", "context", "error", "record"),
    [
        ("shop_refund", '{"amount": 1}', {}, di_mcp.ToolNotFoundError, ("shop", "refund", {"amount": 1})),
        ("shop_refund", "{bad", ADMIN, di_mcp.ToolArgumentsError, ("shop", "refund", {})),
        (
            "shop_refund",
            '{"amount": 1}',
            ADMIN,
            di_mcp.ApprovalRequiredError,
            ("shop", "refund", {"amount": 1}),
        ),
        ("nothing", "", ADMIN, di_mcp.ToolNotFoundError, ("shop", "nothing", {})),
        ("call_tool", "{}", ADMIN, di_mcp.ToolArgumentsError, ("", "call_tool", {})),
        ("call_tool", '{"name": "shop_refund"}', {}, di_mcp.ToolNotFoundError, ("shop", "refund", {})),
    ],
    ids=["role", "malformed", "unapproved", "unknown", "malformed call_tool", "role behind call_tool"],
)
def test_a_refused_call_is_recorded_once(shop, call, name, arguments, context, error, record):
    container, server, heard = shop(
        {"tools": {"approval": ["refund"]}},
        caller_filter=lambda info, tool, context: context.get("role") == "admin",
        toolsets={"all": {"search": True}},
    )
    call(container.sync_toolsets()["all"], name, arguments, context)
    ((client, told),) = heard.all
    assert (client, told["call"].original_name, told["call"].arguments) == record
    assert (type(told["error"]), told["result"], told["call"].context) == (error, None, context)
    assert server.calls == []


def test_a_missing_login_is_recorded(make, web):
    container = make({"wiki": Site(web).client(per="user", token_store=di_mcp.MemoryTokenStore())})
    heard = Heard(container.events().tool_called)
    directly(container.sync_tools(), "wiki_echo", {"text": "hi"}, {"user": "1"})
    ((client, told),) = heard.all
    assert (client, told["call"].arguments) == ("wiki", {"text": "hi"})
    assert isinstance(told["error"], di_mcp.LoginRequiredError)


def test_it_holds_what_an_interceptor_passed_on_and_not_what_that_did_later(shop):
    async def cap(call, call_next):
        copy = replace(call, arguments={"amount": 100})
        await call_next(replace(call, arguments={"amount": 1}))
        result = await call_next(copy)
        copy.arguments["amount"] = 0
        return result

    container, server, heard = shop(interceptors=[cap])
    container.sync_tools().call("shop_refund", {"amount": 9000})
    assert (
        [told["call"].arguments for _, told in heard.all] == [server.calls[-1].arguments] == [{"amount": 100}]
    )


def test_a_search_and_the_call_behind_call_tool_are_one_record_each(shop):
    container, _, heard = shop(toolsets={"all": {"search": True}})
    search, call = container.sync_toolsets()["all"].get_tool_callbacks()
    search.call({"query": "refund"})
    call.call({"name": "shop_refund", "arguments": {"amount": 1}})
    assert [(client, told["call"].name) for client, told in heard.all] == [
        ("search", "search_tools"),
        ("shop", "shop_refund"),
    ]


def test_an_interceptor_sees_the_timeout_as_it_was_given(shop):
    seen = []
    container, _, _ = shop(
        interceptors=[lambda call, call_next: seen.append(call.timeout) or call_next(call)]
    )
    container.sync_tools().call("shop_refund", {"amount": 1}, timeout=5.0)
    assert [(type(each), each) for each in seen] == [(float, 5.0)]


@pytest.mark.parametrize("approved", ["no", 1, [False]])
def test_only_true_approves(shop, approved):
    container, server, _ = shop({"tools": {"approval": ["refund"]}})
    with pytest.raises(di_mcp.ApprovalRequiredError):
        container.sync_tools().call("shop_refund", {"amount": 1}, approved=approved)
    assert server.calls == []


def test_static_metadata_is_sent_with_no_other_policy(make):
    tools = make({"s": stdio() | {"meta": {"static": {"plan": "gold"}}}}).sync_tools()
    assert tools.call("s_meta").data == {"plan": "gold"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"interceptors": ["di_mcp:limit_result_size"]}, r"\(call, call_next\), but limit_result_size takes"),
        ({"tool_filter": lambda tool: True}, r"tool_filter must be a callable that takes \(info, tool\)"),
        ({"caller_filter": lambda info, tool: True}, "caller_filter"),
        ({"name_prefix_generator": lambda info: "a"}, "name_prefix_generator"),
        ({"meta_converter": lambda context: {}}, "meta_converter"),
        ({"tenant_clients": dict}, "tenant_clients"),
        ({"embedder": list}, "embedder"),
        ({"http_client_factory": lambda: None}, "http_client_factory"),
    ],
)
def test_a_policy_of_the_wrong_shape_is_refused_before_any_call(make, keys, message):
    with pytest.raises(di_mcp.ConfigError, match=message):
        make({"s": stdio()}, **keys).tools()


def test_a_handler_of_the_wrong_shape_is_refused():
    with pytest.raises(di_mcp.ConfigError, match="elicitation handler"):
        di_mcp.Handlers(elicitation=lambda params: {})


def test_a_converter_that_gives_no_mapping_sends_nothing(shop):
    container, server, _ = shop(meta_converter=lambda info, tool, context: ["plan"])
    with pytest.raises(di_mcp.ConfigError, match="meta_converter returned list"):
        container.sync_tools().call("shop_refund", {"amount": 1})
    assert server.calls == []


def test_a_reloaded_startup_timeout_bounds_the_next_http_connect(make):
    limits = []

    def refuse(request):
        limits.append(request.extensions["timeout"]["connect"])
        raise httpx.ConnectError("down")

    def factory(settings):
        return httpx.AsyncClient(transport=httpx.MockTransport(refuse))

    container = make()
    for seconds in (1, 10):
        client = {"url": "http://127.0.0.1:1/mcp", "startup_timeout": seconds}
        container.settings.override(
            providers.Object(di_mcp.MCPSettings(clients={"s": client}, http_client_factory=factory))
        )
        di_mcp.reload(container)
        with pytest.raises(di_mcp.ConnectError):
            container.sync_clients()["s"].ping()
        assert limits[-1] == seconds
