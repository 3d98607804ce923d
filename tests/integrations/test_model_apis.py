"""Definitions and results, checked offline against the vendors' own types."""

import asyncio
import json

import pytest
from pydantic import TypeAdapter

from di_mcp import ContextError, UsageError, tool_context
from di_mcp.integrations.model_apis import ModelTools, SyncModelTools, definitions_for
from tests.integrations.loops import IMAGE, PNG
from tests.support.helpers import cli, stdio, write_config
from tests.support.server import tool

SCHEMA = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {"n": {}}}
TOOLS = [tool("find", inputSchema=SCHEMA), {"name": "plain", "inputSchema": {"type": "object"}}]
CALLS = [
    ("srv_echo", {"text": "hi"}),
    ("srv_fail", {}),
    ("srv_raw", {"result": {"content": [{"type": "text", "text": "Look:"}, IMAGE]}}),
    ("srv_raw", {"result": {"content": []}}),
]


def plain(value):
    """The SDKs' Iterable members are validated only when they are read."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (
        value if isinstance(value, str | bytes) or not hasattr(value, "__iter__") else list(map(plain, value))
    )


def assert_fits(kind, values):
    # Equality catches the keys that validation drops.
    adapter = TypeAdapter(list[kind])
    assert plain(adapter.validate_python(values)) == values


def chat_response(calls):
    made = [
        {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": "Well.", "tool_calls": made or None}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    return {"id": "r", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}


@pytest.fixture
def provider(make):
    return make({"srv": stdio() | {"meta": {"forward": ["*"]}}}).tools()


@pytest.fixture
def definitions(make):
    return lambda api: SyncModelTools(make({"srv": stdio(tools=TOOLS)}).sync_tools(), api).definitions()


def answer(provider, api, first, *other_forms):
    """Return the messages for a response, which must be the same for each form of it."""
    messages = asyncio.run(ModelTools(provider, api).run(first))
    for form in other_forms:
        assert SyncModelTools(provider, api).run(form) == messages
    return messages


def test_openai_chat(provider, definitions):
    from openai.types import chat

    tools = definitions("openai")
    assert_fits(chat.ChatCompletionFunctionToolParam, tools)
    assert tools[0]["function"]["parameters"] == SCHEMA
    assert tools[1]["function"]["parameters"] == {"type": "object", "properties": {}}

    response = chat.ChatCompletion.model_validate(chat_response(CALLS))
    message = response.choices[0].message
    messages = answer(provider, "openai", response, message, message.tool_calls, chat_response(CALLS))
    assert_fits(chat.ChatCompletionToolMessageParam, messages)
    assert [(each["tool_call_id"], each["content"]) for each in messages] == [
        ("c0", "hi"),
        ("c1", "Error: It went wrong."),
        ("c2", "Look:\n[image: image/png]"),
        ("c3", ""),
    ]
    final = chat.ChatCompletion.model_validate(chat_response([]))
    assert answer(provider, "openai", final, final.choices[0].message.tool_calls) == []


def test_openai_responses(provider, definitions):
    from openai.types import responses
    from openai.types.responses.response_input_param import FunctionCallOutput

    tools = definitions("openai-responses")
    assert_fits(responses.FunctionToolParam, tools)
    assert (tools[0]["parameters"], tools[0]["strict"]) == (SCHEMA, False)

    calls = [
        responses.ResponseFunctionToolCall(
            type="function_call", id="item", call_id=f"c{number}", name=name, arguments=json.dumps(given)
        )
        for number, (name, given) in enumerate(CALLS)
    ]
    thought = responses.ResponseReasoningItem(id="t", type="reasoning", summary=[])
    response = responses.Response.model_construct(output=[thought, *calls])
    items = answer(provider, "openai-responses", response, response.output, response.model_dump())
    assert_fits(FunctionCallOutput, items)
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{IMAGE['data']}"}
    assert [(each["call_id"], each["output"]) for each in items] == [
        ("c0", "hi"),
        ("c1", "Error: It went wrong."),
        ("c2", [{"type": "input_text", "text": "Look:"}, image]),
        ("c3", ""),
    ]


def test_anthropic(provider, definitions):
    from anthropic import types

    tools = definitions("anthropic")
    TypeAdapter(list[types.ToolParam]).validate_python(tools)
    assert tools[0] == {"name": "srv_find", "description": "The find tool.", "input_schema": SCHEMA}

    uses = [
        {"type": "tool_use", "id": f"c{number}", "name": name, "input": given}
        for number, (name, given) in enumerate(CALLS)
    ]
    theirs = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    body = {"id": "r", "type": "message", "role": "assistant", "model": "m", "content": [theirs, *uses]}
    response = types.Message.model_validate(body | {"usage": {"input_tokens": 1, "output_tokens": 1}})
    [message] = answer(provider, "anthropic", response, response.content, body)
    assert message["role"] == "user"
    assert_fits(types.ToolResultBlockParam, message["content"])
    text, failure, picture, _ = message["content"]
    assert text == {"type": "tool_result", "tool_use_id": "c0", "content": "hi"}
    assert (failure["content"], failure["is_error"]) == ("It went wrong.", True)
    assert picture["content"][1]["source"]["data"] == IMAGE["data"]
    assert answer(provider, "anthropic", body | {"content": [theirs]}) == []


def test_gemini(provider, definitions):
    from google.genai import types

    [declared] = types.GenerateContentConfig(tools=definitions("gemini")).tools
    assert declared.function_declarations[0].parameters_json_schema == SCHEMA
    assert definitions_for("gemini", []) == []

    parts = [{"functionCall": {"name": name, "args": given}} for name, given in CALLS]
    parts[0]["functionCall"]["id"] = "c0"
    body = {"candidates": [{"content": {"role": "model", "parts": [{"text": "Well."}, *parts]}}]}
    response = types.GenerateContentResponse.model_validate(body)
    [message] = answer(
        provider, "gemini", response, response.candidates[0].content, response.function_calls, body
    )
    content = types.Content.model_validate(json.loads(json.dumps(message)))
    text, failure, picture, _ = (part.function_response for part in content.parts)
    assert (text.id, text.name, text.response) == ("c0", "srv_echo", {"output": "hi"})
    assert (failure.id, failure.response) == (None, {"error": "It went wrong."})
    assert picture.parts[0].inline_data.data == PNG


def test_bedrock(provider, definitions):
    from botocore.loaders import Loader
    from botocore.model import ServiceModel
    from botocore.validate import validate_parameters

    converse = ServiceModel(Loader().load_service_model("bedrock-runtime", "service-2")).operation_model(
        "Converse"
    )
    uses = [
        {"toolUse": {"toolUseId": f"c{number}", "name": name, "input": given}}
        for number, (name, given) in enumerate(CALLS)
    ]
    said = {"role": "assistant", "content": [{"text": "Well."}, *uses]}
    [message] = answer(provider, "bedrock", {"output": {"message": said}}, said, uses)
    request = {"modelId": "m", "messages": [said, message], "toolConfig": {"tools": definitions("bedrock")}}
    validate_parameters(request, converse.input_shape)
    text, failure, picture, empty = (block["toolResult"] for block in message["content"])
    assert text == {"toolUseId": "c0", "content": [{"text": "hi"}]}
    assert failure == {"toolUseId": "c1", "content": [{"text": "Error: It went wrong."}]}
    assert picture["content"][1] == {"image": {"format": "png", "source": {"bytes": PNG}}}
    assert empty["content"] == [{"text": "(no output)"}]


def test_calls_run_concurrently_and_results_keep_their_order(provider):
    waiting = chat_response([("srv_wait", {}), ("srv_release", {})])
    messages = SyncModelTools(provider, "openai").run(waiting, timeout=20)
    assert [each["content"] for each in messages] == ["released", "done"]


def test_the_models_mistakes_become_failed_results(provider):
    response = chat_response([("srv_ecko", {}), ("srv_echo", []), ("srv_echo", {}), ("srv_hang", {})])
    response["choices"][0]["message"]["tool_calls"][2]["function"]["arguments"] = "{oops"
    tools = SyncModelTools(provider, "openai")
    unknown, no_object, no_json, slow = (each["content"] for each in tools.run(response, timeout=0.05))
    assert unknown.startswith("Error: There is no tool 'srv_ecko'. Did you mean 'srv_echo'?")
    assert "must be a JSON object" in no_object
    assert "not valid JSON" in no_json
    assert "timed out" in slow


@pytest.mark.anyio
async def test_context_arrives_also_from_sync_code_inside_a_loop(provider):
    with tool_context(user="u1"):
        [message] = SyncModelTools(provider, "openai").run(
            chat_response([("srv_meta", {})]), context={"t": 1}
        )
    assert json.loads(message["content"]) == {"user": "u1", "t": 1}


def test_an_error_for_the_application_is_raised_after_the_other_calls(make, web):
    per_caller = {"url": web().url, "headers": {"X-Tenant": "${context:tenant}"}}
    provider = make({"srv": stdio(), "own": per_caller}).sync_tools()
    with pytest.raises(ContextError):
        SyncModelTools(provider, "openai").run(chat_response([("own_echo", {}), ("srv_count", {})]))
    assert provider.call("srv_count").text == "2"


def test_a_wrong_response_is_not_taken_for_one_without_calls(provider):
    with pytest.raises(UsageError, match="calls of 'openai', not of 'anthropic'"):
        SyncModelTools(provider, "anthropic").run(chat_response(CALLS))
    for wrong in (json.dumps(chat_response(CALLS)), iter([])):
        with pytest.raises(UsageError, match="finished response"):
            SyncModelTools(provider, "openai").run(wrong)
    with pytest.raises(UsageError, match="Did you mean 'anthropic'"):
        ModelTools(provider, "antropic")


def test_definitions_hold_copies_of_the_schemas(make):
    tools = SyncModelTools(make({"srv": stdio(tools=TOOLS)}).tools(), "anthropic")
    tools.definitions()[0]["input_schema"]["properties"]["n"]["type"] = "null"
    assert tools.definitions()[0]["input_schema"] == SCHEMA


@pytest.mark.parametrize("api", ["openai", "openai-responses", "anthropic", "gemini", "bedrock"])
def test_the_command_line_prints_the_definitions(definitions, api):
    write_config(clients={"srv": stdio(tools=TOOLS)})
    done = cli("tools", "--format", api)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == definitions(api)


def test_a_message_with_a_name_is_no_call(provider):
    assert SyncModelTools(provider, "openai").run({"role": "assistant", "name": "u1", "content": None}) == []
