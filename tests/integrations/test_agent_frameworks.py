"""What holds for every agent framework, through its own loop and a real server process."""

import json
import threading
from copy import deepcopy
from dataclasses import dataclass

import pytest

from di_mcp import ClientClosedError, ContextError, ToolRefusedError, UsageError, tool_context
from tests.integrations import loops
from tests.integrations.loops import IMAGE, PNG, Failed
from tests.support.helpers import stdio
from tests.support.server import tool

SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "path": {"type": "string", "minLength": 1},
        "depth": {"$ref": "#/$defs/depth"},
        "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    },
    "required": ["path"],
    "$defs": {"depth": {"type": "integer", "default": 1}},
}


@pytest.fixture(params=["pydantic_ai", "openai_agents", "langchain", "langchain_sync"])
def run(request):
    return getattr(loops, f"run_{request.param}")


def raw(*content, **more):
    return "srv_raw", {"result": {"content": list(content), **more}}


def causes(error):
    while error is not None:
        yield type(error)
        error = error.__cause__


def test_text_arrives_as_plain_text_from_either_kind_of_provider(run, make):
    container = make({"srv": stdio()})
    for provider in (container.tools(), container.sync_tools()):
        assert run(provider, [("srv_echo", {"text": 'say "hi"'})]).results == ['say "hi"']


def test_a_tool_added_in_mid_run_is_usable_at_the_next_step(run, make):
    seen = run(make({"srv": stdio()}).tools(), [("srv_add_tool", {"name": "late"}), ("srv_late", {})])
    assert ["srv_late" in step for step in seen.schemas] == [False, True, True]
    assert seen.results == ["added", "late"]


def test_schemas_are_unchanged_copies_and_filters_and_names_apply(run, make):
    server = stdio(tools=[tool("find", inputSchema=SCHEMA), "secret"])
    provider = make({"srv": server | {"tools": {"exclude": ["secret"], "prefix": "my"}}}).sync_tools()
    [offered] = run(provider, []).schemas
    assert offered == {"my_find": SCHEMA}
    before = deepcopy(SCHEMA)
    offered["my_find"]["properties"]["path"].clear()
    assert provider.get_tool_callbacks()[0].input_schema == before


def test_images_survive_and_other_content_is_marked(run, make):
    blob = {"type": "resource", "resource": {"uri": "x://a", "mimeType": "image/png", "blob": IMAGE["data"]}}
    script = [
        raw({"type": "text", "text": "Look:"}, IMAGE),
        raw(blob),
        raw(IMAGE | {"mimeType": "image/svg+xml"}, IMAGE | {"data": "not base64!"}, {"type": "hologram"}),
        raw({"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}),
        raw(structuredContent={"n": 1}),
        raw(),
    ]
    assert run(make({"srv": stdio()}).tools(), script).results == [
        ["Look:", ("image/png", PNG)],
        [("image/png", PNG)],
        "[image: image/svg+xml]\n[image: image/png]\n[unknown content: hologram]",
        "[audio: audio/wav]",
        '{"n": 1}',
        "",
    ]


def test_the_model_survives_failures(run, make):
    async def guard(call, call_next):
        if call.name == "srv_big":
            raise ToolRefusedError("not allowed today.")
        call.timeout = 0.05 if call.name == "srv_hang" else None
        return await call_next(call)

    def double(number: int) -> int:
        return 2 * number

    broken = stdio(tools=["x"], results={"tools/call": {"error": {"code": -32000, "message": "Quota used"}}})
    container = make({"srv": stdio(), "broken": broken}, interceptors=[guard], local_tools=[double])
    script = [("srv_fail", {"why": "No such issue."})] * 3
    script += [(name, {}) for name in ("srv_big", "double", "broken_x", "srv_hang", "srv_die")]
    *failures, last = run(container.tools(), [*script, ("srv_echo", {"text": "back"})]).results
    assert failures[:4] == [Failed("No such issue.")] * 3 + [Failed("Not allowed today.")]
    arguments, server, timeout, crash = (failure.text for failure in failures[4:])
    assert "number: Field required" in arguments
    assert "-32000: Quota used" in server
    assert "timed out" in timeout
    assert "may have run" in crash
    assert "last words" not in crash, "the server's stderr is for the operator"
    assert last == "back"


def test_a_secret_in_a_failure_does_not_reach_the_model(run, make):
    container = make({"srv": stdio() | {"env": {"API_TOKEN": "tok-9f8e7d6c5b4a"}}})
    [failure] = run(container.tools(), [("srv_fail", {"why": "Bad key tok-9f8e7d6c5b4a"})]).results
    assert failure.text.startswith("Bad key")
    assert "9f8e7d6c5b4a" not in failure.text


@pytest.mark.parametrize("kind", [ContextError, ClientClosedError, ZeroDivisionError])
def test_what_only_the_application_can_repair_ends_the_run(run, make, kind):
    async def broken(call, call_next):
        raise kind("for the application")

    with pytest.raises(Exception, match="for the application") as raised:
        run(make({"srv": stdio()}, interceptors=[broken]).tools(), [("srv_echo", {})])
    assert kind in causes(raised.value)


def test_a_closed_container_ends_the_run(run, make):
    container = make({"srv": stdio()})
    provider = container.tools()
    container.shutdown_resources()
    with pytest.raises(ClientClosedError):
        run(provider, [])


def test_the_run_context_adds_to_the_tool_context(run, make):
    @dataclass
    class Deps:
        tenant: str

    provider = make({"srv": stdio() | {"meta": {"forward": ["tenant", "user"]}}}).tools()

    def sent(*args, **options):
        return json.loads(run(provider, [("srv_meta", {})], *args, **options).results[0])

    with tool_context(user="u1"):
        assert sent({"tenant": "a", "pool": threading.Lock()}) == {"tenant": "a", "user": "u1"}
        assert sent(Deps("b"), context=vars) == {"tenant": "b", "user": "u1"}
        assert sent(Deps("c")) == {"user": "u1"}
    with pytest.raises(UsageError, match="not a mapping"):
        sent(Deps("d"), context=lambda deps: deps.tenant)


def test_the_run_context_picks_the_caller_of_a_per_caller_client(run, make, web):
    client = {"url": web().url, "headers": {"X-Tenant": "${context:tenant}"}, "required": True}
    provider = make({"srv": client}).tools()
    [headers] = run(provider, [("srv_headers", {})], {"tenant": "acme"}).results
    assert {name.lower(): value for name, value in json.loads(headers).items()}["x-tenant"] == "acme"
    with pytest.raises(ContextError):
        run(provider, [])


def test_arguments_keep_names_that_frameworks_use_themselves(run, make):
    arguments = {"config": 1, "run_manager": 2, "self": 3, "text": 4, "callbacks": 5, "ctx": 6}
    received = []

    async def record(call, call_next):
        received.append(call.arguments)
        return await call_next(call)

    run(make({"srv": stdio(tools=["any"])}, interceptors=[record]).tools(), [("srv_any", arguments)])
    assert received == [arguments]


def test_a_container_is_not_a_provider(run, make):
    with pytest.raises(UsageError, match=r"container\.tools\(\)"):
        run(make().tools, [])
