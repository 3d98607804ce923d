"""A large structured result becomes a model's text without holding up the application's loop."""

import asyncio
import functools
import json
from collections import Counter

import pytest
from mcp_types import TextContent

from di_mcp import ToolResult
from di_mcp.integrations.model_apis import ModelTools

pytestmark = pytest.mark.anyio
ROWS = [{"id": number, "name": f'Ré "{number}"', "tags": [None, 0.5]} for number in range(100_000)]
LOG = 'A "line".\n' * 110_000


async def told_of(make, data, *content, **results):
    def report() -> ToolResult:
        return ToolResult(content=list(content), structured_content=data)

    tools = ModelTools(make(local_tools=[report], results=results).tools(), "anthropic")
    [message] = await tools.run([{"type": "tool_use", "id": "1", "name": "report", "input": {}}])
    return message["content"][0]["content"]


@pytest.fixture
async def rounds():
    """Counts the rounds of the loop, in its only item."""
    count = [0]

    async def tick():
        while True:
            count[0] += 1
            await asyncio.sleep(0)

    ticking = asyncio.create_task(tick())
    yield count
    ticking.cancel()


@pytest.mark.parametrize(
    "data",
    [
        {"page": {"rows": ROWS}},
        {"pages": [ROWS[:50_000], ROWS[50_000:]]},
        {str(row["id"]): row for row in ROWS},
        {"log": LOG * 10},
    ],
    ids=["rows", "few large members", "many keys", "one string"],
)
async def test_little_json_is_written_in_each_round_of_the_loop(make, monkeypatch, rounds, data):
    whole, written, encode = json.dumps(data, ensure_ascii=False), Counter(), json.JSONEncoder.encode

    def counted(encoder, value):
        text = encode(encoder, value)
        written[rounds[0]] += len(text)
        return text

    monkeypatch.setattr(json.JSONEncoder, "encode", counted)
    told = await told_of(make, data)
    assert written.total() > len(whole) * 0.9
    assert max(written.values()) < len(whole) / 2
    assert (told[:60_000], told[-30_000:]) == (whole[:60_000], whole[-30_000:])
    assert f" of {len(whole)} characters were cut" in told


async def test_the_loop_goes_on_while_the_text_is_searched_for_the_values(make, rounds):
    seen = []

    class Watched(list):
        def __iter__(self):
            seen.append(rounds[0])
            return super().__iter__()

    data = {"before": Watched(), "cells": [None, []] * 100_000, "after": Watched()}
    assert await told_of(make, data, TextContent(text="No values.")) == "No values."
    assert seen[-1] > seen[-2]


@pytest.mark.parametrize(
    ("text", "is_added"),
    [(LOG, False), (json.dumps({"log": LOG}), False), (LOG[:-1], True), ("x" * len(LOG), True)],
    ids=["as it is", "as JSON", "a part", "another"],
)
async def test_a_huge_string_is_added_unless_the_text_has_it(make, text, is_added):
    told = await told_of(make, {"log": LOG}, TextContent(text=text), max_characters=5_000_000)
    assert told == (f"{text}\n{json.dumps({'log': LOG})}" if is_added else text)


@pytest.mark.parametrize(
    "data",
    [
        {"rows": ROWS[:2001], "none": [], "empty": {}, 7: "", "text": "\n😀" * 30_000},
        ["x" * 20_001, [], "y" * 20_001],
        "z" * 50_000,
        functools.reduce(lambda inner, level: {"next": [inner, level]}, range(95), "end"),
        0,
    ],
    ids=["object", "list", "string", "deep", "number"],
)
async def test_the_pieces_make_the_same_json(make, data):
    assert await told_of(make, data, max_characters=1_000_000) == json.dumps(data, ensure_ascii=False)
