"""Bounds what a model gets of each result, and lets it page and search what was cut."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mcp_types import Tool, ToolAnnotations

from di_mcp.context import CallContext
from di_mcp.errors import ToolArgumentsError
from di_mcp.integrations.replies import Reply, failure
from di_mcp.logs import about_caller
from di_mcp.runtime import call_user_off_loop
from di_mcp.tools.exposure import ToolDefinition
from di_mcp.tools.handle import ToolPolicies

# One turn's results share this many times `results.max_characters`.
RESULTS_IN_TURN = 3
# So that a turn can hold this many pages uncut.
_PAGES_IN_TURN = 9
_AROUND_MATCH = 150

READ_RESULT = ToolDefinition(
    "read_result",
    "results",
    Tool(
        name="read_result",
        description="Read or search a tool result that was cut. The note at the cut has its id.",
        input_schema={
            "type": "object",
            "properties": {
                "id": {"type": "string", "description": "The id from the note."},
                "offset": {"type": "integer", "description": "The character to start at. The first is 0."},
                "find": {"type": "string", "description": "Plain text to search for, in place of a page."},
            },
            "required": ["id"],
        },
        annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
    ),
)


@dataclass
class TurnShare:
    """Divides a turn's characters evenly. What one result does not need goes to those that follow.

    Attributes:
        calls: How many of the turn's calls have yet to take their part.
    """

    calls: int = 1
    used: int = 0

    def take(self, size: int, most: int) -> int:
        """Return how many characters a result of that size may keep."""
        granted = min(size, most, max(most * RESULTS_IN_TURN - self.used, 0) // max(self.calls, 1))
        self.calls, self.used = self.calls - 1, self.used + granted
        return granted


async def bounded(reply: Reply, limit: int, policies: ToolPolicies, context: CallContext) -> Reply:
    """Return the reply as `cut` does. With `results.keep`, the model can read the rest."""
    result_id = None
    if reply.size > limit and policies.kept and policies.results.keep and reply.reader is not None:
        with about_caller(context, policies.tenant_key):
            result_id = await policies.kept.keep(reply.text, policies.results.keep, reply.reader, context)
    return cut(reply, limit, result_id)


def cut(reply: Reply, limit: int, result_id: str | None = None) -> Reply:
    """Return the reply within that many characters: both its ends, and a note on what lies between."""
    if reply.size > limit:
        text = reply.text
        longest_note = _note(len(text), 2 * len(text), len(text), result_id)
        room = max(limit - Reply((longest_note, *reply.media)).size, 0)
        head, tail = room * 2 // 3, room // 3
        if len(note := _note(head, len(text) - tail, len(text), result_id)) < len(text):
            reply = replace(reply, parts=(text[:head] + note + text[len(text) - tail :], *reply.media))
    # JSON can carry half a surrogate pair, which no API takes.
    parts = (
        each.encode(errors="replace").decode() if isinstance(each, str) else each for each in reply.parts
    )
    return replace(reply, parts=tuple(parts))


async def read_result(arguments: Mapping[str, Any], policies: ToolPolicies, context: CallContext) -> Reply:
    """Run the model's call of `read_result`. Its answer is never kept in turn."""
    result_id, offset, find = arguments.get("id"), arguments.get("offset") or 0, arguments.get("find") or ""
    if not (isinstance(result_id, str) and isinstance(offset, int | float) and isinstance(find, str)):
        raise ToolArgumentsError(
            "The arguments of 'read_result' do not fit its schema.",
            fix='Write them as {"id": "...", "offset": 0}.',
        )
    text = await policies.kept.read(result_id, context) if policies.kept else None
    if text is None:
        return failure("No result is kept under that id. It may have expired.")
    if not 0 <= offset < len(text):
        return failure(
            f"The result has {len(text)} characters, so the offset must be from 0 to {len(text) - 1}."
        )
    start, size = int(offset), policies.results.max_characters * RESULTS_IN_TURN // _PAGES_IN_TURN - 200
    if find:
        return Reply((await call_user_off_loop(_matches, text, find, start, size),))
    end = min(start + size, len(text))
    more = f"Go on with offset {end}." if end < len(text) else "That is the end."
    return Reply((text[start:end], f"[Characters {start} to {end} of {len(text)}. {more}]"))


def _note(start: int, end: int, length: int, result_id: str | None) -> str:
    advice = "Ask the tool for less."
    if result_id is not None:
        advice = f'To read or search them, call read_result with id "{result_id}" and offset {start}.'
    return f"\n[{end - start} of {length} characters were cut here. {advice}]\n"


def _matches(text: str, find: str, start: int, size: int) -> str:
    """Return each place that has the text, in any case, with what stands around it."""
    pattern, found, used = re.compile(re.escape(find), re.IGNORECASE), list[str](), 0
    while match := pattern.search(text, start):
        if used >= size - 3 * _AROUND_MATCH and found:
            return "\n".join([*found, f"[There are more. Search on with offset {match.start()}.]"])
        begin = max(match.start() - _AROUND_MATCH, 0)
        end = match.start() + min(len(find), size) + _AROUND_MATCH
        found.append(f"[At offset {begin}] {text[begin:end]}")
        used += len(found[-1]) + 1
        start = max(match.end(), end - len(find))
    return "\n".join(found) or "The text was not found."
