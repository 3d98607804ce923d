"""The OpenAI and Anthropic SDKs drive a small real model through `ModelTools`. Run by `tox -e model`."""

import json
from functools import partial

import pytest
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from di_mcp.integrations.model_apis import ModelTools
from di_mcp.testing import FakeServer

# The first test downloads and converts the model.
pytestmark = [pytest.mark.model, pytest.mark.anyio, pytest.mark.timeout(900)]

QUESTION = {"role": "user", "content": "Use the tool to add 4817 and 2596."}
# The call is then written as far as `"b": 259`, which would pass for a whole number.
TOKENS_TO_MID_CALL = 33


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


# Each of these makes one request. It returns the response, what to add to the conversation, and its text.


async def chat_completions(address, streamed, messages, tools, max_tokens):
    request = {"model": "small", "messages": messages, "tools": tools, "max_tokens": max_tokens}
    async with AsyncOpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as sdk:
        if streamed:
            async with sdk.chat.completions.stream(**request) as stream:
                # get_final_completion() raises for a response that was cut off.
                response = (await stream.until_done()).current_completion_snapshot
        else:
            response = await sdk.chat.completions.create(**request)
    message = response.choices[0].message
    return response, [message], message.content


async def responses(address, streamed, messages, tools, max_tokens):
    request = {"model": "small", "input": messages, "tools": tools, "max_output_tokens": max_tokens}
    async with AsyncOpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0) as sdk:
        if streamed:
            # responses.stream() fails on llama.cpp's text events, which have no content_index.
            events = [event async for event in await sdk.responses.create(**request, stream=True)]
            response = events[-1].response
        else:
            response = await sdk.responses.create(**request)
    return response, response.output, response.output_text


async def anthropic_messages(address, streamed, messages, tools, max_tokens):
    request = {"model": "small", "messages": messages, "tools": tools, "max_tokens": max_tokens}
    async with AsyncAnthropic(base_url=address, api_key="unused", max_retries=0) as sdk:
        if streamed:
            async with sdk.messages.stream(**request) as stream:
                response = await stream.get_final_message()
        else:
            response = await sdk.messages.create(**request)
    text = "".join(block.text for block in response.content if block.type == "text")
    return response, [{"role": "assistant", "content": response.content}], text


APIS = {"openai": chat_completions, "openai-responses": responses, "anthropic": anthropic_messages}


@pytest.fixture(scope="module")
def address(pytestconfig):
    # Every environment collects this file, and only one has the converter's packages.
    from tests.model.llama import serving

    with serving(pytestconfig.cache.mkdir("llama")) as address:
        yield address


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture(params=["plain", "streamed"])
def ask(request, api, address):
    return partial(APIS[api], address, request.param == "streamed")


@pytest.fixture
def calculator():
    return FakeServer(add)


@pytest.fixture
def tools(make, calculator, api):
    container = make({"calc": {"command": "replaced-by-the-fake"}})
    calculator.install(container, "calc")
    return ModelTools(container.tools(), api)


async def test_the_model_calls_the_tool_and_tells_its_result(ask, tools, calculator):
    response, said, _ = await ask([QUESTION], await tools.definitions(), max_tokens=60)
    results = await tools.run(response)
    assert [(call.name, call.arguments) for call in calculator.calls] == [("add", {"a": 4817, "b": 2596})]

    response, _, answer = await ask([QUESTION, *said, *results], await tools.definitions(), max_tokens=60)
    assert await tools.run(response) == []
    assert "7413" in answer


async def test_a_call_that_is_cut_off_does_not_run(ask, tools, calculator, api):
    response, _, _ = await ask([QUESTION], await tools.definitions(), max_tokens=TOKENS_TO_MID_CALL)
    [result] = await tools.run(response)

    assert calculator.calls == []
    # In this API llama.cpp calls a cut response completed, so only the arguments show the cut.
    assert ("not valid JSON" if api == "openai-responses" else "ended early") in json.dumps(result)
