"""The mocks and the tracer that patch httpx see di-mcp's requests."""

import json
from unittest import mock

import httpx
import pytest
import respx
import vcr
from opentelemetry import baggage, context
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import di_mcp

pytestmark = pytest.mark.interop


def mocked_reply(request):
    message = json.loads(request.content)
    result = {
        "supportedVersions": ["2026-07-28"],
        "tools": [],
        "content": [{"type": "text", "text": "mocked"}],
    }
    return httpx.Response(200, json={"jsonrpc": "2.0", "id": message["id"], "result": result})


@pytest.mark.parametrize("using", ["httpcore", "httpx"])
def test_respx_answers_in_place_of_the_server(connect, web, using):
    server = web()
    with respx.mock(using=using) as router:
        router.post(server.url).mock(side_effect=mocked_reply)
        assert connect({"url": server.url}).call_tool("count").text == "mocked"
    assert server.exchanges == []


def test_an_autospecced_mock_answers_in_place_of_the_server(connect, web):
    server = web()
    with mock.patch.object(httpx.AsyncHTTPTransport, "handle_async_request", autospec=True) as handle:
        handle.side_effect = lambda transport, request: mocked_reply(request)
        assert connect({"url": server.url}).call_tool("count").text == "mocked"
    assert server.exchanges == []


def test_pytest_httpx_answers_in_place_of_the_server(connect, web, httpx_mock):
    server = web()
    httpx_mock.add_callback(mocked_reply, is_reusable=True)
    assert connect({"url": server.url}).call_tool("count").text == "mocked"
    assert server.exchanges == []


def test_vcrpy_lets_no_request_out_that_it_has_not_recorded(connect, web):
    server = web()
    with (
        vcr.use_cassette("empty.yaml", record_mode="none"),
        pytest.raises(di_mcp.ConnectError, match="cassette"),
    ):
        connect({"url": server.url}).call_tool("count")
    assert server.exchanges == []


@pytest.fixture
def spans():
    exporter, provider, instrumentor = InMemorySpanExporter(), TracerProvider(), HTTPXClientInstrumentor()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    attached = context.attach(baggage.set_baggage("user", "private"))
    yield exporter
    context.detach(attached)
    instrumentor.uninstrument()


def test_the_instrumentor_sees_each_request_and_sends_no_baggage(connect, web, spans):
    server = web("legacy", replies="sse")
    client = connect({"url": server.url})
    headers = client.call_tool("headers").data
    assert "baggage" not in headers
    assert headers["traceparent"].split("-")[2] in [
        f"{each.context.span_id:016x}" for each in spans.get_finished_spans()
    ]
    client.call_tool("count")
    assert len({each.client_address for each in server.exchanges}) < len(server.exchanges)


def test_under_the_instrumentor_a_request_that_was_never_sent_is_still_known(connect, web, spans):
    server = web()
    client = connect({"url": server.url, "change_stream": False})
    client.start()
    server.intercept = lambda exchange: exchange.method == "tools/call" and exchange.drop()
    with pytest.raises(di_mcp.OutcomeUnknownError):
        client.call_tool("count")
    server.stop()
    with pytest.raises(di_mcp.ConnectError):
        client.call_tool("count")
