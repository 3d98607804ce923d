"""All the user code of a call sees one context."""

import asyncio
from dataclasses import replace

import pytest

import di_mcp
from di_mcp import current_context, tool_context

QUESTION = {
    "method": "elicitation/create",
    "params": {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}},
}


@pytest.fixture
def seen():
    return {}


@pytest.fixture
def observed(make, way, seen):
    """A container whose every piece of user code notes the user that it sees."""

    def note(who, result=None):
        seen.setdefault(who, set()).add(current_context().get("user"))
        return result

    async def interceptor(call, call_next):
        return note("interceptor", await call_next(call))

    container = make({"srv": way})
    container.handlers.override(
        di_mcp.Handlers(elicitation=lambda info, params: note("handler", {"action": "decline"}))
    )
    container.meta_converter.override(lambda info, tool, context: note("converter", {}))
    container.interceptors.override([interceptor])
    container.events().progress.connect(lambda client, **_: note("progress signal"), weak=False)
    container.events().tool_called.connect(lambda client, **_: note("tool_called"), weak=False)
    container.note = note
    return container


@pytest.mark.parametrize("is_async", [False, True])
def test_a_calls_own_context_wins_everywhere(observed, seen, is_async):
    def call(*args, **options):
        if is_async:
            return asyncio.run(observed.tools().call(*args, context={"user": "inner"}, **options))
        return observed.sync_tools().call(*args, context={"user": "inner"}, **options)

    with tool_context(user="outer"):
        call("srv_ask", QUESTION)
        call("srv_report", on_progress=lambda *_: observed.note("on_progress"))
        assert current_context() == {"user": "outer"}
    everyone = ("handler", "converter", "interceptor", "progress signal", "tool_called", "on_progress")
    assert seen == {who: {"inner"} for who in everyone}


def test_a_client_passes_its_calls_context_on_too(observed, seen):
    with tool_context(user="outer"):
        observed.sync_clients()["srv"].call_tool("ask", QUESTION, context={"user": "inner"})
        observed.sync_clients()["srv"].call_tool("report", context={"user": "inner"})
    assert seen == {"handler": {"inner"}, "progress signal": {"inner"}}


def test_what_an_interceptor_changes_holds_for_all_inside_it(observed, seen):
    async def impersonate(call, call_next):
        return await call_next(replace(call, context={"user": "changed"}))

    observed.interceptors.override([impersonate, *observed.interceptors()])
    observed.sync_tools().call("srv_ask", QUESTION, context={"user": "given"})
    assert seen == {
        "handler": {"changed"},
        "converter": {"changed"},
        "interceptor": {"changed"},
        "tool_called": {"given"},
    }


def test_a_token_callable_sees_the_context_of_a_lookup_and_of_a_call(make, web):
    server = web()
    tools = make(
        {
            "srv": {
                "url": server.url,
                "per": "team",
                "auth": {"provider": lambda: f"token-of-{current_context().get('user')}"},
            }
        }
    ).sync_tools()
    with tool_context(team="one", user="outer"):
        tools.get_tool_callbacks(context={"user": "lister"})
        tools.call("srv_echo", context={"user": "caller"})
    assert [
        server.requests(method)[0].headers["authorization"] for method in ("tools/list", "tools/call")
    ] == [
        "Bearer token-of-lister",
        "Bearer token-of-caller",
    ]
