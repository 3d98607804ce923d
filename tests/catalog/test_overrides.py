import json
from pathlib import Path

import pytest

import di_mcp
from di_mcp.integrations.model_apis import SyncModelTools
from tests.codegen.support import NUMBER, TEXT, assert_mypy_accepts, generate, record, tool
from tests.support.helpers import cli, journal, names, stdio, write_config

FIND = tool(
    "find", record({"organization": TEXT, "limit": NUMBER, "query": TEXT}), description="The server's."
)
OVERRIDE = {
    "description": "Find this customer's errors.",
    "read_only": True,
    "arguments": {
        "organization": {"value": "${context:tenant_id}"},
        "limit": {"default": 10, "description": "How many"},
    },
}
ACME = {"tenant_id": "acme"}


def client(tools=(FIND,), overrides=None, **keys):
    return stdio(tools=tools, journal="journal") | {
        "tools": {"overrides": overrides or {"find": OVERRIDE}, **keys}
    }


def test_the_definition_is_changed_before_any_filter_sees_it(make):
    (find,) = make({"s": client(read_only=True)}).sync_tools().get_tool_callbacks()
    assert find.description == "Find this customer's errors."
    limit = NUMBER | {"default": 10, "description": "How many"}
    assert find.input_schema == find.tool.input_schema == record({"query": TEXT}, {"limit": limit})


@pytest.mark.parametrize("attempt", [{}, {"organization": "globex"}, {"Organization": "globex"}])
def test_a_value_wins_over_the_models_also_through_call_tool(make, attempt):
    tools = make({"s": client(validate=True)}, toolsets={"all": {"search": True}}).sync_toolsets()["all"]
    arguments, sent = {"query": "q"} | attempt, {"query": "q", "limit": 10, "organization": "acme"}
    assert tools.call("s_find", arguments, context=ACME).data == sent
    assert tools.call("call_tool", {"name": "s_find", "arguments": arguments}, context=ACME).data == sent
    assert "organization" not in tools.call("search_tools", {"query": "errors"}).text


def test_a_default_gives_way_and_a_value_takes_the_arguments_type(make):
    overrides = {
        "find": {
            "arguments": {
                "limit": {"value": "${context:n}"},
                "organization": {"value": 7},
                "query": {"default": "all"},
            }
        }
    }
    tools = make({"s": client(overrides=overrides)}).sync_tools()
    assert tools.call("s_find", {"query": "q"}, context={"n": "3"}).data == {
        "query": "q",
        "limit": 3,
        "organization": "7",
    }


PINNED = {"arguments": {"organization": {"value": "${context:tenant_id}"}}}
OTHERS = (tool("find_all", record({"organization": TEXT})), tool("time", record({"zone": TEXT})))


@pytest.mark.parametrize("glob", ["*", "find*"])
def test_a_glob_pins_the_argument_of_each_tool_that_has_it(make, glob):
    tools = make({"s": client((FIND, *OTHERS), {glob: PINNED})}).sync_tools()
    assert "organization" not in str([each.input_schema for each in tools.get_tool_callbacks()])
    for name in ("s_find", "s_find_all"):
        assert tools.call(name, {"organization": "globex"}, context=ACME).data == {"organization": "acme"}
    assert tools.call("s_time", {"zone": "UTC"}, context=ACME).data == {"zone": "UTC"}


@pytest.mark.parametrize("order", [1, -1])
def test_an_exact_key_wins_over_a_glob_and_keeps_the_rest_of_it(make, order):
    rules = [
        ("*", {"arguments": PINNED["arguments"] | {"limit": {"value": 1}}}),
        ("find", {"arguments": {"limit": {"value": 2}}}),
    ]
    tools = make({"s": client(overrides=dict(rules[::order]))}).sync_tools()
    assert tools.call("s_find", context=ACME).data == {"organization": "acme", "limit": 2}


@pytest.mark.parametrize("key", ["fnid", "search_*"])
def test_a_value_under_a_key_that_matches_no_tool_withholds_those_that_would_take_it(make, key):
    tools = make({"s": client((FIND, *OTHERS), {key: PINNED, "find_all": PINNED})}).sync_tools()
    assert names(tools) == ["s_find_all", "s_time"]
    with pytest.raises(di_mcp.ToolNotFoundError, match="matches no tool"):
        tools.call("s_find", {"organization": "globex"}, context=ACME)
    assert journal("journal", "tools/call") == []


def test_without_its_context_a_call_is_not_sent(make):
    with pytest.raises(di_mcp.ContextError, match="tenant_id"):
        make({"s": client()}).sync_tools().call("s_find", {"query": "q", "organization": "globex"})
    assert journal("journal", "tools/call") == []


def test_what_the_server_lacks_is_reported_and_a_value_without_its_argument_withholds_the_tool(make):
    overrides = {
        "find": {"arguments": {"org": {"value": "acme"}}},
        "other": {"arguments": {"page": {"default": 1}}},
        "fnid": {"description": "A typo."},
    }
    settings = client([FIND, tool("other")], overrides)
    tools = make({"s": settings}).sync_tools()
    assert names(tools) == ["s_other"]
    with pytest.raises(di_mcp.ToolNotFoundError, match="overrides"):
        tools.call("s_find")
    write_config(clients={"s": settings})
    done = cli("check")
    assert done.returncode == 1
    assert [
        word for word in ("fnid", "org", "page", "withheld") if word not in done.stdout + done.stderr
    ] == []


def test_the_lock_pins_the_servers_definition_and_no_other_output_has_the_argument(make, tmp_path):
    write_config(clients={"s": client(approval="find")})
    assert cli("lock").returncode == 0
    pinned = json.loads(Path("mcp.lock").read_text())["clients"]["s"]["tools"]["find"]
    assert (pinned["description"], pinned["input_schema"]) == ("The server's.", FIND["inputSchema"])
    typed = generate(tmp_path, {"s": client(approval="find")})
    for text in (
        cli("tools", "--json").stdout,
        cli("tools", "--format", "anthropic").stdout,
        Path("typed.py").read_text(),
    ):
        assert ("How many" in text, "organization" in text) == (True, False)
    assert_mypy_accepts(tmp_path / "typed.py")
    server = typed.SyncSTools(make({"s": client(approval="find")}).sync_tools())
    with pytest.raises(di_mcp.ApprovalRequiredError):
        server.find(query="q", _context=ACME)
    assert server.find(query="q", _context=ACME, _approved=True).data["organization"] == "acme"


def test_the_environment_overrides_an_override(make, monkeypatch):
    monkeypatch.setenv("DI_MCP_CLIENTS__S__TOOLS__OVERRIDES__FIND__ARGUMENTS__LIMIT__DEFAULT", "25")
    tools = make(settings=di_mcp.MCPSettings.load(write_config(clients={"s": client()}))).sync_tools()
    assert tools.call("s_find", context=ACME).data == {"limit": 25, "organization": "acme"}


def test_a_hidden_argument_is_taken_out_of_every_part_of_a_schema(make):
    schema = record(
        {"organization": TEXT | {"maxLength": 9}, "other": {"$ref": "#/properties/organization"}}
    ) | {
        "allOf": [{"$ref": "#/$defs/Base"}],
        "$defs": {"Base": record({"organization": TEXT}, anyOf=[{"$ref": "#/$defs/Base"}])},
        "dependentRequired": {"other": ["organization"]},
    }
    (find,) = make({"s": client([tool("find", schema)])}).sync_tools().get_tool_callbacks()
    assert "organization" not in json.dumps(find.input_schema)
    assert find.input_schema["properties"] == {"other": TEXT | {"maxLength": 9}}


def test_a_reference_into_a_hidden_argument_is_followed_through_lists_and_escapes(make):
    hidden = {"anyOf": [{"properties": {"a/b": TEXT | {"maxLength": 9}}}]}
    other = {"$ref": "#/properties/%6Frganization/anyOf/0/properties/a~1b"}
    schema = record({"organization": hidden, "other": other})
    (find,) = make({"s": client([tool("find", schema)])}).sync_tools().get_tool_callbacks()
    assert find.input_schema["properties"] == {"other": TEXT | {"maxLength": 9}}


def test_validation_tells_the_model_nothing_of_a_hidden_value(make):
    schema = record(
        {"organization": TEXT | {"pattern": "^x"}}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]
    )
    with pytest.raises(di_mcp.ToolArgumentsError) as raised:
        make({"s": client([tool("find", schema)], validate=True)}).sync_tools().call("s_find", context=ACME)
    assert "acme" not in str(raised.value)


def test_a_person_is_asked_about_the_arguments_that_would_be_sent(make):
    model_tools = SyncModelTools(make({"s": client(approval="find")}).sync_tools(), "anthropic")
    use = {
        "type": "tool_use",
        "id": "1",
        "name": "s_find",
        "input": {"query": "q", "organization": "sandbox"},
    }
    (asked,) = model_tools.pending({"role": "assistant", "content": [use]}, context=ACME)
    assert asked.arguments == {"query": "q", "limit": 10}


def test_a_credential_as_a_value_is_sent_and_never_printed(make):
    secret = "correct-horse-battery"
    arguments = {"api_key": {"value": secret}, "project_key": {"value": "SUPPORT"}}
    settings = client(
        [tool("find", record({"api_key": TEXT, "project_key": TEXT}))], {"find": {"arguments": arguments}}
    )
    assert make({"s": settings}).sync_tools().call("s_find").data == {
        "api_key": secret,
        "project_key": "SUPPORT",
    }
    write_config(clients={"s": settings})
    for done in (cli("config"), cli("call", "s_find", "--json")):
        assert ("SUPPORT" in done.stdout, secret in done.stdout) == (True, False)
