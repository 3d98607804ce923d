"""HTTP 429 and `Retry-After`."""

import email.utils
import pickle
import time

import pytest

import di_mcp
from di_mcp.integrations.functions import as_functions


def limit(server, method, times, body=b"Slow down", **headers):
    """Refuse that many requests of a method, and return the times at which all of them came."""
    arrivals = []

    def refuse(exchange):
        if exchange.method != method:
            return False
        arrivals.append(time.monotonic())
        return len(arrivals) <= times and exchange.respond(429, body, **headers)

    server.intercept = refuse
    return arrivals


@pytest.mark.parametrize(
    "body", [b"No", {"jsonrpc": "2.0", "id": None, "error": {"code": -1, "message": "No"}}]
)
@pytest.mark.parametrize(
    ("header", "seconds"), [("7", 7), ("1.5", 1.5), (None, None), ("soon", None), ("-3", None), ("date", 600)]
)
def test_a_call_is_refused_with_the_time_to_wait(web, connect, body, header, seconds):
    server = web()
    header = email.utils.formatdate(time.time() + 600, usegmt=True) if header == "date" else header
    arrivals = limit(server, "tools/call", 9, body, **({"retry_after": header} if header else {}))
    with pytest.raises(di_mcp.RateLimitedError, match="Try again") as refusal:
        connect({"url": server.url}).call_tool("count")
    error = pickle.loads(pickle.dumps(refusal.value))
    assert error.retry_after == (seconds and pytest.approx(seconds, rel=0.1))
    assert (error.status, error.may_have_run, len(arrivals)) == (429, False, 1)


@pytest.mark.parametrize(
    ("era", "method"),
    [
        ("modern", "server/discover"),
        ("legacy", "initialize"),
        ("modern", "tools/list"),
        ("legacy", "tools/call"),
    ],
)
def test_what_is_safe_to_repeat_waits_it_out(web, make, era, method):
    server = web(era)
    arrivals = limit(server, method, 1, retry_after="0.4")
    tools = make({"srv": {"url": server.url, "tools": {"retry": ["count"]}}}).sync_tools()
    assert tools.call("srv_count").text == "1"
    assert arrivals[1] - arrivals[0] >= 0.39


@pytest.mark.parametrize("method", ["server/discover", "tools/list"])
def test_a_wait_past_the_deadline_is_not_begun_and_the_server_is_left_alone(web, make, method):
    server = web()
    arrivals = limit(server, method, 9, retry_after="3600")
    tools = make({"srv": {"url": server.url}}).sync_tools()
    for _ in range(3):
        assert tools.get_tool_callbacks() == []
    assert (tools.failures["srv"].retry_after, len(arrivals)) == (3600, 1)


def test_a_limit_that_names_no_time_is_tried_three_times(web, connect):
    server = web()
    arrivals = limit(server, "prompts/list", 9)
    with pytest.raises(di_mcp.RateLimitedError):
        connect({"url": server.url}).list_prompts()
    assert len(arrivals) == 3


def test_the_model_is_told_how_long_to_wait(web, make):
    server = web(tools=["count"])
    limit(server, "tools/call", 1, retry_after="12")
    (count,) = as_functions(make({"srv": {"url": server.url}}).sync_tools())
    assert "The call did not run. Try again in 12 seconds." in count()
