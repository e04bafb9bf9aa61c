"""The gateway's Prometheus metrics."""

import os
import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from gateway.models.served import Backend
from gateway.telemetry.collectors import CacheCounts, Gauges, Relayed
from gateway.turn.legs import Cause
from gateway.turn.turn import Turn

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # with several workers, each counts into a file here
LARGEST_BURST = 16  # larger ones share a label

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TURN_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 3600)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 5, 30, 120)
_TOKENS = (0, 16, 64, 256, 1024, 4096, 16384, 65536)


class Metrics:
    """Every series but the caches' has a `model` label, which is empty if the model is unknown."""

    def __init__(
        self, backends: Sequence[Backend], running: Callable[[], Mapping[str | None, int]]
    ) -> None:
        counted = CollectorRegistry()
        self._unnamed = backends[0].name if len(backends) == 1 else ""

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"burstgate_{name}_total", about, ("model", *labels), registry=counted)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> _SharedHistogram:
            return _SharedHistogram(
                f"burstgate_{name}", about, ["model"], buckets=buckets, registry=counted
            )

        self._turns = counter("turns", "Turns, by how they ended.", "verdict", "format")
        self._refusals = counter("refusals", "Requests refused before any turn.", "code")
        self._repairs = counter("repairs", "Format errors that were repaired.", "kind")
        self._bursts = counter("bursts", "Engine messages, by their number of tokens.", "size")
        self._tokens = counter("tokens", "Tokens of prompts and completions.", "kind")
        self._legs: dict[str, Counter] = {
            Cause.RECOVERY: counter("recoveries", "Legs started to recover a turn."),
            Cause.REWRITE: counter("rewrites", "Legs started to write a call again."),
            Cause.RESTORE: counter("failed_rewrites", "Turns that no rewrite could save."),
            Cause.QUOTED_STOP: counter("quoted_stops", "Legs started after a quoted stop token."),
            Cause.FAILOVER: counter("failovers", "Legs started after an engine was lost."),
            Cause.BUDGET: counter("budget_closings", "Legs started by a thinking budget."),
        }
        self._legs[Cause.LOOP] = self._legs[Cause.RECOVERY]
        self._loops = counter("loops", "Legs ended for repeating themselves.")
        self._off_schema = counter("off_schema_calls", "Calls delivered that break their schema.")
        self._caches = CacheCounts(counted)
        self._first_token = histogram(
            "time_to_first_token_seconds", "From a turn's start to its first token.", _SECONDS
        )
        self._first_content = histogram(
            "time_to_first_content_seconds", "To the first content or call sent.", _SECONDS
        )
        self._whole = histogram("turn_seconds", "From a turn's start to its end.", _TURN_SECONDS)
        self._between = histogram(
            "time_between_tokens_seconds", "Each token's share of the wait for its burst.", _GAPS
        )
        self._reasoning = histogram("reasoning_tokens", "Reasoning tokens in a turn.", _TOKENS)
        for series in (
            *self._legs.values(),
            self._loops,
            self._off_schema,
            self._first_token,
            self._first_content,
            self._whole,
            self._between,
            self._reasoning,
        ):
            for backend in backends:
                series.labels(backend.name)  # start at 0, or rate() would miss the first increment

        self._shown = counted
        if SHARED_FOLDER in os.environ:
            self._shown = CollectorRegistry()
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        self._shown.register(Gauges(backends, running, self._unnamed))

    def exposition(self, engines: Mapping[str, Mapping[int, str]]) -> bytes:
        self._caches.update()
        return generate_latest(self._shown) + generate_latest(Relayed(engines))

    def count_refusal(self, code: str, model: str | None) -> None:
        self._refusals.labels(model or self._unnamed, code).inc()

    def count_turn(self, turn: Turn, verdict: str) -> None:
        now, parser, model = time.monotonic(), turn.parser, turn.plan.model
        repairs = Tally(repair.kind for repair in turn.transcript.repairs)
        first_content = turn.first_content or (now if verdict == "tool_calls" else None)
        self._turns.labels(model, verdict, turn.plan.read_as).inc()
        self._tokens.labels(model, "prompt").inc(turn.plan.prompt_tokens)
        self._tokens.labels(model, "completion").inc(parser.tokens)
        self._reasoning.labels(model).observe(parser.reasoning_tokens)
        for kind, count in repairs.items():
            self._repairs.labels(model, kind).inc(count)
        for size, count in Tally(turn.bursts.sizes).items():
            label = size if size < LARGEST_BURST else f"{LARGEST_BURST}+"
            self._bursts.labels(model, label).inc(count)
        for leg in turn.legs[1:]:
            self._legs[leg.cause].labels(model).inc()
        if turn.loops:
            self._loops.labels(model).inc(turn.loops)
        if turn.off_schema:
            self._off_schema.labels(model).inc(len(turn.off_schema))
        self._caches.update()
        if turn.first_token is not None:
            self._first_token.labels(model).observe(turn.first_token - turn.started)
        if first_content is not None:
            self._first_content.labels(model).observe(first_content - turn.started)
        self._whole.labels(model).observe((turn.ended or now) - turn.started)
        self._between.labels(model).observe_shared(turn.bursts.waits())


class _SharedHistogram(Histogram):
    def observe_shared(self, amounts: Iterable[tuple[float, int]]) -> None:
        """For each `(amount, count)`, observe `amount / count` that many times.

        This takes one lock for each bucket, where `observe` takes two for each observation.
        """
        bounds, total = self._upper_bounds, 0.0
        counts = [0] * len(bounds)
        for amount, count in amounts:
            counts[bisect_left(bounds, amount / count)] += count
            total += amount
        self._sum.inc(total)
        for bucket, count in zip(self._buckets, counts, strict=True):
            if count:
                bucket.inc(count)
