"""Whole loops of real frameworks over `as_functions`, against a scripted model on loopback."""

import asyncio
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from di_mcp.integrations.functions import as_functions
from tests.support.helpers import journal, stdio
from tests.support.server import tool

# The frameworks are imported in the tests: the default environment collects this file, and lacks some.
pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", r"ignore:\[EXPERIMENTAL\]:UserWarning"),
]

NODE = {
    "type": "object",
    "properties": {
        "state": {"type": "string", "enum": ["closed", "open"]},
        "any_of": {"type": "array", "items": {"$ref": "#/$defs/Node"}},
    },
}
SCHEMA = {
    "type": "object",
    "$defs": {"Node": NODE},
    "properties": {
        "limit": {"type": "integer", "maximum": 50, "default": 10},
        "from": {"type": "string"},
        "where": {"$ref": "#/$defs/Node"},
        "min-score": {"type": "number"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "tool_context": {},
        "owner": {"type": ["integer", "null"]},
        "team": {"type": ["integer", "null"]},
    },
    "required": ["from", "where"],
}
FIND = tool("find-rows", description="Finds rows.\n\nArgs:\n    where: Is matched whole.", inputSchema=SCHEMA)
WHERE = {"any_of": [{"any_of": [{"state": "open"}]}]}
CALLS = [
    ("srv_find_rows", {"from_": "a", "where": WHERE, "min_score": 1, "tags": ["b"], "tool_context_": "c"}),
    ("srv_find_rows", {"from_": "b", "where": {}, "owner": None}),
    ("srv_fail", {}),
    ("srv_echo", {}),
]


def anthropic_answer(calls):
    blocks = [
        {"type": "tool_use", "id": f"c{number}", "name": name, "input": given}
        for number, (name, given) in enumerate(calls)
    ]
    return {
        "id": "1",
        "type": "message",
        "role": "assistant",
        "model": "scripted",
        "content": blocks or [{"type": "text", "text": "Done"}],
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": {"input_tokens": 1, "output_tokens": 1},
    }


def gemini_answer(calls):
    parts = [{"functionCall": {"name": name, "args": given}} for name, given in calls] or [{"text": "Done"}]
    return {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}]}


def chat_answer(calls):
    made = [
        {"id": f"c{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls or [("final_answer", {"answer": "Done"})])
    ]
    return {
        "choices": [{"index": 0, "message": {"role": "assistant", "tool_calls": made}}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    }


class ScriptedModel(BaseHTTPRequestHandler):
    """Makes `CALLS` in its first answer, and says "Done" in the next."""

    def do_POST(self):
        requests = self.server.requests
        requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        answers = {"/messages": anthropic_answer, ":generateContent": gemini_answer, "/chat/": chat_answer}
        (answer,) = (each for mark, each in answers.items() if mark in self.path)
        body = json.dumps(answer([] if requests[1:] else CALLS)).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def model(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "GEMINI_", "GOOGLE_", "OPENAI_", "OTEL_")):
            monkeypatch.delenv(name)
    for name in ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "OTEL_SDK_DISABLED"):
        monkeypatch.setenv(name, "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


ASK = {"model": "scripted", "max_tokens": 100, "messages": [{"role": "user", "content": "Go"}]}


def anthropic_runner(url, functions):
    from anthropic import Anthropic, beta_tool

    with Anthropic(base_url=url, api_key="none") as client:
        runner = client.beta.messages.tool_runner(tools=[beta_tool(each) for each in functions], **ASK)
        return runner.until_done().content[0].text


async def anthropic_async_runner(url, functions):
    from anthropic import AsyncAnthropic, beta_async_tool

    async with AsyncAnthropic(base_url=url, api_key="none") as client:
        runner = client.beta.messages.tool_runner(tools=[beta_async_tool(each) for each in functions], **ASK)
        return (await runner.until_done()).content[0].text


def gemini(url, functions):
    from google.genai import Client

    with Client(api_key="none", http_options={"base_url": url}) as client:
        return client.chats.create(model="scripted", config={"tools": functions}).send_message("Go").text


async def gemini_async(url, functions):
    from google.genai import Client

    async with Client(api_key="none", http_options={"base_url": url}).aio as client:
        chat = client.chats.create(model="scripted", config={"tools": functions})
        return (await chat.send_message("Go")).text


async def adk(url, functions):
    from google.adk import Agent
    from google.adk.models import Gemini
    from google.adk.runners import InMemoryRunner
    from google.genai import Client

    client = Client(api_key="none", http_options={"base_url": url})
    agent = Agent(name="agent", model=Gemini(model="gemini-scripted", client=client), tools=functions)
    async with client.aio, InMemoryRunner(agent) as runner:
        return (await runner.run_debug("Go", quiet=True))[-1].content.parts[0].text


def adk_with_blocking_functions(url, functions):
    return asyncio.run(adk(url, functions))


def smolagents(url, functions):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel("scripted", api_base=url, api_key="none")
    with model.client:  # It runs the calls of one answer in worker threads.
        return ToolCallingAgent([tool(each) for each in functions], model, verbosity_level=-1).run("Go")


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from objects_in(each)


@pytest.mark.parametrize(
    "loop",
    [
        anthropic_runner,
        anthropic_async_runner,
        gemini,
        gemini_async,
        adk,
        adk_with_blocking_functions,
        smolagents,
    ],
)
def test_a_whole_loop(make, model, loop):
    settings = {"tools": {"approval": ["echo"]}, "meta": {"forward": ["tenant_id"]}}
    container = make({"srv": stdio(tools=[FIND, "fail", "echo"], journal="journal") | settings})
    context = {"tenant_id": "acme"}

    async def run_async():
        return await loop(model.url, await as_functions(container.tools(), context=context))

    if asyncio.iscoroutinefunction(loop):
        assert asyncio.run(run_async()) == "Done"
    else:
        assert loop(model.url, as_functions(container.sync_tools(), context=context)) == "Done"

    calls = [entry["params"] for entry in journal("journal", "tools/call")]
    sent = [(each["name"], each.get("arguments", {})) for each in calls]
    assert sorted(sent, key=lambda each: each[1].get("from", "")) == [
        ("fail", {}),
        ("find-rows", {"from": "a", "where": WHERE, "min-score": 1, "tags": ["b"], "tool_context": "c"}),
        ("find-rows", {"from": "b", "where": {}, "owner": None}),
    ]
    assert {each["_meta"]["tenant_id"] for each in calls} == {"acme"}

    first, second = model.requests
    told = json.dumps(second.get("messages") or second["contents"])
    for text in ("find-rows", "Error: It went wrong.", "Error: The call needs a person's approval"):
        assert text in told

    assert "Is matched whole." in json.dumps(first["tools"])
    (schema,) = (each for each in objects_in(first["tools"]) if "from_" in each.get("properties", ()))
    assert schema["required"] == ["from_", "where"]
    where, limit = schema["properties"]["where"], schema["properties"]["limit"]
    if loop is smolagents:  # It reads only plain types.
        assert '"enum":["closed","open"]' in where["description"]
        assert '"maximum":50' in limit["description"]
    else:
        assert where["properties"]["state"]["enum"] == ["closed", "open"]
        assert limit["maximum"] == 50
