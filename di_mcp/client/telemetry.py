"""A span and a duration for each operation, following OpenTelemetry's conventions for MCP.

Imported only once the application has set OpenTelemetry up.
"""

import asyncio
import time
from typing import Any, Self
from urllib.parse import urlsplit

from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from di_mcp.config import ClientSettings
from di_mcp.errors import ServerError
from di_mcp.redaction import excerpt, redact
from di_mcp.runtime import current_deadline
from di_mcp.transports import wire
from di_mcp.transports.wire import Message
from di_mcp.version import __version__

_BUCKETS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300)
_RECORDED_CHARACTERS = 32_768

_tracer = trace.get_tracer("di_mcp", __version__)
_duration = metrics.get_meter("di_mcp", __version__).create_histogram(
    "mcp.client.operation.duration",
    unit="s",
    description="The duration of MCP requests, as the client saw it.",
    explicit_bucket_boundaries_advisory=_BUCKETS,
)
# Not the global propagator: it would also send baggage, which no setting allows to leave.
_propagator = TraceContextTextMapPropagator()


class Observation:
    """The span and the duration of one operation. A tool call is one, with all its attempts and rounds."""

    def __init__(
        self, client: str, settings: ClientSettings, version: str, method: str, params: Message
    ) -> None:
        target = params.get("name") if method in ("tools/call", "prompts/get") else None
        self._attributes = _attributes(client, settings, version, method, target)
        self._params = params
        self._records_content = settings.telemetry.record_content
        self._in_span = _tracer.start_as_current_span(
            f"{method} {target}" if target else method,
            kind=trace.SpanKind.CLIENT,
            attributes=self._attributes,
            record_exception=False,
            set_status_on_exception=False,
        )

    def __enter__(self) -> Self:
        self._started, self._span = time.perf_counter(), self._in_span.__enter__()
        if "uri" in self._params:
            self._span.set_attribute("mcp.resource.uri", redact(str(self._params["uri"])))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._attributes |= _error_attributes(error)
            # A server's message often repeats the arguments.
            self._span.set_status(
                trace.StatusCode.ERROR, excerpt(str(error)) if self._records_content else None
            )
        self._span.set_attributes(self._attributes)
        _duration.record(time.perf_counter() - self._started, self._attributes)
        self._in_span.__exit__(None, None, None)

    def note_tool_result(self, result: Message) -> None:
        if result.get("isError"):
            self._attributes["error.type"] = "tool_error"
            self._span.set_status(trace.StatusCode.ERROR)
        if self._records_content:
            self._span.set_attribute("gen_ai.tool.call.arguments", _as_text(self._params["arguments"]))
            self._span.set_attribute("gen_ai.tool.call.result", _as_text(result))


def link_to_span(request: Message) -> None:
    """Note the request's id on the current span, and the span in the request's `_meta`."""
    trace.get_current_span().set_attribute("jsonrpc.request.id", str(request["id"]))
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    if carrier:
        params = request["params"]
        request["params"] = {**params, "_meta": {**params.get("_meta", {}), **carrier}}


def _attributes(
    client: str, settings: ClientSettings, version: str, method: str, target: str | None
) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "mcp.method.name": method,
        "mcp.protocol.version": version,
        "di_mcp.client": client,
    }
    if method == "tools/call":
        attributes |= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": target}
    elif method == "prompts/get":
        attributes["gen_ai.prompt.name"] = target
    if settings.url is None:
        return attributes | {"network.transport": "pipe"}
    url = urlsplit(settings.url)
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
