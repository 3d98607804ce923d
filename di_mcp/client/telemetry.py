"""A span and a duration for each operation, following OpenTelemetry's conventions for MCP.

Imported only once the application has set OpenTelemetry up.
"""

import asyncio
import functools
import inspect
import time
from typing import Any, Self
from urllib.parse import urlsplit

from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from di_mcp.client.spec import ConnectionSpec
from di_mcp.context import current_context
from di_mcp.errors import ServerError
from di_mcp.redaction import excerpt, redact
from di_mcp.runtime import current_deadline
from di_mcp.transports import wire
from di_mcp.transports.wire import Message
from di_mcp.version import __version__

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_RECORDED_CHARACTERS = 32_768
# A tenant or its server chooses these, so as labels they would grow without bound.
_CHOSEN_BY_TENANT = {"server.address", "server.port", "gen_ai.tool.name", "gen_ai.prompt.name"}
_STANDARD_CODES = {str(code) for code in (-32700, *range(-32603, -32599), *range(-32099, -31999))}

_tracer = trace.get_tracer("di_mcp", __version__)
_meter = metrics.get_meter("di_mcp", __version__)
# Older versions of the API take no advice on buckets.
_takes_advice = "explicit_bucket_boundaries_advisory" in inspect.signature(_meter.create_histogram).parameters
_advice: dict[str, Any] = {"explicit_bucket_boundaries_advisory": _BUCKETS} if _takes_advice else {}
_duration, _session_duration = (
    _meter.create_histogram(
        f"mcp.client.{kind}.duration",
        unit="s",
        description=f"The duration of MCP {kind}s, as the client saw it.",
        **_advice,
    )
    for kind in ("operation", "session")
)
# Not the global propagator: it would also send baggage, which no setting allows to leave.
_propagator = TraceContextTextMapPropagator()


class Observation:
    """The span and the duration of one operation. A tool call is one, with all its attempts and rounds."""

    def __init__(
        self, spec: ConnectionSpec, version: str, session_id: str | None, method: str, params: Message
    ) -> None:
        self._spec = spec
        self._attributes = _connection_attributes(spec.name, spec.settings.url, version) | {
            "mcp.method.name": method
        }
        target = params.get("name") if method in ("tools/call", "prompts/get") else None
        if method == "tools/call":
            self._attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": target}
        elif method == "prompts/get":
            self._attributes["gen_ai.prompt.name"] = target
        tenant = spec.tenant.value if spec.tenant else current_context().get(spec.tenant_key)
        uri = params.get("uri") and redact(str(params["uri"]))
        of_span = {"mcp.session.id": session_id, "di_mcp.tenant": tenant, "mcp.resource.uri": uri}
        self._params = params
        self._records_content = spec.options().settings.telemetry.record_content
        self._in_span = _tracer.start_as_current_span(
            f"{method} {target}" if target else method,
            kind=trace.SpanKind.CLIENT,
            attributes=self._attributes | {key: str(value) for key, value in of_span.items() if value},
            record_exception=False,
            set_status_on_exception=False,
        )

    def __enter__(self) -> Self:
        self._started, self._span = time.perf_counter(), self._in_span.__enter__()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._attributes |= _error_attributes(error)
            # A server's message often repeats the arguments.
            self._span.set_status(
                trace.StatusCode.ERROR, excerpt(str(error)) if self._records_content else None
            )
        if "error.type" in self._attributes:
            self._span.set_attributes(self._attributes)
        _duration.record(time.perf_counter() - self._started, _labels(self._spec, self._attributes))
        self._in_span.__exit__(None, None, None)

    def link(self, request: Message) -> dict[str, str]:
        """Note the request's id on the span, and the span in its `_meta`. Return the span's headers."""
        self._span.set_attribute("jsonrpc.request.id", str(request["id"]))
        carrier: dict[str, str] = {}
        _propagator.inject(carrier)
        if carrier:
            params = request["params"]
            request["params"] = {**params, "_meta": {**params.get("_meta", {}), **carrier}}
        return carrier

    def note_tool_result(self, result: Message) -> None:
        if result.get("isError"):
            self._attributes["error.type"] = "tool_error"
            self._span.set_status(trace.StatusCode.ERROR)
        if self._records_content:
            self._span.set_attribute("gen_ai.tool.call.arguments", _as_text(self._params["arguments"]))
            self._span.set_attribute("gen_ai.tool.call.result", _as_text(result))


def record_session(spec: ConnectionSpec, version: str, seconds: float, error_type: str | None) -> None:
    attributes = _connection_attributes(spec.name, spec.settings.url, version) | (
        {"error.type": error_type} if error_type else {}
    )
    _session_duration.record(seconds, _labels(spec, attributes))


def _labels(spec: ConnectionSpec, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the attributes that may label a metric. All tenants' clients count as one."""
    if spec.tenant is None:
        return attributes
    labels = {key: value for key, value in attributes.items() if key not in _CHOSEN_BY_TENANT}
    if labels.get("rpc.response.status_code", "-32700") not in _STANDARD_CODES:
        labels["error.type"] = labels["rpc.response.status_code"] = "_OTHER"
    return labels | {"di_mcp.client": "tenant_clients"}


@functools.lru_cache(maxsize=256)
def _connection_attributes(client: str, address: str | None, version: str) -> dict[str, Any]:
    attributes = {"mcp.protocol.version": version, "di_mcp.client": client}
    if address is None:
        return attributes | {"network.transport": "pipe"}
    url = urlsplit(address)
    return attributes | {
        "network.transport": "tcp",
        "network.protocol.name": "http",
        "server.address": url.hostname,
        "server.port": url.port or (443 if url.scheme == "https" else 80),
    }


def _error_attributes(error: BaseException) -> dict[str, str]:
    if isinstance(error, ServerError):
        return {"error.type": str(error.code), "rpc.response.status_code": str(error.code)}
    if isinstance(error, asyncio.CancelledError):  # That is also how a deadline ends a request.
        deadline = current_deadline.get()
        return {"error.type": "timeout" if deadline and deadline.due <= time.monotonic() else "cancelled"}
    return {"error.type": "timeout" if isinstance(error, TimeoutError) else type(error).__name__}


def _as_text(value: Message) -> str:
    return redact(wire.encode(value).decode())[:_RECORDED_CHARACTERS]
