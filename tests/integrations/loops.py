"""Runs each framework's own agent loop on a script of tool calls, and reports what the model saw."""

import asyncio
import base64
import json
from dataclasses import dataclass, field

PNG = b"\x89PNG\r\n\x1a\n\xff\xfe not much of a picture"
IMAGE = {"type": "image", "data": base64.b64encode(PNG).decode(), "mimeType": "image/png"}


@dataclass
class Seen:
    """Attributes:
    schemas: For each step, the schema of each tool by name.
    results: For each call: text, or a list of text and (media type, bytes). A failure is a `Failed`.
    """

    schemas: list = field(default_factory=list)
    results: list = field(default_factory=list)


@dataclass
class Failed:
    text: str


def pydantic_ai_model(script, seen):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    steps = iter(script)

    def read(part):
        if part.outcome != "success":
            return Failed(part.content)
        if isinstance(part.content, str):
            return part.content
        return [each if isinstance(each, str) else (each.media_type, each.data) for each in part.content]

    async def respond(messages, info):
        seen.schemas.append({tool.name: tool.parameters_json_schema for tool in info.function_tools})
        seen.results += [read(part) for part in messages[-1].parts if part.part_kind == "tool-return"]
        step = next(steps, None)
        return ModelResponse(parts=[ToolCallPart(*step) if step else TextPart("done")])

    return FunctionModel(respond)


def run_pydantic_ai(provider, script, run_context=None, **options):
    from pydantic_ai import Agent

    from di_mcp.integrations.pydantic_ai import toolset

    seen = Seen()
    agent = Agent(pydantic_ai_model(script, seen), toolsets=[toolset(provider, **options)])
    assert asyncio.run(agent.run("go", deps=run_context)).output == "done"
    return seen


def run_openai_agents(provider, script, run_context=None, **options):
    from agents import Agent, Runner, set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    from di_mcp.integrations.openai_agents import mcp_server

    def read_part(part):
        if part["type"] == "input_text":
            return part["text"]
        media_type, _, data = part["image_url"].removeprefix("data:").partition(";base64,")
        return media_type, base64.b64decode(data)

    def read(output):
        parts = [output] if isinstance(output, str) else list(map(read_part, output))
        if len(parts) > 1 or not isinstance(parts[0], str):
            return parts
        return Failed(parts[0].removeprefix("Error: ")) if parts[0].startswith("Error: ") else parts[0]

    set_tracing_disabled(True)
    calls = [
        [function_call(name, given if isinstance(given, str) else json.dumps(given), call_id=f"c{number}")]
        for number, (name, given) in enumerate(script)
    ]
    model = ScriptedModel([*calls, [assistant_message("done")]])
    agent = Agent(name="test", model=model, mcp_servers=[mcp_server(provider, **options)])
    assert asyncio.run(Runner.run(agent, "go", context=run_context, max_turns=20)).final_output == "done"
    return Seen(
        [{tool.name: tool.params_json_schema for tool in call.tools} for call in model.calls],
        [
            read(item["output"])
            for item in model.last_call.input
            if item.get("type") == "function_call_output"
        ],
    )


def run_langchain_agent(script, run_context=None, *, sync=False, **agent_options):
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, ToolMessage

    seen = Seen()

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            seen.schemas.append({tool.name: tool.args_schema for tool in tools})
            return self

    def read(message):
        if message.status == "error":
            return Failed(message.content)
        if isinstance(message.content, str):
            return message.content
        return [
            block.get("text") or (block["mime_type"], base64.b64decode(block["base64"]))
            for block in message.content
        ]

    calls = [
        AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": f"c{number}"}])
        for number, (name, arguments) in enumerate(script)
    ]
    agent = create_agent(Model(messages=iter([*calls, AIMessage("done")])), **agent_options)
    given = {"messages": [("user", "go")]}
    state = (
        agent.invoke(given, context=run_context)
        if sync
        else asyncio.run(agent.ainvoke(given, context=run_context))
    )
    assert state["messages"][-1].content == "done"
    seen.results = [read(message) for message in state["messages"] if isinstance(message, ToolMessage)]
    return seen


def run_langchain(provider, script, run_context=None, *, sync=False, **options):
    from di_mcp.integrations.langchain import middleware

    return run_langchain_agent(script, run_context, sync=sync, middleware=[middleware(provider, **options)])


def run_langchain_sync(provider, script, run_context=None, **options):
    return run_langchain(provider, script, run_context, sync=True, **options)
