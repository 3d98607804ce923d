"""`as_functions` without a framework. tests/interop/test_functions.py has whole loops."""

import asyncio
import dataclasses
import enum
import inspect
import json
import typing
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import docstring_parser
import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter, create_model

from di_mcp import UsageError, tool_context
from di_mcp.integrations.functions import as_functions
from di_mcp.integrations.model_apis import SyncModelTools
from tests.support.helpers import journal, stdio
from tests.support.server import tool

TEXT = {"type": "string"}
ACME = {"tenant_id": "acme"}
FILTER = {
    "type": "object",
    "description": "Which rows.",
    "properties": {"state": {"enum": ["closed", "open"]}, "age": {"type": "integer", "minimum": 1}},
    "required": ["state"],
}


def by_name(functions):
    return {each.__name__: each for each in functions}


def sent():
    return [entry["params"].get("arguments", {}) for entry in journal("journal", "tools/call")]


def read_by_pydantic(function):
    return TypeAdapter(function).json_schema()


@pytest.fixture
def serve(make):
    def build(*tools, rules=None, **keys):
        settings = {"tools": rules or {}, "meta": {"forward": ["tenant_id", "user_id", "request_id"]}}
        return make({"srv": stdio(tools=tools, journal="journal") | settings}, **keys)

    return build


@pytest.fixture
def function_of(serve):
    def build(properties, description="Finds rows.", **schema):
        schema = {"type": "object", "properties": properties, **schema}
        (function,) = as_functions(serve(tool("f", description=description, inputSchema=schema)).sync_tools())
        return function

    return build


def test_a_function_looks_like_one_that_was_written(function_of):
    limit = {"type": "integer", "maximum": 50, "default": 10}
    properties = {"limit": limit, "where": FILTER, "tags": {"type": "array", "items": TEXT}}
    function = function_of(properties, required=["where"])

    assert inspect.isfunction(function)
    assert function.__name__ == "srv_f"
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    assert list(defaults.items()) == [("where", inspect.Parameter.empty), ("limit", None), ("tags", None)]
    hints = {"where": dict, "limit": int | None, "tags": list[str] | None, "return": str}
    assert typing.get_type_hints(function) == hints
    assert function.input_schema == {"type": "object", "properties": properties, "required": ["where"]}
    assert function.__doc__.startswith('Finds rows.\n\nArgs:\n    where: Which rows. Schema: {"properties":')
    assert function.__doc__.endswith('\n    limit: Schema: {"default":10,"maximum":50}\n    tags: tags')
    read = read_by_pydantic(function)["properties"]
    assert read["where"] == FILTER | {"title": "Where"}
    assert (read["limit"]["maximum"], read["limit"]["description"]) == (50, "Default: 10")


def test_the_first_annotation_is_text_as_haystack_needs(function_of):
    assert function_of({"where": FILTER}).__annotations__["where"].__metadata__[0].startswith("Which rows.")


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "number"}, [1, 1.5]),
        ({"type": ["string", "null"]}, ["1", None]),
        ({"type": "null"}, [None]),
        ({"enum": ["a", 1, None]}, ["a", 1, None]),
        ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, ["a", ["a"]]),
        ({"allOf": [{"minimum": 0}, {"type": "integer"}]}, [1]),
        ({"type": "array", "prefixItems": [{"type": "integer"}], "items": TEXT}, [[1, "a"]]),
        ({}, ["1", 1, 1.5, True, None, {"a": None}, [1]]),
        (True, ["1", {}]),
    ],
)
def test_a_type_takes_every_value_of_its_schema_unchanged(function_of, schema, values):
    adapter = TypeAdapter(function_of({"x": schema}, required=["x"]).__annotations__["x"])
    assert json.dumps([adapter.validate_python(each) for each in values]) == json.dumps(values)


def test_what_the_model_left_out_is_not_sent(function_of):
    properties = {"limit": {"type": "integer", "default": 10}, "owner": {"type": ["string", "null"]}}
    function = function_of(properties, required=["owner"])
    function(None)
    function(owner="ann", limit=None)
    function("ann", 0, unknown={"inner": None})
    assert sent() == [
        {"owner": None},
        {"owner": "ann"},
        {"owner": "ann", "limit": 0, "unknown": {"inner": None}},
    ]
    for values, named in [((1, 2, 3), {}), (("ann",), {"owner": "bob"})]:
        with pytest.raises(TypeError, match="srv_f"):
            function(*values, **named)


def test_null_is_sent_where_it_means_something_else_than_leaving_it_out(function_of):
    nullable = {"type": ["integer", "null"]}
    function = function_of({"a": nullable, "b": nullable | {"default": 5}, "c": nullable | {"default": None}})
    function(a=None, b=None, c=None)
    function(**{name: each.default for name, each in inspect.signature(function).parameters.items()})
    assert sent() == [{"a": None, "b": None}, {}]


def test_nested_objects_of_any_kind_are_sent_as_json(function_of):
    class State(enum.Enum):
        OPEN = "open"

    class Where(BaseModel):
        from_: str = Field(alias="from")
        age: int = 3

    @dataclasses.dataclass
    class Point:
        x: int

    value = MappingProxyType({"a": UserList([Where(**{"from": "x"})]), "b": (Point(1), State.OPEN, {2})})
    function_of({"value": {}})(value)
    assert sent() == [{"value": {"a": [{"from": "x"}], "b": [{"x": 1}, "open", [2]]}}]


def test_odd_argument_names_are_mapped_back(function_of):
    odd = ["from", "from_", "a-b", "a.b", "a_b", "_id", "id", "$top", "2fa", "größe", "", "self", "agent"]
    odd += ["tool_context", "config", "schema", "model_config", "return", "x" * 70, "x" * 71, "a):\n  boom("]
    function = function_of(dict.fromkeys(odd, TEXT), required=odd, additionalProperties=False)

    names = list(inspect.signature(function).parameters)
    assert {"from_2", "from_", "a_b_2", "a_b_3", "a_b", "id_2", "id"} <= set(names)
    assert {"self", "agent", "tool_context", "config"}.isdisjoint(names)
    assert max(map(len, names)) == 64
    assert list(function.input_schema["properties"]) == function.input_schema["required"] == names
    assert function.input_schema["additionalProperties"] is False
    assert [each.arg_name for each in docstring_parser.parse(function.__doc__).params] == names
    assert list(create_model("Arguments", **dict.fromkeys(names, str)).model_fields) == names
    function(**{name: name for name in names})
    [arguments] = sent()
    assert (sorted(arguments), sorted(arguments.values())) == (sorted(odd), sorted(names))
    assert [arguments[name] for name in ("from", "from_", "_id", "id")] == ["from_2", "from_", "id_2", "id"]


def test_references_are_inlined_and_recursion_ends(function_of):
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    properties = {
        "where": {"$ref": "#/$defs/Filter", "description": "Mine."},
        "tree": {"$ref": "#/$defs/Node"},
        "again": {"$ref": "#"},
        "document": {"properties": {"$ref": TEXT}, "enum": [{"$ref": "#/nowhere"}]},
    }
    function = function_of(properties, **{"$defs": {"Filter": FILTER, "Node": node}})

    read = read_by_pydantic(function)
    assert read["properties"]["where"]["properties"] == FILTER["properties"]
    assert read["properties"]["where"]["description"] == "Mine."
    assert read["properties"]["tree"]["properties"]["kids"]["items"]["description"].startswith("Recursive")
    assert read["properties"]["document"]["properties"] == {"$ref": TEXT}
    assert function.input_schema["$defs"]["Node"] == node
    deep = {"tree": {"kids": [{"kids": [{"kids": []}]}]}}
    jsonschema.validate(deep, read)
    function(**deep)
    assert sent() == [deep]


def test_only_the_outermost_names_change_in_a_schema_that_holds_itself(function_of):
    schema = function_of({"from": TEXT, "next": {"$ref": "#"}}).input_schema
    assert list(schema["properties"]) == ["from_", "next"]
    assert list(schema["properties"]["next"]["properties"]) == ["from", "next"]


def test_arguments_behind_a_reference_at_the_root_or_only_required(function_of):
    function = function_of({}, required=["extra"], **{"$ref": "#/$defs/Filter", "$defs": {"Filter": FILTER}})
    assert list(inspect.signature(function).parameters) == ["state", "extra", "age"]


@pytest.mark.parametrize("branches", ["a", "abc"])
def test_references_that_stand_for_a_huge_schema_are_cut(function_of, branches):
    definitions = {
        f"d{n}": {"type": "object", "properties": {name: {"$ref": f"#/$defs/d{n + 1}"} for name in branches}}
        for n in range(300)
    }
    function = function_of({"x": {"$ref": "#/$defs/d0"}}, **{"$defs": definitions})
    assert len(json.dumps(read_by_pydantic(function))) < 200_000


@pytest.mark.parametrize(
    "description",
    [
        "Finds.\n\nArgs:\n    old: KEPT\n\nReturns:\n    Rows.",
        "Finds.\n\n:param old: KEPT\n:param other: Two.\n:returns: Rows.",
        "Finds.\n\nParameters\n----------\nold : str\n    KEPT\nother : str\n    Two.",
    ],
)
def test_a_description_with_sections_of_its_own_reaches_the_model(function_of, description):
    function = function_of({"x": TEXT | {"description": "One.\nReturns: two"}}, description)
    parsed = docstring_parser.parse(function.__doc__)
    assert "KEPT" in parsed.long_description
    assert [(each.arg_name, each.description) for each in parsed.params] == [("x", "One. Returns - two")]


def test_failures_and_refusals_are_worded_as_for_a_model_api(serve):
    provider = serve("fail", "echo", rules={"approval": ["echo"]}).sync_tools()
    functions = by_name(as_functions(provider))
    assert functions["srv_fail"]() == "Error: It went wrong."
    refusal = functions["srv_echo"](approved=True)
    call = {"type": "function_call", "call_id": "1", "name": "srv_echo", "arguments": "{}"}
    assert [each["output"] for each in SyncModelTools(provider, "openai-responses").run([call])] == [refusal]
    assert "approval" in refusal
    assert sent() == [{}]


def test_a_toolset_with_search_gives_its_two_tools(serve):
    provider = serve("echo", toolsets={"found": {"search": True}}).toolsets()["found"]

    async def call():
        functions = by_name(await as_functions(provider))
        assert all(map(inspect.iscoroutinefunction, functions.values()))
        return await functions["call_tool"](name="srv_echo", arguments={"text": "hi"})

    assert asyncio.run(call()) == "hi"


def test_functions_keep_their_caller_in_any_thread(serve):
    provider, context = serve("meta").sync_tools(), {"user_id": "ann"}
    with tool_context(**ACME):
        (acme,) = as_functions(provider, context=context)
    (globex,) = as_functions(provider, context={"tenant_id": "globex"})
    context["user_id"] = "bob"
    with ThreadPoolExecutor(4) as pool:
        told = list(pool.map(lambda function: json.loads(function()), [acme, globex] * 4))
    assert told == [ACME | {"user_id": "ann"}, {"tenant_id": "globex"}] * 4


def test_the_block_around_a_call_adds_only_what_names_the_request(serve):
    (function,) = as_functions(serve("meta").sync_tools(), context=ACME | {"request_id": "1"})
    with tool_context(user_id="bob", request_id="2"):
        assert json.loads(function()) == ACME | {"request_id": "2"}


def test_two_callers_are_never_mixed(serve):
    provider = serve("meta").sync_tools()
    (function,) = as_functions(provider, context=ACME)
    with tool_context(tenant_id="globex", user_id="bob"):
        for attempt in (function, lambda: as_functions(provider, context=ACME)):
            with pytest.raises(UsageError, match="tenant_id") as caught:
                attempt()
            assert "globex" not in str(caught.value)
    assert sent() == []


@pytest.mark.parametrize("context", [None, {"request_id": "1"}])
def test_functions_made_for_nobody_follow_the_block_around_each_call(serve, context):
    (function,) = as_functions(serve("meta").sync_tools(), context=context)
    for tenant in ("acme", "globex"):
        with tool_context(tenant_id=tenant):
            assert json.loads(function())["tenant_id"] == tenant


@pytest.mark.anyio
async def test_the_caller_is_the_one_at_the_making_wherever_it_is_awaited(serve):
    container = serve(
        "meta", "echo", caller_filter=lambda info, tool, context: tool.name == "meta" or "user_id" in context
    )
    with tool_context(**ACME):
        making = as_functions(container.tools())
    with tool_context(tenant_id="globex", user_id="bob"):
        (function,) = await making
    assert json.loads(await function()) == ACME


def test_wrong_uses_are_explained(serve):
    with pytest.raises(UsageError, match="Expected a tool provider"):
        as_functions([])
    with pytest.raises(UsageError, match="not a mapping"):
        as_functions(serve().sync_tools(), context=lambda run: {})
