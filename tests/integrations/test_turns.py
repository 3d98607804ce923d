"""A turn runs only what the model finished, loses no result, and waits for a person in any worker."""

import asyncio
import json
import pickle
from pathlib import Path

import anyio
import pytest
from pydantic import ValidationError

import di_mcp
from di_mcp import InputRequiredError, UsageError
from di_mcp.integrations.functions import as_functions
from di_mcp.integrations.model_apis import ModelTools, SyncModelTools, Turn
from di_mcp.testing import FakeServer
from tests.auth.mocks import Site
from tests.auth.users import CALLBACK, OwnStore, Worker
from tests.integrations import pauses
from tests.support.helpers import Heard, stdio

ACME, GLOBEX = ({"tenant_id": tenant, "user_id": "1"} for tenant in ("acme", "globex"))
FORM = {"type": "object", "properties": {"why": {"type": "string", "default": "none"}}}
QUESTION = {"method": "elicitation/create", "params": {"message": "Why?", "requestedSchema": FORM}}
YES = {"action": "accept", "content": {"why": "late"}}


def refund(amount: int = 0, order: str = "all") -> str:
    return f"Refunded {amount}."


def over_100(call):
    return call.original_name == "refund" and call.arguments.get("amount", 0) > 100


def response(*calls, stop="tool_use"):
    uses = [
        {"type": "tool_use", "id": f"c{number}", "name": name, "input": given}
        for number, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "stop_reason": stop, "content": uses}


def told(turn_or_messages):
    [message] = getattr(turn_or_messages, "messages", turn_or_messages)
    return [each["content"] for each in message["content"]]


def stored(turn):
    return Turn.model_validate_json(turn.model_dump_json())


@pytest.fixture
def shop():
    return FakeServer(refund)


@pytest.fixture
def worker(make, shop):
    """Starts workers that share nothing but the fake server."""

    def start(client=None, others=None, api="anthropic", toolset=None, **keys):
        own = {"url": "https://shop.invalid/mcp", **(client or {})}
        container = make({"shop": own, **(others or {})}, toolsets={"search": {"search": True}}, **keys)
        shop.install(container, "shop")
        tools = SyncModelTools(container.toolsets()[toolset] if toolset else container.tools(), api)
        tools.container = container
        return tools

    return start


NAME, ARGUMENTS = "shop_refund", {"amount": 1}
CHAT = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": NAME, "arguments": ""}}]}
ITEM = {"type": "function_call", "call_id": "1", "name": NAME, "arguments": "{}"}
PARTS = {"role": "model", "parts": [{"functionCall": {"name": NAME, "args": {}}}]}
STEP = {"type": "function_call", "id": "1", "name": NAME, "arguments": {}}
CONVERSE = {"message": {"content": [{"toolUse": {"toolUseId": "1", "name": NAME, "input": {}}}]}}
# Each API's response with one call, by its reason for stopping. Only the first reason is a good one.
STOPS = {
    "openai": (
        lambda stop: {"choices": [{"finish_reason": stop, "message": CHAT}]},
        ["tool_calls", "length", "content_filter"],
    ),
    "openai-responses": (lambda stop: {"status": stop, "output": [ITEM]}, ["completed", "incomplete"]),
    "anthropic": (
        lambda stop: response((NAME, {}), stop=stop),
        ["tool_use", "max_tokens", "refusal", "model_context_window_exceeded", "a_future_reason"],
    ),
    "gemini": (
        lambda stop: {"candidates": [{"finishReason": stop, "content": PARTS}]},
        ["STOP", "MAX_TOKENS", "SAFETY"],
    ),
    "gemini-interactions": (
        lambda stop: {"status": stop, "steps": [STEP]},
        ["requires_action", "incomplete", "budget_exceeded"],
    ),
    "bedrock": (
        lambda stop: {"stopReason": stop, "output": CONVERSE},
        ["tool_use", "max_tokens", "guardrail_intervened"],
    ),
}


@pytest.mark.parametrize("api", STOPS)
def test_a_call_that_the_model_did_not_finish_never_runs_and_the_model_is_told(worker, shop, api):
    tools, (stopped_by, (finished, *cuts)) = worker(api=api), STOPS[api]
    for cut in cuts:
        assert f"ended early ({cut})" in str(tools.run(stopped_by(cut)))
        assert tools.start(stopped_by(cut)).waiting == tools.pending(stopped_by(cut)) == shop.calls == []
    assert "Refunded" in str(tools.run(stopped_by(finished)))


@pytest.mark.parametrize(
    ("api", "given"),
    [
        ("openai", CHAT | {"refusal": "No."}),
        ("openai", {"message": CHAT, "done": True, "done_reason": "length"}),
        ("openai-responses", [ITEM | {"status": "incomplete"}]),
        ("gemini", [{"functionCall": {"name": NAME, "willContinue": True}}]),
    ],
)
def test_other_signs_of_an_unfinished_call(worker, shop, api, given):
    assert ("It did not run" in str(worker(api=api).run(given)), shop.calls) == (True, [])


@pytest.mark.parametrize(
    ("way", "cut_by"),
    [("pydantic_ai", "length"), ("openai_agents", "incomplete"), ("langchain", "max_tokens")],
)
def test_no_framework_runs_an_unfinished_call(worker, shop, way, cut_by):
    [result], _ = getattr(pauses, way)(worker().container.tools(), [(NAME, ARGUMENTS)], None, cut_by=cut_by)
    assert (f"ended early ({cut_by})" in result, shop.calls) == (True, [])


def test_a_stream_that_broke_off_before_a_calls_arguments_is_refused(worker, shop):
    tools = worker(api="openai")
    with pytest.raises(UsageError, match="finished response"):
        tools.run({"choices": [{"finish_reason": None, "message": CHAT}]})
    assert shop.calls == []
    whole = {"tool_calls": [{"id": "1", "function": {"name": NAME, "arguments": "{}"}}]}
    assert "Refunded" in str(tools.run({"choices": [{"finish_reason": None, "message": whole}]}))


def test_a_malformed_call_that_the_api_left_out_does_not_end_the_loop(worker):
    [message] = worker(api="gemini").run({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})
    assert (message["role"], "malformed" in message["parts"][0]["text"]) == ("user", True)


@pytest.mark.parametrize("api", STOPS)
def test_what_is_no_whole_response_is_refused(worker, shop, api):
    tools = worker(api=api)
    others = [stopped_by(stops[0]) for other, (stopped_by, stops) in STOPS.items() if other != api]
    for wrong in (
        *others,
        *([] if api in ("openai", "gemini") else [None]),
        {},
        7,
        {"error": {"message": "Overloaded"}},
        [{"role": "user", "content": "Hello"}],
        {"role": "user", "content": "Hello"},
        {"choices": [{"delta": CHAT, "finish_reason": "stop"}]},
        {"type": "content_block_start", "content_block": {"type": "tool_use", "name": NAME}},
        response((NAME, {}), stop=None) | {"type": "message", "usage": {}},
        {"status": "in_progress", "output": [ITEM], "steps": [STEP]},
        {"status": "failed", "output": [], "steps": []},
    ):
        with pytest.raises(UsageError):
            tools.run(wrong)
    assert (tools.run([]), shop.calls) == ([], [])


def test_an_interaction_is_answered_in_the_sdks_types_and_an_earlier_step_is_not_run_again(worker, shop):
    from google.genai import interactions

    tools = worker(api="gemini-interactions")
    assert interactions.Function.model_validate(tools.definitions()[0]).name == NAME
    earlier = [STEP | {"id": "0"}, {"type": "function_result", "call_id": "0", "result": "Done."}]
    steps = [*earlier, STEP | {"arguments": ARGUMENTS}]
    about = {"id": "i", "created": "2026-01-01T00:00:00Z", "updated": "2026-01-01T00:00:00Z"}
    answer = interactions.Interaction.model_validate(about | {"status": "requires_action", "steps": steps})
    [result] = tools.run(answer)
    assert interactions.FunctionResultStep.model_validate(result).model_dump(exclude_none=True) == result
    assert (result["call_id"], result["result"], len(shop.calls)) == ("1", "Refunded 1.", 1)


def test_results_repeat_what_their_api_needs(worker):
    caller = {"type": "program", "caller_id": "p1"}
    assert worker(api="openai-responses").run([ITEM | {"caller": caller}])[0]["caller"] == caller
    [message] = worker(api="openai").run({"message": {"tool_calls": [{"function": {"name": NAME}}]}})
    assert message["tool_call_id"].startswith("call-0-")


def test_one_users_refused_credentials_are_that_calls_result(worker, web):
    server = web()
    server.intercept = lambda each: each.method == "tools/call" and each.respond(401)
    wiki = {"url": server.url, "auth": {"bearer": "${context:token}"}}
    tools = worker(others={"wiki": wiki})
    paid, refused = told(tools.run(response((NAME, ARGUMENTS), ("wiki_echo", {})), context={"token": "t"}))
    assert (paid, "did not accept this user's credentials" in refused) == ("Refunded 1.", True)


@pytest.mark.parametrize("method", ["run", "start"])
@pytest.mark.parametrize("cause", [di_mcp.AuthError, KeyError])
def test_an_error_that_ends_a_turn_carries_its_results(worker, web, method, cause):
    def bug(call, call_next):
        return {}["missing"] if call.client_name == "wiki" and cause is KeyError else call_next(call)

    server = web()
    server.intercept = lambda each: each.method == "tools/call" and each.respond(401)
    tools = worker(others={"wiki": {"url": server.url, "auth": {"bearer": "of-all"}}}, interceptors=[bug])
    with pytest.raises(cause) as caught:
        getattr(tools, method)(response((NAME, ARGUMENTS), ("wiki_echo", {})))
    paid, failed = told(stored(pickle.loads(pickle.dumps(caught.value)).turn))
    assert (paid, failed.startswith("The call failed in the application.")) == ("Refunded 1.", True)


@pytest.mark.anyio
async def test_a_cancelled_turn_carries_the_results_so_far(make):
    container, both = make({"s": stdio()}), asyncio.Event()
    container.events().tool_called.connect(lambda client, **_: both.set(), weak=False)

    async def run():
        try:
            await ModelTools(container.tools(), "anthropic").start(response(("s_hang", {}), ("s_count", {})))
        except asyncio.CancelledError as error:
            return told(error.turn)

    task = asyncio.create_task(run())
    await both.wait()
    task.cancel()
    hung, counted = await task
    assert ("may have run" in hung, counted) == (True, "1")


@pytest.mark.anyio
async def test_a_scope_that_stays_cancelled_loses_no_result_that_was_to_be_kept(make):
    container, calls = (
        make({"s": stdio()}, results={"keep": "1h"}),
        [("s_hang", {}), ("s_big", {"size": 200_000})],
    )
    loop = asyncio.get_running_loop()
    with anyio.CancelScope() as scope:
        container.events().tool_called.connect(
            lambda *_, **__: loop.call_soon_threadsafe(scope.cancel), weak=False
        )
        with pytest.raises(asyncio.CancelledError) as caught:
            await ModelTools(container.tools(), "anthropic").start(response(*calls))
    assert "were cut here" in told(caught.value.turn)[1]


def test_a_call_that_has_run_does_not_wait_to_run_again(worker, shop):
    async def too_late(call, call_next):
        await call_next(call)
        raise di_mcp.ApprovalRequiredError("the result needs a review.")

    turn = worker(interceptors=[too_late]).start(response((NAME, ARGUMENTS)))
    assert (turn.waiting, len(shop.calls)) == ([], 1)
    assert "may have run" in told(turn)[0]


@pytest.mark.parametrize("value", ["half \ud83d", float("inf")], ids=["surrogate", "infinity"])
def test_arguments_that_json_cannot_carry_fail_and_the_turn_can_be_stored(worker, shop, value):
    calls = response((NAME, ARGUMENTS), (NAME, {"amount": 500, "order": value}))
    paid, failed = told(stored(worker(approval_policy=over_100).start(calls)))
    assert (paid, "did not run" in failed, len(shop.calls)) == ("Refunded 1.", True, 1)


def test_a_tenant_that_is_no_text_stops_only_what_has_to_name_it_and_before_it_runs(worker, shop):
    context, tools = {"tenant_id": object()}, worker()
    assert told(tools.run(response((NAME, ARGUMENTS)), context=context)) == ["Refunded 1."]
    assert as_functions(tools.container.sync_tools(), context=context)[0](amount=2) == "Refunded 2."
    keeping = as_functions(worker(results={"keep": "1h"}).container.sync_tools(), context=context)
    for attempt in (keeping[-1], lambda: tools.start(response((NAME, {})), context=context)):
        with pytest.raises(di_mcp.ContextError, match="Nothing was sent"):
            attempt()
    assert len(shop.calls) == 2


@pytest.mark.parametrize("search", [False, True])
def test_a_turn_waits_for_approval_and_goes_on_in_another_worker(worker, shop, search):
    def start():
        pinned = {"overrides": {"refund": {"arguments": {"order": {"value": "${context:secret}"}}}}}
        return worker({"tools": pinned}, approval_policy=over_100, toolset="search" if search else None)

    calls = [(NAME, {"amount": amount}) for amount in (5, 500, 600)]
    if search:
        calls = [("call_tool", {"name": name, "arguments": given}) for name, given in calls]
    context, first, second = ACME | {"secret": "PLANTED"}, start(), start()
    heard = [Heard(each.container.events().tool_called) for each in (first, second)]
    turn = first.start(response(*calls), context=context)
    assert [(each.id, each.name, each.arguments, each.client, each.kind) for each in turn.waiting] == [
        ("c1", NAME, {"amount": 500}, "shop", "approval"),
        ("c2", NAME, {"amount": 600}, "shop", "approval"),
    ]
    assert [each.id for each in first.pending(response(*calls), context=context)] == ["c1", "c2"]
    assert "PLANTED" not in turn.model_dump_json()
    with pytest.raises(UsageError, match="c1, c2"):
        _ = turn.messages
    turn = second.resume(stored(turn), {"c1": True}, context=context)
    turn = second.resume(stored(turn), {"c0": True, "c1": True, "c2": False}, context=context)
    assert told(turn)[:2] == ["Refunded 5.", "Refunded 500."]
    assert "did not get it" in told(turn)[2]
    assert [each.arguments["amount"] for each in shop.calls] == [5, 500]
    assert sorted(
        (each["call"].arguments["amount"], each["error"] is None) for one in heard for _, each in one.all
    ) == [(5, True), (500, True), (600, False)]


def test_a_refusal_holds_even_if_approval_is_no_longer_needed(worker, shop):
    turn = worker(approval_policy=over_100).start(response((NAME, {"amount": 500})))
    assert ("did not run" in told(worker().resume(turn, {"c0": False}))[0], shop.calls) == (True, [])


def test_an_approval_is_for_the_tool_that_was_shown_whatever_has_its_name_by_then(worker, shop):
    turn = worker(approval_policy=over_100).start(response((NAME, {"amount": 500})))
    other = stdio(tools=["refund"]) | {"tools": {"prefix": "shop"}}
    renamed = worker({"tools": {"prefix": "old"}}, {"other": other})
    assert told(renamed.resume(stored(turn), {"c0": True})) == ["Refunded 500."]


@pytest.mark.parametrize(
    ("client", "context"),
    [({}, GLOBEX), ({}, {"user_id": "1"}), ({"per": "user_id"}, ACME | {"user_id": "2"})],
    ids=["another tenant", "no tenant", "another user"],
)
def test_nobody_else_resumes_a_turn(worker, shop, client, context):
    tools = worker(client, approval_policy=over_100)
    turn = stored(tools.start(response((NAME, {"amount": 500})), context=ACME))
    with pytest.raises(UsageError, match="another"):
        tools.resume(turn, {"c0": True}, context=context)
    assert shop.calls == []


@pytest.mark.parametrize(
    "answers", [{"c0": True, "c1": "no"}, {"c0": True, "c1": 1}, {"c0": True, "c9": True}]
)
def test_one_wrong_answer_runs_nothing(worker, shop, answers):
    tools = worker({"tools": {"approval": ["refund"]}})
    turn = tools.start(response((NAME, {}), (NAME, {})))
    with pytest.raises(UsageError):
        tools.resume(turn, answers)
    assert (shop.calls, len(turn.waiting)) == ([], 2)


def test_the_policy_judges_what_an_interceptor_sends(worker, shop):
    def double(call, call_next):
        call.arguments["amount"] *= 2
        return call_next(call)

    async def policy(call):
        return over_100(call)

    tools = worker(approval_policy=policy, interceptors=[double])
    turn = tools.start(response((NAME, {"amount": 60})))
    assert ([each.kind for each in turn.waiting], shop.calls) == (["approval"], [])
    assert told(tools.resume(turn, {"c0": True})) == ["Refunded 120."]


@pytest.mark.parametrize("way", ["pydantic_ai", "openai_agents", "langchain", "model_api"])
def test_the_policy_asks_a_person_in_every_framework(worker, shop, way):
    asked, provider = [], worker(approval_policy=over_100).container.tools()
    calls = [(NAME, {"amount": 5}), (NAME, {"amount": 500})]
    results, _ = getattr(pauses, way)(provider, calls, lambda name, arguments: not asked.append(arguments))
    assert (results, asked) == (["Refunded 5.", "Refunded 500."], [{"amount": 500}])


@pytest.mark.parametrize("way", ["pydantic_ai", "openai_agents", "langchain", "langchain_sync"])
def test_a_no_holds_in_every_framework_when_the_policy_has_changed_its_mind(worker, shop, way):
    refused = []
    provider = worker(approval_policy=lambda call: not refused).container.tools()
    getattr(pauses, way)(provider, [(NAME, ARGUMENTS)], lambda name, arguments: bool(refused.append(name)))
    assert (refused, shop.calls) == ([NAME], [])


def test_a_tenant_adds_to_the_tools_that_need_approval(make, web):
    theirs = {"url": web(tools=["a", "b", "c"]).url, "tools": {"approval": ["a"]}}
    tenants = {"allow": "127.0.0.1", "defaults": {"tools": {"approval": ["b"]}}}
    tools = make(tenant_clients=lambda tenant: {"crm": theirs}, tenants=tenants).sync_tools()
    assert [each.needs_approval for each in tools.get_tool_callbacks(context=ACME)] == [True, True, False]


def test_one_call_waits_for_approval_then_a_login_then_a_question(worker, shop):
    def start():
        return worker({"elicitation": "pause", "per": "user_id"}, approval_policy=over_100)

    shop.ask("refund", "Why?", FORM)
    shop.report("refund", 1, 2, "Half")
    turn, reports = start().start(response((NAME, {"amount": 500})), context=ACME), []
    shop.demand_login()
    shop.log_in(**GLOBEX)
    for _ in range(2):
        turn = start().resume(stored(turn), {"c0": True}, context=ACME)
        assert [(each.kind, each.client) for each in turn.waiting] == [("login", "shop")]
    shop.log_in(**ACME)
    turn = stored(start().resume(stored(turn), {"c0": True}, context=ACME))
    [(key, question)] = turn.waiting[0].questions.items()
    assert (turn.waiting[0].kind, question.message, shop.calls) == ("question", "Why?", [])
    answers = {"c0": {key: {"action": "accept"}}}
    turn = start().resume(turn, answers, context=ACME, on_progress=lambda *report: reports.append(report))
    assert (told(turn), reports) == (["Refunded 500."], [("c0", 1, 2, "Half")])
    assert [each.answer["content"] for each in shop.calls] == [{"why": "none"}]


def test_a_turn_waits_for_a_real_login_and_loses_nothing_beside_it(worker, web):
    site, store = Site(web), OwnStore()
    others = {"wiki": site.client(per="user_id", redirect_uri=CALLBACK, token_store=store)}
    calls, tools = response((NAME, ARGUMENTS), ("wiki_echo", {"text": "hi"})), worker(others=others)
    assert "has to log in" in told(tools.run(calls, context=ACME))[1]
    turn = tools.start(calls, context=ACME)
    assert [(each.kind, each.client, each.arguments) for each in turn.waiting] == [
        ("login", "wiki", {"text": "hi"})
    ]
    Worker(tools.container).log_in(ACME)
    with pytest.raises(UsageError):
        tools.resume(turn, {"c1": True}, context=ACME | {"user_id": "2"})
    turn = worker(others=others).resume(stored(turn), {"c1": True}, context=ACME)
    assert (told(turn), "access-" in turn.model_dump_json()) == (["Refunded 1.", "hi"], False)


def test_a_paused_call_goes_on_in_another_worker_with_no_round_sent_twice(make, web):
    server = web()
    first, second = (make({"s": {"url": server.url, "elicitation": "pause"}}).sync_tools() for _ in range(2))
    with pytest.raises(InputRequiredError) as caught:
        first.call("s_ask", QUESTION, context=ACME)
    paused = pickle.loads(pickle.dumps(caught.value))
    assert paused.questions["question"].requested_schema == FORM
    good = {"resume": paused.state, "answers": {"question": YES}, "context": ACME}
    for name, wrong in [
        ("s_ask", {"context": GLOBEX}),
        ("s_echo", {}),
        ("s_ask", {"resume": "nonsense"}),
        ("s_ask", {"resume": None}),
        ("s_ask", {"answers": None}),
        ("s_ask", {"answers": {"question": {"action": "maybe"}}}),
    ]:
        with pytest.raises(UsageError):
            second.call(name, QUESTION, **good | wrong)
    assert second.call("s_ask", QUESTION, **good).data == YES
    assert [each.params.get("requestState") for each in server.requests("tools/call")] == [None, "asked"]
    assert (
        "elicitation" in server.requests("tools/call")[0].meta["io.modelcontextprotocol/clientCapabilities"]
    )


def test_a_task_that_asks_is_paused_and_not_cancelled(connect, web):
    asking = {
        "taskId": "t",
        "status": "input_required",
        "inputRequests": {"q": QUESTION},
        "pollIntervalMs": 1,
    }
    done = {"taskId": "t", "status": "completed", "result": {"content": [{"type": "text", "text": "Done"}]}}
    server = web(
        results={"tools/call": {"resultType": "task", **asking}, "tasks/update": {}, "tasks/get": done}
    )
    with pytest.raises(InputRequiredError) as caught:
        connect({"url": server.url}, elicitation="pause").call_tool("echo")
    other = connect({"url": server.url}, elicitation="pause")
    assert other.call_tool("echo", resume=caught.value.state, answers={"q": YES}).text == "Done"
    assert [each.params["inputResponses"] for each in server.requests("tasks/update")] == [{"q": YES}]
    assert (len(server.requests("tools/call")), server.requests("tasks/cancel")) == (1, [])


def test_a_state_that_the_server_let_expire_is_a_failed_result(make, web):
    server = web()
    tools = SyncModelTools(make({"s": {"url": server.url, "elicitation": "pause"}}).tools(), "anthropic")
    assert "nobody could be asked" in told(tools.run(response(("s_ask", QUESTION))))[0]
    turn = tools.start(response(("s_ask", QUESTION), ("s_ask", QUESTION)))
    server.results["tools/call"] = {"error": {"code": -32602, "message": "The state has expired"}}
    expired, given_up = told(tools.resume(turn, {"c0": {"question": YES}, "c1": False}))
    assert ("has expired" in expired, "given up" in given_up) == (True, True)


@pytest.mark.parametrize("way", ["pydantic_ai", "langchain", "langchain_sync"])
def test_a_frameworks_own_pause_carries_the_question_and_sends_no_round_twice(make, web, way):
    server, asked = web(), []

    def answer(name, questions):
        asked.append((name, questions["question"]["message"]))
        return {"question": YES}

    provider = make({"s": {"url": server.url, "elicitation": "pause"}}).tools()
    calls = [("s_ask", QUESTION), ("s_count", {})]
    (answered, counted), _ = getattr(pauses, way)(provider, calls, None, answer=answer)
    assert (json.loads(answered), counted, asked) == (YES, "1", [("s_ask", "Why?")])
    assert len(server.requests("tools/call")) == 3


@pytest.mark.parametrize("sync", [False, True])
def test_a_langchain_run_goes_on_after_an_answer_that_did_not_fit(worker, shop, sync):
    shop.ask("refund", "Why?", FORM)
    provider = worker({"elicitation": "pause"}, approval_policy=over_100).container.tools()

    def answer(name, questions, error=""):
        return {"question": YES} if "exactly these keys" in error else "yes"

    calls = [(NAME, {"amount": 500})]
    results, _ = pauses.langchain(provider, calls, lambda *_: True, answer=answer, slip="yes", sync=sync)
    assert (results, [each.answer for each in shop.calls]) == (["Refunded 500."], [YES])


def test_where_a_framework_cannot_pause_the_model_is_told(make):
    provider = make({"s": stdio() | {"elicitation": "pause"}}).tools()
    [result], _ = pauses.openai_agents(provider, [("s_ask", QUESTION)], None)
    assert "nobody could be asked" in result


def test_a_stored_turn_of_version_1_goes_on_and_a_later_one_is_refused(worker):
    text = Path(__file__).with_name("turn-v1.json").read_text()
    tools = worker({"elicitation": "pause", "per": "user_id"})
    turn = tools.resume(Turn.model_validate_json(text), {"c1": True, "c2": {"question": YES}}, context=ACME)
    assert told(turn) == ["Done.", "Refunded 500.", "Refunded 5."]
    with pytest.raises(ValidationError, match="a later di-mcp"):
        Turn.model_validate(json.loads(text) | {"version": 2})


def test_an_override_gives_one_tool_its_own_timeout(worker, shop):
    shop.hang("refund")
    tools = worker({"timeout": "1h", "tools": {"overrides": {"ref*": {"timeout": "50ms"}}}})
    assert "timed out" in told(tools.run(response((NAME, {}))))[0]
