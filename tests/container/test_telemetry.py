"""Spans and metrics, with the real SDK. Its providers are global, so each run has a process of its own."""

import json

import pytest

from tests.support import warm
from tests.support.helpers import run_python, stdio

SCRIPT = """
import json, sys
from opentelemetry import baggage, context, metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import di_mcp

spans, reader, provider = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(provider)
metrics.set_meter_provider(MeterProvider(metric_readers=[reader]))
context.attach(baggage.set_baggage("user", "private"))

clients, theirs = {"s": json.loads(sys.argv[1])}, json.loads(sys.argv[2])
keys = {"tenants": {"allow": ["127.0.0.1"]}, "tenant_clients": lambda tenant: theirs}
container = di_mcp.MCPContainer(settings=di_mcp.MCPSettings(clients=clients, **keys))
for name in theirs:
    try:
        container.sync_tools().call(f"{name}_chosen_tool", context={"tenant_id": "acme"})
    except di_mcp.ServerError:
        pass
client = container.sync_clients()["s"]
with trace.get_tracer("app").start_as_current_span("handler"):
    meta = container.sync_tools().call("s_meta").data
    client.call_tool("fail", {"why": "private words"})
    try:
        client.call_tool("nope")
    except di_mcp.ServerError:
        pass
    try:
        client.call_tool("hang", timeout=0.05)
    except di_mcp.RequestTimeoutError:
        pass
    client.call_tool("raw", {"result": {"resultType": "task", "result": {"isError": True}}})
container.shutdown_resources()
data = reader.get_metrics_data()
scopes = [s for r in (data.resource_metrics if data else ()) for s in r.scope_metrics]
ours = [m for s in scopes for m in s.metrics if "mcp" in m.name]
points = [[m.name, m.unit, dict(p.attributes), p.count] for m in ours for p in m.data.data_points]
print(json.dumps([meta, {s.name: json.loads(s.to_json()) for s in spans.get_finished_spans()}, points]))
"""


def observe(settings, **tenants_clients):
    return json.loads(
        run_python(SCRIPT, json.dumps(settings), json.dumps(tenants_clients), imported=warm.COMMAND).stdout
    )


@pytest.mark.parametrize("transport", ["pipe", "tcp"])
def test_each_request_is_a_child_span_and_a_duration(web, transport):
    server = web()
    meta, spans, points = observe(stdio("legacy") if transport == "pipe" else {"url": server.url})
    if transport == "tcp":
        headers = server.requests("tools/call")[0].headers
        assert (headers["traceparent"], "baggage" in headers) == (meta["traceparent"], False)
    call, parent = spans["tools/call meta"], spans["handler"]["context"]
    assert (call["kind"], call["parent_id"]) == ("SpanKind.CLIENT", parent["span_id"])
    assert list(meta) == ["traceparent"]
    assert meta["traceparent"].split("-")[1:3] == [parent["trace_id"][2:], call["context"]["span_id"][2:]]
    expected = {"mcp.method.name": "tools/call", "gen_ai.tool.name": "meta", "network.transport": transport}
    assert expected.items() <= call["attributes"].items()
    assert "tools/list" in spans
    assert spans["tools/call fail"]["attributes"]["error.type"] == "tool_error"
    assert spans["tools/call raw"]["attributes"]["error.type"] == "tool_error"
    assert spans["tools/call hang"]["attributes"]["error.type"] == "timeout"
    assert (
        spans["tools/call nope"]["attributes"]["error.type"],
        spans["tools/call nope"]["status"]["status_code"],
    ) == ("-32602", "ERROR")
    assert [point[:2] + point[3:] for point in points if expected.items() <= point[2].items()] == [
        ["mcp.client.operation.duration", "s", 1]
    ]
    assert "private" not in json.dumps([spans, points])


def test_content_is_recorded_on_request_with_secrets_masked():
    _, spans, _ = observe(stdio() | {"telemetry": {"record_content": True}, "env": {"API_KEY": "words"}})
    attributes = spans["tools/call fail"]["attributes"]
    assert attributes["gen_ai.tool.call.arguments"] == '{"why":"private ***"}'
    assert "private ***" in attributes["gen_ai.tool.call.result"]


def test_it_can_be_switched_off():
    meta, spans, points = observe(stdio() | {"telemetry": {"enabled": False}})
    assert (meta, list(spans), points) == ({}, ["handler"], [])


def test_what_a_tenant_chooses_is_on_spans_and_never_a_label(web):
    server = web(
        "legacy", tools=["chosen_tool"], results={"tools/call": {"error": {"code": 71717, "message": ""}}}
    )
    _, spans, points = observe(stdio(), chosen_name={"url": server.url})
    attributes = spans["tools/call chosen_tool"]["attributes"]
    assert (attributes["di_mcp.tenant"], attributes["di_mcp.client"]) == ("acme", "chosen_name")
    assert attributes["mcp.session.id"] == server.requests("tools/call")[0].headers["mcp-session-id"]
    chosen = ["chosen", "acme", "127.0.0.1", str(server.port), "71717", "session.id"]
    assert [each for each in chosen if each in json.dumps(points)] == []
    sessions = [point[2]["di_mcp.client"] for point in points if point[0] == "mcp.client.session.duration"]
    assert sorted(sessions) == ["s", "tenant_clients"]
