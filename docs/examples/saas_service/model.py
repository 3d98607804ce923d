"""Stands for anthropic.AsyncAnthropic().messages.create. Each line that a user writes is a tool's call:

workspace_greet {"name": "world"}
"""

import json
from typing import Any
from uuid import uuid4


async def create_message(messages: list[Any], tools: list[Any]) -> dict[str, Any]:
    last = messages[-1]["content"]
    if not isinstance(last, str):
        results = "\n".join(str(result["content"]) for result in last)
        return {"stop_reason": "end_turn", "content": [{"type": "text", "text": results}]}
    lines = (line.partition(" ") for line in last.splitlines())
    calls = [
        {"type": "tool_use", "id": uuid4().hex, "name": name, "input": json.loads(arguments or "{}")}
        for name, _, arguments in lines
    ]
    return {"stop_reason": "tool_use", "content": calls}
