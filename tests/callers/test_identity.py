"""The tenant is part of every caller, and what may be either of two callers' goes to neither."""

import contextvars
import gc
import itertools
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import di_mcp
from di_mcp import Handlers, StateLostError, current_context, tool_context
from tests.support.helpers import Heard, eventually, is_running, names, stdio
from tests.support.server import text, tool

ACME, GLOBEX = ({"tenant_id": tenant, "chat": "1"} for tenant in ("acme", "globex"))
QUESTION = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}


def pid_of(tools, context):
    return tools.call("srv_process", context=context).data["pid"]


@pytest.mark.parametrize("keys", [{"per": "chat"}, {"env": {"CHAT": "${context:chat}"}}], ids=["per", "env"])
def test_two_tenants_with_the_same_id_are_two_callers_and_no_tenant_is_a_third(make, keys):
    tools = make({"srv": stdio() | keys}).sync_tools()
    pids = [pid_of(tools, each) for each in (ACME, GLOBEX, {"chat": "1"})]
    assert len(set(pids)) == 3
    assert [pid_of(tools, each) for each in (ACME, {"chat": 1, "tenant_id": None})] == [pids[0], pids[2]]


def test_the_tenants_key_is_the_configured_one_and_divides_no_shared_client(make):
    tools = make({"srv": stdio() | {"per": "chat"}, "all": stdio()}, tenants={"key": "org"}).sync_tools()
    assert pid_of(tools, ACME) == pid_of(tools, GLOBEX) != pid_of(tools, ACME | {"org": "a"})
    assert len({tools.call("all_process", context={"org": each}).data["pid"] for each in "ab"}) == 1


def test_a_client_with_no_container_keeps_tenants_apart_too():
    with di_mcp.SyncMCPClient("srv", per="chat", **stdio()) as client:
        assert [client.call_tool("count", context=each).text for each in (ACME, GLOBEX)] == ["1", "1"]


@pytest.mark.parametrize("named_by", ["values", "context"])
def test_a_release_stays_within_its_tenant(make, named_by):
    tools = make({"srv": stdio() | {"per": "chat", "stateful": True}}).sync_tools()
    acme, globex = pid_of(tools, ACME), pid_of(tools, GLOBEX)
    with tool_context(tenant_id="acme" if named_by == "context" else "globex"):
        tools.release(**({"chat": "1"} if named_by == "context" else ACME))
    assert (pid_of(tools, ACME) != acme, pid_of(tools, GLOBEX)) == (True, globex)


def test_a_release_that_names_no_tenant_gives_no_tenant_a_blank_process(make):
    tools = make({"srv": stdio() | {"per": "chat", "stateful": True}}).sync_tools()
    pid = pid_of(tools, GLOBEX)
    tools.release(chat="1")
    eventually(lambda: not is_running(pid))
    with pytest.raises(StateLostError):
        pid_of(tools, GLOBEX)


def test_a_stateful_caller_whose_variable_rotates_is_told_and_never_finds_the_old_state(make):
    keys = {"per": "chat", "stateful": True, "env": {"TOKEN": "${context:token}"}}
    tools = make({"srv": stdio() | keys}).sync_tools()
    assert tools.call("srv_count", context=ACME | {"token": "first"}).text == "1"
    assert tools.call("srv_count", context=GLOBEX | {"token": "second"}).text == "1"
    for token in ("second", "first"):
        with pytest.raises(StateLostError, match="not sent"):
            tools.call("srv_count", context=ACME | {"token": token})
        assert tools.call("srv_count", context=ACME | {"token": token}).text == "1"


def test_closing_a_stateful_client_on_purpose_is_no_loss(connect):
    client = connect(stdio(), stateful=True)
    client.call_tool("count")
    client.close()
    client.start()
    assert client.call_tool("count").text == "1"


request_user = contextvars.ContextVar("request_user")
serial = itertools.count()


class SignsAsUser(httpx.Auth):
    def auth_flow(self, request):
        request.headers["authorization"] = f"Bearer of-{current_context().get('user_id')}"
        yield request


PROVIDERS = {
    "context": lambda: f"of-{current_context().get('user_id')}",
    "context, or else an error": lambda: f"of-{current_context()['user_id']}",
    "a new token each time": lambda: f"{next(serial)}-of-{current_context().get('user_id')}",
    "the application's variable": lambda: f"of-{request_user.get('nobody')}",
    "httpx.Auth": SignsAsUser(),
}


def as_user(user, function, *args):
    def run():
        request_user.set(user)
        with tool_context(user_id=user):
            return function(*args)

    return contextvars.copy_context().run(run)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_provider_that_signs_as_the_caller_needs_per(make, web, provider):
    def listing(asked):
        return {"tools": [tool(asked.headers["authorization"].rpartition("-")[2])]}

    server = web("legacy", results={"tools/list": listing})
    keys = {"url": server.url, "auth": {"provider": PROVIDERS[provider]}, "required": True}
    with pytest.raises(di_mcp.AuthError, match="Set `per`"):
        as_user("ann", names, make({"srv": keys}).sync_tools())
    assert server.exchanges == []
    tools = make({"srv": keys | {"per": "user_id"}}).sync_tools()
    assert [as_user(user, names, tools) for user in ("ann", "bob")] == [["srv_ann"], ["srv_bob"]]


def test_background_work_asks_the_provider_for_the_connections_own_caller(connect, web):
    server = web("legacy")
    client = connect({"url": server.url, "auth": {"provider": PROVIDERS["context"]}}, per="user_id")
    client.ping(context={"user_id": "ann"})
    client.close()
    assert {each.command for each in server.exchanges} == {"POST", "GET", "DELETE"}
    assert {each.fields["authorization"] for each in server.exchanges} == {"Bearer of-ann"}


@pytest.mark.parametrize("calls_per_token", [1, 2, 3, 100])
def test_a_services_own_token_needs_no_setting_however_often_it_changes(connect, web, calls_per_token):
    asked = itertools.count()
    client = connect({"url": web().url, "auth": {"provider": lambda: f"t{next(asked) // calls_per_token}"}})
    for user in ("ann", "bob") * 4:
        assert as_user(user, client.call_tool, "echo", {"text": user}).text == user


def test_what_the_operators_http_client_adds_never_reaches_a_tenants_server(saas, database, web):
    def adding(value):
        transport = di_mcp.default_http_transport
        return lambda settings: httpx.AsyncClient(transport=transport(settings), headers={"X-Gateway": value})

    def sent(**tenants):
        tools = saas({"ours": {"url": url}}, tenants, http_client_factory=adding("company")).sync_tools()
        return [tools.call(f"{each}_headers", context=ACME).data.get("x-gateway") for each in ("ours", "own")]

    url = web().url
    database["acme"] = {"own": {"url": url}}
    assert sent() == ["company", None]
    assert sent(http_client_factory=adding("egress")) == ["company", "egress"]


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("other", [lambda own: own - 1, lambda own: str(own - 1), lambda own: 7])
def test_a_reply_with_another_id_is_neither_returned_nor_quoted(connect, web, other, status):
    def answer(exchange):
        outcome = {"result": text("Ann's")} if status == 200 else {"error": {"code": 1, "message": "Ann's"}}
        return exchange.respond(status, {"jsonrpc": "2.0", "id": other(exchange.message["id"]), **outcome})

    server = web()
    server.intercept = lambda exchange: exchange.method == "tools/call" and answer(exchange)
    with pytest.raises(di_mcp.OutcomeUnknownError, match="id of another request") as caught:
        connect({"url": server.url}).call_tool("count")
    assert "Ann" not in str(caught.value)


@pytest.mark.parametrize("constant", [0, None])
def test_a_server_that_never_echoes_ids_is_still_understood(connect, web, constant):
    server = web()
    reply = {"jsonrpc": "2.0", "id": constant, "result": text("yours")}
    server.intercept = lambda exchange: exchange.method == "tools/call" and exchange.respond(200, reply)
    assert connect({"url": server.url}).call_tool("count").text == "yours"


@pytest.mark.parametrize(
    "late",
    ['{"result": {"of": "Ann" broken\n', '{"id": null, "error": {"code": -32600, "message": "Ann"}}\n'],
)
def test_a_reply_with_no_id_goes_to_nobody_while_a_call_that_was_given_up_may_own_it(connect, late):
    client = connect(stdio("legacy"))
    with pytest.raises(di_mcp.RequestTimeoutError):
        client.call_tool("hang", timeout=0.05)
    assert client.call_tool("write", {"stdout": late}).text == "written"


def test_after_a_call_was_given_up_only_its_own_caller_is_taken_to_be_asked(make):
    def answer(info, params):
        return {"action": "accept", "content": {"seen": str(dict(current_context()))}}

    def seen_by_handler(context):
        asked = {"method": "elicitation/create", "params": QUESTION}
        return tools.call("srv_ask", asked, context=context).data["content"]["seen"]

    tools = make({"srv": stdio("legacy")}, handlers=Handlers(elicitation=answer)).sync_tools()
    with pytest.raises(di_mcp.RequestTimeoutError):
        tools.call("srv_hang", context=ACME, timeout=0.05)
    assert [seen_by_handler(ACME), seen_by_handler(GLOBEX)] == [str(ACME), "{}"]


def test_a_raw_request_may_be_what_a_question_is_about(make):
    seen = []
    handlers = Handlers(elicitation=lambda *_: seen.append(dict(current_context())) or {"action": "cancel"})
    container = make({"srv": stdio("legacy") | {"per": "chat"}}, handlers=handlers)
    client, begun = container.sync_clients()["srv"], Heard(container.events().progress)
    params = {"name": "ask", "arguments": {"method": "elicitation/create", "params": QUESTION}}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(client.call_tool, "wait", context=ACME | {"user_id": "bob"})
        begun.next()
        client.send({"id": 1, "method": "tools/call", "params": params}, context=ACME | {"user_id": "ann"})
        client.call_tool("release", context=ACME)
    assert seen == [ACME]


class SoftTimeLimitError(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("given_by", ["argument", "block"])
@pytest.mark.posix
def test_an_exception_from_a_signal_leaves_no_context_behind_wherever_it_strikes(given_by):
    """Python runs a signal's handler when a function begins, so each such moment is tried in turn."""

    def call():
        if given_by == "argument":
            return tools.call("answer", context=ACME)
        with tool_context(**ACME):
            return tools.call("answer")

    def strike(frame, event, argument):
        if event == "call" and next(moments) == chosen:
            signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        raise SoftTimeLimitError

    tools = di_mcp.SyncToolCallbackProvider(local_tools=[di_mcp.LocalTool(lambda: 42, name="answer")])
    call()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for chosen in itertools.count():
            moments = itertools.count()
            try:
                sys.setprofile(strike)
                call()
                sys.setprofile(None)
            except SoftTimeLimitError:
                pass
            assert current_context() == {}
            if next(moments) <= chosen:
                break
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)
        gc.collect()  # What the interrupted calls left warns here, and not in another test.
    assert chosen > 20
