"""No schema makes a model API refuse the request."""

import json
import random
import re
from functools import reduce

import pytest
from jsonschema import Draft202012Validator
from mcp_types import Tool

from di_mcp import SyncToolCallbackProvider, ToolCallback
from di_mcp.integrations.model_apis import SyncModelTools, definitions_for
from di_mcp.tools.exposure import ToolDefinition
from tests.integrations import loops
from tests.support.helpers import cli, stdio, write_config
from tests.support.server import tool

SCHEMA_IN = {
    "openai": lambda each: each["function"]["parameters"],
    "openai-responses": lambda each: each["parameters"],
    "anthropic": lambda each: each["input_schema"],
    "gemini": lambda each: each["function_declarations"][0]["parameters_json_schema"],
    "bedrock": lambda each: each["toolSpec"]["inputSchema"]["json"],
}
APIS = set(SCHEMA_IN)
OPENAI, CLAUDE = {"openai", "openai-responses"}, {"anthropic", "bedrock"}
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def arguments(properties, **more):
    return {"type": "object", "properties": properties, **more}


def one(schema, **more):
    return arguments({"a": schema}, **more)


def defs(**schemas):
    return {"$defs": schemas}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def callback(schema, name="odd"):
    return ToolCallback(ToolDefinition(name, "srv", Tool(name=name, input_schema=schema)), None)


def offered(api, schema):
    [definition] = definitions_for(api, [callback(schema)])
    return SCHEMA_IN[api](definition)


CAT = arguments({"kind": {"const": "cat"}, "lives": NUMBER}, required=["kind", "lives"])
DOG = arguments({"kind": {"const": "dog"}}, required=["kind"])
# The APIs that refuse it, the schema, and its repair.
CASES = {
    "root anyOf": (
        OPENAI | CLAUDE,
        arguments({"a": TEXT, "b": TEXT}, anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
        arguments({"a": TEXT, "b": TEXT}),
    ),
    "root oneOf": (
        OPENAI | CLAUDE,
        arguments({}, oneOf=[ref("cat"), DOG], **defs(cat=CAT)),
        arguments(
            {"kind": {"anyOf": [{"const": "cat"}, {"const": "dog"}]}, "lives": NUMBER},
            required=["kind"],
            **defs(cat=CAT),
        ),
    ),
    "root allOf": (
        OPENAI | CLAUDE,
        arguments({}, allOf=[one(TEXT, required=["a"]), arguments({"b": TEXT}, required=["b"])]),
        arguments({"a": TEXT, "b": TEXT}, required=["a", "b"]),
    ),
    "root not": (OPENAI, one(TEXT) | {"not": {"required": ["b"]}}, one(TEXT)),
    "root type": (APIS, one(TEXT) | {"type": ["object", "null"]}, one(TEXT)),
    "no items": (
        OPENAI,
        one({"anyOf": [{"type": ["array", "null"]}]}),
        one({"anyOf": [{"type": ["array", "null"], "items": {}}]}),
    ),
    "old tuple, and a reference into it": (
        APIS,
        one({"type": "array", "items": [TEXT, {"$ref": "#/properties/a/items/0"}]}),
        one({"type": "array", "prefixItems": [TEXT, ref("moved1")], "items": {}}, **defs(moved1=TEXT)),
    ),
    "old bounds": (
        APIS,
        one({"minimum": 0, "exclusiveMinimum": True, "maximum": 9, "exclusiveMaximum": False}),
        one({"exclusiveMinimum": 0, "maximum": 9}),
    ),
    "invalid keywords": (
        APIS,
        arguments({"a": {"type": "any", "maximum": float("inf")}, "b": "string"}, required=None),
        arguments({"a": {}, "b": TEXT}),
    ),
    "odd names": (
        CLAUDE,
        arguments({"$top": TEXT, "_top": NUMBER, "x" * 65: TEXT}, required=["$top"]),
        arguments({"_top_2": TEXT, "_top": NUMBER, "x" * 64: TEXT}, required=["_top_2"]),
    ),
    "lookaround": (OPENAI, one(TEXT | {"pattern": "^(?!x)"}), one(TEXT)),
    "lost reference": (APIS, one(ref("gone") | {"description": "A."}), one({"description": "A."})),
    "remote reference": ({"gemini"}, one({"$ref": "other.json"}), one({})),
    "required loop": ({"gemini"}, one({"$ref": "#"}, required=["a"]), one({}, required=["a"])),
    "beside a reference": (
        {"gemini"},
        one(ref("n") | {"title": "A", "default": 1}, **defs(n=NUMBER)),
        one(ref("n") | {"default": 1}, **defs(n=NUMBER)),
    ),
    "optional loop": (set(), one(ref("n"), **defs(n=one(ref("n")))), None),
    "data that looks like a schema": (
        set(),
        arguments({"items": {"default": {"type": "array"}}, "required": arguments({"$x": TEXT})}),
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_schema_changes_only_for_the_apis_that_refuse_it(case):
    refusing, schema, repaired = CASES[case]
    before = json.dumps(schema)
    for api in APIS:
        assert offered(api, schema) == (repaired if api in refusing else schema), api
    assert json.dumps(schema) == before


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "langchain", "langchain_sync"])
def test_a_framework_gets_repaired_schemas_and_the_server_its_own_names(make, framework):
    odd = arguments({"$top": {"type": "array"}, "b": ref("gone")}, anyOf=[{"required": ["$top"]}])
    server = stdio(tools=[tool("echo", inputSchema=odd), tool("word", inputSchema=TEXT)])
    seen = getattr(loops, f"run_{framework}")(make({"srv": server}).tools(), [("srv_echo", {"_top": [1]})])
    repaired = arguments({"_top": {"type": "array", "items": {}}, "b": {}}, required=["_top"])
    assert seen.schemas[0] == {"srv_echo": repaired}
    assert json.loads(seen.results[0]) == {"$top": [1]}


def test_a_worker_that_gave_no_definitions_maps_names_back(make):
    provider = make({"srv": stdio(tools=[tool("echo", inputSchema=CASES["odd names"][1])])}).tools()
    use = {"type": "tool_use", "id": "1", "name": "srv_echo", "input": {"_top_2": "a", "_top": 1}}
    [message] = SyncModelTools(provider, "anthropic").run([use])
    assert json.loads(message["content"][0]["content"]) == {"$top": "a", "_top": 1}


DOUBLING = defs(**{f"d{n}": {"anyOf": [ref(f"d{n + 1}")] * 2} for n in range(40)})


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (TEXT, "of type 'string'"),
        (reduce(lambda inner, _: one(inner), range(60), TEXT), "levels deep"),
        (one({"enum": [0] * 200_000}), "values"),
        (arguments({}, anyOf=[ref("d0")], **DOUBLING), "too many branches"),
    ],
)
def test_what_cannot_be_repaired_is_left_out_with_one_warning(caplog, schema, reason):
    tools = [callback(schema), callback(one(TEXT), "sound")]
    for _ in range(2):
        assert [each["name"] for each in definitions_for("anthropic", tools)] == ["sound"]
    [warning] = caplog.messages
    assert "'odd'" in warning
    assert reason in warning


@pytest.mark.parametrize(("api", "most"), [("openai", 128), ("openai-responses", 128), ("gemini", 512)])
def test_too_many_tools_bring_one_warning_that_names_search(caplog, api, most):
    tools = [callback(one(TEXT), f"t{number}") for number in range(most + 1)]
    definitions_for(api, tools[:most])
    definitions_for("anthropic", tools)
    assert caplog.messages == []
    for _ in range(2):
        assert f'"t{most}"' in json.dumps(definitions_for(api, tools))
    [warning] = caplog.messages
    assert f"more than {most}" in warning
    assert "`search: true`" in warning


def test_the_command_line_repairs_and_warns():
    _, schema, repaired = CASES["root anyOf"]
    write_config(clients={"srv": stdio(tools=[tool("odd", inputSchema=schema), *map(str, range(128))])})
    done = cli("tools", "--format", "openai")
    assert json.loads(done.stdout)[-1]["function"]["parameters"] == repaired
    assert "129 tools" in done.stderr


def test_a_local_tools_tuples_have_items():
    from typing import NamedTuple

    class Span(NamedTuple):
        start: int
        end: int

    def locate(point: tuple[float, float], span: Span, tags: tuple[str, ...]) -> str:
        return f"{point} {span.end}"

    provider = SyncToolCallbackProvider(local_tools=[locate])
    schema = provider.get_tool_callbacks()[0].input_schema
    assert offered("openai", schema) == schema
    assert schema["properties"]["tags"]["items"] == TEXT
    assert provider.call("locate", {"point": [1, 2], "span": [3, 4], "tags": []}).text == "(1.0, 2.0) 4"


NAMES = ["a", "b", "$top", "_top", "a b", "a/b", "", "é", "n" * 70, "items"]
JUNK = [None, True, False, 0, -1, 1.5, float("nan"), "", "x", "array", "^(?=a)", [], ["a", "a"], [1], {}]
POINTERS = ["#", "#/$defs/a", "#/$defs/b", "#/$defs/a~1b", "#/properties/a", "#/properties/$top", "#/anyOf/0"]
POINTERS += ["#/properties", "#/required", "#/default", "#/properties/a/items/0", "#name", "other.json"]
METASCHEMA = Draft202012Validator(Draft202012Validator.META_SCHEMA)


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1) if depth and rng.random() < 0.9 else rng.choice(JUNK)

    def several():
        return [inner() for _ in range(rng.randrange(3))]

    def named():
        return {name: inner() for name in rng.sample(NAMES, rng.randrange(4))}

    makers = {
        **dict.fromkeys(["properties", "$defs", "dependencies"], named),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], several),
        **dict.fromkeys(["not", "additionalProperties", "if"], inner),
        "items": rng.choice([inner, several]),
        "type": lambda: rng.choice(["object", "array", ["array", "null"], ["null", "null"], "int"]),
        "required": lambda: rng.choices(NAMES, k=3),
        "$ref": lambda: rng.choice(POINTERS),
    }
    others = ["enum", "const", "default", "pattern", "minimum", "exclusiveMinimum", "minItems", "multipleOf"]
    others += ["description", "uniqueItems", "$id", "$anchor", "dependentRequired", "examples"]
    keys = rng.sample([*makers, *others, "properties", "properties", "$defs", "$ref", "$ref"], 4)
    return {key: makers[key]() if key in makers and rng.random() < 0.9 else rng.choice(JUNK) for key in keys}


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


def target_of(schema, pointer):
    for step in pointer.split("/")[1:]:
        schema = schema[int(step) if isinstance(schema, list) else step.replace("~1", "/")]
    return schema


@pytest.mark.parametrize("api", ["openai", "anthropic", "gemini"])
def test_any_schema_comes_out_valid(api):
    rng = random.Random(api)
    for _ in range(150):
        given = random_schema(rng, 2) | {"type": rng.choice(["object", ["object", "null"], None])}
        schema = offered(api, given)
        json.dumps(schema, allow_nan=False)
        METASCHEMA.validate(schema)
        assert schema["type"] == "object"
        if api != "gemini":
            assert not {"anyOf", "oneOf", "allOf"} & set(schema)
        if api == "anthropic":
            assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema["properties"])
        for node in objects_in(schema):
            if "$ref" in node and (api == "gemini" or node["$ref"] in POINTERS[:-2]):
                assert isinstance(target_of(schema, node["$ref"]), dict | bool), given
            if api == "gemini" and "$ref" in node:
                assert set(node) <= {"$ref", "description", "default"}, given
            if api == "openai":
                assert "array" not in node.get("type", "") or "items" in node, given
                assert "(?=" not in node.get("pattern", "")
        assert offered(api, schema) == schema, "what is repaired is sound"
