"""What a model gets of a result: bounded, with nothing dropped in silence, and of the same list each time."""

import base64
import json
import random
import re
import struct

import pytest
from pydantic import TypeAdapter

import di_mcp
from di_mcp.integrations.model_apis import SyncModelTools
from tests.integrations import loops, pauses
from tests.integrations.test_model_apis import plain
from tests.integrations.test_turns import ACME, GLOBEX, response, stored, told
from tests.support.helpers import cli, stdio, write_config
from tests.support.server import tool

LOG = "".join(f"line {number:05}\n" for number in range(3000))
SMALL = {"max_characters": 3000}
PDF = b"%PDF-1.4 /Type /Page"


def log(fails: bool = False) -> str:
    if fails:
        raise ValueError(LOG)
    return LOG


def text(words, **more):
    return {"type": "text", "text": words, **more}


def blob(data, label):
    resource = {"uri": "file:///report", "mimeType": label, "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


@pytest.fixture
def shown(make, web):
    """Gives what Anthropic's model is told of a result."""
    server = web(tools=["raw", tool("widget", _meta={"ui": {"resourceUri": "ui://w"}})])

    def show(result, name="s_raw", **tools):
        server.results["tools/call"] = result
        provider = make({"s": {"url": server.url, "tools": tools}}).tools()
        return told(SyncModelTools(provider, "anthropic").run(response((name, {}))))[0]

    return show


def test_very_many_blocks_are_joined_with_nothing_lost(make, web):
    lines = [f"line {number}" for number in range(500)]
    blocks = [*map(text, lines[:300]), blob(PDF, None), *map(text, lines[300:])]
    provider = make({"s": {"url": web(results={"tools/call": {"content": blocks}}).url}}).tools()
    [message] = SyncModelTools(provider, "anthropic").run(response(("s_echo", {})))
    before, document, after = message["content"][0]["content"]
    assert (document["type"], f"{before['text']}\n{after['text']}") == ("document", "\n".join(lines))


def test_by_default_a_huge_result_is_cut_for_the_model_and_whole_for_the_application(make):
    container = make({"s": stdio()})
    [cut] = told(SyncModelTools(container.tools(), "anthropic").run(response(("s_big", {"size": 5_000_000}))))
    assert 99_000 < len(cut) <= 100_000
    assert re.search(r"\[49\d{5} of 5000000 characters were cut here", cut)
    assert len(container.sync_tools().call("s_big", {"size": 5_000_000}).text) == 5_000_000


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("run", [loops.run_pydantic_ai, loops.run_openai_agents, loops.run_langchain])
def test_every_framework_gets_both_ends_within_the_bound(make, run, fails):
    [result] = run(make(local_tools=[log], results=SMALL).tools(), [("log", {"fails": fails})]).results
    cut = getattr(result, "text", result)
    assert len(cut) <= 3000
    assert re.search(r"(?s)line 00000.*were cut here.*line 02999", cut)


def test_one_turn_shares_three_times_the_bound_across_its_stages(make):
    def short() -> str:
        return "Short."

    container = make(local_tools=[log, short], results=SMALL, approval_policy=lambda call: call.arguments)
    tools = SyncModelTools(container.tools(), "anthropic")
    turn = tools.start(response(*[("log", {})] * 6, ("short", {}), ("log", {"fails": False})))
    results = told(tools.resume(stored(turn), {"c7": True}))
    assert (results.pop(6), 8500 < sum(map(len, results)) <= 9000) == ("Short.", True)
    assert min(map(len, results)) > 1000


@pytest.mark.parametrize("way", ["pydantic_ai", "openai_agents", "langchain"])
def test_a_frameworks_step_shares_it_too(make, way):
    results, _ = getattr(pauses, way)(make(local_tools=[log], results=SMALL).tools(), [("log", {})] * 9, None)
    assert 8500 < sum(map(len, results)) <= 9000


def test_each_step_of_openai_agents_has_a_new_share(make):
    results = loops.run_openai_agents(
        make(local_tools=[log], results=SMALL).tools(), [("log", {})] * 5
    ).results
    assert min(map(len, results)) > 2900


class Reader:
    def __init__(self, container):
        self.container, self.tools = container, SyncModelTools(container.tools(), "anthropic")

    def call(self, name, context=ACME, **arguments):
        return told(self.tools.run(response((name, arguments)), context=context))[0]

    def keep(self, name="log", context=ACME, **arguments):
        return re.search(r'with id "(.+?)"', self.call(name, context, **arguments))[1]

    def can_read(self, result_id, context=ACME):
        return "No result is kept" not in self.call("read_result", context, id=result_id)


@pytest.fixture
def reader(make):
    def start(clients=None, keep="1h", **keys):
        return Reader(make(clients, local_tools=[log], results=SMALL | {"keep": keep}, **keys))

    return start


def test_the_model_pages_and_searches_what_was_cut(reader):
    model = reader()
    assert [each["name"] for each in model.tools.definitions()] == ["log", "read_result"]
    result_id, offset, pages = model.keep(), 0, []
    while offset is not None:
        page, _, note = model.call("read_result", id=result_id, offset=offset).rpartition("\n[")
        pages.append(page)
        offset = int(found[1]) if (found := re.search(r"offset (\d+)", note)) else None
    assert "".join(pages) == LOG
    assert "line 01500" in model.call("read_result", id=result_id, find="LINE 01500")
    assert model.call("read_result", id=result_id, find="line.*") == "The text was not found."
    many = model.call("read_result", id=result_id, find="line")
    assert (len(many) <= 3000, "Search on with offset" in many) == (True, True)
    assert "offset must be" in model.call("read_result", id=result_id, offset=10**9)
    assert "do not fit" in model.call("read_result", id=5)


def test_a_kept_result_opens_only_for_its_tenant_and_caller_and_until_it_is_forgotten(reader):
    model, other_user = reader({"s": stdio() | {"per": "user_id"}}), ACME | {"user_id": "2"}
    own, shared, theirs = model.keep("s_big", size=9000), model.keep(), model.keep(context=GLOBEX)
    assert [model.can_read(own, each) for each in (ACME, other_user, GLOBEX)] == [True, False, False]
    assert [model.can_read(shared, each) for each in (other_user, GLOBEX, {})] == [True, False, False]
    model.container.sync_logins().forget(**ACME)
    assert [model.can_read(own), model.can_read(shared), model.can_read(theirs, GLOBEX)] == [
        False,
        False,
        True,
    ]


def test_kept_results_expire_and_the_tenant_with_most_makes_room(reader, monkeypatch):
    from tests.auth.users import let_pass

    monkeypatch.setattr("di_mcp.tools.kept_results.MAX_BYTES", 4 * len(LOG))
    model = reader()
    theirs, ours = model.keep(context=GLOBEX), [model.keep() for _ in range(5)]
    assert [model.can_read(theirs, GLOBEX), *map(model.can_read, ours)] == [
        True,
        False,
        False,
        True,
        True,
        True,
    ]
    let_pass(monkeypatch, 3601)
    assert not model.can_read(ours[-1])


@pytest.mark.parametrize(
    ("words", "data", "is_added"),
    [
        ("Found 2 invoices.", {"invoices": [{"id": "inv-71"}, {"id": "inv-72"}]}, True),
        ("17 items", {"count": 7}, True),
        ("Paid.", {"paid": False}, True),
        ('{\n  "a": "caf\\u00e9\\n", "b": 1.0}', {"a": "café\n", "b": 1}, False),
        ("[1, 2]", {"result": [1, 2]}, False),
        ("hello", {"result": "hello"}, False),
        (
            "inv-72 is due, and inv-71 (3.5 EUR) is paid",
            {"ids": ["inv-71", "inv-72"], "sum": 3.5, "x": None},
            False,
        ),
    ],
)
def test_structured_content_is_added_unless_the_text_has_all_its_values(shown, words, data, is_added):
    for failed in (False, True):
        result = shown({"content": [text(words)], "structuredContent": data, "isError": failed})
        assert result == (f"{words}\n{json.dumps(data)}" if is_added else words)


def test_the_setting_and_a_tools_own_page_choose_one_part(shown):
    both = {"content": [text("Summary")], "structuredContent": {"rows": [1]}}
    assert shown(both, structured_content="text") == shown(both, "s_widget") == "Summary"
    assert shown(both, structured_content="data") == '{"rows": [1]}'
    assert shown({"content": [text("Summary")]}, structured_content="data") == "Summary"


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (blob(b"\xef\xbb\xbfa,b\n1,2", "text/csv"), "a,b\n1,2"),
        (blob("größe".encode("latin-1"), "text/plain; charset=ISO-8859-1"), "größe"),
        (blob("größe".encode("cp1252"), 'Text/Plain;charset="windows-1252"'), "größe"),
        (blob("größe".encode("punycode"), "text/plain; charset=punycode"), "[resource: file:///report]"),
        (blob("größe".encode(), "text/plain" + ";" * 1000 + "charset=latin1"), "größe"),
        (blob(b'{"a": 1}', "application/ld+json"), '{"a": 1}'),
        (blob(b"\0\1", "application/zip"), "[resource: file:///report]"),
        (blob(PDF + b" /Encrypt", "application/pdf"), "[document: application/pdf, encrypted]"),
        (blob(PDF * 101, None), "[document: application/pdf, too large to show: 101 pages, over 100]"),
        (
            {"type": "resource_link", "uri": "db://7", "name": "Q3", "description": "Revenue"},
            "[resource link: db://7 | Q3 | Revenue]",
        ),
        (text("A code", annotations={"audience": ["user"]}), "[text: for the user only]"),
        (text("For both", annotations={"audience": ["user", "assistant"]}), "For both"),
        (text("half \ud83d"), "half ?"),
    ],
)
def test_each_kind_of_block(shown, block, expected):
    assert re.fullmatch(re.escape(expected).replace(r"\?", "[?\ufffd]+"), shown({"content": [block]}))


def test_a_document_goes_where_the_api_takes_one(make):
    from anthropic.types import MessageParam
    from botocore.session import Session
    from botocore.validate import validate_parameters
    from openai.types.responses import ResponseInputItemParam

    provider, arguments = (
        make({"s": stdio()}).tools(),
        {"result": {"content": [blob(PDF, "application/pdf")] * 6}},
    )
    turn = SyncModelTools(provider, "anthropic").start(response(("s_raw", arguments)))
    messages = stored(turn).messages
    assert plain(TypeAdapter(list[MessageParam]).validate_python(messages)) == messages
    assert [each["type"] for each in told(messages)[0]] == ["document"] * 5 + ["text"]
    call = {"type": "function_call", "call_id": "1", "name": "s_raw", "arguments": json.dumps(arguments)}
    [output] = SyncModelTools(provider, "openai-responses").run([call])
    assert plain(TypeAdapter(ResponseInputItemParam).validate_python(output)) == output
    assert output["output"][0]["type"] == "input_file"
    messages = SyncModelTools(provider, "bedrock").run(
        [{"toolUse": {"toolUseId": "1", "name": "s_raw", "input": arguments}}]
    )
    converse = Session().get_service_model("bedrock-runtime").operation_model("Converse")
    validate_parameters({"modelId": "m", "messages": messages}, converse.input_shape)
    blocks = messages[0]["content"][0]["toolResult"]["content"]
    assert len({each["document"]["name"] for each in blocks if "document" in each}) == 5


@pytest.mark.parametrize(("side", "shown_images"), [(2000, 21), (2001, 20)])
def test_anthropic_gets_at_most_twenty_images_if_one_is_large(make, side, shown_images):
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", side, 10)
    image = {"type": "image", "data": base64.b64encode(png).decode(), "mimeType": "image/png"}
    calls = response(*[("s_raw", {"result": {"content": [image]}})] * 21)
    results = told(SyncModelTools(make({"s": stdio()}).tools(), "anthropic").run(calls))
    assert sum(isinstance(each, list) for each in results) == shown_images


def test_the_images_of_one_turn_stay_within_the_size_of_a_request(make, web):
    data = base64.b64encode(loops.PNG.ljust(3_500_000)).decode()
    server = web(results={"tools/call": {"content": [loops.IMAGE | {"data": data}]}})
    tools = SyncModelTools(make({"s": {"url": server.url}}).tools(), "anthropic")
    results = told(tools.run(response(*[("s_echo", {})] * 5)))
    assert [isinstance(each, list) for each in results] == [True] * 4 + [False]


def test_a_hidden_tool_reads_like_one_that_does_not_exist(make):
    def text_of(client, **keys):
        provider = make({"s": client}, **keys).tools()
        return told(SyncModelTools(provider, "anthropic").run(response(("s_erase", {}))))

    both = stdio(tools=["echo", "erase"])
    assert (
        text_of(stdio(tools=["echo"]))
        == text_of(both | {"tools": {"exclude": ["erase"]}})
        == text_of(both, caller_filter=lambda info, tool, context: tool.name != "erase")
    )


def test_a_search_gives_every_tool_that_its_query_names(make):
    names = [f"get_{each}" for each in "abcdefg"]
    container = make({"s": stdio(tools=[*names, "list"])}, toolsets={"all": {"search": True}})
    for query in (", ".join(names), f"I need {' '.join(f's_{name}' for name in names)}. Please list them."):
        found = container.sync_toolsets()["all"].call("search_tools", {"query": query}).data["tools"]
        assert [each["name"] for each in found] == [f"s_{name}" for name in names]


def test_the_same_tools_are_the_same_bytes_in_any_order_and_from_the_lock_file(make):
    def shuffled(seed):
        def mixed(items):
            return random.Random(seed).sample(list(items), len(items))

        properties = {name: {"type": "string", "enum": mixed("xyz")} for name in mixed("abcd")}
        schema = dict(mixed({"type": "object", "properties": properties, "required": mixed("abc")}.items()))
        return stdio(tools=[tool(name, inputSchema=schema) for name in mixed("pqrs")])

    write_config(clients={"s": shuffled(0)})
    assert cli("lock").returncode == 0
    clients = [shuffled(1), shuffled(2), shuffled(3) | {"lazy": True}]
    offered = {
        json.dumps(SyncModelTools(make({"s": each}).tools(), "openai").definitions()) for each in clients
    }
    assert len(offered) == 1


@pytest.mark.parametrize("pattern", [r"^[A-Z]+-\d+$", r"^[\w-.]+\D$", r"^\\d[\d-]\s\W$", r"^[^\d\]]\S$"])
def test_classes_in_a_pattern_are_spelled_out_and_mean_the_same(make, pattern):
    schema = {"type": "object", "properties": {"key": {"pattern": pattern}}}
    provider = make({"s": stdio(tools=[tool("a", inputSchema=schema)])}).tools()
    [offered] = SyncModelTools(provider, "openai").definitions()
    plain_pattern = offered["function"]["parameters"]["properties"]["key"]["pattern"]
    assert not re.search(r"\\[dwsDWS]", plain_pattern.replace("\\\\", ""))
    original = re.compile(pattern.replace(r"\w-.", r"\w\-."))  # Python refuses what JavaScript takes.
    for sample in ("AB-12", "AB-x", "a-.b", "a/b", "a1", "\\d1 !", "\\d- a", "]a", "xa", "1a", "x "):
        assert bool(re.search(plain_pattern, sample)) == bool(original.search(sample))


def test_too_small_a_bound_is_refused():
    with pytest.raises(di_mcp.ConfigError, match=r"results\.max_characters"):
        di_mcp.MCPSettings(results={"max_characters": 10})
