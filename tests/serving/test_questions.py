"""Approval, and servers' own questions."""

import asyncio
import threading
from functools import partial

import anyio
import pytest
from mcp import Client, MCPError
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp_types import INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY, ElicitResult

from di_mcp import Handlers
from di_mcp.integrations.server import as_server, ask_host
from tests.serving.hosts import Person, question, refusal_of, text_of
from tests.support.helpers import PATIENCE, journal, stdio

pytestmark = pytest.mark.anyio
GUARDED = {"tools": {"approval": ["echo", "ask"]}}
YES = ElicitResult(action="accept", content={"approve": True})


async def test_a_servers_question_reaches_the_host(gateway, mode, way):
    person = Person(name="Ann")
    async with Client(as_server(gateway({"s": way}).tools()), mode=mode, elicitation_callback=person) as host:
        result = await host.call_tool("s_ask", question())
    assert person.asked == ["Who?"]
    assert result.structured_content == {"action": "accept", "content": {"name": "Ann"}}


async def test_an_address_to_open_reaches_the_host(make, mode):
    container = make({"s": stdio()}, handlers=Handlers(elicitation=ask_host, url_elicitation=True))
    params = {"mode": "url", "message": "Pay here.", "url": "https://example.com/pay"}
    person = Person()
    async with Client(as_server(container.tools()), mode=mode, elicitation_callback=person) as host:
        result = await host.call_tool("s_ask", {"method": "elicitation/create", "params": params})
    assert (person.asked, result.structured_content) == (["Pay here."], {"action": "accept"})


async def test_a_question_that_nobody_can_be_asked_is_cancelled(gateway, mode):
    tools = gateway({"s": stdio()}).tools()
    async with Client(as_server(tools), mode=mode) as host:
        assert (await host.call_tool("s_ask", question())).structured_content == {"action": "cancel"}
    assert (await tools.call("s_ask", question())).data == {"action": "cancel"}


async def test_two_users_are_each_asked_their_own_question(gateway, mount, web):
    connect = mount(gateway({"s": {"url": web("legacy").url}}).tools())
    asked, answers, both_asked = {}, {}, anyio.Event()

    async def use(user):
        async def answer(context, params):
            asked[user] = params.message
            if len(asked) == 2:
                both_asked.set()
            await both_asked.wait()
            return ElicitResult(action="accept", content={"name": user})

        async with connect({"user_id": user}, elicitation_callback=answer) as host:
            answers[user] = (await host.call_tool("s_ask", question(f"For {user}"))).structured_content

    with anyio.fail_after(PATIENCE):
        async with anyio.create_task_group() as group:
            group.start_soon(use, "ann")
            group.start_soon(use, "bob")
    assert asked == {"ann": "For ann", "bob": "For bob"}
    assert {user: each["content"]["name"] for user, each in answers.items()} == {"ann": "ann", "bob": "bob"}


async def test_a_question_that_may_be_another_users_is_shown_to_nobody(gateway, mount):
    connect, person, waiting = mount(gateway({"s": stdio("legacy")}).tools()), Person(), anyio.Event()

    async def has_begun(*report):
        waiting.set()

    async with (
        connect({"user_id": "ann"}, elicitation_callback=person) as ann,
        connect({"user_id": "bob"}, elicitation_callback=person) as bob,
        anyio.create_task_group() as group,
    ):
        group.start_soon(partial(ann.call_tool, "s_wait", progress_callback=has_begun))
        await waiting.wait()
        assert (await bob.call_tool("s_ask", question())).structured_content == {"action": "cancel"}
        await bob.call_tool("s_release")
    assert person.asked == []


async def test_a_withdrawn_question_is_not_asked_and_its_answer_goes_to_no_other(make):
    is_shown, are_withdrawn, asked = threading.Event(), threading.Event(), []

    async def ask_thrice(info, params):
        *withdrawn, last = (
            asyncio.create_task(ask_host(info, params.model_copy(update={"message": each}))) for each in "abc"
        )
        await asyncio.to_thread(is_shown.wait, PATIENCE)
        for each in withdrawn:
            each.cancel()
        await asyncio.wait(withdrawn)
        are_withdrawn.set()
        return await last

    async def answer(context, params):
        asked.append(params.message)
        is_shown.set()
        await asyncio.to_thread(are_withdrawn.wait, PATIENCE)
        return ElicitResult(action="accept", content={"name": params.message})

    container = make({"s": stdio()}, handlers=Handlers(elicitation=ask_thrice))
    async with Client(as_server(container.tools()), elicitation_callback=answer) as host:
        result = await host.call_tool("s_ask", question())
    assert (asked, result.structured_content["content"]) == (["a", "c"], {"name": "c"})


async def test_an_approved_call_runs_once_and_may_ask_more(gateway, mode):
    container = gateway({"s": stdio("legacy", journal="seen") | GUARDED})
    person = Person(approve=True)
    async with Client(as_server(container.tools()), mode=mode, elicitation_callback=person) as host:
        assert (await host.call_tool("s_ask", question())).structured_content["action"] == "accept"
    assert [each.partition("\n")[0] for each in person.asked] == [
        "Run the tool 's_ask' with these arguments?",
        "Who?",
    ]
    assert len(journal("seen", "tools/call")) == 1


async def test_without_a_yes_nothing_runs(gateway, mode):
    server = as_server(gateway({"s": stdio(journal="seen") | GUARDED}).tools())
    for person in (Person("decline"), Person("cancel"), Person(approve=False), Person()):
        async with Client(server, mode=mode, elicitation_callback=person) as host:
            assert "did not get it" in await text_of(host, "s_echo", {"approve": True}, fails=True)
    async with Client(server, mode=mode) as host:
        if mode == "legacy":
            assert "this host cannot ask" in await text_of(host, "s_echo", fails=True)
        else:
            with pytest.raises(MCPError, match="this host cannot ask") as caught:
                await host.call_tool("s_echo")
            assert caught.value.code == MISSING_REQUIRED_CLIENT_CAPABILITY
            assert caught.value.data == {"requiredCapabilities": {"elicitation": {"form": {}}}}
    assert journal("seen", "tools/call") == []


async def test_approval_shows_the_inner_tool_without_its_hidden_arguments(make, mode):
    schema = {"type": "object", "properties": {"text": {}, "account": {}}}
    overrides = {"echo": {"arguments": {"account": {"value": "hidden"}}}}
    settings = stdio(tools=[{"name": "echo", "inputSchema": schema}])
    container = make(
        {"s": settings | {"tools": {"approval": ["echo"], "overrides": overrides}}},
        toolsets={"all": {"search": True}},
    )
    person = Person(approve=True)
    async with Client(as_server(container.toolsets()["all"]), mode=mode, elicitation_callback=person) as host:
        assert await text_of(host, "call_tool", {"name": "s_echo", "arguments": {"text": "hi"}}) == "hi"
    assert person.asked == ['Run the tool \'s_echo\' with these arguments?\n{\n  "text": "hi"\n}']


async def test_approval_shows_what_will_be_sent(make):
    container, person = make({"s": stdio() | GUARDED | {"env": {"PASSWORD": "postgres"}}}), Person("decline")
    async with Client(as_server(container.tools()), elicitation_callback=person) as host:
        await host.call_tool("s_echo", {"text": "drop postgres, café\u202e\x9b"})
    assert person.asked[0].splitlines()[2] == r'  "text": "drop postgres, café\u202e\u009b"'


def by_hand(container):
    """A host that takes each round itself. The caller's context is in each request's `_meta`."""
    server = as_server(container.tools(), context=lambda ctx: (ctx.meta or {}).get("caller"))
    return Client(server, elicitation_callback=Person())


async def send(host, caller, text="hi", state=None, answer=None):
    return await host.session.call_tool(
        "s_echo",
        {"text": text},
        meta={"caller": caller},
        request_state=state,
        input_responses=answer and {"question": answer},
        allow_input_required=True,
    )


async def assert_not_waiting(call):
    code, message = await refusal_of(call)
    assert (code, message.startswith("No call is waiting")) == (INVALID_PARAMS, True)


async def test_a_yes_is_good_once_for_its_own_caller_and_arguments(make):
    ann = {"user_id": "ann", "request_id": "1"}
    async with by_hand(make({"s": stdio(journal="seen") | GUARDED})) as host:
        first = await send(host, ann, answer=YES)
        state = (
            await send(host, ann, state=first.request_state)
        ).request_state  # No answer, so it asks again.
        await assert_not_waiting(send(host, {"user_id": "bob"}, state=state, answer=YES))
        await assert_not_waiting(send(host, ann, "other", state=state, answer=YES))
        await assert_not_waiting(send(host, ann, state="made-up", answer=YES))
        assert journal("seen", "tools/call") == []
        result = await send(host, ann | {"request_id": "2"}, state=state, answer=YES)
        assert result.content[0].text == "hi"
        await assert_not_waiting(send(host, ann, state=state, answer=YES))
    assert len(journal("seen", "tools/call")) == 1


class TokenIsUser:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id="host", subject=token, scopes=[])


@pytest.mark.parametrize("mode", ["auto"])
async def test_a_yes_is_tied_to_the_authenticated_user_whatever_the_context(make, mount):
    auth = AuthSettings(issuer_url="https://login.example.com", resource_server_url=None)
    connect = mount(make({"s": stdio() | GUARDED}).tools(), token_verifier=TokenIsUser(), auth=auth)
    async with (
        connect({"user": {"id": "ann"}}, "ann", elicitation_callback=Person()) as ann,
        connect({"user": {"id": "bob"}}, "bob", elicitation_callback=Person()) as bob,
    ):
        state = (await send(ann, {})).request_state
        await assert_not_waiting(send(bob, {}, state=state, answer=YES))
        assert (await send(ann, {}, state=state, answer=YES)).content[0].text == "hi"


@pytest.mark.parametrize(
    "careless",
    [[{"user_id": "bob"}] * 4, [{"tenant_id": "acme", "user_id": number} for number in range(4)]],
    ids=["one user", "one tenant's users"],
)
async def test_those_who_never_answer_push_out_only_their_own_calls(make, monkeypatch, careless):
    monkeypatch.setattr("di_mcp.integrations.server.hosts.MAX_PAUSED", 4)
    ann = {"user_id": "ann"}
    async with by_hand(make({"s": stdio() | GUARDED})) as host:
        anns = (await send(host, ann)).request_state
        states = [(await send(host, each)).request_state for each in careless]
        await assert_not_waiting(send(host, careless[0], state=states[0], answer=YES))
        assert not (await send(host, careless[1], state=states[1], answer=YES)).is_error
        assert not (await send(host, ann, state=anns, answer=YES)).is_error
