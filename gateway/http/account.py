"""What a request's turns leave behind: tapes, metrics, spans and log lines."""

import asyncio
from dataclasses import dataclass
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import Scope

from engine_adapter.protocol import Label
from gateway.http.tapes import TAPES
from gateway.request.request import TurnRequest
from gateway.tapes.kept import KeptTapes
from gateway.tapes.recorder import Recorder
from gateway.telemetry.log import log_turn
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.tracing import trace_context
from gateway.turn.exchange import Exchange
from gateway.turn.reasons import has_engines_words, settle_reasons
from gateway.turn.turn import Turn

if TYPE_CHECKING:  # OpenTelemetry's SDK is an optional extra
    from gateway.telemetry.spans import Tracer

_NO_ERRORS = ("stop", "tool_calls", "length", "cancelled")


@dataclass(frozen=True, slots=True)
class Sinks:
    """Where a worker reports its turns."""

    metrics: Metrics
    tracer: "Tracer | None"
    kept: KeptTapes | None
    recorder: Recorder | None

    def close(self) -> None:
        for each in (self.kept, self.recorder, self.tracer):
            if each is not None:
                each.close()


class Account:
    """Reports one request's turns to the sinks."""

    def __init__(self, sinks: Sinks, scope: Scope, request: TurnRequest, turns: int) -> None:
        headers = Headers(scope=scope)
        context = trace_context(headers.getlist("traceparent"), headers.getlist("tracestate"))
        self._sinks = sinks
        self._id: str = scope["request_id"]
        self._context = context  # with tracing off, the engine gets the client's own headers
        self._trace = sinks.tracer and sinks.tracer.trace(context, self._id, request, turns)
        self._backend: str = scope["backend"]
        self._hides_reasoning = request.hides_reasoning
        self._tape: str | None = None
        self._keeping: asyncio.Task[None] | None = None

    def label(self, turn: Turn) -> Label:
        name = f"{self._id}-{turn.choice}-{len(turn.legs) - 1}"
        return Label(name, self._trace.begin_leg(turn) if self._trace else self._context)

    async def keep_failure(self, exchange: Exchange) -> None:
        """If the exchange has failed, give its error a tape that can be read at once."""
        if exchange.error is not None:
            self._keeping = self._keeping or asyncio.create_task(self._keep(exchange))
            await asyncio.shield(self._keeping)  # finish the tape even if the client leaves

    async def close(self, exchange: Exchange) -> None:
        await self.keep_failure(exchange)
        for turn in exchange.turns:
            await _settle(turn)
            self._report(exchange, turn)

    async def _keep(self, exchange: Exchange) -> None:
        error, turn, kept = exchange.error, exchange.failed, self._sinks.kept
        # A shutdown deletes the kept tapes, so its own error gets none.
        if kept and error and turn and error.code != "shutting_down":
            await _settle(turn)
            if name := await kept.keep(self._backend, turn, error.code, self._id):
                self._tape = TAPES + name
                if not self._hides_reasoning:  # the tape would show it, so only the log links to it
                    error.tape = self._tape

    def _report(self, exchange: Exchange, turn: Turn) -> None:
        sinks, verdict, recorded = self._sinks, exchange.verdict(turn), None
        # One choice's error is that of the whole request.
        error = exchange.error
        code, param, tape = (error.code, error.param, self._tape) if error else (None, None, None)
        sinks.metrics.count_turn(turn, verdict)
        if sinks.recorder:
            failed = turn is exchange.failed
            recorded = sinks.recorder.record(turn, verdict, self._id, failed=failed)
        is_error = verdict not in _NO_ERRORS
        trace_id = self._trace.end_turn(turn, verdict, is_error, tape) if self._trace else None
        facts = {"code": code, "param": param, "tape": tape, "recorded": recorded}
        log_turn(self._id, turn, verdict, **facts, trace_id=trace_id)


async def _settle(turn: Turn) -> None:
    if has_engines_words(turn):
        await asyncio.to_thread(settle_reasons, turn)
