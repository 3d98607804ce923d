"""Seeded property tests of the two parsers, which have no public face of their own."""

import json
import random

import pytest

from di_mcp.transports import wire
from di_mcp.transports.http.sse import EventTooLargeError, SSEParser
from di_mcp.transports.stdio.output import LineFramer

SEEDS = range(20)
PIECES = [
    *(b"\n", b"\r", b"\r\n", b"data:", b"data: ", b"id: 1", b"retry: 5", b"event: e", b":"),
    *(b"{", b"}", b"[", b"]", b'"', b'"id":1', b'"result":', b'{"jsonrpc":"2.0","method":"m"}'),
    *(b"\xef\xbb\xbf", b"\xff", b"\0", b"\\ud800", b"x" * 40, "é\u2028".encode()),
]


def chunked(data, rng):
    size = rng.choice([1, 2, 7, 64, 1000])
    while data:
        cut = rng.randint(1, size)
        yield data[:cut]
        data = data[cut:]


def random_messages(rng):
    texts = [
        "".join(rng.choices('aé漢\u2028\u2029\x85\n\r"\\😀 :', k=rng.randint(0, 60)))
        for _ in range(rng.randint(1, 8))
    ]
    return [{"jsonrpc": "2.0", "id": n, "result": {"text": text}} for n, text in enumerate(texts)]


def random_bytes(rng):
    return b"".join(
        rng.choice(PIECES) if rng.random() < 0.9 else rng.randbytes(3) for _ in range(rng.randint(0, 80))
    )


def feed(parser, chunks):
    return [item for chunk in chunks for item in parser.feed(chunk)]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_chunking_of_lines_gives_the_same_messages(seed):
    rng = random.Random(seed)
    for _ in range(25):
        messages = random_messages(rng)
        stream = b"".join(wire.encode(message) + rng.choice([b"\n", b"\r\n"]) for message in messages)
        assert [wire.decode(line)[0] for line in feed(LineFramer(10_000), chunked(stream, rng))] == messages


@pytest.mark.parametrize("seed", SEEDS)
def test_any_chunking_of_events_gives_the_same_messages(seed):
    rng = random.Random(seed)
    for _ in range(25):
        messages, end = random_messages(rng), rng.choice(["\n", "\r", "\r\n"])
        stream = rng.choice(["", "\ufeff"])
        for message in messages:
            lines = [
                f"data: {line}"
                for line in json.dumps(message, ensure_ascii=False, indent=rng.choice([None, 1])).split("\n")
            ]
            stream += end.join([*lines, f"id: {message['id']}", "", ": ping", "", "data:", "", ""])
        parser = SSEParser(10_000)
        assert [
            wire.decode(event.data)[0] for event in feed(parser, chunked(stream.encode(), rng))
        ] == messages
        assert parser.last_id == b"%d" % messages[-1]["id"]


def events_or_error(chunks, limit):
    parser = SSEParser(limit)
    try:
        return feed(parser, chunks), parser.last_id, parser.retry
    except EventTooLargeError:
        return "too large"


@pytest.mark.parametrize("seed", SEEDS)
def test_any_bytes_give_the_same_messages_or_a_typed_error(seed):
    rng = random.Random(seed)
    for _ in range(100):
        data, limit = random_bytes(rng), rng.choice([30, 300, 10_000])
        lines = feed(LineFramer(limit), [data])
        assert feed(LineFramer(limit), chunked(data, rng)) == lines
        assert events_or_error(chunked(data, rng), limit) == events_or_error([data], limit)
        for line in lines:
            if isinstance(line, bytes):
                assert len(line) <= limit
                try:
                    messages = wire.decode(line)
                except ValueError:
                    continue
                assert messages
                assert all(isinstance(message, dict) for message in messages)
