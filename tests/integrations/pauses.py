"""Runs one step of calls in each framework's own loop, with a person who is asked for approval.

`decide(name, arguments)` is that person, and `answer(name, questions)` answers a server's questions. Each
function returns what the model is told of each call, and its system prompt. Between the question and the
answer, the agent is built anew, as in another worker. `cut_by` is why the model's response ended early.
"""

import asyncio
import json

import pytest

from di_mcp import UsageError


def pydantic_ai(provider, calls, decide, answer=None, cut_by=None, **options):
    from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from di_mcp.integrations.pydantic_ai import toolset

    prompts = []

    async def respond(messages, info):
        prompts.append(info.instructions)
        parts = [ToolCallPart(*call, tool_call_id=f"c{number}") for number, call in enumerate(calls)]
        return (
            ModelResponse(parts, finish_reason=cut_by)
            if len(messages) == 1
            else ModelResponse([TextPart("done")])
        )

    def run(*prompt, **more):
        agent = Agent(
            FunctionModel(respond),
            instructions="Be kind.",
            toolsets=[toolset(provider, **options)],
            output_type=[str, DeferredToolRequests],
        )
        return asyncio.run(agent.run(*prompt, **more))

    result = run("go")
    if result.output != "done":
        results, asked = DeferredToolResults(), result.output.metadata
        for key in (call.tool_call_id for call in result.output.approvals):
            results.approvals[key] = decide(**asked[key])
        for key in (call.tool_call_id for call in result.output.calls):
            results.approvals[key] = True
            answers = answer(asked[key]["name"], asked[key]["questions"])
            results.metadata[key] = {"state": asked[key]["state"], "answers": answers}
        result = run(message_history=result.all_messages(), deferred_tool_results=results)
    parts = [part for message in result.all_messages() for part in message.parts]
    told = {part.tool_call_id: part.content for part in parts if part.part_kind == "tool-return"}
    return [told[key] for key in sorted(told)], prompts[-1]


def openai_agents(provider, calls, decide, instructions=False, cut_by=None, **options):
    from agents import Agent, Runner, RunState, set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    from di_mcp.integrations import openai_agents as adapter

    set_tracing_disabled(True)
    made = [
        function_call(name, json.dumps(given), call_id=f"c{number}")
        for number, (name, given) in enumerate(calls)
    ]
    made = [each.model_copy(update={"status": cut_by or each.status}) for each in made]
    model = ScriptedModel([made, [assistant_message("done")]])

    def agent():
        prompt = adapter.instructions(provider, "Be kind.") if instructions else "Be kind."
        servers = [adapter.mcp_server(provider, **options)]
        return Agent(name="test", model=model, instructions=prompt, mcp_servers=servers)

    async def run():
        result = await Runner.run(agent(), "go")
        if result.interruptions:
            other = agent()
            state = await RunState.from_string(other, result.to_state().to_string())
            for item in state.get_interruptions():
                given = json.loads(item.arguments)
                inner = (
                    (given["name"], given["arguments"]) if item.name == "call_tool" else (item.name, given)
                )
                (state.approve if decide(*inner) else state.reject)(item)
            result = await Runner.run(other, state)
        return result.final_output

    assert asyncio.run(run()) == "done"
    told = {item["call_id"]: item["output"] for item in model.last_call.input if "output" in item}
    texts = [told[key] if isinstance(told[key], str) else told[key][0]["text"] for key in sorted(told)]
    return texts, model.last_call.system_instructions


def langchain(provider, calls, decide, *, sync=False, answer=None, cut_by=None, slip=None, **options):
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    from di_mcp.integrations.langchain import middleware

    prompts = []

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *args, **options):
            prompts.append(messages[0].content)
            return super()._generate(messages, *args, **options)

    made = [{"name": name, "args": given, "id": f"c{number}"} for number, (name, given) in enumerate(calls)]
    first = AIMessage("", tool_calls=made, response_metadata={"stop_reason": cut_by or "tool_use"})
    model = Model(messages=iter([first, AIMessage("done")]))
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "1"}}

    def run(given):
        agent = create_agent(
            model, system_prompt="Be kind.", middleware=[middleware(provider, **options)], checkpointer=saver
        )
        return agent.invoke(given, thread) if sync else asyncio.run(agent.ainvoke(given, thread))

    def reply(asked):
        if "questions" in asked.value:
            return answer(**asked.value)
        [action] = asked.value["action_requests"]
        decision = decide(action["name"], action["args"])
        return {"decisions": [{"type": {True: "approve", False: "reject"}.get(decision, decision)}]}

    state = run({"messages": [("user", "go")]})
    while "__interrupt__" in state:
        if slip and "action_requests" in state["__interrupt__"][0].value:  # A decision that does not fit.
            with pytest.raises(UsageError):
                run(Command(resume={asked.id: slip for asked in state["__interrupt__"]}))
        state = run(Command(resume={asked.id: reply(asked) for asked in state["__interrupt__"]}))
    told = {message.tool_call_id: message.content for message in state["messages"] if message.type == "tool"}
    return [told[key] for key in sorted(told)], prompts[-1]


def langchain_sync(provider, calls, decide, **options):
    return langchain(provider, calls, decide, sync=True, **options)


def model_api(provider, calls, decide):
    from di_mcp.integrations.model_apis import SyncModelTools

    response = [
        {"id": f"c{number}", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls)
    ]
    pending = SyncModelTools(provider, "openai").pending(response)
    approved = [call.id for call in pending if decide(call.name, call.arguments)]
    return [
        each["content"] for each in SyncModelTools(provider, "openai").run(response, approved=approved)
    ], None
