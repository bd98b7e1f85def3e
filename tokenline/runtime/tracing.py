"""OpenTelemetry spans. A request carries a W3C `traceparent`, and each stage adds a span under it."""

import logging
import os
import time
from collections.abc import Collection
from typing import Any

from tokenline.errors import StartupError
from tokenline.protocol.messages import Assignment, Message, Tokenize
from tokenline.runtime.logs import with_request_id

logger = logging.getLogger(__name__)

# A stage exits without flushing, so this much of its spans can be lost.
_EXPORT_MILLISECONDS = 500
_SPAN_NAMES = {"tokenizer": "tokenize", "worker": "generate", "detokenizer": "detokenize"}


class Span:
    """Does nothing when tracing is off."""

    def __init__(self, otel_span: Any = None, traceparent: str = "") -> None:
        self._otel_span = otel_span
        # For the spans under this one.
        self.traceparent = traceparent

    def end(self, request_id: str | None = None, status: int | None = None) -> None:
        if self._otel_span is not None:
            attributes = {"tokenline.request_id": request_id, "http.response.status_code": status}
            self._otel_span.set_attributes({name: value for name, value in attributes.items() if value})
            self._otel_span.end()


class Tracer:
    def __init__(self, role: str, endpoint: str | None) -> None:
        self._tracer: Any = None
        if endpoint is None:
            return
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
        except ImportError as error:
            raise StartupError(
                "--otlp-endpoint needs the tracing extra: `pip install '.[tracing]'` in Tokenline's folder."
            ) from error
        service = f"{os.environ.get('OTEL_SERVICE_NAME') or 'tokenline'}-{role}"
        provider = TracerProvider(resource=Resource.create({"service.name": service}))
        exporter = OTLPSpanExporter(endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_MILLISECONDS))
        self._tracer = provider.get_tracer("tokenline")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, parent: str, seconds_ago: float = 0.0) -> Span:
        """With no valid `parent`, a new trace begins."""
        if self._tracer is None:
            return Span()
        from opentelemetry.trace import set_span_in_context

        context = self._propagator.extract({"traceparent": parent})
        start_time = time.time_ns() - int(1e9 * seconds_ago)
        otel_span = self._tracer.start_span(name, context, start_time=start_time)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, set_span_in_context(otel_span))
        return Span(otel_span, carrier.get("traceparent", ""))


class AttemptSpans:
    """A span for as long as a stage holds an attempt."""

    def __init__(self, tracer: Tracer, role: str) -> None:
        self._tracer = tracer
        self._role = role
        # The span and the request id of each attempt.
        self._open: dict[str, tuple[Span, str]] = {}

    def start_for(self, message: Message) -> None:
        if not isinstance(message, Tokenize | Assignment):
            return
        logger.debug("Took attempt %s", message.attempt, extra=with_request_id(message.request_id))
        parent = message.request.traceparent if isinstance(message, Tokenize) else message.job.traceparent
        if parent and message.attempt not in self._open:
            span = self._tracer.start(_SPAN_NAMES[self._role], parent)
            self._open[message.attempt] = (span, message.request_id)

    def keep_only(self, held: Collection[str]) -> None:
        if not self._open:
            return
        for attempt in self._open.keys() - held:
            span, request_id = self._open.pop(attempt)
            span.end(request_id)
