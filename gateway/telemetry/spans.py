"""OpenTelemetry spans in the GenAI conventions: one for a turn, and one under it for each leg.

A span starts when an engine needs its id, and gets its attributes when the turn ends, so tokens
cost nothing. No span is made current and the provider is not global, so that other libraries cannot
add to these traces.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace as api
from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine_adapter.errors import StartupError
from engine_adapter.protocol import Failure
from gateway.request.request import TurnRequest
from gateway.turn.legs import LegRecord
from gateway.turn.turn import Turn

_W3C = TraceContextTextMapPropagator()
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")


class Tracer:
    def __init__(self, exporters: Sequence[str]) -> None:
        # This logger would quote each client's `tracestate` that it cannot read.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)
        resource = Resource.create({"service.name": "burstgate"})
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        # Load them all first, so a failure leaves no thread running.
        for exporter in [*map(_exporter, exporters)]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("burstgate")

    def trace(
        self, context: Mapping[str, str], request_id: str, request: TurnRequest, turns: int
    ) -> "Trace":
        return Trace(self._tracer, _W3C.extract(context), request_id, request, turns)

    def close(self) -> None:
        """Send the spans that are still queued."""
        self._provider.shutdown()


def _exporter(name: str) -> SpanExporter:
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = found.load()()
        return exporter
    remedy = {
        "otlp_proto_http": "pip install 'burstgate[otel]'",
        "otlp_proto_grpc": "pip install opentelemetry-exporter-otlp-proto-grpc",
    }.get(name, "OTEL_TRACES_EXPORTER takes otlp, console, none, or an installed exporter")
    raise StartupError(f"The trace exporter {name!r} is not installed: {remedy}.")


@dataclass(slots=True)
class _Sent:
    """One attempt at a leg: its span, and the turn's counts when the attempt began."""

    span: Span
    leg: LegRecord
    time: float
    failures: int
    tokens: int
    replica: str | None = None  # set when the next attempt begins


class Trace:
    """The spans of one request."""

    def __init__(
        self, tracer: api.Tracer, parent: Context, request_id: str, request: TurnRequest, turns: int
    ) -> None:
        self._tracer = tracer
        self._request = request
        self._common = {"burstgate.request_id": request_id}
        self._epoch = time.time() - time.monotonic()
        self._running = turns
        self._turns: dict[int, tuple[Span, list[_Sent]]] = {}
        self._whole: Span | None = None  # the parent of the turns, if there are several
        self._parent = parent
        if turns > 1:
            self._whole = self._start("request", parent, SpanKind.SERVER, time.monotonic(), {})
            self._parent = api.set_span_in_context(self._whole)

    def begin_leg(self, turn: Turn) -> Mapping[str, str]:
        """Start the leg's span, and return the headers that pass it on to the engine."""
        (above, sent), leg, now = self._of(turn), turn.legs[-1], time.monotonic()
        if sent:
            sent[-1].replica = sent[-1].leg.replica
        about = {
            "gen_ai.operation.name": "text_completion",
            "gen_ai.provider.name": turn.plan.engine_kind,
            "gen_ai.request.model": turn.plan.model,
            "burstgate.leg.cause": str(leg.cause),
        }
        name, parent = f"text_completion {turn.plan.model}", api.set_span_in_context(above)
        span = self._start(name, parent, SpanKind.CLIENT, now, about)
        sent.append(_Sent(span, leg, now, len(leg.failures), len(turn.bursts.tokens)))
        headers: dict[str, str] = {}
        _W3C.inject(headers, api.set_span_in_context(span))
        return headers

    def end_turn(self, turn: Turn, verdict: str, failed: bool, tape: str | None) -> str | None:
        """End the turn's spans, and return the trace's id if it is sampled."""
        (span, sent), ended = self._of(turn), turn.ended or time.monotonic()
        for this, following in zip(sent, [*sent[1:], None], strict=False):
            again = following.failures if following and following.leg is this.leg else None
            tokens = (following.tokens if following else len(turn.bursts.tokens)) - this.tokens
            replica = this.replica if following else this.leg.replica
            end = self._ns(following.time if following else ended)
            _end_leg(this.span, replica, this.leg.failures[this.failures : again], tokens, end)
        span.set_attributes(_exportable(_about(turn, self._request, verdict, failed, tape)))
        if failed:
            span.set_status(StatusCode.ERROR, verdict)
        span.end(self._ns(ended))
        self._running -= 1
        if self._whole and not self._running:
            self._whole.end(self._ns(time.monotonic()))
        context = span.get_span_context()
        return api.format_trace_id(context.trace_id) if context.trace_flags.sampled else None

    def _of(self, turn: Turn) -> tuple[Span, list[_Sent]]:
        if turn.choice not in self._turns:
            operation = "text_completion" if turn.plan.plain else "chat"
            about = {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "burstgate",
                "gen_ai.request.model": turn.plan.model,
            }
            kind = SpanKind.INTERNAL if self._whole else SpanKind.SERVER
            name = f"{operation} {turn.plan.model}"
            self._turns[turn.choice] = (
                self._start(name, self._parent, kind, turn.started, about),
                [],
            )
        return self._turns[turn.choice]

    def _start(
        self, name: str, parent: Context, kind: SpanKind, at: float, about: Mapping[str, str]
    ) -> Span:
        attributes = {**self._common, **about}
        return self._tracer.start_span(name, parent, kind, attributes, start_time=self._ns(at))

    def _ns(self, monotonic: float) -> int:
        return int((self._epoch + monotonic) * 1e9)


def _about(
    turn: Turn, request: TurnRequest, verdict: str, failed: bool, tape: str | None
) -> dict[str, Any]:
    plan, first = turn.plan, turn.first_token
    return {
        **{f"gen_ai.request.{name}": getattr(plan.sampling, name) for name in _SAMPLING},
        "gen_ai.request.top_k": plan.sampling.top_k or None,
        "gen_ai.request.max_tokens": plan.max_tokens,
        "gen_ai.request.stream": request.stream,
        "gen_ai.request.choice.count": request.choices if request.choices > 1 else None,
        "gen_ai.output.type": None if plan.rules.requirements.answer_schema is None else "json",
        "gen_ai.response.model": plan.model,
        "gen_ai.response.finish_reasons": ["error" if failed else verdict],
        "gen_ai.response.time_to_first_chunk": first and first - turn.started,
        "gen_ai.usage.input_tokens": plan.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": turn.cached_tokens,
        "gen_ai.usage.output_tokens": turn.parser.tokens,
        "gen_ai.usage.reasoning.output_tokens": turn.parser.reasoning_tokens,
        "error.type": verdict if failed else None,
        "burstgate.choice": turn.choice,
        "burstgate.format": plan.read_as,
        "burstgate.repairs": sorted({str(each.kind) for each in turn.transcript.repairs}) or None,
        "burstgate.tape": tape,
    }


def _end_leg(
    span: Span, replica: str | None, failures: Sequence[Failure], tokens: int, end: int
) -> None:
    """A leg's tokens are kept out of `gen_ai.usage`, which the turn's span already counts."""
    span.set_attribute("burstgate.leg.tokens", tokens)
    if replica:
        kind, _, address = replica.partition("=")
        url = urlsplit(address)
        port = url.port or (443 if url.scheme == "https" else 80)
        where = {"gen_ai.provider.name": kind, "server.address": url.hostname, "server.port": port}
        span.set_attributes(_exportable(where))
    for failure in failures:
        facts = {"burstgate.replica": failure.replica, "burstgate.reason": failure.reason}
        span.add_event("burstgate.failure", _exportable(facts), end)
    # A leg that went on to another replica after its last failure has not failed.
    if failures and failures[-1].replica == replica:
        span.set_attribute("error.type", "engine_error")
        span.set_status(StatusCode.ERROR, failures[-1].reason)
    span.end(end)


def _exportable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """OTLP has no null, and no integer beyond 64 bits."""
    return {
        name: value
        for name, value in attributes.items()
        if value is not None and not (isinstance(value, int) and value.bit_length() > 63)
    }
