"""Every way in which a tool call can end, and whether its error says that the tool may have run."""

import asyncio
import pickle
import threading

import pytest

import di_mcp
from di_mcp import Handlers, OutcomeUnknownError
from tests.support.helpers import stdio

QUESTION = {"method": "elicitation/create", "params": {"message": "Sure?", "requestedSchema": {}}}
TASK = {"resultType": "task", "taskId": "t", "status": "working", "pollIntervalMs": 1}
ASKS_AGAIN = {"resultType": "input_required", "requestState": "s"}


def status(code, **headers):
    return lambda exchange: exchange.respond(code, b"No.", "text/plain", **headers)


def rpc_error(code, http=200):
    error = {"code": code, "message": "No."}
    return lambda each: each.respond(http, {"jsonrpc": "2.0", "id": each.message["id"], "error": error})


def result(value):
    return lambda exchange: exchange.respond(200, exchange.result(value))


def drop(exchange):
    return exchange.drop()


def hold(exchange):
    return exchange.hold()


def go_down(exchange):
    exchange.web.stop()
    return exchange.drop()


def then_go_down(value):
    def answer(exchange):
        exchange.web.refuse_connections()
        return exchange.respond(200, exchange.result(value), connection="close")

    return answer


# What the server does with each request of the call, the error, and whether the tool may have run.
DOWN_IN_TASK = then_go_down(TASK)
ENDINGS = {
    "400": ([status(400)], di_mcp.HTTPStatusError, False),
    "401": ([status(401)], di_mcp.AuthError, False),
    "403": ([status(403)], di_mcp.AuthError, False),
    "413": ([status(413)], di_mcp.HTTPStatusError, False),
    "429": ([status(429)], di_mcp.RateLimitedError, False),
    "501": ([status(501)], di_mcp.HTTPStatusError, False),
    "redirect elsewhere": ([status(307, location="http://other.invalid/")], di_mcp.ProtocolError, False),
    "unknown tool": ([rpc_error(-32602)], di_mcp.ServerError, False),
    "JSON-RPC error with 400": ([rpc_error(-32000, 400)], di_mcp.ServerError, False),
    "303": ([status(303, location="/done")], di_mcp.GatewayError, True),
    "500": ([status(500)], di_mcp.GatewayError, True),
    "502": ([status(502)], di_mcp.GatewayError, True),
    "503": ([status(503)], di_mcp.GatewayError, True),
    "504": ([status(504)], di_mcp.GatewayError, True),
    "JSON-RPC error with 504": ([rpc_error(-32603, 504)], di_mcp.GatewayServerError, True),
    "internal error": ([rpc_error(-32603)], di_mcp.ServerError, True),
    "a page": ([status(200)], di_mcp.UnreadableReplyError, True),
    "unknown result type": ([result({"resultType": "odd"})], di_mcp.UnreadableReplyError, True),
    "too large": ([result({"content": "x" * 100_000})], di_mcp.ReplyLimitError, True),
    "broken connection": ([drop], OutcomeUnknownError, True),
    "silence": ([hold], di_mcp.RequestTimeoutError, True),
    "failed tool": ([result({"content": [], "isError": True})], di_mcp.ToolError, True),
    "refused second round": ([result(ASKS_AGAIN), rpc_error(-32602)], di_mcp.ServerError, True),
    "429 in a second round": ([result(ASKS_AGAIN), status(429)], di_mcp.GatewayError, True),
    "down before a second round": ([then_go_down(ASKS_AGAIN)], OutcomeUnknownError, True),
    "down during a task": ([DOWN_IN_TASK], di_mcp.RequestTimeoutError, True),
    "question with no handler": (
        [result({"resultType": "input_required", "inputRequests": {"q": QUESTION}})],
        di_mcp.NotOfferedError,
        True,
    ),
}
REPEATS = {
    "cannot connect": [go_down],
    "is refused": [drop, status(400)],
    "lacks credentials": [status(504), status(401)],
    "finds no such tool": [drop, rpc_error(-32602)],
}
# With these the server itself has said how the call ended.
KNOWN_OUTCOMES = (di_mcp.ToolError, di_mcp.ServerError, di_mcp.NotOfferedError)


def error_of(make, server, answers, **keys):
    waiting = list(answers)
    server.intercept = lambda each: each.method == "tools/call" and waiting.pop(0)(each)
    client = {"url": server.url, "change_stream": False, "max_message_size": 50_000, **keys}
    with pytest.raises(di_mcp.MCPError) as caught:
        make({"srv": client}).sync_tools().call(
            "srv_echo", timeout=1 if {hold, DOWN_IN_TASK} & {*answers} else 30
        )
    assert waiting == []
    return pickle.loads(pickle.dumps(caught.value))


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_error_says_whether_the_call_may_have_run(make, web, ending):
    answers, kind, may_have_run = ENDINGS[ending]
    error = error_of(make, web(), answers)
    assert (type(error), error.may_have_run) == (kind, may_have_run)
    assert isinstance(error, OutcomeUnknownError) == (may_have_run and kind not in KNOWN_OUTCOMES)


@pytest.mark.parametrize("repeat", REPEATS)
def test_a_failed_repeat_does_not_hide_the_first_attempt(make, web, repeat):
    error = error_of(make, web(), REPEATS[repeat], tools={"retry": ["echo"]})
    assert (type(error), error.may_have_run) == (OutcomeUnknownError, True)


@pytest.mark.parametrize("through", ["provider", "client"])
def test_a_listing_that_breaks_is_not_taken_for_the_call(make, web, through):
    server = web()
    server.intercept = lambda each: each.method == "tools/list" and each.drop()
    container = make({"srv": {"url": server.url}})
    call = container.sync_tools().call if through == "provider" else container.sync_clients()["srv"].call_tool
    with pytest.raises(di_mcp.ConnectError, match="was not sent") as caught:
        call("srv_echo")
    assert (caught.value.may_have_run, server.requests("tools/call")) == (False, [])


@pytest.mark.anyio
async def test_a_call_that_times_out_in_the_queue_did_not_run(make):
    client, began = make({"srv": stdio() | {"max_concurrency": 1}}).clients()["srv"], asyncio.Event()
    first = asyncio.create_task(client.call_tool("hang", on_progress=lambda *report: began.set()))
    await began.wait()
    with pytest.raises(di_mcp.RequestTimeoutError, match="was not sent") as caught:
        await client.call_tool("count", timeout=0.05)
    first.cancel()
    assert (caught.value.may_have_run, (await client.call_tool("count")).text) == (False, "1")


def test_an_interceptor_that_refuses_after_the_run_does_not_hide_it(make):
    async def too_late(call, call_next):
        await call_next(call)
        raise di_mcp.ToolRefusedError("Not this result.")

    with pytest.raises(di_mcp.ToolRefusedError) as caught:
        make({"srv": stdio()}, interceptors=[too_late]).sync_tools().call("srv_count")
    assert caught.value.may_have_run


def test_a_stateful_client_repeats_no_call(make, web):
    error = error_of(make, web("legacy"), [status(503)], stateful=True, tools={"retry": ["echo"]})
    assert type(error) is di_mcp.GatewayError


@pytest.mark.anyio
async def test_a_cancellation_that_comes_with_the_deadline_stays_a_cancellation(make):
    async def stubborn() -> str:
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:  # By the deadline. The caller's own comes before that is noticed.
            call.cancel()
            raise
        return ""

    call = asyncio.create_task(make(local_tools=[stubborn]).tools().call("stubborn", timeout=0.05))
    with pytest.raises(asyncio.CancelledError):
        await call


def test_a_question_that_nobody_answers_ends_no_other_call(make):
    may_answer, began = threading.Event(), threading.Event()
    handlers = Handlers(elicitation=lambda info, params: may_answer.wait(30))
    client = make({"srv": stdio("legacy") | {"elicitation_timeout": 0.1}}, handlers=handlers).sync_clients()[
        "srv"
    ]
    results = []
    bystander = threading.Thread(
        target=lambda: results.append(client.call_tool("wait", on_progress=lambda *report: began.set()).text)
    )
    bystander.start()
    assert began.wait(30)
    assert client.call_tool("ask", QUESTION).data == {"action": "cancel"}
    may_answer.set()
    client.call_tool("release")
    bystander.join(30)
    assert results == ["released"]
