"""A conversation with a model, whose turn may wait for the user and go on in any worker."""

from typing import Any

import database
import model
from users import User

from di_mcp import UsageError
from di_mcp.integrations.model_apis import ModelTools, Turn


async def send(tools: ModelTools, user: User, conversation: str, text: str) -> dict[str, Any]:
    key = (user.tenant_id, user.user_id, conversation)
    messages = database.messages_of(key)
    if stored := database.take_turn(key):  # The user has moved on, which is a no to all that waits.
        turn = Turn.model_validate_json(stored)
        messages += (await tools.resume(turn, {call.id: False for call in turn.waiting})).messages
    return await _ask_model(tools, key, [*messages, {"role": "user", "content": text}])


async def answer(tools: ModelTools, user: User, conversation: str, answers: dict[str, Any]) -> dict[str, Any]:
    key = (user.tenant_id, user.user_id, conversation)
    if (stored := database.take_turn(key)) is None:  # Of two requests, only one gets it.
        raise UsageError("Nothing is waiting for an answer.")
    messages = database.messages_of(key)
    try:
        turn = await tools.resume(Turn.model_validate_json(stored), answers)
    except UsageError as error:
        if error.turn is None:  # An answer did not fit, and nothing ran.
            database.put_chat(key, messages, stored)
        raise
    return (
        _save(key, messages, turn) if turn.waiting else await _ask_model(tools, key, messages + turn.messages)
    )


async def _ask_model(tools: ModelTools, key: database.ChatKey, messages: list[Any]) -> dict[str, Any]:
    while True:
        response = await model.create_message(messages, await tools.definitions())
        messages.append({"role": "assistant", "content": response["content"]})
        turn = await tools.start(response)
        if turn.waiting or not turn.messages:
            return _save(key, messages, turn)
        messages += turn.messages


def _save(key: database.ChatKey, messages: list[Any], turn: Turn) -> dict[str, Any]:
    database.put_chat(key, messages, turn.model_dump_json() if turn.waiting else None)
    return {"reply": messages[-1]["content"], "waiting": turn.waiting}
